"""From one confirmation to its outcome. Both sides are judged by one rule, and too little is called that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from tuner.config.model import Config
from tuner.config.units import count
from tuner.metrics.capacity import least_capacity_spread
from tuner.metrics.harm import Harm, harms
from tuner.metrics.scoring import levels_of, violations
from tuner.records.experiment import Confirmation, Gain, Measurement, Offer, Outcome, Verdict
from tuner.records.quality import QualityCheck
from tuner.records.ranking import pooled_levels
from tuner.search.accidents import is_spent, sound
from tuner.search.comparison import Lead, Levels, as_share, compare, log_ratios, unequal_work
from tuner.search.limits import limit_evidence, surely_breaks
from tuner.search.policy import FIRST_SHARE, GAIN_RISK, LIMIT_RISK, PAIRS_NEAR_A_LIMIT, TIE, TRIES
from tuner.search.safety import is_unvouched, paired_harms

_VERDICTS: dict[str, Verdict] = {"win": "improved", "keep": "keep-baseline", "out": "infeasible"}
EQUAL_WORK = "This is inconclusive: a run with `workload.ignore_eos: true` settles it"


@dataclass(frozen=True)
class Evidence:
    test: Confirmation
    attempt: int = 1  # which of the study's confirmations it is
    quality: QualityCheck | None = None
    search_lead: float = math.inf  # the finalist's; infinite if the baseline broke a limit there
    baseline_served: bool = False  # in the search
    baseline_refused: bool = False  # by vLLM's own rules, so that it is never launched
    earlier: Sequence[Measurement] = ()  # these flags' launches in earlier confirmations
    witness: float | None = None  # the lead in the screens, where the pairs are of their length

    @property
    def first_look(self) -> int:
        """The pairs that can well prove a gain. Two draws alone say little of their spread."""
        return 2 + (any(launch.draw for launch in self.test.finalist) and self.witness is None)

    @property
    def ever(self) -> list[Measurement]:
        return sound([*self.earlier, *self.test.finalist])

    @property
    def pairs(self) -> int:
        """Beside a baseline that cannot run, each launch of the finalist counts as one."""
        before, after = len(sound(self.test.baseline)), len(sound(self.test.finalist))
        return after if _baseline_cannot_run(self) else min(before, after)


@dataclass(frozen=True)
class Ruling:
    """`out`: this finalist gives way to the next. `settled`: more pairs are not worth their cost."""

    kind: Literal["win", "keep", "out"]
    reason: str
    conclusive: bool = True
    settled: bool = True
    gain: Gain | None = None
    final: bool = False  # no further launch can change it, however many were planned
    repeatable: bool = True  # another confirmation could settle it
    offer: Offer | None = None  # where it would have won, but for a price

    def refutes(self, win: "Ruling") -> bool:
        if self.kind == "out":
            return self.conclusive or not self.final  # else accidents ended it
        apart = self.gain and win.gain and (self.gain.high or 0) < (win.gain.low or 0)
        return self.conclusive or bool(apart)


def settle_with(pairs: int) -> str:
    return f"This is inconclusive: `tuner resume DIR --confirm {pairs}` measures it again."


def share_of_risk(attempt: int, pairs: int, most: int, *, sequential: bool, first_look: int = 2) -> float:
    """For the look after `pairs` in a study's confirmation number `attempt`. All shares add up to 1."""
    share = FIRST_SHARE if attempt == 1 else (1 - FIRST_SHARE) / 2 ** (attempt - 1)
    if not sequential or most <= first_look:
        return share
    return share / 2 if pairs == first_look else share / 2 / (most - 2)


def repeated(test: Confirmation) -> str:
    accidents = [launch.failure or "it froze" for launch in test.finalist if launch.broke_down]
    return f"One launch of it failed, and was repeated ({accidents[0]})" if accidents else ""


