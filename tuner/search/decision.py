"""What the log proves. Finalists go to confirmation in turn, until one stands or none is left."""

import math
from collections import Counter
from functools import cached_property

from tuner.config.flags import Flags
from tuner.config.units import count
from tuner.metrics.scoring import score, violations
from tuner.records.experiment import Capacities, Confirmation, Entrant, Measurement, Offer, Outcome, Trial
from tuner.records.log import Log
from tuner.records.ranking import pooled_levels, score_of, single_gain
from tuner.search.accidents import is_settled, is_spent, sound
from tuner.search.finalists import best_finalist
from tuner.search.limits import surely_breaks
from tuner.search.pairs import evidence_of, next_launch
from tuner.search.problem import Problem
from tuner.search.safety import is_unvouched, screened_harms
from tuner.search.samples import speculation_offers
from tuner.search.variants import Variants
from tuner.search.verdict import EQUAL_WORK, Evidence, gives_way, judge, outcome_of, settle_with
from tuner.vllm.defaults import effective_changes
from tuner.vllm.precision import precision


class Decision:
    """`outcome` is the answer as things stand, and `finalist` is the trial that awaits its confirmation.

    Such a trial is the winner, marked as unconfirmed, only where `unconfirmed` says why it has had none.
    With `same_precision`, only the flags that leave the model's arithmetic as it is take part.
    """

    def __init__(
        self, log: Log, problem: Problem, unconfirmed: str | None = None, *, same_precision: bool = False
    ) -> None:
        assert log.baseline
        self._log, self._problem, self._config, self._baseline = log, problem, log.config, log.baseline
        self._unconfirmed = unconfirmed or (
            "confirm.launches is 0" if log.config.confirm.launches == 0 else None
        )
        self._same_precision, self._usual = same_precision, precision(self._config.baseline_flags)
        self._trials = [trial for trial in log.trials if trial.precision == self._usual or not same_precision]
        self.is_open = any(not test.closed for test in log.confirmations) and bool(
            next_launch(log.plans[-1], log, problem)
        )
        every = (evidence_of(test, log, problem, alternative=same_precision) for test in log.confirmations)
        self._evidence = [
            found
            for found in every
            if precision(found.test.flags) == self._usual or not same_precision
            if (self.is_open and not found.test.closed) or not gives_way(found, self._config)
        ]
        self._tested = {found.test.trial for found in self._evidence}
        self.lost: list[Outcome] = []
        self.finalist: Trial | None = None
        self._win = self._try_finalists()

    def _try_finalists(self) -> Outcome | None:
        while len(self.lost) < self._config.confirm.finalists and (trial := self._next_finalist()):
            if not any(found.test.flags == self.entrant(trial).flags for found in self._evidence):
                self.finalist = None if self.is_open and not self._unconfirmed else trial
                return None
            outcome = self._standing(trial.number)
            if outcome.verdict == "improved":
                return outcome
            self.lost.append(outcome)
        return None

    def _next_finalist(self) -> Trial | None:
        """After one that proved no gain, only a trial that led the search by more than that one can have."""
        trial = self._best_of([trial for trial in self._trials if not self._price_of(trial)])
        if trial is None or trial.number in self._tested:
            return trial
        highs = [at.gain.high if at.gain else None for at in self.lost if at.verdict == "keep-baseline"]
        lead = single_gain(self._baseline, trial)
        return trial if all(high is not None and lead and lead.estimate > high for high in highs) else None

    def _best_of(self, trials: list[Trial]) -> Trial | None:
        """Of those not beaten that still differ from all that was judged once needless changes are undone."""
        out, config = {lost.trial for lost in self.lost}, self._config
        to_beat, key = self._baseline if self.baseline_holds else None, self._problem.candidates.key
        while trial := best_finalist(
            [at for at in trials if at.number not in out],
            to_beat,
            config,
            self._log.run.estimates,
            self._tested,
        ):
            judged = (found.test.flags for found in self._evidence if trial.number not in self._tested)
            if key(self.entrant(trial).flags) not in map(key, (config.baseline_flags, *judged)):
                break
            out.add(trial.number)
        return trial

    def _price_of(self, trial: Trial) -> Offer | None:
        """By its screen, which is asked only once a finalist has had a price, or if none is confirmed."""
        if trial.number in self._tested or not (self._unconfirmed or any(lost.offers for lost in self.lost)):
            return None
        harms = screened_harms(self._baseline, trial, self._config)
        if not ((unchecked := is_unvouched(trial.quality_check, self._config)) or harms):
            return None
        gain = single_gain(self._baseline, trial)
        return Offer(
            trial=trial.number,
            flags=trial.flags,
            gain=gain,
            confirmed=False,
            harms=harms,
            unchecked=unchecked,
        )

    def _offers(self, outcome: Outcome) -> list[Offer]:
        found = [offer for lost in self._standings for offer in lost.offers]
        if not found and (best := self._best_of(list(filter(self._price_of, self._trials)))):
            found += filter(None, [self._price_of(best)])
        won = outcome.gain.estimate if outcome.gain and outcome.verdict == "improved" else -math.inf
        return [offer for offer in found if not offer.gain or offer.gain.estimate > won]

    def entrant(self, trial: Trial) -> Entrant:
        """What is confirmed, and so exported, for this trial."""
        flags, tests = trial.flags, [found for found in self._evidence if found.test.trial == trial.number]
        if tests:
            last = self._standing(trial.number)
            # The changes that were undone may be what kept it whole.
            broke = last.verdict == "infeasible" and tests[-1].test.broke_at_length and last.undone
            if self.is_open or not broke:
                flags = tests[-1].test.flags
        elif self._config.confirm.launches != 0:
            flags = Variants(self._log, self._problem, trial, offered=self._same_precision).plainest
        return Entrant(trial=trial.number, flags=flags)

    def _standing(self, number: int) -> Outcome:
        """A trial's last confirmation, unless that neither proves an earlier win again nor refutes it."""
        held, *later = (found for found in self._evidence if found.test.trial == number)
        remarks = ""
        for found in later:
            old, new = judge(held, self._config), judge(found, self._config)
            if old.kind != "win" or new.kind == "win" or new.refutes(old):
                held, remarks = found, ""
            else:
                remarks += f" A later confirmation neither proved nor refuted that: it {new.reason}."
        outcome = outcome_of(held, self._config)
        outcome.reason += remarks
        outcome.undone = self._undone(number, held.test.flags)
        gain = outcome.gain.estimate if outcome.gain else 0
        if (
            self._same_precision
            and outcome.verdict == "keep-baseline"
            and gain > self._config.confirm.min_gain
        ):
            outcome.verdict, outcome.winner = "improved", held.test.flags
            outcome.confirmed = False  # an offer
        return outcome

    @cached_property
    def _standings(self) -> list[Outcome]:
        return [self._standing(number) for number in dict.fromkeys(at.test.trial for at in self._evidence)]

    @cached_property
    def outcome(self) -> Outcome:
        outcome = self._best_win() or self._without_win()
        if outcome.verdict != "improved" and not self._same_precision and (gap := self._gap_in_the_search()):
            outcome.reason, outcome.conclusive = f"{outcome.reason} {gap}", False
        outcome.offers = self._offers(outcome)
        outcome.speculation = speculation_offers(outcome.winner, self._log)
        if self._config.seeks_capacity:
            before, after = (
                levels[0].level.value if levels and not violations(levels, self._config.limits) else None
                for levels in (outcome.before, outcome.after)
            )
            outcome.capacity = Capacities(before=before, after=after)
        if outcome.verdict == "improved" and precision(outcome.winner or {}) != self._usual:
            outcome.same_precision = self.alternative.outcome
        return outcome

    @cached_property
    def alternative(self) -> "Decision":
        return Decision(self._log, self._problem, "only the search has measured it", same_precision=True)

    @property
    def contender(self) -> Trial | None:
        """The trial that has won, or may yet."""
        return self._log.trial(self._win.trial or 0) if self._win else self.finalist

    def to_repeat(self) -> Trial | None:
        """The finalist in doubt that has had the fewest tries; else the outcome's own trial, or the best."""
        tries, won = Counter(found.test.trial for found in self._evidence), self.outcome.verdict == "improved"
        # Only one that accidents put out can still take a winner's place.
        doubted = [
            at for at in self._standings if not at.conclusive and not (won and at.verdict == "keep-baseline")
        ]
        wanted = min((at.trial or 0 for at in doubted), key=tries.__getitem__, default=self.outcome.trial)
        served = [trial for trial in self._trials if trial.served]
        return min(served, key=lambda at: (at.number != wanted, not at.eligible, score_of(at)), default=None)

    def _best_win(self) -> Outcome | None:
        """Of the wins that stand, some perhaps from before the budget grew, the largest."""
        if self.finalist and self._unconfirmed:
            return self._offer(self.finalist, self._unconfirmed)
        wins, turn = [at for at in self._standings if at.verdict == "improved"], self._win and self._win.trial
        best = max(wins, key=lambda at: at.gain.estimate if at.gain else at.trial == turn, default=None)
        doubts = [at.reason for at in self._standings if at.verdict == "infeasible" and not at.conclusive]
        return best and best.model_copy(update={"reason": " ".join([best.reason, *doubts])})

    def _offer(self, trial: Trial, why: str) -> Outcome:
        """The search's word, marked as that. A screen's tails are too thin to be reported."""
        short, flags = self._problem.is_short(trial), self.entrant(trial).flags
        return Outcome(
            verdict="improved",
            confirmed=False,
            reason=f"Trial {trial.number} was the best of the search, but it is unconfirmed, since {why}. "
            + settle_with(4),
            winner=flags,
            trial=trial.number,
            gain=single_gain(self._baseline, trial),
            before=[] if short else self._baseline.levels,
            after=[] if short else trial.levels,
            quality=self._log.quality.get(precision(flags)),
            undone=self._undone(trial.number, flags),
        )

    def _without_win(self) -> Outcome:
        lost, config = list(self.lost), self._config
        if self.finalist:  # time ran out before its first launch
            lost.append(outcome_of(Evidence(Confirmation(trial=self.finalist.number)), config))
        if lost and not lost[-1].confirmed and (self.finalist or self.is_open) and self._baseline_is_useless:
            trial = self._log.trial(lost[-1].trial or 0)
            if trial.state == "complete" and not lost[-1].violations:
                return self._offer(trial, "time ran out")
            lost[-1] = lost[-1].model_copy(update={"verdict": "infeasible", "winner": None})
        kept = next((at for at in lost if at.verdict == "keep-baseline"), None)
        shown = kept or (lost[0] if lost else Outcome(verdict=None, confirmed=False, reason="", winner=None))
        outcome, story = shown.model_copy(), [(at.reason, at.conclusive) for at in lost]
        outcome.before = (kept and kept.before) or pooled_levels(self.baseline_launches)
        if not kept and self.baseline_holds:
            outcome.verdict, outcome.winner = "keep-baseline", config.baseline_flags
            if not lost and any(trial.served for trial in self._trials):
                story.append((f"No eligible candidate beat it by {config.confirm.min_gain:.0%}.", True))
            story.insert(0, ("The baseline meets the constraints.", True))
        elif not kept:
            outcome.verdict, sure = "infeasible", self._baseline_is_useless
            if any(at.after and not at.violations for at in lost):
                story.insert(0, ("The baseline does not meet the constraints.", True))
            if not lost and (nearest := self.nearest_miss()):
                outcome.after, outcome.violations = nearest.judged, nearest.violations
                outcome.trial = nearest.number if isinstance(nearest, Trial) else None
                name = "the baseline" if outcome.trial is None else f"trial {outcome.trial}"
                story.append((f"The nearest miss is {name}, which breaks {nearest.violations[0]}.", True))
                sure &= not nearest.client_limited and surely_breaks([nearest], config)
            if not sure and all(conclusive for _, conclusive in story):
                story.append((settle_with(6), False))
        story += self._passed_over({at.trial for at in lost})
        outcome.reason = " ".join(words for words, _ in story)
        outcome.conclusive = all(conclusive for _, conclusive in story)
        return outcome

    @cached_property
    def baseline_launches(self) -> list[Measurement]:
        """The best evidence that there is of it."""
        fresh = self._log.of("confirm", "recheck", flags=self._config.baseline_flags)
        if is_spent(fresh) and all(launch.failure for launch in fresh):
            return fresh
        paired = sound([at for at in fresh if at.confirmation and not at.confirmation.brief])
        return paired if len(paired) >= 2 else sound([self._baseline]) or sound(fresh) or [self._baseline]

    @cached_property
    def baseline_holds(self) -> bool:
        levels = pooled_levels(self.baseline_launches)
        return bool(levels) and not violations(levels, self._config.limits)

    @property
    def _baseline_is_useless(self) -> bool:
        """Beyond doubt."""
        launches = self.baseline_launches
        if whole := [launch for launch in launches if launch.state == "complete"]:
            return not any(launch.client_limited for launch in whole) and surely_breaks(whole, self._config)
        return not any(launch.failure and launch.failure.cause == "killed" for launch in launches)

    def nearest_miss(self) -> Measurement | None:
        """Ranked by the screens, so that a recheck does not pass the title on."""

        def miss(launch: Measurement) -> tuple[bool, float]:
            """A level that was cut short had missed more often than any that was played out."""
            broken = violations(launch.levels, self._config.limits)
            cut = any(level.stopped_early for level in launch.levels)
            return cut, max((found.excess for found in broken), default=0)

        return min((at for at in (self._baseline, *self._trials) if at.violations), key=miss, default=None)

    def _passed_over(self, beaten: set[int | None]) -> list[tuple[str, bool]]:
        """Why trials that look better did not win, and whether that is the last word."""
        if not (self.finalist or self.is_open) and (waiting := self._next_finalist()):
            return [(f"Trial {waiting.number} was not confirmed: raise confirm.finalists.", False)]
        raw = {
            at.number: score(at.levels, self._config.objective) or math.inf
            for at in self._trials
            if at.feasible
        }
        if not raw or (number := min(raw, key=raw.__getitem__)) in beaten:
            return []
        best, bar = self._log.trial(number), score_of(self._baseline) * (1 - self._config.confirm.min_gain)
        if best.client_limited:
            why = "the load generator was the bottleneck. This is inconclusive: give it a core of its own"
            return [(f"Trial {number} cannot win, since {why} (`server.cpus`).", False)]
        if self._price_of(best):
            return []
        if best.barred:
            return [(f"Trial {number} cannot win, since it failed the quality check.", True)]
        variants = Variants(self._log, self._problem, best)
        if variants.plainest != variants.earned and not self._unconfirmed:
            return [
                (f"Trial {number} was faster, but does worse than the baseline at twice the peak load.", True)
            ]
        if raw[number] < bar <= score_of(best):
            return [(f"Trial {number} was faster, but it did less work, or other work. {EQUAL_WORK}.", False)]
        return []

    def _gap_in_the_search(self) -> str | None:
        log, space = self._log, self._problem.candidates
        candidates = space.size if space.is_large else len(space.all)
        measured, ending = sum(trial.served and not trial.is_unknown for trial in log.trials), log.run.ending
        lead = f"The search measured {measured} of {count(candidates, 'candidate')}, so this is inconclusive:"
        if not candidates:
            return (
                "The search had no candidate to measure, so this is inconclusive. Widen `search`, or mend "
                "what the run's notes say was left out, and use `tuner run` again."
            )
        if ending == "time":
            return f"{lead} `tuner resume DIR` with a larger --time or a later --until goes on."
        if ending != "trials" and (ending == "gave-up" or not any(trial.served for trial in log.trials)):
            return f"{lead} `tuner status DIR` says what kept them from it. Mend that, and run again."
        cut = [at for at in log.trials if at.is_unknown and not is_settled(log.of("trial", flags=at.flags))]
        if ending == "trials" or cut:
            return f"{lead} `tuner resume DIR --trials {max(2 * self._config.budget.trials, 10)}` goes on."
        return None

    def _undone(self, number: int, flags: Flags) -> list[str]:
        return list(effective_changes(self._log.trial(number).flags, flags, self._problem.environment))
