"""The doctor's findings on the driver and the GPUs."""

import os

import pynvml
import pytest

from tuner.config.model import Config
from tuner.doctor.gpu_checks import check_gpus


def complaints(ids=None, version="0.35.0", **config):
    findings = [
        one for one in check_gpus(Config(model="any", **config), ids, version) if one.severity != "ok"
    ]
    assert all(finding.fix for finding in findings)
    return findings


def test_an_idle_l40s_gives_no_complaint(driver):
    assert complaints(search={"kv-cache-dtype": ["auto", "fp8"]}) == []


@pytest.mark.parametrize(
    ("error", "severity", "words"),
    [
        ("LIBRARY_NOT_FOUND", "note", "No GPU"),
        ("DRIVER_NOT_LOADED", "note", "No GPU"),
        ("LIB_RM_VERSION_MISMATCH", "error", "version mismatch"),
        ("NO_PERMISSION", "warning", "may not use"),
        ("UNKNOWN", "warning", "Unknown Error"),
    ],
)
def test_each_way_that_nvml_fails_to_start_has_its_finding(driver, error, severity, words):
    driver.script(errors={"nvmlInitWithFlags": error})
    (finding,) = complaints()

    assert finding.severity == severity
    assert words in finding.message


@pytest.mark.parametrize(
    ("gpu", "severity", "words"),
    [
        ({"used_mib": 40_000, "processes": [{"pid": os.getpid(), "memory_mib": 39_000}]}, "warning", "(pid "),
        ({"used_mib": 40_000}, "warning", "not visible from here and no compute"),
        ({"used_mib": 500, "utilization": 80}, "warning", "80% busy"),
        ({"temperature_c": 88}, "warning", "is hot before any benchmark, at 88 C"),
        ({"reasons": 0x80}, "warning", "power brake"),
        ({"errors": {"*": "GPU_IS_LOST"}}, "error", "GPU is lost"),
        ({"errors": {"*": "INSUFFICIENT_POWER"}}, "error", "Insufficient External Power"),
    ],
)
def test_a_sick_gpu_is_reported_only_if_the_run_would_use_it(driver, gpu, severity, words):
    driver.script([{}, gpu])
    (finding,) = complaints(["0", "1"])

    assert finding.severity == severity
    assert finding.message.startswith("GPU 1 ")
    assert words in finding.message
    assert complaints() == []


def test_a_driver_too_old_for_this_vllm_is_a_warning(driver):
    driver.script(version="550.54.15", cuda=12_040)
    (finding,) = complaints()

    assert "up to 12.4" in finding.message
    assert "needs CUDA 13" in finding.message
    assert complaints(version="0.11.0") == []


def test_missing_fp8_matters_only_where_the_config_asks_for_it(driver):
    driver.script([{"name": "NVIDIA A100", "capability": "8.0"}])

    assert [finding.severity for finding in complaints()] == ["note"]
    assert [finding.severity for finding in complaints(search={"quantization": ["none", "fp8"]})] == [
        "warning"
    ]


def test_too_few_gpus_is_an_error_only_if_no_launch_could_start(driver):
    assert [one.severity for one in complaints(search={"tensor-parallel-size": [1, 2]})] == ["warning"]
    assert [one.severity for one in complaints(server={"flags": {"tensor-parallel-size": 2}})] == ["error"]


@pytest.mark.parametrize(("visible", "words"), [("", "hides every GPU"), ("MIG-1234", "MIG slice")])
def test_gpus_that_cannot_be_watched_are_explained(driver, monkeypatch, visible, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    assert [words in finding.message for finding in complaints()] == [True]


def test_mixed_models_need_a_stated_order(driver):
    driver.script([{"name": "Tesla T4", "capability": "7.5"}, {}])

    assert [finding.check for finding in complaints()] == ["gpu-order"]


@pytest.mark.parametrize(
    ("version", "too_old"), [("0.19.1", False), ("0.20.0", True), ("0.30.0+cu129", False)]
)
def test_cuda_13_is_needed_from_vllm_0_20(driver, version, too_old):
    driver.script(version="570.86.15", cuda=12_080)
    assert ["needs CUDA 13" in one.message for one in complaints(version=version)] == [True] * too_old


def test_the_old_pynvml_package_gives_the_same_findings(driver, monkeypatch):
    driver.script(gpus=[{"reasons": 0x80}])
    usual, name = check_gpus(Config(model="any"), None, "0.35.0"), pynvml.nvmlDeviceGetName
    for lacking in ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlMemory_v2"):
        monkeypatch.delattr(pynvml, lacking, raising=False)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda handle: name(handle).encode())
    found = check_gpus(Config(model="any"), None, "0.35.0")
    assert [(one.check, one.severity) for one in found] == [(one.check, one.severity) for one in usual]
    assert "GPU 0: NVIDIA L40S," in found[1].message
