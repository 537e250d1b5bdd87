"""A gain is recommended only if each change earns it, and nothing else is harmed."""

import json
import re
import shlex

import pytest

from tests.run.virtual import Speed, VirtualLab


@pytest.fixture
def server(lab, monkeypatch):
    lab.set(confirm={"launches": None}, baseline={"max-num-seqs": 8})
    return VirtualLab(lab, monkeypatch)


def by_seqs(speeds):
    return lambda flags, launch: speeds.get(flags["max-num-seqs"], Speed(2))


def test_a_change_that_earns_its_keep_in_one_screen_alone_is_undone(lab, server):
    def speed(flags, launch):
        unlucky = flags == {"max-num-seqs": 16} and launch == 4
        return Speed(4 if flags["max-num-seqs"] == 8 else 1.08 if unlucky else 1)

    server.script(speed)
    lab.set(search={"max-num-seqs": [16], "block-size": [32]}).run()
    assert server.launches[3].flags == {"max-num-seqs": 16}
    assert lab.status()["winner"]["flags"] == {"max-num-seqs": 16}


@pytest.mark.parametrize(("per_user_s", "kept"), [(0, {"max-num-seqs": 4}), (2, {"max-num-seqs": 8})])
def test_room_is_taken_away_only_if_twice_the_peak_load_does_not_miss_it(lab, server, per_user_s, kept):
    peak = 2

    def speed(flags, launch):
        slope = per_user_s * (flags["max-num-seqs"] == 4)
        latency_s = (1 if flags["max-num-seqs"] == 4 else 1.5) * (1 if "block-size" in flags else 2)
        return Speed(latency_s - slope * peak, per_user_s=slope)

    server.script(speed)
    lab.set(workload={"concurrency": [peak]}, search={"max-num-seqs": [4], "block-size": [32]}).run()
    assert lab.status()["winner"]["flags"] == {"block-size": 32, **kept}
    strained = [at.flags["max-num-seqs"] for at in server.launches if at.played[0].users == 2 * peak]
    assert strained == [4, 8]


@pytest.mark.parametrize(("per_user_s", "verdict"), [(0, "improved"), (2, "keep-baseline")])
def test_a_drafter_must_also_bear_twice_the_peak_load(lab, server, per_user_s, verdict):
    drafting = Speed(1 - 2 * per_user_s, per_user_s=per_user_s)
    server.script(lambda flags, launch: drafting if "speculative-config" in flags else Speed(2))
    head = {"method": "eagle3", "model": "org/head", "num_speculative_tokens": 3}
    lab.set(
        server={"acceptance": "50%"}, workload={"concurrency": [2]}, search={"speculative-config": [head]}
    )
    lab.run()
    assert lab.status()["verdict"] == verdict


def test_a_lone_change_that_fails_under_strain_leaves_the_baseline(lab, server):
    server.script(by_seqs({4: Speed(-3, per_user_s=2)}))
    lab.set(workload={"concurrency": [2]}, search={"max-num-seqs": [4]}).run()
    status = lab.status()
    assert (status["verdict"], status["confirmations"]) == ("keep-baseline", [])
    assert "twice the peak load" in status["outcome"]["reason"]


def test_flags_that_lost_under_one_trial_are_not_confirmed_again_under_another(lab, server):
    def speed(flags, launch):
        if "block-size" not in flags:
            return Speed(2)
        return Speed(1.6 - 0.01 * (flags["max-num-seqs"] == 16), failures=3 * (launch > 5))

    server.script(speed)
    lab.set(search={"max-num-seqs": [16, 8], "block-size": [32]}).run()
    status = lab.status()
    tested = [json.dumps(test["flags"]) for test in status["confirmations"]]
    assert (status["verdict"], len(tested)) == ("keep-baseline", len(set(tested)))


