"""The doctor and the telemetry on an idle NVIDIA GPU, against `nvidia-smi` and CUDA. vLLM is scripted."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

from tests.lab import wait_until
from tests.serving import free_port
from tuner.host import gpus, nvml
from tuner.host.telemetry import Recorder
from tuner.vllm.gpu_specs import find_gpu

pytestmark = pytest.mark.card

TENANT = [sys.executable, str(Path(__file__).with_name("tenant.py"))]
GIB = 4
HELD_MIB = pytest.approx(GIB * 1024 + 512, abs=512)  # with a CUDA context


def smi(field):
    gpu = gpus.visible_gpus()[0]
    query = ["nvidia-smi", f"--id={gpu.uuid}", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(query, text=True).strip()


def is_free():
    return float(smi("memory.used")) < 512 and smi("utilization.gpu") == "0"


@contextlib.contextmanager
def tenant(work):
    with subprocess.Popen([*TENANT, str(GIB), work], stdout=subprocess.PIPE) as process:
        try:
            process.total_gib = int(process.stdout.readline()) / 2**30
            if work == "busy":
                wait_until(lambda: int(smi("utilization.gpu")) > 80, 10)
            yield process
        finally:
            process.kill()


def findings(lab):
    found = json.loads(lab.invoke("doctor", lab.path, "--json").stdout)["findings"]
    return {finding["check"]: finding for finding in found}


@pytest.fixture(autouse=True)
def _idle():
    wait_until(is_free, 10, lambda: "these tests need a GPU that nothing else uses")


def test_the_card_is_described_as_the_driver_and_cuda_describe_it():
    gpu = gpus.visible_gpus()[0]
    with tenant("idle") as process:
        assert gpu.memory_gib == pytest.approx(process.total_gib, abs=0.02)

    assert (gpu.name, gpu.compute_capability) == (smi("name"), float(smi("compute_cap")))
    assert nvml.driver().version == smi("driver_version")
    assert gpus.gpu_groups(gpu.uuid, 1) == [[gpu.uuid]]


def test_the_simulators_table_agrees_with_the_card():
    gpu = gpus.visible_gpus()[0]
    if not (listed := find_gpu(gpu.name)):
        pytest.skip(f"gpus.csv does not list the {gpu.name}")

    assert listed.compute_capability == gpu.compute_capability
    assert listed.memory_gib == pytest.approx(gpu.memory_gib, rel=0.01)


def test_the_doctor_tells_a_free_gpu_from_a_held_one_and_a_busy_one(lab):
    free = findings(lab)
    with tenant("idle") as process:
        wait_until(lambda: smi("utilization.gpu") == "0", 10)
        held = findings(lab)["gpu-memory"]
    with tenant("busy"):
        busy = findings(lab)["gpu-memory"]

    assert [free[check]["severity"] for check in ("driver", "gpu", "gpu-memory")] == ["ok"] * 3
    assert smi("name") in free["gpu"]["message"]
    assert (held["severity"], busy["severity"]) == ("warning", "warning")
    assert "no compute" in held["message"]
    assert f"pid {process.pid}," in held["message"] or "host pid" in held["message"]
    assert "% busy" in busy["message"]


def test_the_telemetry_of_our_own_work_agrees_with_nvidia_smi():
    with tenant("busy"), Recorder(None, os.getpid(), interval_s=0.25) as recorder:
        time.sleep(3)
        memory_mib, heat_c, power_w = map(float, smi("memory.used,temperature.gpu,power.draw").split(","))
    seen = recorder.result

    assert seen.gpu_utilization_mean > 0.8
    assert seen.gpu_memory_max_mib == pytest.approx(memory_mib, abs=2) == HELD_MIB
    assert seen.gpu_temperature_max_c == pytest.approx(heat_c, abs=3)
    assert seen.gpu_power_mean_w == pytest.approx(power_w, rel=0.25)
    assert (seen.throttled_share, seen.disturbances) == (0, [])


def test_a_stranger_who_arrives_during_a_benchmark_disturbs_it():
    with tenant("idle") as server:
        if server.pid not in [holder.pid for holder in gpus.visible_gpus()[0].read().holders]:
            pytest.skip("NVML gives the pids of another namespace")
        with Recorder(None, server.pid, interval_s=0.25) as recorder, tenant("busy") as stranger:
            time.sleep(2)

    [sentence] = recorder.result.disturbances
    assert sentence.startswith("the GPU was shared with")
    assert f"pid {stranger.pid}," in sentence


def test_memory_is_awaited_until_its_holder_is_gone():
    with tenant("idle"):
        assert "MiB in use after 0.5 s, held by" in gpus.wait_for_memory(None, 512, 0.5)

    assert gpus.wait_for_memory(None, 512, 10) is None


def on_the_card(lab):
    lab.scripted.script(ttft_ms=30, token_ms=50)
    command = [*TENANT, str(GIB), "busy", *lab.scripted.command]
    return lab.set(server={"command": command}, search={"max-num-seqs": [8]}, workload={"output_tokens": 40})


def test_a_run_records_the_card_and_each_launchs_telemetry(lab):
    on_the_card(lab).run()
    found = json.loads((lab.out / "manifest.json").read_text())["environment"]
    seen = [json.loads(path.read_text())["telemetry"] for path in lab.out.glob("launches/*/launch.json")]

    assert (found["gpu"], found["driver"]) == (smi("name"), smi("driver_version"))
    assert [(one["gpu_memory_max_mib"], one["disturbances"]) for one in seen] == [(HELD_MIB, [])] * 2
    assert all(one["gpu_utilization_mean"] > 0.5 for one in seen)


def test_the_metrics_port_shows_the_card_and_a_killed_tuner_frees_it(lab):
    port = free_port()
    with on_the_card(lab).background("--metrics-port", port):
        wait_until(lab.scripted.requests)
        page = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    [memory] = [line.split()[1] for line in page.splitlines() if line.startswith("tuner_gpu_memory_bytes")]

    assert float(memory) / 2**20 == HELD_MIB
    wait_until(is_free, 30)
