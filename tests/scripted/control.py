"""The test's side of the scripted program: write its script, start it, read its journal."""

import json
import shlex
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.serving import serving

from . import journal, settings

UNSET = {"flags": None, "resolved": None, "children": [], "ready": None, "stopped": None}


class Scripted:
    """A `vllm` program in `folder`. Journal times are on the `time.monotonic()` clock."""

    model = "test/model"

    def __init__(self, folder):
        self.folder = Path(folder).resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.command = [str(self.folder / "vllm")]
        self.log = self.folder / "serve.log"
        self._script = {}
        self.script(version=settings.DEFAULTS["version"])

    def script(self, **changes):
        """Add to the settings of all later launches. The package docstring lists them."""
        settings.check(changes)
        self._script |= changes
        draft = self.folder / "script.draft"
        draft.write_text(json.dumps(self._script))
        draft.replace(self.folder / "script.json")
        if "version" in changes:
            self._install()

    def serve(self, *flags, env=None):
        """A context manager that yields the base URL of a ready server, whose output goes to `self.log`."""
        return serving([*self.command, "serve", self.model, *flags], self.log, env, timeout_s=30)

    def launches(self):
        """Each `serve`, in order.

        Keys: `launch` (from 1), `argv`, `flags` (as given, with `model`), `resolved` (with defaults), `pid`,
        `children`, `env`, `cpus`, and the times `started`, `ready` and `stopped`. What never came is None.
        """
        merged = {}
        for entry in journal.read(self.folder, "launch"):
            merged.setdefault(entry["launch"], dict(UNSET)).update(entry)
        return list(merged.values())

    def requests(self, path="/v1/chat/completions"):
        """Each request to `path`, or to any if it is None.

        Keys: `launch`, `path`, `headers`, `body`, `arrived` and `in_flight` (this request included).
        """
        return [entry for entry in journal.read(self.folder, "request") if path in (None, entry["path"])]

    def questions(self):
        """The arguments of each call that launched nothing, such as `--version`."""
        return [entry["argv"] for entry in journal.read(self.folder, "question")]

    def survivors(self):
        """The processes of these launches that are still alive."""
        alive = []
        for launch in self.launches():
            for pid in [launch["pid"], *launch["children"]]:
                with suppress(psutil.Error):
                    process = psutil.Process(pid)
                    # The folder tells ours from a later process with the same pid.
                    if any(str(self.folder) in word for word in process.cmdline()):
                        alive.append(process)
        return alive

    def close(self):
        for process in self.survivors():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def _install(self):
        """Write the program's file, which changes with the version as a real installation does."""
        python = [sys.executable, "-I", "-S", str(Path(__file__).with_name("vllm.py")), str(self.folder)]
        program = Path(self.command[0])
        program.write_text(f'#!/bin/sh\n# {self._script["version"]}\nexec {shlex.join(python)} "$@"\n')
        program.chmod(0o755)