def outcome_of(evidence: Evidence, config: Config) -> Outcome:
    """Where the finalist is out, the verdict is `infeasible` until another takes its place."""
    test, ruling = evidence.test, judge(evidence, config)
    shown = [*evidence.earlier, *test.finalist] if ruling.kind == "out" else test.finalist
    before, after = (pooled_levels(sound(side)) for side in (test.baseline, shown))
    aside = f" {repeated(test)}." if repeated(test) else ""
    advice = f" {settle_with(min(max(2 * len(test.finalist), 6), 50))}"
    return Outcome(
        verdict=_VERDICTS[ruling.kind],
        confirmed=ruling.kind != "keep" or ruling.gain is not None,
        conclusive=ruling.conclusive,
        reason=f"Trial {test.trial} {ruling.reason}.{aside * (ruling.kind == 'win')}"
        + advice * (ruling.repeatable and not ruling.conclusive),
        winner={"win": test.flags, "keep": config.baseline_flags, "out": None}[ruling.kind],
        trial=test.trial,
        gain=ruling.gain,
        before=before,
        after=after,
        violations=violations(after, config.limits),
        quality=evidence.quality,
        offers=[ruling.offer] if ruling.offer else [],
    )


def barring(evidence: Evidence, config: Config) -> Ruling | None:
    """What keeps the two sides from being weighed: bad answers, crashes, too few pairs or a broken limit."""
    test = evidence.test
    if evidence.quality and evidence.quality.state == "failed":
        return Ruling("out", f"failed the quality check: {evidence.quality.reason}", final=True)
    # A fault that comes and goes must not pass by being tried often enough, so earlier launches count for it.
    crashes = [each.failure for each in evidence.earlier if each.failure and not each.is_unexplained]
    crashes += [launch.failure for launch in test.finalist if launch.failure]
    if len(crashes) >= TRIES:
        certain = all(crash.blame == "flags" for crash in crashes)
        return Ruling(
            "out", f"failed {len(crashes)} times in confirmation ({crashes[-1]})", certain, final=True
        )
    if evidence.pairs < 2:
        return _too_little([] if _baseline_cannot_run(evidence) else test.baseline, test.finalist)
    if broken := violations(pooled_levels(evidence.ever), config.limits):
        certain = surely_breaks(evidence.ever, config)
        settled = certain or not needs_more_pairs(evidence, config)
        return Ruling("out", f"broke {broken[0]} in confirmation", certain, settled)
    return None


def needs_more_pairs(evidence: Evidence, config: Config) -> bool:
    return evidence.pairs < PAIRS_NEAR_A_LIMIT and _is_near_a_limit(evidence, config)


def _is_near_a_limit(evidence: Evidence, config: Config) -> bool:
    """A capacity lies at a limit by its nature."""
    return not config.seeks_capacity and any(found.is_near for found in limit_evidence(evidence.ever, config))


def judge(evidence: Evidence, config: Config) -> Ruling:
    if barred := barring(evidence, config):
        return barred
    pairs, test = evidence.pairs, evidence.test
    before, after = ([at.as_paired for at in sound(side)[:pairs]] for side in (test.baseline, test.finalist))
    if _baseline_cannot_run(evidence):
        ruling = Ruling("win", f"met every constraint in {pairs} fresh launches; the baseline does not run")
    else:
        ruling = _weigh(before, after, evidence, config)
        ruling = _with_endless_queue(ruling, pooled_levels(before), config)
        if pairs < evidence.first_look:
            ruling = replace(ruling, settled=False)
        if ruling.kind == "win" and test.brief:
            ruling = _at_length(ruling, before, sound(test.finalist), config)
    if ruling.kind == "win" and (price := _priced(ruling, before, after, evidence, config)):
        return price
    if ruling.kind == "win" and (suspect := _harms(ruling, before, after, config, 0)):
        reason = f"{ruling.reason}. It makes {suspect[0]}, which may be noise"
        ruling = replace(ruling, reason=reason, conclusive=False, settled=False)
    if ruling.kind == "win" and pairs < PAIRS_NEAR_A_LIMIT and _harms(ruling, before, after, config, -1):
        ruling = replace(ruling, settled=False)
    if ruling.kind == "win" and _is_near_a_limit(evidence, config):
        reason = f"{ruling.reason}. It lies so near a limit that another launch may break it"
        settled = ruling.settled and not needs_more_pairs(evidence, config)
        return replace(ruling, reason=reason, conclusive=False, settled=settled)
    return ruling


