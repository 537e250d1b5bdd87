"""Whole commands in virtual time, on a server whose every reply the test decides.

    server = VirtualLab(lab, monkeypatch)
    server.script(lambda flags, launch: Speed(4 if flags["max-num-seqs"] == 1 else 1))
    lab.run()
    server.launched()

Launches count from 1, across commands. No clock is read, so a busy machine changes no decision.
"""

import contextlib
from dataclasses import dataclass

import numpy as np

from tests.run.noisy import NoisyLauncher
from tuner.metrics.raw import CallRecord, LevelResult, RequestRecord
from tuner.records.failure import Failure
from tuner.serving import LaunchError
from tuner.setup import prepare


@dataclass(frozen=True)
class Speed:
    latency_s: float
    failures: int = 0  # how many requests of each level fail
    tokens: int = 10  # in each reply
    lagging: bool = False  # the load generator is the bottleneck
    crash: Failure | None = None  # at start-up
    per_user_s: float = 0  # added to the latency
    ttft_share: float = 0.1  # of the latency
    error: str = "http_5xx"  # of the requests that fail
    backlog_growth: float = 0
    tail: "Speed | None" = None  # of every tenth request, of which a screen has none


class VirtualLab:
    def __init__(self, lab, monkeypatch, report=False):
        self.launches = []
        self.strays = set()  # a launch's number and a play's index, where one more request fails
        self.script(lambda flags, launch: Speed(4 if flags["max-num-seqs"] == 1 else 1))
        lab.set(model="Qwen/Qwen3-14B", server={"launcher": "simulated"})
        if not report:  # its charts take longer than the run
            monkeypatch.setattr("tuner.api.runs._write_report", lambda folder: None)
        simulated = prepare.launcher_for
        monkeypatch.setattr(prepare, "launcher_for", lambda *given: _Launcher(simulated(*given), self))

    def script(self, speed):
        self.speed = speed

    def launched(self, flag="max-num-seqs"):
        return [server.flags.get(flag) for server in self.launches]


class _Launcher(NoisyLauncher):
    def __init__(self, inner, lab):
        super().__init__(inner, 0, lambda _: 1)
        self._lab = lab

    @contextlib.contextmanager
    def launch(self, flags, log, seed):
        speed = self._lab.speed(flags, len(self._lab.launches) + 1)
        number = len(self._lab.launches) + 1
        server = _Server(flags, speed, {play for launch, play in self._lab.strays if launch == number})
        self._lab.launches.append(server)
        with super().launch(flags, log, seed):
            if speed.crash:
                raise LaunchError(speed.crash)
            yield server


class _Server:
    endpoint = kv_cache_tokens = max_model_len = None

    def __init__(self, flags, speed, strays):
        self.flags, self._speed, self._strays = flags, speed, strays
        self.played = []  # the plan of each level

    def play(self, plan, stop=None):
        failures = self._speed.failures + (len(self.played) in self._strays)
        self.played.append(plan)
        records, tiers = [], (chat.requests[0].tier for chat in plan.chats)
        for number in range(plan.measured):
            speed = (number % 10 == 9 and self._speed.tail) or self._speed
            latency_s = speed.latency_s + speed.per_user_s * (plan.users or 0)
            chunks_s = np.linspace(speed.ttft_share, 1, 10) * latency_s
            error = speed.error if number < failures else None
            call = CallRecord("", 0, latency_s, chunks_s, 10, speed.tokens, error)
            records.append(RequestRecord(0, [call], next(tiers)))
        speed = self._speed
        duration_s = sum(record.calls[0].ended_s for record in records) / (plan.users or 1)
        state = {"client_cpu_share": float(speed.lagging), "backlog_growth": speed.backlog_growth}
        return LevelResult(plan.level, records, duration_s=duration_s, **state)
