"""One confirmation in its study: fresh launches of plain vLLM, in pairs, for as long as the verdict needs."""

import math
from collections.abc import Sequence
from itertools import count, takewhile

from tuner.config.flags import Flags
from tuner.metrics.harm import Harm
from tuner.metrics.scoring import worst_excess
from tuner.records.experiment import Confirmation, ConfirmationPlan, Entrant, Measurement
from tuner.records.log import Log
from tuner.records.ranking import log_lead
from tuner.search.accidents import is_spent, sound
from tuner.search.policy import MOST_BRIEF_PAIRS, MOST_PAIRS, NEAR_LIMIT
from tuner.search.problem import Problem
from tuner.search.safety import screened_harms
from tuner.search.step import Step, planned
from tuner.search.verdict import Evidence, Ruling, judge
from tuner.vllm.precision import precision
from tuner.vllm.rules import rejection
from tuner.workload.length import (
    brief_lengths,
    for_harms,
    full_length,
    is_divisible,
    paired_length,
    shows_every_tier,
)

_DRAWS = 100  # set aside for each confirmation


def new_plan(log: Log, finalist: Entrant, alternative: Entrant | None, pairs: int | None) -> ConfirmationPlan:
    """With no number of `pairs`, it ends once the answer is known."""
    taken = {plan.name for plan in log.plans}
    names = (f"confirm-{finalist.trial:03}" + f".{turn}" * (turn > 1) for turn in count(1))
    return ConfirmationPlan(
        name=next(name for name in names if name not in taken),
        finalist=finalist,
        alternative=alternative,
        pairs=pairs or MOST_PAIRS,
        sequential=not pairs,
    )


def briefly(plan: ConfirmationPlan, log: Log, problem: Problem) -> ConfirmationPlan:
    """With short pairs, on a trial's first try, if a screen leaves no figure in doubt."""
    config, baseline, trial = problem.config, log.baseline, log.trial(plan.finalist.trial)
    first = plan.sequential and all(other.finalist.trial != trial.number for other in log.plans)
    suited = trial.requests and is_divisible(config) and shows_every_tier(config, trial.requests)
    brief = (
        first and suited and _is_clear(problem, baseline, trial, _harms_in_sight(problem, baseline, trial))
    )
    return plan.model_copy(update={"brief": True, "pairs": MOST_BRIEF_PAIRS}) if brief else plan


def evidence_of(test: Confirmation, log: Log, problem: Problem, *, alternative: bool = False) -> Evidence:
    earlier = list(takewhile(lambda other: other is not test, log.confirmations))
    if alternative and test.same_precision:
        test = test.same_precision.model_copy(update={"baseline": test.baseline})
    baseline, lead = log.baseline, log_lead(log.baseline, log.trial(test.trial))
    return Evidence(
        test,
        attempt=len(earlier) + 1,
        quality=log.quality.get(precision(test.flags)),
        search_lead=lead if lead is not None and baseline and baseline.feasible else math.inf,
        baseline_served=bool(baseline and baseline.served),
        baseline_refused=bool(rejection(log.config.baseline_flags, problem.environment)),
        earlier=[launch for other in earlier if other.flags == test.flags for launch in other.finalist],
        witness=lead if test.brief else None,
    )


def next_launch(plan: ConfirmationPlan, log: Log, problem: Problem) -> Step | None:
    test = log.confirmations[log.plans.index(plan)] if plan in log.plans else log.confirmation(plan)
    evidence = evidence_of(test, log, problem)
    ruling, trial = judge(evidence, log.config), log.trial(test.trial)
    if not plan.brief:
        return paired_launch(plan, evidence, ruling, log, problem, _length(problem, log.baseline, trial))
    lengths = brief_lengths(problem.config, problem.workload, served_cleanly(trial))
    return paired_launch(plan, evidence, ruling, log, problem, *lengths)


