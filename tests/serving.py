"""Runs a `vllm serve` command, scripted or real, for the length of a `with` block."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress


@contextmanager
def serving(command, log, env, timeout_s):
    """Yield the base URL once the server accepts connections. A free port is chosen unless one is given."""
    command = [*map(str, command), "--host", "127.0.0.1"]
    if "--port" not in command:
        command += ["--port", str(free_port())]
    port = int(command[command.index("--port") + 1])
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=os.environ | (env or {}), start_new_session=True
        )
    try:
        deadline = time.monotonic() + timeout_s
        while not _accepts(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start:\n{log.read_text(errors='replace')[-4000:]}")
            time.sleep(0.01)
        yield f"{'https' if '--ssl-certfile' in command else 'http'}://127.0.0.1:{port}"
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout=5)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
