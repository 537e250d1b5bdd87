"""A real PostgreSQL on loopback, installed from Debian's packages if there is none."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.checkers import apt_install
from tests.serving import free_port

PASSWORD = "pg-s3cret-word"


@contextlib.contextmanager
def postgres():
    """Yields a URL that includes PASSWORD."""
    if not _programs():
        apt_install("postgresql")
    programs, port = _programs(), free_port()
    user = "nobody" if os.getuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            subprocess.run([programs / program, "-D", "data", *arguments], cwd=folder, user=user, check=True)

        run(
            "initdb",
            "--username=tuner",
            "--auth=scram-sha-256",
            "--pwfile=password",
            "--encoding=UTF8",
            "--locale=C",
            "--no-sync",
        )
        run("pg_ctl", "start", "--log=log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}")
        try:
            yield f"postgresql://tuner:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "stop", "--mode=immediate")


def _programs():
    return next((path.parent for path in Path("/usr/lib/postgresql").glob("*/bin/initdb")), None)
