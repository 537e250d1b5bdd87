import pytest

from tests.simulator.launches import make_config, make_predictor
from tuner.records.environment import Environment
from tuner.search.candidates import Candidates
from tuner.vllm.defaults import effective_changes, effective_flags
from tuner.vllm.rules import rejection

SEQS, TOKENS, CHUNKED = "max-num-seqs", "max-num-batched-tokens", "enable-chunked-prefill"


def machine(gpu="L40S", memory_gib=44.4, version="0.35.0"):
    return Environment(vllm_version=version, gpu=gpu, gpu_memory_gib=memory_gib)


@pytest.mark.parametrize(
    ("environment", "flags", "limits"),
    [
        (machine(), {}, (256, 2048)),
        (machine("NVIDIA A100-SXM4-80GB", 79.5), {}, (256, 2048)),
        (machine("H100", 79.2), {}, (1024, 8192)),
        (machine("B200", 178), {}, (1024, 16384)),
        (machine("B200", 178, "0.19.1"), {}, (1024, 8192)),
        (machine(), {"performance-mode": "throughput", SEQS: 8}, (8, 4096)),
        (machine(), {TOKENS: 128}, (128, 128)),
        (machine(version="0.11.0"), {TOKENS: 128}, (256, 128)),
        (machine(), {CHUNKED: False, "max-model-len": 8192}, (256, 8192)),
        (machine(), {CHUNKED: False}, (256, None)),
        (machine(version="0.11.0"), {CHUNKED: False, "max-model-len": 8192}, (256, 2048)),
    ],
)
def test_unset_batch_limits_follow_the_gpu_the_version_and_the_other_flags(environment, flags, limits):
    effective = effective_flags(flags, environment)
    assert (effective[SEQS], effective.get(TOKENS)) == limits


def searched(environment, **space):
    space = {name.replace("_", "-"): values for name, values in space.items()}
    candidates = Candidates(make_config(), space, environment)
    return [tuple(candidate.flags[name] for name in space) for candidate in candidates.all]


def test_a_candidate_that_spells_out_the_defaults_is_the_baseline():
    space = {"max_num_seqs": [64, 256], "max_num_batched_tokens": [2048], "enable_prefix_caching": [True]}
    assert searched(machine(), **space) == [(64, 2048, True)]
    assert len(searched(machine("H100", 79.2), **space)) == 2


def test_a_default_that_may_not_hold_here_is_still_tried():
    assert searched(machine(None, None), max_num_seqs=[256]) == [(256,)]
    assert searched(machine(version="0.19.1"), enable_prefix_caching=[True]) == [(True,)]
    assert searched(machine(), block_size=[64]) == [(64,)]


def test_a_change_is_named_once_and_only_where_it_was_made():
    after = {TOKENS: 128, "kv-cache-dtype": "auto"}  # which lowers the unset max-num-seqs too
    assert effective_changes({CHUNKED: False}, after, machine()) == {TOKENS: 128, CHUNKED: True}


@pytest.mark.parametrize("version", ["0.11.0", "0.35.0"])
@pytest.mark.parametrize(
    "flags",
    [
        {TOKENS: 128},
        {SEQS: 4096},
        {SEQS: 8, "max-num-active-seqs": 16},
        {CHUNKED: False, TOKENS: 2048},
        {"long-prefill-token-threshold": 9000},
        {"speculative-config": {"method": "ngram"}},
    ],
)
def test_the_simulator_refuses_what_the_rules_refuse(flags, version):
    flags = flags | {"max-model-len": 8192}
    failure = make_predictor(make_config(), version=version).memory(flags).failure
    reason = rejection(flags, machine(version=version))
    assert (failure and failure.evidence) == (reason and f"{reason} (simulated)")
