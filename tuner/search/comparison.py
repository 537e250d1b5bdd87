"""The one way in which two sets of flags are compared: on the logs of their figures, for equal work.

The unit of evidence is the launch, not the request.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Literal

from scipy.special import ndtri, stdtrit

from tuner.config.metrics import Metric
from tuner.config.model import Config
from tuner.metrics.scoring import levels_of, score, scored, violations
from tuner.metrics.summary import Figures, LevelSummary
from tuner.records.experiment import Gain, Measurement
from tuner.records.log import Entry
from tuner.search.policy import QUEUEING, TIE, WIDE

Levels = Sequence[LevelSummary]

_NEVER_HELPED_BY_LENGTH = ("latency", "ttft", "requests_per_s", "goodput", "error_rate", "capacity")


@dataclass(frozen=True)
class Lead:
    """How far the second side's figure lies below the first's."""

    mean: float
    error: float  # the standard error
    margin: float  # of the interval

    @property
    def low(self) -> float:
        return self.mean - self.margin

    @property
    def gain(self) -> Gain:
        estimate, low, high = (as_share(self.mean + side * self.margin) for side in (0, -1, 1))
        return Gain(estimate=estimate, low=low, high=high)


def as_share(lead: float) -> float:
    return -math.expm1(-max(lead, -50))


def compare(
    before: Sequence[float],
    after: Sequence[float],
    risk: float,
    least_spread: float = TIE,
    noise: Literal["separate", "same", "counted", "paired"] = "separate",
    witness: float | None = None,
) -> Lead:
    """Welch's interval, which misses on either end with chance `risk`.

    Launches of the `same` flags share one spread, so a side may have only one. For `counted` figures,
    `least_spread` is the true spread of undisturbed launches. `paired` ones share their luck in twos.
    A `witness` is the gap of one more pair, which may have been picked for it: it tells only of the spread.
    """
    if noise == "paired":
        gaps = [old - new for old, new in zip(before, after, strict=True)]
        mean, witnesses = fmean(gaps), gaps if witness is None else [*gaps, witness]
        spread = sum((gap - mean) ** 2 for gap in witnesses) / (len(witnesses) - 1)
        error = math.sqrt(max(spread, 2 * least_spread**2) / len(gaps))
        return Lead(mean, error, float(stdtrit(len(witnesses) - 1, 1 - risk)) * error)
    sizes = len(before), len(after)
    seen = [variance(side) if len(side) > 1 else 0 for side in (before, after)]
    freedom: float = sum(sizes) - 2
    if noise == "same":
        seen = [sum((size - 1) * each for size, each in zip(sizes, seen, strict=True)) / freedom] * 2
    parts = [max(each, least_spread**2) / size for each, size in zip(seen, sizes, strict=True)]
    if noise != "same":
        freedom = sum(parts) ** 2 / sum(part**2 / (size - 1) for part, size in zip(parts, sizes, strict=True))
    error, reach = math.sqrt(sum(parts)), float(stdtrit(freedom, 1 - risk))
    margin = reach * error
    if noise == "counted":
        by_chance = float(ndtri(1 - risk)) * least_spread * math.sqrt(1 / sizes[0] + 1 / sizes[1])
        margin = max(by_chance, reach * math.sqrt(seen[0] / sizes[0] + seen[1] / sizes[1]))
    return Lead(fmean(before) - fmean(after), error, margin)


def log_ratios(played: Levels, reference: Levels, objective: Sequence[Metric]) -> list[float]:
    """For each figure of the objective that both have, how much worse `played` is."""
    others = {summary.level: summary for summary in reference}
    ratios = []
    for metric in objective:
        for summary in levels_of(metric, played):
            other = others.get(summary.level)
            if other and (value := scored(summary, metric)) and (target := scored(other, metric)):
                ratios.append(math.log(value / target) * (-1 if metric.higher_is_better else 1))
    return ratios


def handicap(levels: Levels, baseline: Measurement | None, config: Config) -> float:
    """What a screen's score is raised by, where replies may end by themselves."""
    if baseline is None or config.workload.ignore_eos:
        return 0
    return min(unequal_work(baseline.levels, levels, config), QUEUEING)


def judged(launch: Entry, baseline: Measurement | None, config: Config) -> Entry:
    """With its score, and the limits that it breaks. One that was abandoned has no score of its own.

    Launches of a confirmation are weighed for their work in pairs, so only a screen takes a handicap.
    """
    broken, value = violations(launch.judged, config.limits), score(launch.as_paired.levels, config.objective)
    if launch.state == "stopped":
        # Part of a level shows that a ceiling broke, but says little about a rate or an absent tier.
        cut = [str(level.level) for level in launch.judged if level.stopped_early]
        sure = [at for at in broken if at.value is not None and not at.constraint.metric.gains_from_load]
        return launch.changed(
            score=None, violations=[at for at in broken if at.level not in cut or at in sure]
        )
    if value and launch.purpose in ("trial", "rematch", "variant"):
        value *= math.exp(handicap(launch.levels, baseline, config))
    return launch.changed(score=None if 0 in launch.requests else value, violations=broken)


def unequal_work(before: Levels, after: Levels, config: Config, metrics: Sequence[Metric] = ()) -> float:
    """The most that shorter replies, or fewer of them, can have flattered `after`. Infinite if unbounded.

    That is on `metrics`, or else on the score. Tiers share the GPU, so each counts.
    """
    owed = []
    for metric in metrics or config.objective:
        for new in levels_of(metric, after):
            # Capacities are found at different loads.
            for old in (old for old in before if old.level == new.level or config.seeks_capacity):
                tiers = [(old.tiers[name], new.tiers[name]) for name in old.tiers.keys() & new.tiers.keys()]
                work = max(_work_spared(*pair, metric, config) for pair in [(old, new), *tiers])
                # Users who always wait on the server share it, so time grows only in step with the work.
                if (
                    not old.concurrency
                    or config.workload.think_time
                    or (old.engine and old.engine.preemptions)
                ):
                    work = QUEUEING * work if work <= WIDE else math.inf
                owed.append(work)
    return fmean(owed or [0])


def _work_spared(old: Figures, new: Figures, metric: Metric, config: Config) -> float:
    served = old.succeeded and new.succeeded
    shorter = math.inf if served and not config.workload.ignore_eos else 0  # where tokens went uncounted
    if old.mean_output_tokens and new.mean_output_tokens:
        shorter = math.log(old.mean_output_tokens / new.mean_output_tokens)
    if shorter < 0 and (metric.name in _NEVER_HELPED_BY_LENGTH or new.error_rate < old.error_rate):
        shorter = 0
    if metric.name == "error_rate":
        return math.inf if shorter > WIDE else 0
    # A request that fails is spared its work, and leaves the timings.
    dropped = math.log((1 - old.error_rate) / (1 - new.error_rate)) if served else 0
    return abs(shorter) + max(dropped, 0)
