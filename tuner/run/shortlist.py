"""Which candidates are still worth a launch, and the strategy that orders them."""

from collections.abc import Sequence
from functools import cached_property
from statistics import fmean

from tuner.config.flags import Flags, changes
from tuner.records.experiment import Measurement, Trial
from tuner.records.ranking import leader
from tuner.run.faults import failed_model, models_of
from tuner.search.candidates import Candidate
from tuner.search.contest import SCHEDULING, Contest, log_ratios
from tuner.search.screens import Screens
from tuner.search.strategy import Grid, Random, Strategy, Tpe
from tuner.setup.prepare import Setup
from tuner.simulator.exclusions import summed_up
from tuner.simulator.refit import usable
from tuner.vllm.causes import CANNOT_RUN
from tuner.vllm.precision import precision
from tuner.vllm.rules import rejection

_UNEVEN = 0.1  # between the simulator's errors at two levels of one launch


class Shortlist:
    def __init__(self, setup: Setup, baseline: Measurement | None) -> None:
        self.notes: list[str] = []
        self._setup = setup
        self._baseline = baseline
        self.predictor = setup.guide(baseline if setup.config.sampler == "guided" else None)
        self._screens = Screens(setup.config, setup.workload, self.predictor)
        self.strategy = self._strategy()
        self._worthy = self._screen()

    def remaining(self, trials: Sequence[Trial]) -> list[Candidate]:
        """Less the precisions that are unsupported or failed the quality check, and lost checkpoints."""
        config = self._setup.config
        barred = {t.precision for t in trials if t.quality_check and t.quality_check.state == "failed"}
        if not any("backend" in name for name in self._setup.candidates.space):  # else that may be the cause
            refused = {t.precision for t in trials if t.failure and t.failure.cause in CANNOT_RUN}
            served = {precision(run.flags) for run in (self._baseline, *trials) if run and run.served}
            barred |= refused - served
        lost = (t for t in trials if t.failure and t.failure.cause == "checkpoint_unavailable")
        absent = {failed_model(trial, config) for trial in lost}
        return [
            candidate
            for candidate in self._worthy
            if not (absent and absent & models_of(candidate.flags, config))
            if self._precisions[candidate.key] not in barred
        ]

    def contest(self, trial: Measurement, trials: Sequence[Trial]) -> Contest:
        """At the baseline's precision a trial competes with its own kind, whose best is offered too."""
        config = self._setup.config
        if precision(trial.flags) == (usual := precision(config.baseline_flags)):
            trials = [own for own in trials if own.precision == usual]
        best = leader(self._baseline, trials)
        expected = self._expected(trial.flags, best.flags) if best else {}
        expected = expected if expected and self._levels_agree(trials) else {}
        unequal_work, repeats = not config.workload.ignore_eos, config.sampler != "guided"
        return Contest(config.objective, self._baseline, best, expected, unequal_work, repeats)

    def _levels_agree(self, trials: Sequence[Trial]) -> bool:
        """Whether the heaviest level has so far told what the lighter ones would show."""
        objective, gaps = self._setup.config.objective, []
        for launch in (self._baseline, *trials):
            if launch and launch.state == "complete" and len(launch.levels) > 1:
                predicted = self._screens.expected(launch)
                errors = [fmean(log_ratios([own], predicted, objective) or [0]) for own in launch.levels]
                gaps.append(max(errors) - min(errors))
        return max(gaps, default=0) < _UNEVEN

    def _expected(self, flags: Flags, rival: Flags) -> dict[float, list[float]]:
        """By level, the predicted log ratios of two launches that differ only in how they schedule."""
        config, model = self._setup.config, self.predictor
        if model.missing or config.sampler != "guided" or config.budget.exhaust:
            return {}
        if not changes(rival, flags).keys() <= SCHEDULING:
            return {}
        theirs = model.levels(rival) or []
        return {
            own.level.value: log_ratios([own], theirs, config.objective) for own in model.levels(flags) or []
        }

    @cached_property
    def _precisions(self) -> dict[str, str]:
        return {candidate.key: precision(candidate.flags) for candidate in self._worthy}

    def _strategy(self) -> Strategy:
        config, candidates = self._setup.config, self._setup.candidates
        if config.sampler == "guided" and candidates.all:
            from tuner.search.guided import Guided

            self.notes.append(self._guidance())
            return Guided(config, candidates, self.predictor, self._setup.environment, self._screens)
        self.notes.append(f"The search uses the {config.sampler} sampler.")
        if config.sampler in ("grid", "random"):
            return Grid() if config.sampler == "grid" else Random()
        return Tpe(candidates.space, config.limits)

    def _guidance(self) -> str:
        ending = "guides the search; only measurements pick the winner."
        if not self.predictor.missing:
            return (
                f"The simulator's ranking {ending} {self.predictor.trust(self._setup.config.baseline_flags)}"
            )
        refitted = ", refitted to the baseline," if self._baseline and usable(self._baseline) else ""
        return f"A rough model{refitted} {ending} What the simulator lacks: {self.predictor.missing}."

    def _screen(self) -> list[Candidate]:
        candidates = self._setup.candidates
        valid = [
            c for c in candidates.all if not rejection(c.flags, self._setup.environment, self._length(c))
        ]
        if refused := len(candidates.rejections) + len(candidates.all) - len(valid):
            reason = "cannot be laid out or run" if self._setup.config.may_route else "vLLM would refuse"
            self.notes.append(f"Left out {refused} of the space's combinations, which {reason}.")
        if self._baseline and self._baseline.levels and self.predictor.fit(self._baseline.flags) == "no":
            self.notes.append("The baseline runs though the simulator says it cannot, so nothing is skipped.")
            return valid
        reasons = [self.predictor.ruled_out(candidate.flags) for candidate in valid]
        self.notes += [f"Skipped {words}." for words in summed_up(filter(None, reasons))]
        return [candidate for candidate, reason in zip(valid, reasons, strict=True) if not reason]

    def _length(self, candidate: Candidate) -> int | None:
        """The model's own context length, as the baseline's server gave it."""
        baseline, names = self._baseline, ("model", "max-model-len")
        alike = baseline and all(baseline.flags.get(name) == candidate.flags.get(name) for name in names)
        return baseline.max_model_len if baseline and alike else None