def test_a_gain_that_harms_more_is_a_trade_off_and_its_line_accepts_it(lab, server):
    server.script(by_seqs({16: Speed(1.6, ttft_share=0.4)}))
    said = " ".join(lab.set(search={"max-num-seqs": [16]}).run().stdout.split())
    status = lab.status()
    assert (status["verdict"], status["conclusive"]) == ("keep-baseline", True)
    (offer,) = status["outcome"]["offers"]
    assert (offer["flags"], offer["confirmed"]) == ({"max-num-seqs": 16}, True)
    assert (offer["harms"][0]["before"], offer["harms"][0]["after"]) == pytest.approx((200, 640))
    options = shlex.split(re.search(r"`tuner decide DIR (.*?)`", said)[1])
    decided = json.loads(lab.invoke("decide", lab.out, *options, "--json").stdout)
    assert decided["winner"] == {"flags": {"max-num-seqs": 16}, "trial": 0, "confirmed": True}


def test_the_best_harmless_flags_win_and_the_harmful_ones_are_offered_beside_them(lab, server):
    harmful = Speed(1, ttft_share=0.8)
    server.script(by_seqs({16: harmful, 32: harmful, 64: Speed(1.4)}))
    lab.set(search={"max-num-seqs": [16, 32, 64]}, baseline={"max-num-seqs": 8}).run()
    status = lab.status()
    assert status["winner"]["flags"] == {"max-num-seqs": 64}
    assert [offer["trial"] for offer in status["outcome"]["offers"]] == [0]
    assert 32 not in [test["flags"]["max-num-seqs"] for test in status["confirmations"]]


@pytest.mark.parametrize(
    ("speed", "settings"),
    [
        (Speed(1, ttft_share=0.3), {}),
        (Speed(1.85, ttft_share=0.13), {}),
        (Speed(1.6, ttft_share=0.4), {"constraints": ["ttft.p95 <= 2s"]}),
        (Speed(1.6, ttft_share=0.4), {"constraints": ["latency.p95 <= 1.7s"], "confirm": {"launches": 4}}),
    ],
    ids=["less than the gain", "too small to feel", "limited by the user", "the baseline breaks a limit"],
)
def test_some_losses_are_no_harm(lab, server, speed, settings):
    server.script(by_seqs({16: speed}))
    lab.set(search={"max-num-seqs": [16]}, **settings).run()
    assert lab.status()["winner"]["flags"] == {"max-num-seqs": 16}


def test_a_harm_that_stays_within_the_noise_gets_every_pair_and_leaves_the_win_in_doubt(lab, server):
    def speed(flags, launch):
        share = 0.08 if launch % 2 else 0.4
        return Speed(1.6, ttft_share=share) if flags["max-num-seqs"] == 16 else Speed(2)

    server.script(speed)
    lab.set(search={"max-num-seqs": [16]}).run()
    status = lab.status()
    assert (status["verdict"], status["conclusive"]) == ("improved", False)
    assert len(status["confirmations"][0]["finalist"]) == 8
    assert "1.4 times as bad" in status["outcome"]["reason"]


def test_unconfirmed_flags_are_held_to_the_rule_on_harm_too(lab, server):
    server.script(by_seqs({16: Speed(1.6, ttft_share=0.4)}))
    lab.set(search={"max-num-seqs": [16]}, confirm={"launches": 0}).run()
    outcome = lab.status()["outcome"]
    assert (outcome["verdict"], [offer["confirmed"] for offer in outcome["offers"]]) == (
        "keep-baseline",
        [False],
    )


def test_no_claim_is_made_of_a_precision_that_had_no_trial(lab, server):
    server.script(lambda flags, launch: Speed(1 if flags.get("quantization") else 2))
    said = lab.set(search={"quantization": ["fp8"]}).run().stdout
    assert "At the same precision: no other flags were measured." in said


def test_an_alternative_that_led_one_screen_by_luck_is_not_offered(lab, server):
    def speed(flags, launch):
        lucky = flags == {"max-num-seqs": 16} and launch == 2
        return Speed(1 if flags.get("quantization") else 1.88 if lucky else 2)

    server.script(speed)
    lab.set(search={"max-num-seqs": [16], "quantization": [None, "fp8"]}).run()
    assert server.launches[1].flags == {"max-num-seqs": 16}
    assert lab.status()["outcome"]["same_precision"]["verdict"] == "keep-baseline"
