"""Runs the `tuner` command as a user would."""

import contextlib
import io
import os
import subprocess
import sys
from unittest import mock

COMMAND = [sys.executable, "-m", "tuner"]


def tuner(*args, cwd=None, env=None):
    """In a process of its own. `env` is added to the inherited environment."""
    return subprocess.run(
        [*COMMAND, *map(str, args)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        check=False,
    )


def invoke(*args):
    """In this process, which saves the imports."""
    from tuner.cli.app import main

    stdout, stderr, status = io.StringIO(), io.StringIO(), 0
    with mock.patch.dict(os.environ), contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            main([str(arg) for arg in args])
        except SystemExit as stop:
            status = stop.code or 0
    return subprocess.CompletedProcess(args, status, stdout.getvalue(), stderr.getvalue())
