"""Fits the step cost's constants to measurements. The public fit and a user's refit both use this."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tuner.simulator.cost import Constants

Vector = NDArray[np.float64]
Misses = Callable[[Constants], Vector]
"""For each measured figure, log(predicted / measured) over the error that such a figure is allowed."""

_PROBE = 0.08  # wide, since a schedule changes in jumps
_OUTLIER = 2.0
_LONGEST_MOVE = 1.0


def scaled(constants: Constants, names: Sequence[str], logs: Vector) -> Constants:
    pairs = zip(names, np.exp(logs).tolist(), strict=True)
    return replace(constants, **{name: getattr(constants, name) * factor for name, factor in pairs})


def slopes(misses: Misses, start: Constants, names: Sequence[str]) -> Vector:
    """How each miss moves with the log of each constant. The measured figures play no part in it."""
    base = misses(start)
    probes = _PROBE * np.eye(len(names))
    return np.column_stack([(misses(scaled(start, names, probe)) - base) / _PROBE for probe in probes])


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
