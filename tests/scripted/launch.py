"""One run of the program, from its arguments to its exit."""

import os
import resource
import signal
import socket
import sys
import time
from pathlib import Path

from . import command_line, engine_config
from . import settings as script
from .journal import Journal
from .logs import log, log_engine_start

RECORDED_ENV = ("VLLM_", "CUDA_", "HF_", "DO_NOT_TRACK", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
ENGINE_CORE = "VLLM::EngineCore"


def main(folder, arguments):
    settings, journal = script.read(folder), Journal(folder)
    if arguments[:1] != ["serve"] or any(word.startswith("--help") for word in arguments):
        journal.write("question", argv=arguments)
        _answer_question(arguments, settings)
        return
    journal.begin_launch()
    journal.write(
        "launch",
        argv=arguments,
        pid=os.getpid(),
        started=time.monotonic(),
        cpus=sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None,
        env={
            name: value
            for name, value in os.environ.items()
            if name.upper().startswith(RECORDED_ENV) or name in settings.record_env
        },
    )
    try:
        _launch(folder, arguments[1:], settings, journal)
    except engine_config.RejectedFlagsError as error:
        sys.exit(f"Traceback (most recent call last):\n{error}")
    finally:
        journal.stamp("stopped")


def _answer_question(arguments, settings):
    if arguments in (["--version"], ["-v"]):
        print(settings.version)
    elif arguments[:1] == ["serve"]:
        command_line.parse(arguments[1:], script.minor_version(settings))
    else:
        print(f"vllm: error: unrecognized arguments: {' '.join(arguments)}", file=sys.stderr)
        sys.exit(2)


def _launch(folder, arguments, settings, journal):
    given, parsed = command_line.parse(arguments, script.minor_version(settings))
    flags = engine_config.resolve(parsed, settings)
    journal.write("launch", flags=given, resolved=flags)
    script.apply_rules(settings, flags, journal.launch)
    _handle_signals(settings, journal)
    log(f"vLLM API server version {settings.version}", "APIServer")
    listener = _bind(flags["port"], settings.reuse_port or script.minor_version(settings) < 35)
    engine_config.validate(flags, settings)
    if settings.grandchild:
        journal.write("launch", children=[_start_engine_core(folder, settings.grandchild == "session")])
    _start_up(settings)
    log_engine_start(flags, settings)

    from .api import serve  # asyncio is most of the start-up time, and a failed launch has no use for it

    serve(listener, flags, settings, journal)


def _handle_signals(settings, journal):
    def stop(*_):
        journal.stamp("stopped")
        os._exit(0)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN if settings.ignore_sigterm else stop)


def _bind(port, reuse_port):
    """Take the port now and listen later, as vLLM does."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_535 if hard == resource.RLIM_INFINITY else min(65_535, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    # asyncio turns Nagle's algorithm off only for sockets that name their protocol.
    listener = socket.socket(proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, reuse_port)
    listener.bind(("127.0.0.1", port))
    return listener


def _start_engine_core(folder, own_session):
    import subprocess

    program = folder / ENGINE_CORE
    if not program.exists():
        program.symlink_to(Path(sys.executable).resolve())
    # Renaming a process, as vLLM does, also wipes the environment that others can read from it.
    env = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
    return subprocess.Popen(
        [program, "-I", "-S", "-c", "import time; time.sleep(300)"],
        env=env,
        start_new_session=own_session,
        preexec_fn=lambda: [
            signal.signal(number, signal.SIG_IGN) for number in (signal.SIGTERM, signal.SIGINT)
        ],
    ).pid


def _start_up(settings):
    for name in settings.print_env:
        log(f"{name}={os.environ.get(name)}")
    if settings.log:
        print(settings.log, flush=True)
    for stream in (sys.stdout.buffer, sys.stderr.buffer):
        stream.write((b"\xff\xfe\x80 " * 255 + b"end\n") * int(settings.flood_mb * 1024))
        stream.flush()
    time.sleep(settings.startup_s)
    if settings.exit_log is not None:
        print(settings.exit_log, file=sys.stderr, flush=True)
        sys.exit(settings.exit_code)
    while settings.never_ready:
        time.sleep(60)