def paired_launch(
    plan: ConfirmationPlan,
    evidence: Evidence,
    ruling: Ruling,
    log: Log,
    problem: Problem,
    length: list[int],
    further: Sequence[int] = (),
) -> Step | None:
    """Baseline, finalist, finalist, baseline, and so on, so that a drift favours neither."""
    test = evidence.test
    sides: dict[str, tuple[Flags, list[Measurement]]] = {"finalist": (test.flags, test.finalist)}
    if not evidence.baseline_refused and (sound(test.baseline) or not is_spent(test.baseline)):
        sides = {"baseline": (log.config.baseline_flags, test.baseline), **sides}
    counts = [len(sound(launches)) for _, launches in sides.values()]
    done, between_pairs = min(counts), len(set(counts)) == 1
    stuck = any(is_spent(launches) and len(sound(launches)) == done for _, launches in sides.values())
    enough = stuck or (test.sequential and ruling.settled and between_pairs)
    wanted = 0 if ruling.final else min(done if enough else max(done + 1, 2), test.pairs)
    if other := test.same_precision:
        sides = {"same-precision": (other.flags, other.finalist), **sides}
    due = {
        name: side for name, side in sides.items() if len(sound(side[1])) < wanted and not is_spent(side[1])
    }
    if not due:
        return None
    turn = min(len(launches) for _, launches in due.values())
    name = [name for name, (_, launches) in due.items() if len(launches) == turn][-(turn % 2)]
    flags, launches = due[name]
    pair, first = len(sound(launches)) + 1, next(iter(test.launches), None)
    length = first.requests if first else length
    drawn = bool(first.draw) if first else problem.workload.is_drawn
    draw = drawn * (pair + _DRAWS * (evidence.attempt - 1))
    fields = {"phase": f"{plan.name}-{pair}", "requests": length, "draw": draw, "confirmation": plan}
    fields["further"] = further if name == "finalist" and any(further) else []
    # Once there is an interval, a pair is begun only if it can be finished.
    pair_s = sum(played[-1].repeat_s for _, played in due.values() if played) * (done >= 2 and between_pairs)
    launch = planned(log, "confirm", f"{plan.name}-{turn + 1}-{name}", flags, **fields)
    return Step(launch, 0, pair_s, node=log.nodes.get(launch.phase, ""), pooled=True)


def _harms_in_sight(problem: Problem, baseline: Measurement | None, finalist: Measurement) -> list[Harm]:
    return screened_harms(baseline, finalist, problem.config, -NEAR_LIMIT)


def _is_clear(
    problem: Problem, baseline: Measurement | None, finalist: Measurement, harms: list[Harm]
) -> bool:
    """Whether the finalist leads by far, with no limit or harm in sight."""
    timed = [limit for limit in problem.config.limits if limit.metric.name != "error_rate"]
    margins = [-(worst_excess(finalist.judged, limit) or 0) for limit in timed]
    return min([log_lead(baseline, finalist) or 0, *margins]) > NEAR_LIMIT and not harms


def served_cleanly(screen: Measurement) -> int:
    return 0 if any(at.error_rate for at in screen.levels) else sum(at.succeeded for at in screen.levels)


def _length(problem: Problem, baseline: Measurement | None, finalist: Measurement) -> list[int]:
    config, workload, harms = problem.config, problem.workload, _harms_in_sight(problem, baseline, finalist)
    clear = _is_clear(problem, baseline, finalist, harms)
    length = paired_length(config, workload, clear=clear, served=served_cleanly(finalist) * clear)
    return for_harms(config, workload, length, harms)


def closed_count(log: Log, problem: Problem) -> int:
    """How many confirmations are over once a run ends. Only the last may go on, given more time.

    A fixed number of pairs allows for one look, so once it has been judged it is never extended.
    """
    if not log.plans or (last := log.confirmations[-1]).closed:
        return len(log.plans)
    ruling = judge(evidence_of(last, log, problem), log.config)
    judged = not last.sequential and (ruling.gain is not None or ruling.settled)
    return len(log.plans) - (not judged and next_launch(log.plans[-1], log, problem) is not None)


def confirmation_s(problem: Problem, baseline: Measurement, finalist: Measurement) -> float:
    """What a confirmation should take, going by the two screens."""
    config, full = problem.config, full_length(problem.workload)
    wanted, sides = sum(_length(problem, baseline, finalist)), (baseline, finalist)
    startups_s = [side.fresh_startup_s for side in sides if side.fresh_startup_s]
    startup_s = min(startups_s, default=0)  # a longer one held a download
    played_s = sum(
        (side.repeat_s - side.fresh_startup_s) * wanted / sum(side.requests or full) for side in sides
    )
    return config.confirm.usual_pairs * (2 * startup_s + played_s)
