"""A Gaussian process over a fixed set of candidates, which learns how much each flag matters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tuner.config.flags import FlagValue, show_value

Vector = NDArray[np.float64]
Rows = NDArray[np.intp]

_REACH = 0.6  # of a numeric flag's range, over which its effect stays alike
_ALIKE = 0.6  # in interactions, between candidates that differ in one flag
_SCALES = (1 / 3, 1, 3, 9)
_SCALE_DOUBT = 1.1  # the prior's spread on the log of a term's size


@dataclass(frozen=True)
class Axis:
    """One flag's value at each candidate: a position from 0 to 1, or a category's number."""

    positions: Vector
    ordered: bool

    @classmethod
    def of(cls, values: Sequence[FlagValue]) -> Self:
        numbers = [
            value for value in values if isinstance(value, int | float) and not isinstance(value, bool)
        ]
        if len(numbers) == len(values) and len(set(numbers)) > 2:
            positions = np.log(numbers) if min(numbers) > 0 else np.log1p(np.array(numbers) - min(numbers))
            return cls((positions - positions.min()) / np.ptp(positions), ordered=True)
        _, codes = np.unique([show_value(value) for value in values], return_inverse=True)
        return cls(codes.astype(float), ordered=False)

    def similarity(self, rows: Rows) -> Vector:
        """Of every candidate to each of `rows`. The exponential kernel allows for cliffs."""
        distance = np.abs(self.positions[:, None] - self.positions[rows])
        return np.exp(-distance / _REACH) if self.ordered else (distance == 0).astype(float)


@dataclass(frozen=True)
class Term:
    """One way in which the truth may vary, with the size that is expected before any measurement."""

    size: float
    covariance: Vector  # of every candidate with each observed one
    variance: Vector | float = 1.0


def flag_terms(axes: Sequence[Axis], sizes: Sequence[float], together: float, rows: Rows) -> list[Term]:
    """A term for each flag alone, and one for all their interactions."""
    alone = [axis.similarity(rows) for axis in axes]
    joint = np.prod([_ALIKE**2 + (1 - _ALIKE**2) * similarity for similarity in alone], axis=0)
    return [
        *(Term(size, similarity) for size, similarity in zip(sizes, alone, strict=True)),
        Term(together, joint),
    ]


def posterior(terms: Sequence[Term], rows: Rows, values: Vector, noise: Vector) -> tuple[Vector, Vector]:
    """The mean and standard deviation at every candidate.

    `values` belong to the first of `rows`. Any further rows are being measured: they narrow the doubt
    around them, so that parallel workers spread out, but do not move the mean.
    """
    known = len(values)
    blocks = np.array([term.covariance[rows] for term in terms])
    sizes = _fit_sizes(
        np.array([term.size for term in terms]), blocks[:, :known, :known], values, noise[:known]
    )
    cross = np.tensordot(sizes**2, np.array([term.covariance for term in terms]), 1)
    prior = sum(size**2 * term.variance for size, term in zip(sizes, terms, strict=True))
    covariance = cross[rows] + np.diag(noise**2)
    mean = cross[:, :known] @ np.linalg.solve(covariance[:known, :known], values)
    explained = np.einsum("ij,ji->i", cross, np.linalg.solve(covariance, cross.T))
    return mean, np.sqrt(np.maximum(prior - explained, 1e-8))


def _fit_sizes(expected: Vector, blocks: Vector, values: Vector, noise: Vector) -> Vector:
    """The likeliest size of each term: all scaled together first, then one at a time."""

    def cost(common: float, own: Vector) -> float:
        covariance = np.tensordot((expected * common * own) ** 2, blocks, 1) + np.diag(noise**2)
        misfit = values @ np.linalg.solve(covariance, values) + np.linalg.slogdet(covariance)[1]
        return float(misfit + (np.log(common) ** 2 + np.sum(np.log(own) ** 2)) / _SCALE_DOUBT**2)

    own = np.ones(len(expected))
    if not len(values):
        return expected
    common = min((1.0, 2.0, 4.0), key=lambda scale: cost(scale, own))
    for index in range(len(expected)):
        options = [np.where(np.arange(len(own)) == index, scale, own) for scale in _SCALES]
        own = min(options, key=lambda option: cost(common, option))
    return expected * common * own
