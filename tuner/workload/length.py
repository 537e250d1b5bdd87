"""How long a benchmark is. A length is the number of requests measured at each of the config's levels.

Scores compare only at one length, since another length has other requests and other tails.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from operator import sub

from tuner.config.metrics import Metric
from tuner.config.model import Config
from tuner.config.workload import MAX_USERS, Level
from tuner.metrics.harm import Harm
from tuner.metrics.summarise import needed_for_tail
from tuner.workload.source import Workload

_SCREEN_S = 30  # of measuring at each level, on a slow server
_GUIDED_SCREEN = 1, 12  # rounds and seconds
_SCREEN_ARRIVALS_S = 10
_FEWEST_SCREENED = 8
_FEWEST_ARRIVALS = 48  # with fewer, requests seldom meet
_FEWEST_REPORTED = 16
_ROUNDS = 2  # requests for each user
_SWINGS = 5  # times as many arrivals in a pair, since a queue's tail comes from slow swings in their rate
_LONGEST_LAP_S = 300
_CLEAN_RUN = 3  # no failure in 3 / x requests shows, at 95%, an error rate under x


def full_length(workload: Workload) -> list[int]:
    return [workload.requests_at(level) for level in workload.config.levels]


def screening_length(config: Config, workload: Workload) -> list[int]:
    """Enough to rank candidates, which all get the same requests. Its tails are not to be reported.

    The guided sampler needs less: it pools the screens of similar candidates, and replays the close ones.
    """
    rounds, seconds = _GUIDED_SCREEN if config.sampler == "guided" else (_ROUNDS, _SCREEN_S)

    def wanted(level: Level) -> float:
        if level.kind != "concurrency":
            return max(_FEWEST_ARRIVALS, _SCREEN_ARRIVALS_S * workload.arrivals_per_s(level))
        return max(_FEWEST_SCREENED, level.value * max(rounds, seconds / workload.cycle_s))

    return [min(math.ceil(wanted(level)), workload.requests_at(level)) for level in workload.config.levels]


def longer_screen(screen: list[int], workload: Workload) -> list[int]:
    """For a second look at what a screen left in doubt."""
    return [min(2 * played, most) for played, most in zip(screen, full_length(workload), strict=False)]


def at_the_peak(config: Config, screen: list[int]) -> list[int]:
    """Only the heaviest level that is scored."""
    loads = [level.value for level in config.workload.levels]
    peak = max(metric.level or max(loads) for metric in config.objective)
    return [requests * (load == peak) for requests, load in zip(screen, loads, strict=False)]


def strained(config: Config, workload: Workload) -> tuple[Level, int]:
    """Twice the peak load, and the requests of a screen there."""
    screens = dict(zip(config.workload.levels, screening_length(config, workload), strict=True))
    peak = max(screens, key=lambda level: level.value)
    load = min(2 * peak.value, MAX_USERS) if peak.kind == "concurrency" else 2 * peak.value
    return Level(peak.kind, load), 2 * screens[peak]


def is_divisible(config: Config) -> bool:
    """Whether a few requests meet the same load as many. A trace, a burst and arrivals take time to queue."""
    return config.workload.warmup and config.workload.levels[0].kind == "concurrency"


def shows_every_tier(config: Config, length: list[int]) -> bool:
    return all(min(length) * _share(config, tier.name) >= _FEWEST_SCREENED for tier in config.workload.tiers)


def reportable_length(
    config: Config, workload: Workload, launches: int = 1, *, clear: bool = False, served: int = 0
) -> list[int]:
    """The shortest at which `launches` launches, taken together, carry the config's tails and error limits.

    It is never above the full length. Each launch plays a written `requests`, but where the result is
    `clear` they share it. Requests that were `served` before with no failure count towards an error limit.
    """
    shape, full = config.workload, full_length(workload)
    if (shape.requests and not clear) or not is_divisible(config):
        return full
    rounds = 1 if clear else _ROUNDS
    length: dict[Level, int] = {}
    for level, most in sorted(zip(shape.levels, full, strict=True), key=lambda pair: pair[0].value):
        counted = served + launches * sum(length.values())
        needed = max(shape.requests or 0, _needed(config, level, most * launches, counted))
        length[level] = min(
            most, max(_FEWEST_REPORTED, rounds * int(level.value), math.ceil(needed / launches))
        )
    return [length[level] for level in shape.levels]


def paired_length(config: Config, workload: Workload, *, clear: bool, served: int = 0) -> list[int]:
    """Of each launch in a confirmation. `clear`: the finalist leads by far, with no limit in sight."""
    length = reportable_length(config, workload, fewest_pairs(config, workload), clear=clear, served=served)
    shape = config.workload
    if shape.requests or not (shape.rate and shape.warmup):
        return length
    return [
        max(requests, min(_SWINGS * requests, math.ceil(_LONGEST_LAP_S * rate)))
        for rate, requests in zip(shape.rate, length, strict=True)
    ]


def for_harms(config: Config, workload: Workload, length: list[int], suspected: Sequence[Harm]) -> list[int]:
    """Where a harm is suspected, each launch carries that figure's tail by itself: a thin one hides it."""
    if config.workload.requests or not is_divisible(config):
        return length

    def needed(level: Level) -> int:
        tails = (replace(harm.metric, statistic="p95") for harm in suspected if harm.level == str(level))
        wanted = max((needed_for_tail(tail) / _share(config, tail.tier) for tail in tails), default=0)
        return min(math.ceil(wanted), _SWINGS * workload.requests_at(level))

    return list(map(max, length, map(needed, config.workload.levels)))


def brief_lengths(config: Config, workload: Workload, served: int) -> tuple[list[int], list[int]]:
    """What both sides play to prove a clear lead, and what the finalist adds for its tails and limits."""
    whole = reportable_length(config, workload, 2, clear=True, served=served)
    paired = list(map(min, whole, screening_length(config, workload)))
    return paired, list(map(sub, whole, paired))


def fewest_pairs(config: Config, workload: Workload) -> int:
    """Pairs that draw their own requests give one figure each, and two figures say little of their spread."""
    return min(2 + workload.is_drawn, config.confirm.launches or 3)


def _share(config: Config, tier: str | None) -> float:
    weights = {each.name: each.weight for each in config.workload.tiers}
    return weights[tier] / sum(weights.values()) if tier else 1


def _needed(config: Config, level: Level, most: int, counted: int) -> float:
    """Failures come with load, so the peak plays what an error limit needs beyond the `counted` requests."""
    is_peak = level.value == max(each.value for each in config.workload.levels)

    def for_figure(metric: Metric, limit: float = 0) -> float:
        share = _share(config, metric.tier)
        if metric.name != "error_rate":  # a reply has many gaps between its tokens
            return 0 if metric.name == "itl" else needed_for_tail(metric) / share
        if not limit:
            return most
        return (
            _CLEAN_RUN / limit / share if metric.level else (_CLEAN_RUN / limit / share - counted) * is_peak
        )

    figures = [*((metric, 0.0) for metric in config.objective), *((c.metric, c.limit) for c in config.limits)]
    return max(
        (for_figure(*figure) for figure in figures if figure[0].level in (None, level.value)), default=0
    )
