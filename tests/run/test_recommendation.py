"""A true winner must also be a good thing to deploy."""

import json
import math

import pytest

from tests.run.virtual import Speed, VirtualLab
from tuner.config.flags import changes
from tuner.store.access import read_experiment


@pytest.fixture
def server(lab, monkeypatch):
    lab.set(confirm={"launches": None})
    return VirtualLab(lab, monkeypatch)


def times(**factors):
    """The latency is the product of the factors whose flag has that value."""

    def speed(flags, launch):
        latency_s = 1
        for name, by_value in factors.items():
            latency_s *= by_value.get(flags.get(name.replace("_", "-")), 1)
        return Speed(latency_s)

    return speed


def exported(lab, *options):
    return json.loads(lab.invoke("export", lab.out, "--format", "json", *options).stdout)


@pytest.mark.parametrize(("factor", "kept"), [(0.983, {}), (0.9, {"max-num-batched-tokens": 512})])
def test_a_change_is_undone_unless_it_earns_its_keep_and_what_is_confirmed_is_exported(
    lab, server, factor, kept
):
    server.script(times(max_num_seqs={1: 4}, max_num_batched_tokens={512: factor}))
    lab.set(search={"max-num-seqs": [16], "max-num-batched-tokens": [512]}).run()
    status, expected = lab.status(), {"max-num-seqs": 16, **kept}
    assert status["winner"]["flags"] == exported(lab)["flags"] == expected
    assert [launch["flags"] for launch in status["confirmations"][0]["finalist"]] == [expected] * 2
    assert status["outcome"]["undone"] == ([] if kept else ["max-num-batched-tokens"])


def test_a_change_that_only_keeps_a_limit_stays(lab, server):
    def speed(flags, launch):
        return Speed(4 if flags["max-num-seqs"] == 1 else 1, failures=2 * ("block-size" not in flags))

    server.script(speed)
    lab.set(search={"max-num-seqs": [16], "block-size": [32]}).run()
    assert lab.status()["winner"]["flags"] == {"max-num-seqs": 16, "block-size": 32}


@pytest.mark.parametrize("fault", [{"failures": 3}, {"backlog_growth": 0.03}])
def test_undone_changes_come_back_if_the_plainer_flags_break_a_limit_in_confirmation(lab, server, fault):
    def speed(flags, launch):
        late = launch > 4 and flags == {"max-num-seqs": 16}
        return Speed(4 if flags["max-num-seqs"] == 1 else 1, **fault if late else {})

    server.script(speed)
    lab.set(search={"max-num-seqs": [16], "block-size": [32]}, constraints=["latency.p95 <= 9s"]).run()
    assert [test["flags"].get("block-size") for test in lab.status()["confirmations"]] == [None, 32]
    assert lab.status()["winner"] == {
        "flags": {"max-num-seqs": 16, "block-size": 32},
        "trial": 0,
        "confirmed": True,
    }


@pytest.mark.parametrize(("sizes", "chosen"), [([4, 8, 64], 64), ([4, 64, 256], None)])
def test_a_tie_goes_to_vllms_default_or_else_to_room_above_the_peak(lab, server, sizes, chosen):
    server.script(times(max_num_seqs={1: 4, 4: 0.985}))
    lab.set(search={"max-num-seqs": sizes}).run()
    assert lab.status()["winner"]["flags"].get("max-num-seqs") == chosen


@pytest.mark.parametrize("before", [None, False])
def test_a_tie_goes_to_chunked_prefill(lab, server, before):
    flags = {"max-model-len": 2048, "max-num-batched-tokens": 2048}
    server.script(
        times(max_num_seqs={1: 4}, enable_chunked_prefill={False: 0.99 if before is None else 1.02})
    )
    lab.set(server={"flags": flags}, baseline={"max-num-seqs": 1, "enable-chunked-prefill": before})
    lab.set(search={"max-num-seqs": [16], "enable-chunked-prefill": [False, True]}).run()
    assert lab.status()["winner"]["flags"].get("enable-chunked-prefill", True)


def test_a_winner_at_another_precision_comes_with_an_alternative_that_can_be_confirmed(lab, server):
    server.script(times(max_num_seqs={1: 2}, quantization={"fp8": 0.5}))
    lab.set(search={"max-num-seqs": [16], "quantization": [None, "fp8"]}).run()
    offered = exported(lab, "--same-precision")
    assert (offered["flags"], offered["confirmed"]) == ({"max-num-seqs": 16}, False)
    lab.resume("--confirm", 2)
    assert server.launched("quantization")[-6:] == [None, None, "fp8", "fp8", None, None]
    offered = exported(lab, "--same-precision")
    assert (offered["flags"], offered["confirmed"]) == ({"max-num-seqs": 16}, True)
    assert lab.status()["outcome"]["same_precision"]["gain"]["estimate"] == pytest.approx(0.5)


