"""The ruling of `tuner gate`: a confirmation in which a change need not gain, but must be shown not to lose.

`win` is no worse, `out` is worse, and `keep` is unsure.
"""

import math
from dataclasses import replace

from tuner.config.model import Config
from tuner.metrics.harm import Harm, harms
from tuner.metrics.scoring import violations
from tuner.records.experiment import Measurement
from tuner.records.ranking import pooled_levels
from tuner.search.accidents import sound
from tuner.search.comparison import unequal_work
from tuner.search.policy import CHANGE_RISK, CHANGE_RULED_OUT, HARMLESS, NEAR_LIMIT, TRIES, WIDE
from tuner.search.safety import is_unvouched, paired_harms
from tuner.search.verdict import (
    EQUAL_WORK,
    Evidence,
    Ruling,
    barring,
    needs_more_pairs,
    score_lead,
    share_of_risk,
)


def judge_change(evidence: Evidence, config: Config) -> Ruling:
    test = evidence.test
    before, after = sound(test.baseline), sound(test.finalist)
    if barred := barring(evidence, config):
        sure = barred.conclusive or sum(bool(launch.failure) for launch in test.finalist) >= TRIES
        # A ruling that is not final is one on limits.
        runs = any(launch.served for launch in test.baseline)
        shared = not runs or (not barred.final and violations(pooled_levels(before), config.limits))
        if barred.kind == "out" and shared:
            too = "breaks a limit too" if runs else "does not run either"
            return replace(barred, kind="keep", reason=f"{barred.reason}, but the baseline {too}")
        return replace(barred, kind=barred.kind if sure else "keep")
    pairs = min(len(before), len(after))
    if pairs < 2:
        return Ruling("keep", "has nothing to be compared with, since the baseline does not run", final=True)
    before, after, look = before[:pairs], after[:pairs], evidence.first_look
    share = share_of_risk(1, pairs, test.pairs, sequential=test.sequential, first_look=look)
    ruling = _weigh(before, after, CHANGE_RISK * share, config)
    if ruling.kind == "win" and evidence.quality and is_unvouched(evidence.quality, config):
        reason = f"is no slower, but no check could judge its answers: {evidence.quality.reason}"
        ruling = replace(ruling, kind="keep", reason=f"{reason}. `quality.check: false` waives that")
    early = pairs < look or (ruling.kind == "win" and needs_more_pairs(evidence, config))
    return replace(ruling, settled=ruling.settled and not early)


def felt_harms(before: list[Measurement], after: list[Measurement], config: Config) -> list[Harm]:
    """Those beyond the error of one measurement's tail, whatever the change gains."""
    found = harms(pooled_levels(before), pooled_levels(after), config)
    return [harm for harm in found if math.log(harm.after / harm.before) > NEAR_LIMIT]


def _weigh(before: list[Measurement], after: list[Measurement], risk: float, config: Config) -> Ruling:
    if (lead := score_lead(before, after, risk, config)) is None:
        return Ruling("keep", "has a score that does not compare with the baseline's")
    old, new, gain, several = pooled_levels(before), pooled_levels(after), lead.gain, len(before) > 2
    flattered, burdened = unequal_work(old, new, config), unequal_work(new, old, config)
    loss, harmless = -lead.mean, math.log1p(HARMLESS)
    if loss - burdened > max(harmless, lead.margin):
        return Ruling("out", f"is worse, by over {HARMLESS:.0%} and more than the noise", gain=gain)
    if harmed := paired_harms(before, after, NEAR_LIMIT, config):
        return Ruling("out", f"makes {harmed[0]}", settled=several, gain=gain)
    if suspect := felt_harms(before, after, config):
        return Ruling("keep", f"makes {suspect[0]}, which may be noise", settled=False, gain=gain)
    allowed = min(harmless, math.log1p(CHANGE_RULED_OUT) - lead.margin)
    if loss + flattered <= allowed:
        return Ruling("win", f"is no worse: a loss of {CHANGE_RULED_OUT:.0%} is ruled out", gain=gain)
    if loss <= allowed or loss > max(harmless, lead.margin):
        reason = f"did other work than the baseline, so the two do not compare. {EQUAL_WORK}"
        return Ruling("keep", reason, settled=several and max(flattered, burdened) > WIDE, gain=gain)
    reason = f"may be worse: a pass takes a loss under {HARMLESS:.0%}, with {CHANGE_RULED_OUT:.0%} ruled out"
    return Ruling("keep", reason, settled=False, gain=gain)
