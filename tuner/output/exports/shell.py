"""The `command` and `warm-up` exports, for any POSIX shell."""

import shlex

from tuner.config.secrets import referenced_name
from tuner.errors import InputError
from tuner.output.exports import warmup
from tuner.output.exports.deployment import PORT, Deployment

_URL = "URL"  # stands in for the one word that the shell must expand


def assignments(deployment: Deployment) -> list[str]:
    """`NAME=value` words. A secret is read from the environment, and stops the shell where it is unset."""
    return [
        f'{name}="${{{source}:?}}"' if (source := referenced_name(value)) else f"{name}={shlex.quote(value)}"
        for name, value in deployment.variables.items()
    ]


def launch_command(deployment: Deployment) -> str:
    return " ".join([*assignments(deployment), shlex.join(deployment.argv)])


def command(deployment: Deployment) -> str:
    """Comments and one plain command; or, with a prefix to warm, a script that ends in that command."""
    if not deployment.warmup:
        return f"{deployment.comments()}{launch_command(deployment)}\n"
    usage = f"Run it as a script: PORT={PORT} sh FILE [more flags]. It reports when the prefix cache is warm."
    return "".join(
        [
            "#!/bin/sh\n",
            deployment.comments(usage, *warmup.notice(deployment)),
            *([f"export {' '.join(assignments(deployment))}\n"] if deployment.variables else []),
            f'PORT="${{PORT:-{PORT}}}"\n',
            f"SERVER_PID=$$ {_warm(deployment, 'http://127.0.0.1:$PORT')} &\n",
            f'exec {shlex.join(deployment.argv)} --port "$PORT" "$@"\n',
        ]
    )


def warm_up(deployment: Deployment) -> str:
    """The warm-up step alone, for a server that was started some other way."""
    if not deployment.warmup:
        raise InputError(
            "there is nothing to warm: these flags turn prefix caching off, or the workload has no "
            "shared prefix of real text."
        )
    usage = "Warms the prefix cache of a server: sh FILE [URL]. It reads any key from VLLM_API_KEY."
    step = _warm(deployment, f"${{1:-http://127.0.0.1:{PORT}}}")
    return f"#!/bin/sh\n{deployment.comments(usage, *warmup.notice(deployment))}exec {step}\n"


def _warm(deployment: Deployment, url: str) -> str:
    words = warmup.command(deployment, _URL, deployment.startup_timeout_s)
    return " ".join(f'"{url}"' if word is _URL else shlex.quote(word) for word in words)
