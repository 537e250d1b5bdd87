"""Whole simulated jobs on traffic that a short, cold or unequal benchmark misjudges."""

import json
from itertools import islice
from pathlib import Path

import pytest
import yaml

from tests.running import invoke
from tuner.config.workload import Level
from tuner.setup.prepare import prepare

CHAT = {
    "shared_prefix_tokens": 512,
    "prompt_tokens": {"min": 30, "max": 400},
    "output_tokens": {"p50": 200, "p95": 1000},
}
OVERLOAD = {
    "rate": 8,
    "shared_prefix_tokens": 512,
    "prompt_tokens": {"min": 200, "max": 1200},
    "output_tokens": 200,
}
FP8 = {"quantization": ["fp8"], "kv-cache-dtype": ["fp8"]}


@pytest.fixture
def tuner(tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.api.runs._write_report", lambda folder: None)

    def call(command, *options, expect=0, **sections):
        server = {"gpu": "L40S", "flags": {"max-model-len": 32768}}
        config = {"model": "Qwen/Qwen3-14B", "server": server, "search": FP8, **sections}
        (path := tmp_path / "tuner.yaml").write_text(yaml.safe_dump(config))
        out = ["--simulate", "--out", tmp_path / "out"] * (command == "run")
        done = invoke(command, path, *out, *options, "--json")
        assert done.returncode == expect, done.stderr
        return json.loads(done.stdout)

    return call


def test_a_queue_that_grows_without_end_meets_no_limit_on_latency(tuner):
    outcome = tuner("run", workload=OVERLOAD, constraints=["ttft.p95 <= 10m"], expect=3)["outcome"]
    assert "the server falls behind at 8 req/s" in outcome["reason"]
    assert 0.02 < outcome["after"][0]["backlog_growth"] < 0.1


@pytest.mark.system
def test_the_gain_over_a_baseline_that_falls_behind_has_no_upper_end(tuner):
    outcome = tuner("run", workload=OVERLOAD | {"rate": 5.5})["outcome"]
    assert (outcome["verdict"], outcome["gain"]["high"]) == ("improved", 1)
    assert "The baseline falls behind at 5.5 req/s" in outcome["reason"]


def test_a_pace_of_tokens_cannot_be_bought_with_an_endless_queue(tuner):
    sections = {"workload": OVERLOAD | {"rate": 2}, "search": {"max-num-seqs": [2]}}
    (trial,) = tuner("run", constraints=["tpot.p95 <= 50ms"], expect=3, **sections)["trials"]
    assert trial["levels"][0]["tpot_ms"]["p95"] < 50
    assert [found["falls_behind"] for found in trial["violations"]] == [True]


@pytest.mark.system
def test_a_winner_that_still_falls_behind_says_so_on_the_first_screen(tuner, tmp_path):
    assert tuner("run", workload=OVERLOAD, confirm={"launches": 0})["verdict"] == "improved"
    said = " ".join(invoke("status", tmp_path / "out").stdout.split())
    assert "With these flags the server falls behind at 8 req/s" in said


def test_capacity_ends_where_the_server_falls_behind_whatever_the_limits(tuner):
    found = tuner("bench", "--simulate", "--find-capacity", workload=OVERLOAD | {"rate": 2})["capacity"]
    assert found["falls_behind"]
    assert 3 < found["highest"] < 5.5


@pytest.mark.system
def test_a_plan_meets_the_constraints_only_at_rates_that_the_server_keeps_up_with(tuner):
    found = tuner("plan", workload=OVERLOAD | {"rate": 2})["capacity"]["baseline"]
    assert found["highest"] * 200 <= 1.05 * found["output_tokens_per_s"]


@pytest.mark.parametrize(
    "load",
    [
        {"concurrency": 10, "turns": 5, "think_time": {"min": "2s", "max": "20s"}},
        {"concurrency": 24, "turns": {"min": 2, "max": 10}, "think_time": "5s"},
    ],
)
@pytest.mark.system
def test_both_sides_of_a_pair_play_the_same_turns_and_each_pair_other_ones(tuner, tmp_path, load):
    status = tuner("run", workload=CHAT | load)
    test = status["confirmations"][0]
    baseline, finalist = (
        [(launch["compared"] or launch["levels"])[0]["mean_prompt_tokens"] for launch in test[side]]
        for side in ("baseline", "finalist")
    )
    assert baseline == finalist
    assert len(set(baseline)) == len(baseline) >= 2
    assert status["outcome"]["gain"]["estimate"] == pytest.approx(0.37, abs=0.03)
    again = invoke("reproduce", tmp_path / "out", "--launches", 1, "--out", tmp_path / "again", "--json")
    assert (again.returncode, json.loads(again.stdout)["change"]) == (0, 0)


@pytest.mark.system
def test_agents_are_judged_once_their_histories_are_cached(tuner):
    status = tuner(
        "run",
        model="Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8",
        server={"gpu": "H100", "flags": {"max-model-len": 131072}},
        search={"max-num-batched-tokens": [512], "kv-cache-dtype": ["fp8"]},
        constraints=["ttft.p95 <= 5s", "itl.p99 <= 100ms"],
        confirm={"launches": 2},
        workload={
            "concurrency": 24,
            "turns": 30,
            "shared_prefix_tokens": 12000,
            "prompt_tokens": {"min": 500, "max": 3000},
            "output_tokens": 200,
            "think_time": {"min": "1s", "max": "10s"},
        },
    )
    assert status["verdict"] == "improved"
    assert status["trials"][0]["levels"][0]["ttft_ms"]["p95"] < 2000


@pytest.mark.parametrize(("timeout", "failing"), [({}, False), ({"timeout": "2m"}, True)])
def test_only_a_timeout_that_the_user_set_fails_a_busy_server(tuner, timeout, failing):
    batch = {"concurrency": 256, "requests": 256, "prompt_tokens": 2000, "output_tokens": 500}
    (level,) = tuner("bench", "--simulate", workload=batch | timeout)["levels"]
    assert bool(level["errors"]) == failing
    assert failing or level["latency_ms"]["p50"] > 240_000


def test_a_lap_that_only_began_too_empty_is_not_played_twice():
    """The trace's last replies are still under way when it comes round, and were not when it began."""
    setup = prepare(Path(__file__).parents[2] / "configs" / "trace-replay.yaml", simulate=True)
    plan = setup.workload.plan(Level("speedup", 2), "test")
    result = setup.predictor().server(setup.config.baseline_flags).play(plan)
    chats = islice(plan.chats, plan.lap)

    assert 1.2 < result.elapsed_s / result.duration_s < 1.6
    assert sorted(record.prompt_tokens for record in result.records) == sorted(
        chat.requests[0].calls[0].prompt_tokens for chat in chats
    )
