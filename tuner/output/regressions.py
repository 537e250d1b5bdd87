"""What a winner made much worse, and the constraint that would have prevented it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tuner.config.metrics import RATES, TIMINGS, Constraint, Metric
from tuner.config.workload import Level
from tuner.metrics.summary import LevelSummary
from tuner.output.decide_line import decide_line
from tuner.output.text import figure, label, listed

MUCH_WORSE = 1.5
NOTABLE = 1.05  # launches of the same flags differ by a few percent anyway

USUAL = (
    Metric("latency", "p50"),
    Metric("latency", "p95"),
    Metric("ttft", "p50"),
    Metric("ttft", "p95"),
    Metric("itl", "p99"),
    Metric("output_tokens_per_s"),
    Metric("error_rate"),
)
"""The figures that every table of levels shows."""


def badness(metric: Metric, before: float | None, after: float | None) -> float | None:
    """How many times as bad `after` is: above 1 is worse, whichever way the metric runs."""
    if before is None or after is None:
        return None
    top, bottom = (before, after) if metric.higher_is_better else (after, before)
    if top == bottom:
        return 1.0
    return top / bottom if bottom > 0 else math.inf


@dataclass(frozen=True)
class Slip:
    """One figure at one level."""

    metric: Metric
    level: Level
    before: float
    after: float
    ratio: float


@dataclass(frozen=True)
class Regression:
    """The worst slip of one kind of figure, such as TTFT, with the usual figures beside it."""

    worst: Slip
    others: list[Slip]
    constraint: Constraint  # the baseline meets it and the winner does not

    @property
    def command(self) -> str:
        return decide_line([self.constraint])

    def __str__(self) -> str:
        slip = self.worst
        extent = "worse" if math.isinf(slip.ratio) else f"{slip.ratio:,.1f} times as bad"
        text = (
            f"{label(slip.metric)} is {extent} at {slip.level}: "
            f"{figure(slip.metric, slip.before)} before, {figure(slip.metric, slip.after)} after."
        )
        names = dict.fromkeys(label(other.metric) for other in self.others if other.metric != slip.metric)
        return f"{text} Also over {MUCH_WORSE} times as bad: {listed(list(names))}." if names else text


def paired(
    before: Sequence[LevelSummary], after: Sequence[LevelSummary]
) -> list[tuple[LevelSummary, LevelSummary]]:
    """The levels that both sides played."""
    later = {summary.level: summary for summary in after}
    return [(summary, later[summary.level]) for summary in before if summary.level in later]


def regressions(before: Sequence[LevelSummary], after: Sequence[LevelSummary]) -> list[Regression]:
    """Every figure that is over 1.5 times as bad at any level, in all traffic or a tier, by kind."""
    kinds: dict[tuple[str | None, str], list[Slip]] = {}
    for old, new in paired(before, after):
        for metric in _metrics(old):
            was, now = old.value(metric), new.value(metric)
            if was is None or now is None or (was <= 0 and metric.name in TIMINGS):
                continue
            if (ratio := badness(metric, was, now) or 1) > MUCH_WORSE:
                kind = (metric.tier, "rates" if metric.higher_is_better else metric.name)
                kinds.setdefault(kind, []).append(Slip(metric, old.level, was, now, ratio))
    found = []
    for slips in kinds.values():
        usual = [slip for slip in slips if replace(slip.metric, tier=None) in USUAL]
        worst = max(
            slips, key=lambda slip: (round(slip.ratio, 1), slip in usual, slip.metric.statistic or "")
        )
        others = [slip for slip in usual if slip is not worst]
        found.append(Regression(worst, others, _constraint(worst, before)))
    return sorted(found, key=lambda regression: -regression.worst.ratio)


def _metrics(summary: LevelSummary) -> Iterator[Metric]:
    for tier in (None, *summary.tiers):
        for name in TIMINGS:
            for statistic in getattr(summary, f"{name}_ms"):
                yield Metric(name, statistic, tier=tier)
        yield from (Metric(name, tier=tier) for name in (*RATES, "error_rate"))


def _constraint(slip: Slip, baseline: Sequence[LevelSummary]) -> Constraint:
    """A limit on every level where the baseline would meet it there too, else on the one level."""
    metric = slip.metric
    limit = two_digits(
        slip.before / MUCH_WORSE if metric.higher_is_better else min(slip.before * MUCH_WORSE, 1e12),
        upwards=metric.higher_is_better,
    )
    values = [summary.value(metric) for summary in baseline]
    if all((badness(metric, limit, value) or (2 if value is None else 0)) <= 1 for value in values):
        return Constraint(metric, limit)
    return Constraint(replace(metric, level=slip.level.value), limit)


def two_digits(value: float, *, upwards: bool) -> float:
    """Rounded towards the stricter side, so that the limit still excludes the winner."""
    if value <= 0:
        return 0
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    steps = round(value / unit, 9)
    return float(f"{(math.ceil(steps) if upwards else math.floor(steps)) * unit:.2g}")
