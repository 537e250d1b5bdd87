"""Says what to measure next, from the log alone. It keeps nothing but what is slow to work out again."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tuner.config.flags import Flags, changes
from tuner.errors import TunerError
from tuner.records.experiment import Ending, LeverAccount, Measurement, Outcome, Trial
from tuner.records.log import Log
from tuner.search.accidents import control_for, is_settled, is_spent, require_a_start, sound
from tuner.search.account import account
from tuner.search.decision import Decision
from tuner.search.effects import Effects
from tuner.search.pairs import briefly, confirmation_s, new_plan, next_launch
from tuner.search.policy import NEAR_LIMIT, WIDE
from tuner.search.problem import Problem
from tuner.search.samples import sample_steps
from tuner.search.searching import SearchEnd, Waiting, extension, search_step
from tuner.search.shortlist import Shortlist
from tuner.search.step import Situation, Step, control_step, planned, planned_screen
from tuner.search.variants import REPEAT_DRAW, Variants, unfit
from tuner.vllm.precision import precision
from tuner.workload.length import at_the_peak, longer_screen, screening_length


class Planner:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._config = problem, problem.config
        self._effects = Effects(problem)
        self._shortlist: Shortlist | None = None

    def next_step(self, log: Log, now: Situation) -> Step | SearchEnd | Waiting | None:
        """None once nothing is left that there is time for. Raises TunerError where the run cannot go on."""
        if (working := control_for(log)) and now.left_s > 0:
            return control_step(working, log)
        if now.owner and log.run.stage != "confirm" and not is_settled(log.of("baseline")):
            if now.left_s <= 0:
                raise TunerError(
                    "time ran out before the baseline was measured. Resume with a larger --time."
                )
            return self._baseline(log)
        if log.run.stage != "confirm":
            return search_step(log, now, self._problem, self.shortlist(log))
        require_a_start([launch for launch in (log.baseline, *log.trials) if launch])
        return next(filter(now.affords, self._after_the_search(log, now)), None) if now.left_s > 0 else None

    def outcome(self, log: Log, *, predict: bool) -> Outcome:
        """`predict` lets the simulator add its estimates, which takes time."""
        return self._effects.explained(Decision(log, self._problem).outcome, log, predict=predict)

    def account(self, log: Log, ending: Ending) -> list[LeverAccount]:
        return list(account(log, self._problem, ending, partial(self.shortlist(log).barrier_to, log)))

    def shortlist(self, log: Log) -> Shortlist:
        self._shortlist = self._shortlist or Shortlist(self._problem, log.baseline)
        return self._shortlist

    def _baseline(self, log: Log) -> Step:
        config = self._config
        # Without confirmation nothing longer follows, and a capacity has no fixed levels to shorten.
        in_full = config.confirm.launches == 0 or config.seeks_capacity
        length = [] if in_full else screening_length(config, self._problem.workload)
        flags = config.baseline_flags
        return Step(planned_screen(log, "baseline", "baseline", flags, requests=length, seed=config.seed))

    def _after_the_search(self, log: Log, now: Situation) -> Iterator[Step]:
        """All that is still wanted, the most pressing first."""
        decision = Decision(log, self._problem)
        if decision.is_open:
            yield from filter(None, [next_launch(log.plans[-1], log, self._problem)])
            return
        pairs = now.pairs_asked or self._config.confirm.launches
        asked = now.pairs_asked and all(test.closed for test in log.confirmations)
        if trial := (pairs != 0 and decision.finalist) or (asked and decision.to_repeat()):
            yield from self._undoing(trial, log)
            finalist, other = decision.entrant(trial), None
            # The alternative changes no verdict, so it is launched only where a number of pairs was named.
            changes_precision = precision(finalist.flags) != precision(self._config.baseline_flags)
            if pairs and changes_precision and (second := decision.alternative.contender):
                yield from self._undoing(second, log, offered=True)
                other = decision.alternative.entrant(second)
            plan = briefly(new_plan(log, finalist, other, pairs), log, self._problem)
            yield from filter(None, [next_launch(plan, log, self._problem)])
            return
        outcome = decision.outcome
        if outcome.verdict != "improved":
            yield from self._rechecks(decision, log)
        yield from sample_steps(outcome.winner, log, self._problem)
        if outcome.verdict != "improved":
            return
        if outcome.same_precision and (second := decision.alternative.finalist):
            yield from self._undoing(second, log, offered=True)
        if log.run.explain and outcome.winner is not None and outcome.trial is not None:
            variants = Variants(log, self._problem, log.trial(outcome.trial))
            reverted = self._effects.reverted(outcome.winner)
            for flags in [outcome.winner, *reverted.values()] * (len(reverted) > 1):
                if not (unfit(flags, self._problem, variants.trial.max_model_len) or variants.screen(flags)):
                    yield Step(self._variant(flags, log))

    def _undoing(self, trial: Trial, log: Log, *, offered: bool = False) -> Iterator[Step]:
        entered = {at.trial for plan in log.plans for at in (plan.finalist, plan.alternative) if at}
        if self._config.confirm.launches == 0 or trial.number in entered or not log.baseline:
            return
        variants = Variants(log, self._problem, trial, offered=offered)
        reserve_s = 0 if offered else confirmation_s(self._problem, log.baseline, trial)
        if (earned := variants.screen(variants.earned)) and earned.purpose == "variant":
            yield from filter(None, [extension(earned, log, self.shortlist(log), reserve_s)])
        repeat = {"draw": REPEAT_DRAW, "requests": longer_screen(trial.requests, self._problem.workload)}
        for flags, worth in self._effects.to_undo(variants, log):
            if worth >= WIDE and variants.is_missed(flags):
                continue
            # A prediction is a second witness for a change, unless that takes something away.
            gives_back = changes(variants.earned, flags).keys() & variants.taken_away
            due, doubted = [], gives_back or not worth >= variants.trifle
            if variants.screen(flags) is None:
                glance = worth >= WIDE and not log.of("variant", flags=flags)
                length = at_the_peak(self._config, trial.requests) if glance else trial.requests
                due = [self._variant(flags, log, plainer_than=trial.number, requests=length)]
            elif doubted and variants.trifle <= variants.loss(flags, variants.earned) < NEAR_LIMIT:
                sides = (side for side in (flags, variants.earned) if not variants.screen(side, REPEAT_DRAW))
                due = [self._variant(side, log, **repeat) for side in sides]
            yield from (Step(launch, reserve_s, trial.repeat_s) for launch in due)
        for side in (variants.earned, self._config.baseline_flags) if variants.taken_away else ():
            if variants.strain(side) is None:
                yield Step(planned_screen(log, "strain", "strain", side, phase="strain"))

    def _variant(self, flags: Flags, log: Log, **fields: Any) -> Measurement:
        return planned_screen(log, "variant", f"explain-{len(log.of('variant')) + 1}", flags, **fields)

    def _rechecks(self, decision: Decision, log: Log) -> Iterator[Step]:
        """Measures afresh what would otherwise be reported from a screen or a shared launch."""
        paired = any(launch.purpose == "confirm" for launch in decision.baseline_launches)
        nearest = None if decision.lost or decision.baseline_holds else decision.nearest_miss()
        for screen in filter(None, (None if paired else log.baseline, nearest)):
            tries = log.of("recheck", flags=screen.flags)
            thin = self._problem.is_short(screen) or (screen.shared and self._config.confirm.launches != 0)
            if thin and screen.levels and not (sound(tries) or is_spent(tries)):
                name = f"recheck-{screen.id}-{len(tries) + 1}"
                yield Step(planned(log, "recheck", name, screen.flags, requests=self._problem.reportable))