def test_an_alternative_that_its_pairs_cannot_prove_stays_unconfirmed(lab, server):
    server.script(times(max_num_seqs={1: 1.04}, quantization={"fp8": 0.5}))
    lab.set(search={"max-num-seqs": [16], "quantization": [None, "fp8"]}, confirm={"launches": 2}).run()
    offered = exported(lab, "--same-precision")
    assert (offered["flags"], offered["confirmed"]) == ({"max-num-seqs": 16}, False)


def test_where_only_the_precision_gains_the_alternative_is_the_baseline(lab, server):
    server.script(times(quantization={"fp8": 0.5}))
    lab.set(search={"max-num-seqs": [16], "quantization": [None, "fp8"]}).run()
    outcome = lab.status()["outcome"]
    assert outcome["winner"] == {"max-num-seqs": 1, "quantization": "fp8"}
    assert (outcome["same_precision"]["verdict"], outcome["same_precision"]["winner"]) == (
        "keep-baseline",
        {"max-num-seqs": 1},
    )


def test_the_only_changed_flag_earned_the_measured_gain(lab, server):
    server.script(times(max_num_batched_tokens={512: 0.4}))
    lab.set(search={"max-num-batched-tokens": [512], "enable-prefix-caching": [True]}).run()
    effects = lab.status()["outcome"]["effects"]
    assert [(own["flag"], own["source"], own["gain"]) for own in effects] == [
        ("max-num-batched-tokens", "measured", pytest.approx(0.6))
    ]


def test_a_simulator_that_cannot_account_for_the_gain_estimates_no_flags_share(lab, server):
    server.script(times(max_num_batched_tokens={512: 0.4}))
    lab.set(
        baseline={}, search={"max-num-batched-tokens": [512], "block-size": [32]}, confirm={"launches": 0}
    )
    lab.run()
    assert [own["gain"] for own in lab.status()["outcome"]["effects"]] == [None, None]


def test_a_change_that_the_simulator_overrates_is_measured_by_itself(lab, server):
    """It expects 26% of the weights and 11% more of the cache, and is near enough on the two together."""
    server.script(lambda flags, launch: Speed(16 * (0.72 if "quantization" in flags else 1)))
    long = {"concurrency": 16, "requests": 16, "warmup": True, "prompt_tokens": 3000, "output_tokens": 200}
    lab.set(baseline={}, search={"quantization": ["fp8"], "kv-cache-dtype": ["fp8"]}, workload=long)
    lab.set(server={"flags": {"max-model-len": 8192}}).run()
    assert lab.status()["outcome"]["undone"] == ["kv-cache-dtype"]


@pytest.mark.parametrize("idle", ["quantization", "kv-cache-dtype"])
def test_a_change_is_measured_by_itself_even_where_the_whole_gain_is_as_predicted(lab, server, idle):
    """The other one earns what the simulator expects of both."""
    server.script(lambda flags, launch: Speed(16 * (0.62 if flags.keys() & both - {idle} else 1)))
    both = {"quantization", "kv-cache-dtype"}
    long = {
        "concurrency": [2, 16],
        "requests": 16,
        "warmup": True,
        "prompt_tokens": 3000,
        "output_tokens": 200,
    }
    lab.set(baseline={}, search={name: ["fp8"] for name in both}, workload=long)
    lab.set(server={"flags": {"max-model-len": 8192}}).run()
    assert lab.status()["outcome"]["undone"] == [idle]


def test_a_large_change_is_shown_at_the_peak_alone_and_the_search_starts_plain(lab):
    workload = {"concurrency": [1, 8], "requests": None, "warmup": True, "shared_prefix_tokens": 1500}
    lab.set(model="Qwen/Qwen3-14B", server={"launcher": "simulated", "flags": {"max-model-len": 8192}})
    lab.set(baseline={"max-num-seqs": 2, "enable-prefix-caching": False}, sampler="guided")
    lab.set(search={"max-num-seqs": [8, 256], "enable-prefix-caching": [True]}, confirm={"launches": None})
    lab.set(workload=workload | {"prompt_tokens": 200, "output_tokens": 100}).run()
    experiment = read_experiment(str(lab.out))

    assert experiment.trials[0].flags["max-num-seqs"] == 256
    alone = [(changes(experiment.outcome.winner, at.flags), len(at.levels)) for at in experiment.explanations]
    assert alone == [({"max-num-seqs": 2}, 1), ({"enable-prefix-caching": False}, 1)]


def test_beside_a_lever_that_nothing_predicts_scheduling_is_undone_in_one_launch(lab, server):
    server.script(lambda flags, launch: Speed(1 if "env.FAST" in flags else 2))
    idle = {"max-num-seqs": [16], "max-num-batched-tokens": [512], "enable-prefix-caching": [False]}
    lab.set(baseline={}, search=idle | {"env.FAST": ["1"]}).run()
    assert server.launches[2].flags == lab.status()["winner"]["flags"] == {"env.FAST": "1"}


