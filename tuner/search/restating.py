"""The same measurements under another objective, or other limits."""

from dataclasses import replace
from itertools import zip_longest
from operator import lt

from tuner.config.units import count
from tuner.records.experiment import Confirmation, Outcome
from tuner.records.log import Log
from tuner.search.comparison import judged
from tuner.search.decision import Decision
from tuner.search.pairs import evidence_of, served_cleanly
from tuner.search.problem import Problem
from tuner.search.variants import Variants
from tuner.search.verdict import outcome_of, settle_with
from tuner.workload.length import reportable_length


def decided_again(log: Log, problem: Problem, past: Outcome | None) -> tuple[Log, Outcome]:
    """Under the goal in `problem`, with the search closed."""
    config, same_objective = problem.config, problem.config.objective == log.config.objective
    limits, is_thin = log.config.limits, bool(log.plans) and all(plan.brief for plan in log.plans)
    entries = [
        judged(entry, log.baseline, config) if entry.levels and not entry.failure else entry
        for entry in log.entries
    ]
    run = log.run.model_copy(
        update={"stage": "confirm", "ending": log.run.ending or "time", "closed": len(log.plans)}
    )
    run.estimates = run.estimates if same_objective else {}
    log = replace(log, config=config, entries=entries, run=run)

    offers = [at.flags for at in past.offers if at.confirmed and same_objective] if past else []
    proved = [past and past.winner, *offers]

    def still_counts(test: Confirmation) -> bool:
        """Pairs that were played for another goal may refute any flags, but crown no new winner."""
        outcome = outcome_of(evidence_of(test, log, problem), config)
        variants = Variants(log, problem, log.trial(test.trial))
        fits = same_objective or variants.does_as_well(test.flags, variants.trial.flags)
        first, served = (test.finalist or test.launches)[0], served_cleanly(variants.trial)
        enough = reportable_length(
            config, problem.workload, max(2, len(test.finalist)), clear=True, served=served
        )
        played = map(sum, zip_longest(first.requests, first.further, fillvalue=0))
        short = any(map(lt, played, enough))
        crowns = outcome.verdict == "improved" and test.flags not in proved
        return outcome.confirmed and (fits or test.flags == variants.trial.flags) and not (crowns or short)

    tests = zip(log.plans, log.confirmations, strict=True)
    kept = [plan for plan, test in tests if test.launches and still_counts(test)]
    apart = {"purpose": "recheck", "confirmation": None}
    entries = [entry if entry.confirmation in (None, *kept) else entry.changed(**apart) for entry in entries]
    log = replace(log, entries=entries, run=run.model_copy(update={"closed": len(kept)}))
    outcome = Decision(log, problem, "it has had no fresh launches under this goal").outcome
    if outcome.verdict == "keep-baseline" and is_thin and problem.config.limits != limits:
        outcome.reason += f" But the baseline played too few requests to prove a new limit. {settle_with(3)}"
        outcome.conclusive = False
    if unknown := sum(trial.state == "stopped" and trial.is_unknown for trial in log.trials):
        outcome.reason += f" How {count(unknown, 'abandoned trial')} would do under this goal is unknown."
    return log, outcome
