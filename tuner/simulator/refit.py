"""Refits the constants to launches that were measured on the user's own GPU."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tuner.bench.figures import pool
from tuner.bench.summary import LevelSummary
from tuner.config.flags import Flags, show
from tuner.config.metrics import Metric
from tuner.experiment.records import Measurement
from tuner.simulator.cost import Constants
from tuner.simulator.fitting import Vector, fit, slopes
from tuner.simulator.settings import Precision

if TYPE_CHECKING:
    from tuner.simulator.predictor import Predictor

_Measured = tuple[Flags, Precision, list[LevelSummary]]

_MOST_LAUNCHES = 6
# What is matched, with the error that each figure is allowed.
_FIGURES = {
    Metric("latency", "mean"): 0.02,
    Metric("tpot", "mean"): 0.02,
    Metric("itl", "p50"): 0.02,
    Metric("ttft", "mean"): 0.08,
}
# One workload cannot tell all the constants apart, so only these move: by about this much, as a log.
_DOUBTS = {"weight_bandwidth": 0.3, "matmul_flops": 0.3, "kv_bandwidth": 0.2, "request_ms": 1.0}
_QUANTIZED_DOUBTS = {"fp8_bandwidth": 0.3, "fp8_flops": 0.3, "int4_bandwidth": 0.3, "int4_flops": 0.3}


def usable(measurement: Measurement) -> bool:
    """Whether a launch says anything about the GPU's speed."""
    return measurement.state == "complete" and bool(measurement.levels) and not measurement.client_limited


def refit(predictor: "Predictor", measurements: Sequence[Measurement]) -> Constants:
    """The predictor's own constants where no launch is of use."""
    measured = _worth_fitting(predictor, measurements)
    if not measured:
        return predictor.constants
    quantized = any(precision.quantization for _, precision, _ in measured)
    doubts = _DOUBTS | (_QUANTIZED_DOUBTS if quantized else {})

    def misses(constants: Constants) -> Vector:
        trial = predictor.with_constants(constants)
        pairs = [(trial.level(flags, real.level), real) for flags, _, levels in measured for real in levels]
        return np.array([_miss(ours, real, metric) for ours, real in pairs for metric in _FIGURES])

    return fit(misses, predictor.constants, doubts, slopes(misses, predictor.constants, list(doubts)))


def _miss(predicted: LevelSummary | None, real: LevelSummary, metric: Metric) -> float:
    ours, theirs = predicted.value(metric) if predicted else None, real.value(metric)
    return math.log(ours / theirs) / _FIGURES[metric] if ours and theirs else 0


def _worth_fitting(predictor: "Predictor", measurements: Sequence[Measurement]) -> list[_Measured]:
    """A few distinct launches, the most repeated first and each precision among them, with repeats pooled."""
    repeats: dict[str, list[Measurement]] = defaultdict(list)
    for launch in filter(usable, measurements):
        repeats[show(dict(sorted(launch.flags.items())))].append(launch)
    seen: Counter[Precision] = Counter()
    ranked: list[tuple[int, _Measured]] = []
    for launches in sorted(repeats.values(), key=len, reverse=True):
        flags = launches[0].flags
        if precision := predictor.precision(flags):
            seen[precision] += 1
            levels = [pool(same) for same in zip(*(launch.levels for launch in launches), strict=False)]
            ranked.append((seen[precision], (flags, precision, levels)))
    return [measured for _, measured in sorted(ranked, key=lambda own: own[0])[:_MOST_LAUNCHES]]