def test_capacity_is_the_most_users_within_the_limits_and_is_confirmed(lab, server):
    server.script(lambda flags, launch: Speed(0, per_user_s=0.1 if flags["max-num-seqs"] == 1 else 0.01))
    lab.set(search={"max-num-seqs": [16]}, objective=["capacity"], constraints=["latency.p95 <= 1.25s"]).run()
    status = lab.status()
    found = status["outcome"]["capacity"]
    assert (status["verdict"], status["winner"]["confirmed"], found["before"]) == ("improved", True, 12)
    assert status["conclusive"]
    assert 125 / 1.05 <= found["after"] <= 125
    assert "Reproduced" in lab.invoke("reproduce", lab.out, "--out", lab.out.with_name("again")).stdout
    server.script(lambda flags, launch: Speed(0, per_user_s=0.02))
    lab.invoke("reproduce", lab.out, "--out", lab.out.with_name("slower"), expect=4)


def test_capacities_one_user_apart_need_more_than_two_pairs(lab, server):
    server.script(lambda flags, launch: Speed(0, per_user_s=0.42 if flags["max-num-seqs"] == 1 else 0.41))
    lab.set(search={"max-num-seqs": [16]}, objective=["capacity"], constraints=["latency.p95 <= 1.25s"])
    lab.set(confirm={"launches": 2}).run()
    status = lab.status()
    assert (status["verdict"], status["conclusive"]) == ("keep-baseline", False)
    assert status["outcome"]["capacity"] == {"before": 2, "after": 3}


def test_with_no_load_within_the_limits_there_is_no_capacity(lab, server):
    lab.set(objective=["capacity"], constraints=["latency.p95 <= 10ms"]).run(expect=3)
    assert lab.status()["outcome"]["capacity"] == {"before": None, "after": None}


@pytest.mark.parametrize(
    ("objective", "constraints", "said"),
    [
        (["capacity"], [], "needs a constraint"),
        (["capacity", "throughput"], ["ttft.p95 <= 1s"], "stands alone"),
        (["capacity@4"], ["ttft.p95 <= 1s"], "stands alone"),
        (["capacity"], ["ttft.p95@4 <= 1s"], "every load"),
        (["throughput"], ["capacity >= 8"], "is an objective"),
    ],
)
def test_a_capacity_that_has_no_meaning_is_refused(lab, objective, constraints, said):
    assert said in lab.set(objective=objective, constraints=constraints).run(expect=2).stderr


def test_in_the_simulator_a_budget_that_earns_little_is_given_up_and_heavier_loads_are_predicted(lab):
    flags = {"max-model-len": 8192, "quantization": None, "kv-cache-dtype": "auto"}
    workload = {"concurrency": [4, 8], "requests": 32, "warmup": True, "output_tokens": 100}
    lab.set(model="Qwen/Qwen3-14B", server={"launcher": "simulated", "gpu": "H100", "flags": flags})
    lab.set(baseline={"max-num-seqs": 2}, search={"max-num-seqs": [8, 256], "max-num-batched-tokens": [512]})
    lab.set(
        workload=workload | {"prompt_tokens": {"min": 200, "max": 1000}}, confirm={"launches": None}
    ).run()
    outcome = lab.status()["outcome"]
    assert "max-num-batched-tokens" not in outcome["winner"]
    assert outcome["winner"].get("max-num-seqs") != 8
    loads = [(own["factor"], own["source"], own["after"]["concurrency"]) for own in outcome["headroom"]]
    assert loads == [(2, "simulated", 16), (4, "simulated", 32)]


def test_small_losses_do_not_add_up_to_the_whole_gain(lab, server):
    searched = {
        "max-num-seqs": [16],
        "block-size": [32],
        "watermark": [0.01],
        "max-num-batched-tokens": [4096],
    }
    by = dict(zip(searched, (0.952, 0.955, 0.955, 0.955), strict=True))
    server.script(lambda flags, launch: Speed(math.prod(by[n] for n in by if [flags.get(n)] == searched[n])))
    lab.set(search=searched, confirm={"min_gain": 0.05}).run()
    outcome = lab.status()["outcome"]
    assert (outcome["verdict"], outcome["undone"]) == ("improved", ["max-num-seqs"])


def test_the_unconfirmed_alternative_gives_up_needless_changes_too(lab, server):
    server.script(times(max_num_seqs={1: 2}, quantization={"fp8": 0.5}))
    lab.set(search={"max-num-seqs": [16], "block-size": [32], "quantization": [None, "fp8"]}).run()
    assert exported(lab, "--same-precision")["flags"] == {"max-num-seqs": 16}
