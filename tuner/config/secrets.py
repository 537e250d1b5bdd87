"""Secrets are kept by name: a config holds `${NAME}`, and the value lives in the environment alone."""

import os
import re
from collections.abc import Mapping

from tuner.errors import InputError

SECRET_FLAGS = {"api-key": "VLLM_API_KEY", "hf-token": "HF_TOKEN"}
"""Flags that would show a secret in the process list, and the variables that vLLM reads instead."""

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|APIKEY|PASS|PWD|AUTH|HEADERS)$|SECRET|PASSW|CREDENTIAL", re.I)
_URL_PASSWORD = re.compile(r"(?<=://)([^/:@\s]*):[^\s\"']+@")
_SHORTEST_SECRET = 6  # scrubbing "1" or "true" from a log would wreck it


def is_secret(name: str, value: str) -> bool:
    return name != "PWD" and bool(_SECRET_NAME.search(name) or _URL_PASSWORD.search(value))


def referenced_name(value: str) -> str | None:
    """The variable that `${NAME}` stands for, or None where the value is plain text."""
    match = re.fullmatch(r"\$\{([A-Za-z_]\w*)\}", value)
    return match[1] if match else None


def resolve(env: Mapping[str, str]) -> dict[str, str]:
    """`server.env` with each reference filled in from the environment."""
    resolved = {}
    for name, value in env.items():
        source = referenced_name(value)
        if source and source not in os.environ:
            raise InputError(f"server.env needs {source}, which is not set. Run `export {source}=...` first.")
        resolved[name] = os.environ[source] if source else value
    return resolved


def secret_values(env: Mapping[str, str]) -> list[str]:
    """What must not reach a log or a record, longest first: `env`'s references, and inherited secrets."""
    values = {value for name, value in os.environ.items() if is_secret(name, value)}
    values |= {os.environ.get(source, "") for value in env.values() if (source := referenced_name(value))}
    return sorted((value for value in values if len(value) >= _SHORTEST_SECRET), key=len, reverse=True)


def scrub(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return text


def hide_password(text: str) -> str:
    """The text with any password in a URL blanked."""
    return re.sub(r"(password=)[^&\s]+", r"\1***", _URL_PASSWORD.sub(r"\1:***@", text))
