"""The gate against real inference."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tuner.config.model import Config
from tuner.search.quality import judge_quality, read_quality
from tuner.server.seam import Endpoint

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]
CONFIG = Config(model="any")
CONTEXT_TOKENS = 256


def read(rig, *flags):
    with rig.serve("--served-model-name", "model", *flags) as url:
        return read_quality(Endpoint(url, "model"), CONFIG, CONTEXT_TOKENS, rig.flags["max-model-len"])


def damaged_copy(model, folder):
    """Keeps one mantissa bit of each bfloat16 weight in the MLPs, as a botched quantisation might."""
    shutil.copytree(model, folder)
    weights = folder / "model.safetensors"
    weights.chmod(0o644)
    with weights.open("rb") as stream:
        header_bytes = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(header_bytes))
    values = np.memmap(weights, dtype="<u2", mode="r+", offset=8 + header_bytes)
    for name, tensor in header.items():
        if ".mlp." in name:
            assert tensor["dtype"] == "BF16"
            start, end = tensor["data_offsets"]
            values[start // 2 : end // 2] &= 0xFFC0
    values.flush()
    return str(folder)


def test_another_precision_passes_and_damaged_weights_fail(cpu_rig, tmp_path, monkeypatch):
    baseline = read(cpu_rig)
    assert baseline.problem is None
    assert len(baseline.answers) == 60
    assert baseline.retrieval > 0.1
    assert 1 < baseline.perplexity < 100

    rounded = judge_quality(baseline, read(cpu_rig, "--dtype", "bfloat16"), CONFIG)
    print(rounded)
    assert rounded.state == "passed", rounded.reason
    assert rounded.candidate.perplexity != baseline.perplexity

    monkeypatch.setattr(cpu_rig, "model", damaged_copy(Path(cpu_rig.model), tmp_path / "damaged"))
    damaged = judge_quality(baseline, read(cpu_rig), CONFIG)
    print(damaged)
    assert damaged.state == "failed", damaged.reason
    assert "perplexity" in damaged.reason
