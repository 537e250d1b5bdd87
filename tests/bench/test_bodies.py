"""What reaches the server."""

import json

import pytest

from tests.bench.playing import bare_server, play_levels, whole_reply
from tests.scripted.language import prompt_tokens
from tuner.workload.source import TooLongError


def bodies(scripted):
    return [request["body"] for request in scripted.requests()]


def write_rows(tmp_path, rows):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def test_a_request_is_plain_and_forces_its_length(bench, scripted):
    bench(output_tokens=7)
    body = bodies(scripted)[0]
    assert body.keys() == {"model", "messages", "max_tokens", "stream", "stream_options", "ignore_eos"}
    assert (body["max_tokens"], body["ignore_eos"]) == (7, True)


def test_replies_may_end_by_themselves_when_asked(bench):
    level = bench({"eos_after_tokens": 2}, ignore_eos=False)
    assert (level.errors, level.mean_output_tokens) == ({}, 2)


def test_prompts_have_the_stated_length_with_the_template_included(bench, scripted):
    bench(concurrency=1, requests=3, shared_prefix_tokens=100, prompt_tokens=50, output_tokens=5, turns=3)
    first, second, third = map(prompt_tokens, bodies(scripted))
    assert (len(first), len(second), len(third)) == (150, 205, 260)
    assert third[:205] == second
    assert [message["role"] for message in bodies(scripted)[1]["messages"]] == [
        "system",
        "user",
        "assistant",
        "user",
    ]


@pytest.mark.parametrize(
    "count",
    [
        lambda text: sum(2 if word in ("egg", "tax", "nor") else 1 for word in text.split()),
        lambda text: -(-len(text) // 4),
        len,
    ],
    ids=["some words split", "four characters a token", "one character a token"],
)
def test_lengths_hold_on_other_tokenizers(count):
    sizes = []

    def answer(path, body, _):
        if path == "/tokenize" and "prompt" in body:
            return 200, json.dumps({"count": count(body["prompt"])}).encode()
        if "chat" in path:
            sizes.append(count(body["messages"][0]["content"]))
            return whole_reply(body)
        return None

    with bare_server(answer) as url:
        play_levels(url, prompt_tokens=400)
    assert sizes == pytest.approx([400] * 4, abs=1)


def test_warm_up_levels_and_phases_share_the_stated_prefix_and_nothing_more(scripted):
    with scripted.serve() as url:
        for phase in ("one", "two"):
            play_levels(url, phase, concurrency=[1, 4], requests=8, warmup=True, shared_prefix_tokens=64)
    messages = [body["messages"] for body in bodies(scripted)]
    assert len({system["content"] for system, _ in messages}) == 1
    assert len({tuple(user["content"].split()[:8]) for _, user in messages}) == len(messages) > 32


def test_the_same_phase_sends_the_same_text_to_every_launch(scripted):
    for _ in range(2):
        with scripted.serve() as url:
            play_levels(url, concurrency=1, warmup=True, prompt_tokens={"min": 20, "max": 90})
    assert bodies(scripted)[:5] == bodies(scripted)[5:]


def test_calls_go_in_turn_each_with_its_own_fields(bench, scripted):
    calls = [
        {"name": "route", "output_tokens": 2, "enable_thinking": False, "system_prompt": "Pick a source."},
        {"name": "answer", "request_fields": {"temperature": 0.5}},
    ]
    level = bench({"ttft_ms": 50}, concurrency=1, requests=2, calls=calls, request_fields={"temperature": 0})
    route, answer = bodies(scripted)[:2]
    assert route["messages"][0] == {"role": "system", "content": "Pick a source."}
    assert (route["chat_template_kwargs"], route["temperature"]) == ({"enable_thinking": False}, 0)
    assert (answer["max_tokens"], answer["temperature"], "chat_template_kwargs" in answer) == (4, 0.5, False)
    assert (level.sent, level.mean_output_tokens) == (2, 6)
    assert level.latency_ms["mean"] >= sum(call.latency_ms["mean"] for call in level.calls.values()) >= 100


def test_a_failed_call_ends_its_request(bench, scripted):
    level = bench({"fault": "status"}, calls=[{}, {}])
    assert (level.errors, list(level.calls), len(scripted.requests())) == ({"http_5xx": 4}, ["call 1"], 4)


def test_tiers_are_mixed_by_weight_and_carry_their_priority(bench, scripted):
    tiers = [
        {"name": "live", "weight": 3, "priority": 0},
        {"name": "batch", "priority": 9, "output_tokens": 2},
    ]
    level = bench(requests=8, tiers=tiers)
    assert (
        sorted((body["priority"], body["max_tokens"]) for body in bodies(scripted))
        == [(0, 4)] * 6 + [(9, 2)] * 2
    )
    assert {name: tier.sent for name, tier in level.tiers.items()} == {"live": 6, "batch": 2}


def test_a_small_file_is_reused_with_hits_on_its_common_system_message_alone(scripted, tmp_path):
    system = {"role": "system", "content": "Be brief."}
    questions = [f"Question {number}: " + "why " * 100 for number in range(3)]
    file = write_rows(
        tmp_path, [{"messages": [system, {"role": "user", "content": own}]} for own in questions]
    )
    with scripted.serve("--block-size", "16") as url:
        levels = play_levels(url, file=file, concurrency=[1, 2], requests=9, warmup=True)
    for body in bodies(scripted):
        assert body["messages"][0] == system
        assert body["messages"][1]["content"].endswith(tuple(questions))
    assert [level.engine.prefix_cache_hit_rate for level in levels] == [0, 0]


def test_a_traces_shared_blocks_become_shared_text(bench, scripted, tmp_path):
    rows = [{"input_length": 1300, "output_length": 2, "hash_ids": [0, 1, own]} for own in (2, 3)]
    bench(file=write_rows(tmp_path, rows), concurrency=1, requests=2)
    first, second = map(prompt_tokens, bodies(scripted))
    assert len(first) == len(second) == 1300
    assert first[:1024] == second[:1024]
    assert first[:1032] != second[:1032]


def test_text_too_long_for_the_server_is_reported_before_any_request(scripted, tmp_path):
    file = write_rows(tmp_path, [{"prompt": "short"}, {"prompt": "a " * 600}, {"prompt": "long" * 900}])
    with scripted.serve("--max-model-len", "512") as url, pytest.raises(TooLongError) as caught:
        play_levels(url, file=file)
    assert "rows.jsonl:2: a request needs 610 tokens" in str(caught.value)
    assert "more of" not in str(caught.value)
    assert scripted.requests() == []
