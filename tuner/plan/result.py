"""A plan as data. These models are the JSON of `tuner plan`."""

import math
from typing import Literal

from pydantic import BaseModel

from tuner.bench.capacity import CapacityFound
from tuner.config.flags import Flags
from tuner.metrics.scoring import Violation
from tuner.metrics.summary import LevelSummary
from tuner.simulator.memory import Fit
from tuner.simulator.trust import Trust


class Prediction(BaseModel):
    flags: Flags
    fit: Fit
    problem: str | None = None  # why there are no figures
    kv_cache_tokens: int | None = None
    score: float | None = None
    gain: float | None = None  # the share by which the score is below the baseline's
    violations: list[Violation] = []
    duration_s: float = 0  # one launch and its benchmark
    alike: int = 0  # other candidates with the same prediction


class Split(Prediction):
    """One way to lay out servers, with the best flags that were tried for it.

    `gain` is None where the baseline has another number of GPUs.
    """

    servers: str  # in words
    kind: Literal["plain", "separated", "light"]
    gpus: int
    searched: bool  # whether the baseline or a candidate is laid out so
    level: LevelSummary | None  # the heaviest
    unchecked: str | None  # what it has that no public run has


class MemoryGroup(BaseModel):
    """The candidates that share a checkpoint, a precision and a number of GPUs."""

    flags: Flags
    weights_gib: float | None  # on each GPU
    kv_cache_tokens: int | None  # the most that any of them gets
    fits: int
    edge: int
    no: int
    refused: int  # those of `no` that vLLM would refuse whatever the memory


class Night(BaseModel):
    """GPU time from the baseline's launch to the end of the confirmation."""

    likely_trials: int
    likely_s: float
    most_trials: int
    most_s: float
    budget_s: float | None


class Capacity(CapacityFound):
    output_tokens_per_s: float  # at the most


class Fleet(BaseModel):
    """Equal replicas behind an even load balancer. `level` is what one of them sees.

    With `routing`, they are behind the simulated vllm-router instead, and `level` is the whole service's.
    """

    gpu: str
    replicas: int | None  # None where no number of them meets the constraints
    gpus_each: int = 1
    flags: Flags
    level: LevelSummary | None = None
    problem: str | None = None
    trust: Trust | None = None
    routing: str | None = None

    @property
    def gpus(self) -> float:
        return self.replicas * self.gpus_each if self.replicas else math.inf


class Sizing(BaseModel):
    users: int | None
    rate: float | None
    needed: Fleet
    with_baseline: Fleet
    routed: Fleet | None = None  # the needed ones, where they are few enough to simulate together
    one_more: Fleet | None
    other_gpus: list[Fleet]


class WhatIf(BaseModel):
    change: str
    score: float | None
    gain: float | None  # over the same flags on the unchanged workload


class BatchingStrategy(BaseModel):
    """Continuous batching is not static and has no window."""

    static: bool
    window_ms: int
    score: float | None
    gain: float | None  # over continuous batching
    violations: list[Violation]
    levels: list[LevelSummary]


class Plan(BaseModel):
    simulated: Literal[True] = True
    model: str
    gpu: str
    vllm_version: str
    memory: list[MemoryGroup]
    baseline: Prediction
    best: list[Prediction]  # by rank, those that meet the constraints first; every precision is among them
    recommended: Flags | None  # the best candidate or the baseline; the rest of the plan uses these
    baseline_levels: list[LevelSummary]
    recommended_levels: list[LevelSummary]
    night: Night
    capacity: dict[Literal["baseline", "recommended"], Capacity]
    sizing: Sizing | None
    what_ifs: list[WhatIf]
    batching: list[BatchingStrategy]  # continuous first
    splits: list[Split]  # by rank; empty where every launch is one server and no GPUs are to be split
    candidates: list[Prediction]
    trust: Trust  # in the recommended flags' figures
    notes: list[str]