def _at_length(win: Ruling, before: list[Measurement], after: list[Measurement], config: Config) -> Ruling:
    """Short pairs miss a rare slow request, so all that the finalist played must bear the win out.

    The baseline played less, which flatters its tails. So that comparison is the least that the gain may be.
    """
    old, new, gain = pooled_levels(before), pooled_levels(after), win.gain
    least = as_share(-fmean(log_ratios(new, old, config.objective) or [0]))
    if gain and gain.low is not None and gain.low > 0 and least > gain.estimate / 4:
        harmed = any(at.before / at.after < 1 - gain.estimate for at in harms(old, new, config))
        if not harmed or surely_breaks(before, config):
            return replace(win, gain=gain.model_copy(update={"low": min(gain.low, least)}))
    return Ruling("keep", "led in short pairs, but its tails are in doubt", conclusive=False)


def gives_way(evidence: Evidence, config: Config) -> bool:
    """Short pairs prove a gain, or that the finalist cannot be used. All else is left to full ones."""
    ruling = evidence.test.brief and judge(evidence, config)
    return bool(ruling and ruling.kind != "win" and not (ruling.final or ruling.offer))


def _harms(
    win: Ruling, before: list[Measurement], after: list[Measurement], config: Config, errors: int
) -> list[Harm]:
    """Where the baseline breaks a limit, mending that comes before any harm."""
    if not (before and win.gain) or violations(pooled_levels(before), config.limits):
        return []
    return paired_harms(before, after, -math.log1p(-win.gain.estimate), config, errors)


def _priced(
    win: Ruling, before: list[Measurement], after: list[Measurement], evidence: Evidence, config: Config
) -> Ruling | None:
    found = _harms(win, before, after, config, 1)
    if not ((unchecked := is_unvouched(evidence.quality, config)) or found):
        return None
    test, price = evidence.test, f"makes {found[0]}" if found else "no check could judge its answers"
    offer = Offer(
        trial=test.trial, flags=test.flags, gain=win.gain, confirmed=True, harms=found, unchecked=unchecked
    )
    return Ruling("out", f"gains, but {price}", settled=win.settled, gain=win.gain, offer=offer)


def _with_endless_queue(ruling: Ruling, before: Levels, config: Config) -> Ruling:
    """Over a baseline that falls behind, a gain has no upper end."""
    behind = [
        at for metric in config.objective for at in levels_of(metric, before) if at.never_settles(metric)
    ]
    if not (behind and ruling.gain and ruling.kind == "win"):
        return ruling
    reason = f"{ruling.reason}. The baseline falls behind at {behind[0].level}, so the gain grows with time"
    return replace(ruling, reason=reason, gain=ruling.gain.model_copy(update={"high": 1.0}))


def _baseline_cannot_run(evidence: Evidence) -> bool:
    """Kills may come from outside, so they do not condemn flags that have served."""
    launches = evidence.test.baseline
    causes = [launch.failure.cause for launch in launches if launch.failure]
    excused = evidence.baseline_served and "killed" in causes
    return evidence.baseline_refused or (is_spent(launches) and len(causes) == len(launches) and not excused)


def _too_little(baseline: list[Measurement], finalist: list[Measurement]) -> Ruling:
    for side, launches in (("the baseline", baseline), ("it", finalist)):
        if is_spent(launches):
            spoilt = [launch for launch in launches if launch not in sound(launches)]
            cause = spoilt[-1].failure or "the load generator was the bottleneck"
            reason = f"cannot be judged: {side} had {len(spoilt)} spoilt launches ({cause})"
            return Ruling("out" if side == "it" else "keep", reason, conclusive=False, final=True)
    reason = "is unconfirmed: time ran out before two pairs were measured"
    return Ruling("keep", reason, conclusive=False, settled=False)


