"""How often a whole run claims a win, among equal candidates and with a true gain. All simulated.

    python -m benchmarks.verdicts [--runs 400] [--case WORD] [--sampler grid]

Each run is the tuner's own job, from the baseline to the verdict, on a server that differs between launches.
Its study is kept in memory, which changes no decision.
"""

import argparse
import contextlib
import io
import math
import random
import statistics
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import optuna
import yaml
from rich.console import Console

from tests.run.noisy import NoisyLauncher
from tuner.errors import TunerError
from tuner.metrics.raw import CallRecord, LevelResult, RequestRecord
from tuner.output.progress import ConsoleProgress
from tuner.records.failure import Failure
from tuner.run.job import Job, Options
from tuner.run.start import new_manifest
from tuner.serving import LaunchError
from tuner.setup.prepare import prepare
from tuner.store.folder import Folder
from tuner.store.study import Study

CONFIG = {
    "model": "Qwen/Qwen3-14B",
    "server": {"launcher": "simulated", "flags": {"max-model-len": 8192}},
    "search": {"max-num-seqs": [8, 16, 32, 64, 128, 512]},
    "budget": {"exhaust": True},
    "workload": {"concurrency": 2, "requests": 8, "output_tokens": 16},
}


@dataclass(frozen=True)
class Case:
    name: str
    noise: float  # of the latency between launches, as a log
    gain: float = 0  # of one candidate
    constraints: tuple = ()
    failing: float = 0  # each request's chance
    drift: float = 0  # of the latency from one launch to the next, as a log
    strays: float = 0  # each launch's chance of being slow, dropping requests, lagging, freezing or crashing
    luck: float = 0  # of the latency between draws of requests, which both sides of a pair share
    repeats: int = 0  # of `resume --confirm 4`, until one wins


CASES = (
    Case("plain, 5% noise", 0.05),
    Case("at a timing limit, 3% noise", 0.03, constraints=("latency.p95 <= 1s",)),
    Case("at the error limit, 3% noise", 0.03, failing=0.01),
    Case("drifting 2% a launch, 2% noise", 0.02, drift=0.02),
    Case("one launch in five a stray, 2% noise", 0.02, strays=0.2),
    Case("pairs that draw their requests, 10% luck, 5% noise", 0.05, luck=0.1),
    Case("such pairs, with one launch in five a stray, 2% noise", 0.02, strays=0.2, luck=0.1),
    Case("confirmed three more times, 5% noise", 0.05, repeats=3),
    Case("one candidate 10% better, 2% noise", 0.02, gain=0.1),
)


class Launcher(NoisyLauncher):
    def __init__(self, inner, case, seed):
        super().__init__(inner, 0, lambda flags: 1)
        self._case, self._rng = case, random.Random(f"{case.name} {seed}")
        self._drift, self._launches = case.drift * self._rng.choice([-1, 1]), 0

    @contextlib.contextmanager
    def launch(self, flags, log, seed):
        case, rng = self._case, self._rng
        self._launches += 1
        stray = (
            rng.choice(["slow", "slow", "drops", "lag", "freeze", "crash"])
            if rng.random() < case.strays
            else None
        )
        if stray == "crash":
            raise LaunchError(Failure(cause="out_of_memory", blame="flags", evidence="a stray"))
        latency_s = math.exp(rng.gauss(self._drift * self._launches, case.noise))
        latency_s *= 1 - case.gain * (flags.get("max-num-seqs") == 64)
        latency_s *= 1.5 if stray in ("slow", "lag") else 1
        with super().launch(flags, log, seed):
            failing = 0.5 if stray in ("drops", "freeze") else case.failing
            error = "stalled" if stray == "freeze" else "http_5xx"
            yield Server(rng, latency_s, failing, stray == "lag", error, case.luck)


@dataclass
class Server:
    rng: random.Random
    latency_s: float
    failing: float
    lagging: bool
    error: str
    luck: float
    endpoint = kv_cache_tokens = max_model_len = None

    def play(self, plan, stop=None):
        draw = random.Random(next(iter(plan.chats)).requests[0].calls[0].prompt_tokens)
        chunks_s = np.array([0.1, 1]) * self.latency_s * math.exp(draw.gauss(0, self.luck))
        good, bad = (
            CallRecord("", 0, self.latency_s, chunks_s, 10, 2, error) for error in (None, self.error)
        )
        calls = (bad if self.rng.random() < self.failing else good for _ in range(plan.measured))
        records = [RequestRecord(0, [call]) for call in calls]
        duration_s = self.latency_s * plan.measured
        return LevelResult(plan.level, records, duration_s=duration_s, client_cpu_share=self.lagging)


class NoFiles(Folder):
    """Only a shared launch's pointer to its log is written, into a folder that goes with this one."""

    def __init__(self):
        self._scratch = TemporaryDirectory()
        super().__init__(Path(self._scratch.name))

    def describe(self, *_):
        pass

    save_launch = save_timings = describe


def run(case, setup, seed):
    """Whether the run claims a win, and how many pairs it took."""
    config = setup.config.model_copy(update={"seed": seed})
    setup = replace(setup, config=config, launcher=Launcher(setup.launcher, case, seed))
    study = Study.create(optuna.storages.InMemoryStorage(), "verdicts", config, new_manifest(setup, []))
    for pairs in (None, *[4] * case.repeats):
        with contextlib.suppress(TunerError):  # a run that stops claims nothing
            quiet = ConsoleProgress(Console(file=io.StringIO()))
            Job(setup, NoFiles(), study, Options(confirm=pairs), quiet).run()
        stored = study.read()
        if won := bool(stored.outcome and stored.outcome.verdict == "improved"):
            break
    return won, sum(len(test.finalist) for test in study.log().confirmations)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--case", default="")
    parser.add_argument("--sampler", default="guided")
    options = parser.parse_args()
    for case in (case for case in CASES if options.case in case.name):
        workload = CONFIG["workload"] | {"requests": 128 if case.failing else 8}
        workload |= {"prompt_tokens": {"min": 100, "max": 2000}} if case.luck else {}
        with tempfile.NamedTemporaryFile("w") as file:
            settings = {
                "constraints": list(case.constraints),
                "workload": workload,
                "sampler": options.sampler,
            }
            yaml.safe_dump(CONFIG | settings, file)
            setup = prepare(Path(file.name))
        wins, pairs = zip(*(run(case, setup, seed) for seed in range(options.runs)), strict=True)
        print(
            f"Simulated, {case.name}: {sum(wins)} of {options.runs} runs claim a win "
            f"({sum(wins) / options.runs:.1%}; target {'at least 95%' if case.gain else 'at most 2.5%'}), "
            f"after {statistics.fmean(pairs):.1f} pairs on average",
            flush=True,
        )


if __name__ == "__main__":
    main()
