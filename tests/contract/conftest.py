"""Runs each contract test on the scripted program and on official vLLM with the sleeping worker."""

import subprocess
from types import SimpleNamespace

import httpx
import pytest

from tests.scripted.control import Scripted

REAL = pytest.param(
    "real", marks=[pytest.mark.vllm, pytest.mark.timeout(900), pytest.mark.xdist_group("contract")]
)


@pytest.fixture(scope="module", params=["scripted", REAL])
def program(request, tmp_path_factory):
    if request.param == "real":
        return request.getfixturevalue("sleeper_rig")
    scripted = Scripted(tmp_path_factory.mktemp("scripted"))
    scripted.script(token_ms=10, model_max_len=40_960)
    return scripted


@pytest.fixture(scope="module")
def server(program):
    """One launch for the whole module."""
    flags = ["--served-model-name", "alias", "--max-model-len", "512", "--max-num-seqs", "2"]
    with (
        program.serve(*flags, "--scheduling-policy", "priority", env={"VLLM_API_KEY": "key"}) as url,
        httpx.Client(
            base_url=url, headers={"authorization": "Bearer key"}, timeout=60, trust_env=False
        ) as http,
    ):
        yield SimpleNamespace(http=http, log=program.log, model=program.model)


@pytest.fixture(scope="module")
def resolve(program):
    """Maps argument lists to the settings that each would run with, or to `{"error": text}`."""
    if not isinstance(program, Scripted):
        return lambda cases: program.resolve([["serve", program.model, *case] for case in cases])

    def launch(case):
        command = [*program.command, "serve", program.model, *case, "--port", "0"]
        run = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
        return {"error": run.stderr} if run.returncode else program.launches()[-1]["resolved"]

    program.script(exit_log="", exit_code=0)
    return lambda cases: [launch(case) for case in cases]