def _weigh(before: list[Measurement], after: list[Measurement], evidence: Evidence, config: Config) -> Ruling:
    pairs, least, test = len(before), config.confirm.min_gain, evidence.test
    look = evidence.first_look
    share = share_of_risk(evidence.attempt, pairs, test.pairs, sequential=test.sequential, first_look=look)
    owed = unequal_work(pooled_levels(before), pooled_levels(after), config)
    raw = score_lead(before, after, GAIN_RISK * share, config, evidence.witness)
    fair = replace(raw, mean=raw.mean - owed) if raw and math.isfinite(owed) else None
    gain, over = fair.gain if fair else None, f"over {count(pairs, 'fresh launch', 'fresh launches')} of each"
    early = test.sequential and pairs == 2
    strays = Ruling(
        "keep", "led in two pairs by far more than in the search, and two can be strays", False, False, gain
    )
    if fair and fair.low > 0 and fair.gain.estimate > least:
        firm = pairs > 2 or fair.low > fair.mean / 4  # else the interval is too wide to be of use
        work = ". Its gain is reduced by what its unequal work could explain" * (owed > TIE)
        won = Ruling("win", f"beat the baseline {over}, and meets the constraints{work}", True, firm, gain)
        return strays if early and evidence.search_lead <= fair.mean / 2 else won
    sides = zip(limit_evidence(before, config), limit_evidence(after, config), strict=True)
    disputed = [pair for pair in sides if any(side.breaks or side.is_near for side in pair)]
    risk = LIMIT_RISK * share / (len(disputed) or 1)
    mended = [(old, old.lead_of(new, risk, config)) for old, new in disputed if old.breaks]
    if proved := [old for old, lead in mended if lead and lead.low > 0]:
        broken = min(proved, key=lambda found: found.is_near)
        reason = f"met every constraint {over}, while the baseline broke {broken.limit}"
        reason += f"{', if narrowly' * broken.is_near}, and the two differ beyond the noise"
        won = Ruling(
            "win", reason, not broken.is_near, pairs >= PAIRS_NEAR_A_LIMIT or not broken.is_near, gain
        )
        return strays if early and math.isfinite(evidence.search_lead) else won
    if raw and raw.gain.estimate > least and (gain is None or gain.estimate <= least):
        reason = "was faster, but did less work than the baseline, or other work, and the gain does not hold "
        reason += f"for equal work. {EQUAL_WORK}"
        return Ruling("out", reason, conclusive=False, settled=pairs > 2 or raw.low > 0, repeatable=False)
    hopeful = bool(fair and as_share(fair.mean + fair.error) > least) or any(
        pairs < PAIRS_NEAR_A_LIMIT or (lead and lead.mean > 2 * lead.error) for _, lead in mended
    )
    conclusive = not mended and gain is not None and (gain.high or 0) < least
    if mended:
        doubt = f"the baseline broke {mended[0][0].limit}, but the two may differ on that only by chance"
    elif gain and conclusive:
        doubt = "it was worse than the baseline" if (gain.high or 0) < 0 else f"any gain is under {least:.0%}"
    else:
        doubt = "the difference is within the noise between launches" if gain else "the scores do not compare"
    settled = conclusive or (pairs > 2 and not hopeful)
    return Ruling("keep", f"did not prove a gain {over}: {doubt}", conclusive, settled, gain)


def score_lead(
    before: list[Measurement],
    after: list[Measurement],
    risk: float,
    config: Config,
    witness: float | None = None,
) -> Lead | None:
    old, new = ([math.log(launch.score) for launch in side if launch.score] for side in (before, after))
    spread = least_capacity_spread([*before[0].levels, *after[0].levels]) if config.seeks_capacity else TIE
    noise: Literal["paired", "separate"] = "paired" if before[0].draw else "separate"
    return compare(old, new, risk, spread, noise, witness) if len(old) == len(new) == len(before) else None
