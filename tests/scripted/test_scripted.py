"""The scripted program has the faults that other tests count on, so that those cannot pass by default."""

import json
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

CHAT = "/v1/chat/completions"
BODY = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 8, "ignore_eos": True, "stream": True}


@contextmanager
def client(scripted, *flags, **settings):
    scripted.script(**settings)
    # `verify=False` only spares loading certificates, which takes longer than the launch.
    with scripted.serve(*flags) as url, httpx.Client(base_url=url, trust_env=False, verify=False) as http:
        yield http


def events(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


@pytest.mark.parametrize(
    ("fault", "chunks", "errors"),
    [("error_before_tokens", 0, 1), ("error_after_tokens", 3, 1), ("empty", 0, 0), ("half_tokens", 5, 0)],
)
def test_these_faults_hide_behind_status_200(scripted, fault, chunks, errors):
    with client(scripted, fault=fault) as http:
        response = http.post(CHAT, json=BODY)
    assert response.status_code == 200
    assert ["error" in event for event in events(response)] == [False] * chunks + [True] * errors


@pytest.mark.parametrize(
    ("fault", "error"),
    [("cut", httpx.RemoteProtocolError), ("no_token", httpx.ReadTimeout), ("stall", httpx.ReadTimeout)],
)
def test_these_faults_never_finish_the_stream(scripted, fault, error):
    with client(scripted, fault=fault) as http, pytest.raises(error):
        http.post(CHAT, json=BODY, timeout=httpx.Timeout(30, read=30 if fault == "cut" else 0.2))


def test_a_drip_runs_past_max_tokens(scripted):
    with client(scripted, fault="drip") as http, http.stream("POST", CHAT, json=BODY) as response:
        assert len(list(zip(range(50), response.iter_lines(), strict=False))) == 50


def test_a_share_of_requests_is_refused_evenly(scripted):
    with client(scripted, fault="status", fault_status=429, fault_share=0.5, fault_after_requests=1) as http:
        assert [http.post(CHAT, json=BODY).status_code for _ in range(5)] == [200, 200, 429, 200, 429]


def test_it_dies_of_oom_under_load(scripted):
    with (
        client(scripted, fault="oom", fault_min_in_flight=2, ttft_ms=60_000) as http,
        http.stream("POST", CHAT, json=BODY) as first,
    ):
        with pytest.raises(httpx.TransportError):
            http.post(CHAT, json=BODY)
        assert b"EngineCore encountered an issue" in first.read()
    assert "CUDA out of memory" in scripted.log.read_text()


def test_requests_are_held_until_enough_are_open(scripted):
    with client(scripted, hold_until_open=3) as http, ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: http.post(CHAT, json=BODY), range(3)))
        http.post(CHAT, json=BODY)
    assert [request["in_flight"] for request in scripted.requests()] == [1, 2, 3, 1]


def test_tokens_keep_their_pace_when_chunks_carry_several(scripted):
    with client(scripted, ttft_ms=50, token_ms=20, tokens_per_chunk=3, delta_field="reasoning") as http:
        started = time.monotonic()
        _, *chunks = events(http.post(CHAT, json=BODY))
        assert time.monotonic() - started >= 0.05 + 7 * 0.02
    assert [len(chunk["choices"][0]["delta"]["reasoning"].split()) for chunk in chunks] == [3, 3, 2]


def test_an_idle_connection_is_closed(scripted):
    with (
        client(scripted, keep_alive_s=0.05) as http,
        socket.create_connection(("127.0.0.1", http.base_url.port), timeout=30) as raw,
        raw.makefile("rb") as answer,
    ):
        raw.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert answer.read().startswith(b"HTTP/1.1 200")


def test_wrong_answers_miss_the_needle_and_lower_the_logprobs(scripted):
    text = "The code for red is 123456. The code for blue is 654321. What is the code for blue?"
    body = {"messages": [{"role": "user", "content": text}], "prompt_logprobs": 0}
    answers, totals = [], []
    for wrong in (False, True):
        with client(scripted, wrong_answers=wrong) as http:
            reply = http.post(CHAT, json=body).json()
        answers.append(reply["choices"][0]["message"]["content"])
        totals.append(sum(entry["logprob"] for at in reply["prompt_logprobs"][1:] for entry in at.values()))
    assert answers[0] == "654321" != answers[1]
    assert totals[0] > totals[1]


def test_the_grandchild_outlives_the_server_and_ignores_sigterm(scripted):
    with client(scripted, grandchild="session"):
        pass
    [orphan] = scripted.survivors()
    orphan.terminate()
    time.sleep(0.1)
    assert [process.name() for process in scripted.survivors()] == ["VLLM::EngineCore"]


def test_rules_match_flags_and_launch_numbers(scripted):
    rules = [
        {"when": {"max-num-seqs": {"min": 256}, "enable-prefix-caching": True}, "set": {"exit_code": 7}},
        {"launch": 3, "set": {"exit_code": 9}},
    ]
    scripted.script(exit_log="gone", rules=rules)
    commands = [
        [*scripted.command, "serve", "m", "--port=0", *flags] for flags in ([], ["--max-num-seqs=8"], [])
    ]
    assert [subprocess.run(command, capture_output=True).returncode for command in commands] == [7, 1, 9]


def test_a_misspelt_setting_is_refused(scripted):
    with pytest.raises(ValueError, match="tftt_ms"):
        scripted.script(rules=[{"set": {"tftt_ms": 1}}])
