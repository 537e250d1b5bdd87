"""Chooses finalists, launches each against the baseline afresh, and reaches the outcome."""

import contextlib
import random

from tuner.bench.scoring import violations
from tuner.config.flags import Flags
from tuner.experiment.records import Confirmation, Measurement, Outcome, Trial
from tuner.experiment.standing import score_of, single_gain
from tuner.experiment.study import Study
from tuner.search.faults import nothing_started
from tuner.search.gate import Gate
from tuner.search.loop import describe
from tuner.search.measure import Measurer
from tuner.search.timekeeper import OutOfTime
from tuner.search.verdict import judge, pooled_levels


class Confirmer:
    def __init__(self, measurer: Measurer, study: Study, baseline: Measurement) -> None:
        self._measurer = measurer
        self._study = study
        self._config = measurer.setup.config
        self._gate = Gate(measurer, study)
        self._baseline = baseline
        self._tests = study.read().confirmations

    def conclude(self) -> Outcome:
        beaten: list[Outcome] = []
        for _ in range(self._config.confirm.finalists):
            finalist = self._next_finalist({outcome.trial for outcome in beaten})
            if finalist is None:
                break
            outcome = self._confirm(finalist)
            if outcome.verdict != "infeasible":
                return outcome
            self._measurer.progress.say(outcome.reason)
            beaten.append(outcome)
        return self._without_winner(beaten)

    def _next_finalist(self, beaten: set[int | None]) -> Trial | None:
        """The best that is left. One abandoned for being slower counts too, after the complete ones."""
        bar = score_of(self._baseline) * (1 - self._config.confirm.min_gain)
        contenders = [
            trial
            for trial in self._study.trials()
            if trial.state in ("complete", "stopped") and not trial.violations and not trial.barred
            if trial.number not in beaten
            and trial.score
            and (not self._baseline.feasible or trial.score < bar)
            if trial.feasible or self._config.confirm.launches
        ]
        return min(contenders, key=lambda trial: (trial.state != "complete", score_of(trial)), default=None)

    def _confirm(self, trial: Trial) -> Outcome:
        test = next((test for test in self._tests if test.trial == trial.number), None)
        if test is None and self._config.confirm.launches:
            test = Confirmation(trial=trial.number)
            self._tests.append(test)
        if test and not test.closed:
            with contextlib.suppress(OutOfTime):
                self._launch_pairs(test, trial)
            pairs = (
                min(len(test.finalist), len(test.baseline)) if self._baseline.levels else len(test.finalist)
            )
            test.closed = pairs >= 2 or self._is_lost(test, trial)
            self._study.save(confirmations=self._tests)
        trial = trial.model_copy(update={"quality_check": self._gate.verdict(trial.flags)})
        return judge(test, trial, self._config) if test and test.closed else self._unconfirmed(trial)

    def _launch_pairs(self, test: Confirmation, trial: Trial) -> None:
        """Baseline, finalist, finalist, baseline, and so on, so that a drift favours neither."""
        for pair in range(self._config.confirm.launches):
            sides = [
                ("baseline", test.baseline, self._baseline.flags),
                ("finalist", test.finalist, trial.flags),
            ]
            if not self._baseline.levels:  # it cannot start, so the finalist is tested alone
                del sides[0]
            pair_s = sum(launches[-1].duration_s for _, launches, _ in sides if launches)
            if pair >= 2 and pair >= len(test.finalist) and self._measurer.timekeeper.left_s < pair_s:
                return
            for side, launches, flags in sides if pair % 2 == 0 else reversed(sides):
                if len(launches) <= pair and not self._is_lost(test, trial):
                    launches.append(self._launch(flags, trial.number, pair, side))
                    self._study.save(confirmations=self._tests)

    def _is_lost(self, test: Confirmation, trial: Trial) -> bool:
        quality = self._gate.verdict(trial.flags)
        return any(launch.failure for launch in test.finalist) or (
            quality is not None and quality.state == "failed"
        )

    def _launch(self, flags: Flags, number: int, pair: int, side: str) -> Measurement:
        name = f"confirm-{number:03}-{pair + 1}"
        seed = random.Random(f"{self._config.seed} {name} {side}").getrandbits(32)
        launch = Measurement(id=f"{name}-{side}", flags=flags, phase=name, seed=seed)
        self._measurer.measure(launch, probe=self._gate.check, forgiving=False)
        self._measurer.progress.say(f"{launch.id} -> {describe(launch)}")
        return launch

    def _unconfirmed(self, trial: Trial) -> Outcome:
        skipped = self._config.confirm.launches == 0
        wins = skipped or not self._baseline.feasible
        why = (
            "confirm.launches is 0"
            if skipped
            else "time ran out; `tuner resume` with a larger --time confirms it"
        )
        return Outcome(
            verdict="improved" if wins else "keep-baseline",
            confirmed=False,
            reason=f"Trial {trial.number} was the best of the search, but it is unconfirmed: {why}.",
            winner=trial.flags if wins else self._baseline.flags,
            trial=trial.number,
            gain=single_gain(self._baseline, trial),
            before=self._baseline.levels,
            after=trial.levels,
            quality=trial.quality_check,
        )

    def _without_winner(self, beaten: list[Outcome]) -> Outcome:
        repeats = [launch for test in self._tests for launch in test.baseline]
        before = pooled_levels(repeats) or pooled_levels([self._baseline])
        broken = violations(before, self._config.limits)
        outcome = beaten[0] if beaten else Outcome(verdict=None, confirmed=False, reason="", winner=None)
        story = " ".join(lost.reason for lost in beaten)
        outcome.before = before
        if before and not broken:
            outcome.verdict, outcome.winner = "keep-baseline", self._baseline.flags
            outcome.reason = f"{story or self._why_no_finalist()} The baseline meets the constraints."
            return outcome
        outcome.verdict = "infeasible"
        if beaten:
            outcome.reason = f"Nothing met the constraints. {story}"
            return outcome
        trials = self._study.trials()
        measured = [launch for launch in (self._baseline, *trials) if launch.violations]
        if not measured and not any(trial.levels for trial in trials):
            raise nothing_started([self._baseline, *trials], self._measurer)
        outcome.reason = f"Nothing met the constraints. {self._why_barred()}".strip()
        if measured:
            nearest = min(measured, key=lambda launch: max(broken.excess for broken in launch.violations))
            outcome.after, outcome.violations = nearest.levels, nearest.violations
            outcome.trial = nearest.number if isinstance(nearest, Trial) else None
            name = "the baseline" if outcome.trial is None else f"trial {outcome.trial}"
            outcome.reason += f" The nearest miss is {name}, which breaks {nearest.violations[0]}."
        return outcome

    def _why_no_finalist(self) -> str:
        margin = f"{self._config.confirm.min_gain:.0%}"
        return f"No candidate that may win beat the baseline by over {margin}. {self._why_barred()}".strip()

    def _why_barred(self) -> str:
        barred = [trial for trial in self._study.trials() if trial.feasible and trial.barred]
        if not barred:
            return ""
        best = min(barred, key=score_of)
        why = (
            "the load generator was the bottleneck" if best.client_limited else "it failed the quality check"
        )
        return f"Trial {best.number} cannot win, since {why}."
