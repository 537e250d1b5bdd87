"""The files in docker/. No container engine is used, so the image itself is not built."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests import checkers
from tests.running import invoke

ROOT = Path(__file__).parents[2]
COMPOSE, JOB = ROOT / "docker" / "compose.yaml", ROOT / "docker" / "job.yaml"


def job_pod():
    *_, job = yaml.safe_load_all(JOB.read_text())
    return job["spec"]["template"]["spec"]


@pytest.mark.system
@pytest.mark.timeout(900)
def test_compose_reads_the_file_and_keeps_the_password_out_of_the_url():
    done = checkers.compose_config(COMPOSE, POSTGRES_PASSWORD="p@ss/word")
    assert (done.returncode, done.stderr) == (0, "")
    services = yaml.safe_load(done.stdout)["services"]
    assert services["worker-1"]["environment"]["PGPASSWORD"] == "p@ss/word"
    assert "p@ss" not in services["worker-1"]["environment"]["TUNER_STORAGE"]
    assert not any("ports" in service for service in services.values())
    assert "set POSTGRES_PASSWORD first" in checkers.compose_config(COMPOSE).stderr


@pytest.mark.system
@pytest.mark.timeout(900)
def test_the_kubernetes_schema_accepts_the_job():
    done = checkers.validate_kubernetes(JOB)
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("passed for resource") == 2


@pytest.mark.parametrize("service", ["run", "worker-1"])
def test_compose_passes_only_options_that_the_tuner_has(service):
    command = yaml.safe_load(COMPOSE.read_text())["services"][service]["command"]
    # The parser refuses an unknown option before it prints the help.
    assert invoke(*command, "--help").returncode == 0
    assert invoke(*command, "--no-such-option", "--help").returncode == 2


def test_the_image_copies_only_what_exists_and_is_sent_to_the_builder():
    copies = re.findall(r"^COPY (.+) \S+$", (ROOT / "docker" / "Dockerfile").read_text(), re.M)
    sent = re.findall(r"^!(.+)$", (ROOT / "docker" / "Dockerfile.dockerignore").read_text(), re.M)
    assert " ".join(copies).split() == sent
    assert all((ROOT / name).exists() for name in sent)


def test_the_job_asks_for_nothing_that_openshift_refuses():
    pod = job_pod()
    (container,) = pod["containers"]
    assert not {"runAsUser", "fsGroup", "privileged"} & {
        *pod["securityContext"],
        *container["securityContext"],
    }
    assert container["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
    }
    assert not any("hostPath" in volume for volume in pod["volumes"])
    assert {mount["name"] for mount in container["volumeMounts"]} == {
        volume["name"] for volume in pod["volumes"]
    }


@pytest.mark.system
def test_the_job_starts_a_run_and_its_next_pod_resumes_it(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        "{model: Qwen/Qwen3-14B, server: {launcher: simulated, flags: {max-model-len: 4096}},"
        " search: {max-num-seqs: [8]}, workload: {concurrency: 1, requests: 4}, confirm: {launches: 0}}"
    )
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "CONFIG": str(config), "RUN": str(tmp_path / "night")}
    for _ in range(2):
        done = subprocess.run(job_pod()["containers"][0]["command"], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "Launch command" in done.stdout
