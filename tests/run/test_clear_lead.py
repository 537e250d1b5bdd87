"""A clear lead is proved in short pairs, and only the finalist plays on for its tails and limits."""

import json

import pytest

from tests.run.virtual import Speed, VirtualLab

DRAWN = {"concurrency": [1, 4], "requests": None, "warmup": True, "prompt_tokens": {"min": 100, "max": 900}}
DRAWN |= {"output_tokens": 200}  # slow enough for a screen to be short
FIRST_PAIR = 3  # the launch that follows the baseline's screen and the one trial's


@pytest.fixture
def server(lab, monkeypatch):
    lab.set(confirm={"launches": None}, search={"max-num-seqs": [16]}, workload=DRAWN, sampler="guided")
    return VirtualLab(lab, monkeypatch)


def is_baseline(flags):
    return flags["max-num-seqs"] == 1


def sent(levels):
    return [level["sent"] for level in levels]


def test_two_short_pairs_prove_it_and_the_finalist_alone_carries_the_tails(lab, server):
    said = " ".join(lab.run().stdout.split())
    outcome, screen = lab.status()["outcome"], [plan.measured for plan in server.launches[0].played]

    assert server.launched() == [1, 16, 1, 16, 16, 1]
    for launch in server.launches[2:]:
        assert [plan.measured for plan in launch.played[:2]] == screen
    assert (outcome["verdict"], outcome["conclusive"]) == ("improved", True)
    assert outcome["gain"]["low"] < 0.75 == pytest.approx(outcome["gain"]["estimate"])
    assert max(sent(outcome["before"])) < 60 <= min(sent(outcome["after"]))
    assert "its tails are rough" in said


def test_the_further_requests_are_other_ones(lab, server):
    lab.run()
    paired, further = (
        [next(iter(plan.chats)) for plan in server.launches[3].played[at : at + 2]] for at in (0, 2)
    )
    firsts = [{chat.requests[0].calls[0].prompt_tokens for chat in side} for side in (paired, further)]

    assert len(further) == 2
    assert firsts[0] != firsts[1]


@pytest.mark.parametrize(
    "settings",
    [{"confirm": {"launches": 3}}, {"constraints": ["latency.p95 <= 1.2s"]}],
    ids=["named", "near a limit"],
)
def test_otherwise_both_sides_play_the_same_in_full(lab, server, settings):
    lab.set(**settings).run()
    outcome = lab.status()["outcome"]

    assert sent(outcome["before"]) == sent(outcome["after"])
    assert min(sent(outcome["before"])) >= 60


def test_with_a_harm_in_sight_the_baseline_proves_its_tails_too(lab, server):
    server.script(lambda flags, launch: Speed(4) if is_baseline(flags) else Speed(2, ttft_share=0.38))
    lab.run()
    outcome = lab.status()["outcome"]

    assert (outcome["verdict"], sent(outcome["before"])) == ("improved", sent(outcome["after"]))


def test_each_launch_carries_the_tail_of_a_tier_that_may_be_harmed(lab, server):
    server.script(two_sides(Speed(4), Speed(2, ttft_share=0.38)))
    lab.set(workload={"concurrency": 4, "tiers": [{"name": "many", "weight": 3}, {"name": "few"}]}).run()

    assert {launch.played[0].measured for launch in server.launches[FIRST_PAIR - 1 :]} == {240}


def test_a_harm_that_two_pairs_leave_in_doubt_gets_more_of_them(lab, server):
    def speed(flags, launch):
        return Speed(4) if is_baseline(flags) else Speed(2, ttft_share={2: 0.1, 4: 0.3}.get(launch, 0.6))

    server.script(speed)
    lab.run()
    outcome = lab.status()["outcome"]

    assert (outcome["verdict"], len(outcome["offers"])) == ("keep-baseline", 1)


def two_sides(baseline, finalist):
    return lambda flags, launch: baseline if is_baseline(flags) else finalist


def test_a_tail_that_short_pairs_miss_wins_nothing(lab, server):
    server.script(two_sides(Speed(2), Speed(1, tail=Speed(10))))
    lab.set(objective=["latency.p95"]).run()
    status = lab.status()

    assert (status["verdict"], len(status["confirmations"])) == ("keep-baseline", 2)
    assert "it was worse" in status["outcome"]["reason"]
    assert sent(status["outcome"]["before"]) == sent(status["outcome"]["after"])


