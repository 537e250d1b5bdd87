"""Fits the step cost's constants to measurements: a user's own launches, or the public runs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from tuner.config.deployment import members
from tuner.config.flags import Flags, integer, show
from tuner.config.metrics import Metric
from tuner.metrics.summarise import pool
from tuner.metrics.summary import LevelSummary
from tuner.records.experiment import Measurement
from tuner.simulator.cost import Constants
from tuner.simulator.predictor import Predictor
from tuner.simulator.settings import Precision
from tuner.simulator.speculation import Accepted, accepted_in, chance_for, read_speculation

Vector = NDArray[np.float64]
Misses = Callable[[Constants], Vector]
"""For each measured figure, log(predicted / measured) over the error that such a figure is allowed."""

_PROBES = 0.08, 0.3  # none is small, since a schedule changes in jumps
_OUTLIER = 2.0
_LONGEST_MOVE = 1.0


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
_PARALLEL_DOUBTS = {"link_bandwidth": 0.5}  # the same two PCIe cards were timed 2.4 times apart on two hosts


def usable(measurement: Measurement) -> bool:
    """Whether a launch says anything about the GPU's speed."""
    return measurement.state == "complete" and bool(measurement.levels) and not measurement.client_limited


def refit(predictor: Predictor, measurements: Sequence[Measurement]) -> Predictor:
    """With its constants fitted to these launches of the same workload; as it is where none is of use."""
    predictor = with_measured_acceptance(predictor, measurements)
    measured = _worth_fitting(predictor, measurements)
    if not measured:
        return predictor
    predictor = predictor.with_constants(_with_measured_chances(predictor.constants, measurements))
    quantized = any(precision.quantization for _, precision, _ in measured)
    parallel = any((integer(flags, "tensor-parallel-size") or 1) > 1 for flags, _, _ in measured)
    doubts = _DOUBTS | (_QUANTIZED_DOUBTS if quantized else {}) | (_PARALLEL_DOUBTS if parallel else {})

    def misses(constants: Constants) -> Vector:
        trial = predictor.with_constants(constants)
        pairs = [(trial.level(flags, real.level), real) for flags, _, levels in measured for real in levels]
        return np.array([_miss(ours, real, metric) for ours, real in pairs for metric in _FIGURES])

    start = predictor.constants
    return predictor.with_constants(fit(misses, start, doubts, slopes(misses, start, doubts)))


def with_measured_acceptance(predictor: Predictor, measurements: Sequence[Measurement]) -> Predictor:
    """Each drafter's acceptance by position is that of its longest drafts here. It simulates nothing."""
    seen: dict[tuple[int, str, str], list[tuple[Flags, Accepted]]] = defaultdict(list)
    for launch in measurements:
        drafts = read_speculation(launch.flags)
        for level in launch.levels:
            if drafts and (accepted := accepted_in(level.engine, drafts)):
                seen[len(accepted), drafts.method, drafts.model or ""].append((launch.flags, accepted))
    for longest_last in sorted(seen):
        flags, counts = zip(*seen[longest_last], strict=True)
        predictor = predictor.with_acceptance(flags[0], list(map(fmean, zip(*counts, strict=True))))
    return predictor


def _with_measured_chances(constants: Constants, measurements: Sequence[Measurement]) -> Constants:
    """One figure for each method, read from the server's counters: what a calibration hands on."""
    chances = defaultdict(list)
    for launch in filter(usable, measurements):
        drafts = read_speculation(launch.flags)
        for level in launch.levels:
            if drafts and drafts.tokens and level.engine and level.engine.tokens_per_step:
                chances[f"{drafts.method}_chance"].append(
                    chance_for(level.engine.tokens_per_step, drafts.tokens)
                )
    return replace(constants, **{name: fmean(chance) for name, chance in chances.items()})


def _miss(predicted: LevelSummary | None, real: LevelSummary, metric: Metric) -> float:
    ours, theirs = predicted.value(metric) if predicted else None, real.value(metric)
    return math.log(ours / theirs) / _FIGURES[metric] if ours and theirs else 0


def _worth_fitting(predictor: Predictor, measurements: Sequence[Measurement]) -> list[_Measured]:
    """A few distinct launches, the most repeated first and each precision among them, with repeats pooled."""
    repeats: dict[str, list[Measurement]] = defaultdict(list)
    launches = list(filter(usable, measurements))
    # What a transfer or a shared GPU really costs must not be taken for the GPU's speed.
    plain = [launch for launch in launches if members(launch.flags)[-1].role == "main"]
    for launch in plain or launches:
        repeats[show(dict(sorted(launch.flags.items())))].append(launch)
    seen: Counter[Precision] = Counter()
    ranked: list[tuple[int, _Measured]] = []
    for launches in sorted(repeats.values(), key=len, reverse=True):
        flags = launches[0].flags
        if precision := predictor.precision(flags):
            seen[precision] += 1
            played = [summary for launch in launches for summary in launch.levels]
            levels = [
                pool([at for at in played if at.level == first.level])
                for first in max((launch.levels for launch in launches), key=len)
            ]
            ranked.append((seen[precision], (flags, precision, levels)))
    return [measured for _, measured in sorted(ranked, key=lambda pair: pair[0])[:_MOST_LAUNCHES]]


def scaled(constants: Constants, names: Sequence[str], logs: Vector) -> Constants:
    pairs = zip(names, np.exp(logs).tolist(), strict=True)
    return replace(constants, **{name: getattr(constants, name) * factor for name, factor in pairs})


def slopes(misses: Misses, start: Constants, doubts: dict[str, float], *, wide: bool = False) -> Vector:
    """How each miss moves with the log of each constant. The measured figures play no part in it.

    `wide` moves each by as much as its doubt, to see past the jumps of users who run in lockstep.
    """
    base = misses(start)
    probes = np.clip(list(doubts.values()), *_PROBES) if wide else np.full(len(doubts), _PROBES[0])
    moves = [(misses(scaled(start, list(doubts), probe)) - base) / probe.sum() for probe in np.diag(probes)]
    return np.column_stack(moves)


def fit(
    misses: Misses, start: Constants, doubts: dict[str, float], slope: Vector, rounds: int = 4
) -> Constants:
    """Gauss-Newton on the logs of the constants in `doubts`, with one `slope` throughout.

    A constant's doubt is how far (as a log) it may plausibly lie from `start`, so one that the measurements
    say nothing about stays there. Huber's loss keeps one odd figure from dragging the rest.
    """
    names, pull = list(doubts), np.array([doubt**-2 for doubt in doubts.values()])
    logs, best = np.zeros(len(names)), (np.inf, start)
    for _ in range(rounds + 1):
        constants = scaled(start, names, logs)
        missed = misses(constants)
        weights = _OUTLIER / np.maximum(np.abs(missed), _OUTLIER)
        loss = float((weights * (2 - weights) * missed**2).sum() + pull @ logs**2)
        if loss < best[0]:
            best = (loss, constants)
        weighted = slope.T * weights
        move = np.linalg.solve(weighted @ slope + np.diag(pull), weighted @ missed + pull * logs)
        logs = logs - move / max(1, np.abs(move).max() / _LONGEST_MOVE)
    return best[1]
