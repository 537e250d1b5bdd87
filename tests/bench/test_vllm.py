"""The client against real vLLM, with its real tokenizer, and beside vLLM's own benchmark."""

import json
import subprocess

import pytest

from tests.bench.playing import play_levels

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

USERS, REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 16, 48, 256, 64


def vllm_bench_serve(rig, url, target):
    options = {
        "backend": "openai-chat",
        "endpoint": "/v1/chat/completions",
        "base-url": url,
        "model": rig.model,
        "dataset-name": "random",
        "random-input-len": PROMPT_TOKENS,
        "random-output-len": OUTPUT_TOKENS,
        "num-prompts": REQUESTS,
        "max-concurrency": USERS,
        "result-filename": target,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    run = subprocess.run(
        [*rig.command, "bench", "serve", *flags, "--save-result"], capture_output=True, check=False
    )
    assert run.returncode == 0, run.stderr.decode(errors="replace")[-3000:]
    return json.loads(target.read_text())


def test_lengths_are_exact_and_figures_agree_with_vllm_bench_serve(sleeper_rig, tmp_path):
    shape = {"model": sleeper_rig.model, "concurrency": USERS, "prompt_tokens": PROMPT_TOKENS}
    # With slow steps and quick prefill, neither a busy machine nor the luck of which prompts are batched
    # together moves a figure by as much as the tolerance.
    with sleeper_rig.serve(env={"SLEEPER_STEP_MS": "40", "SLEEPER_TOKEN_MS": "0.01"}) as url:
        [prefixed] = play_levels(url, "prefix", **shape, requests=32, shared_prefix_tokens=768, warmup=True)
        [chat] = play_levels(url, "chat", **shape | {"concurrency": 1}, requests=3, turns=3)
        theirs = vllm_bench_serve(sleeper_rig, url, tmp_path / "theirs.json")
        [ours] = play_levels(url, **shape, requests=REQUESTS, output_tokens=OUTPUT_TOKENS)
    assert prefixed.mean_prompt_tokens == 768 + PROMPT_TOKENS
    assert prefixed.engine.prefix_cache_hit_rate == pytest.approx(0.75, abs=0.05)
    assert chat.mean_prompt_tokens == 2 * PROMPT_TOKENS + 4
    assert (ours.succeeded, theirs["completed"], ours.mean_prompt_tokens) == (
        REQUESTS,
        REQUESTS,
        PROMPT_TOKENS,
    )
    print(f"tokens/s {ours.output_tokens_per_s:.1f} against {theirs['output_throughput']:.1f}")
    print(f"median TPOT {ours.tpot_ms['p50']:.2f} against {theirs['median_tpot_ms']:.2f} ms")
    assert ours.output_tokens_per_s == pytest.approx(theirs["output_throughput"], rel=0.03)
    assert ours.tpot_ms["p50"] == pytest.approx(theirs["median_tpot_ms"], rel=0.03)