def test_a_milder_tail_lowers_the_least_that_is_claimed(lab, server):
    server.script(two_sides(Speed(4), Speed(1, tail=Speed(2))))
    lab.set(objective=["latency.p95"]).run()
    status = lab.status()

    assert len(status["confirmations"]) == 1
    assert status["outcome"]["gain"]["low"] == pytest.approx(0.55, abs=0.05)


@pytest.mark.parametrize("strays", [set(), {(FIRST_PAIR, 0)}], ids=["clean", "the baseline fails once"])
def test_a_harm_that_short_pairs_miss_is_a_trade_off(lab, server, strays):
    server.strays = strays
    server.script(two_sides(Speed(2), Speed(1, tail=Speed(1, ttft_share=0.9))))
    lab.set(objective=["latency.p50"]).run()
    outcome = lab.status()["outcome"]

    assert (outcome["verdict"], len(outcome["offers"])) == ("keep-baseline", 1)


@pytest.mark.parametrize(("finalist_too", "verdict"), [(True, "infeasible"), (False, "improved")])
def test_short_pairs_do_not_clear_the_baseline_of_a_limit(lab, server, finalist_too, verdict):
    def speed(flags, launch):
        tail = Speed(1, ttft_share=0.9) if is_baseline(flags) or finalist_too else None
        return Speed(2 if launch == 1 else 1, tail=tail)

    server.script(speed)
    lab.set(objective=["latency.p50"], constraints=["ttft.p95 <= 500ms"]).run(expect=3 * finalist_too)

    assert lab.status()["verdict"] == verdict


def test_nor_of_one_that_is_set_afterwards(lab, server):
    tail = Speed(1, ttft_share=0.9)
    server.script(two_sides(Speed(6, ttft_share=0.08, tail=tail), Speed(1, ttft_share=0.3, tail=tail)))
    lab.set(objective=["latency.p50"]).run()
    copy, limit = lab.out.with_name("copy"), ["--constraint", "ttft.p95 <= 600ms"]
    decided = json.loads(lab.invoke("decide", lab.out, *limit, "--out", copy, "--json").stdout)

    assert (decided["verdict"], decided["conclusive"]) == ("keep-baseline", False)
    lab.invoke("resume", copy, "--confirm", 3, expect=3)


def test_a_tier_that_a_screen_barely_shows_gets_full_pairs(lab, server):
    tiers = [{"name": "many", "weight": 9}, {"name": "few"}]
    lab.set(workload={"tiers": tiers}).run()
    outcome = lab.status()["outcome"]

    assert sent(outcome["before"]) == sent(outcome["after"])


def test_failures_in_the_further_requests_count(lab, server):
    server.strays = {(launch, play) for launch in range(FIRST_PAIR + 1, 20) for play in (2, 3)}
    lab.run()
    status = lab.status()

    assert status["verdict"] == "keep-baseline"
    assert "broke error_rate" in status["outcome"]["reason"]
    assert min(sent(status["outcome"]["before"])) >= 60, "the baseline that is kept has proved its tails"


def test_a_lead_that_only_the_screen_showed_wins_nothing(lab, server):
    server.script(lambda flags, launch: Speed(2 if launch == 1 else 1))
    lab.run()

    assert lab.status()["verdict"] == "keep-baseline"


def test_the_screen_adds_to_the_doubt_and_not_to_the_gain(lab, server):
    server.script(lambda flags, launch: Speed((4 if launch == 1 else 2) if is_baseline(flags) else 1))
    lab.run()
    status = lab.status()

    assert status["outcome"]["gain"]["estimate"] == pytest.approx(0.5)
    assert len(status["confirmations"][0]["finalist"]) > 2


def test_it_is_reproduced_and_decided_again_on_all_that_it_played(lab, server):
    lab.run()
    launches = len(server.launches)
    again = json.loads(lab.invoke("reproduce", lab.out, "--json").stdout)
    limit = ["--constraint", "latency.p90 <= 5s"]
    decided = json.loads(lab.invoke("decide", lab.out, *limit, "--json").stdout)

    assert (again["reproduced"], sent(again["levels"])) == (True, sent(again["recorded"]))
    assert len(server.launches[launches].played) == 4
    assert decided["winner"]["confirmed"]
    assert [level["latency_ms"]["p90"] for level in decided["outcome"]["after"]] == pytest.approx([1000] * 2)
