"""What each change is worth: the flags with it against the flags without, measured or else predicted."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

from tuner.config.flags import Flags, changes
from tuner.config.workload import MAX_USERS
from tuner.errors import Unsupported
from tuner.metrics.scoring import score
from tuner.records.experiment import Effect, Headroom, Outcome
from tuner.records.log import Log
from tuner.records.ranking import log_lead, single_gain
from tuner.search.comparison import as_share
from tuner.search.outlook import SCHEDULING
from tuner.search.policy import SCREEN_NOISE
from tuner.search.problem import Problem
from tuner.search.variants import Variants, unfit
from tuner.simulator.predictor import Predictor
from tuner.simulator.refit import refit
from tuner.vllm.defaults import effective_changes
from tuner.vllm.precision import precision

_MISS = 0.3  # of the measured lead, by which a prediction may miss it and still be of use
_HEADROOM = (2, 4)  # times the heaviest load


class Effects:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._config = problem, problem.config
        self._trusted: dict[object, Predictor | None] = {}  # a refit is slow

    def to_undo(self, variants: Variants, log: Log) -> Iterator[tuple[Flags, float]]:
        """Plainer flags, and the least that each is predicted to lose. That is NaN where it is unknown.

        First come all the changes at once that should be idle, and then one at a time. All that the
        prediction surely overrates counts against each change.
        """
        flags, trial = variants.earned, variants.trial
        # Another precision takes another launch, so those go last.
        names = sorted(
            changes(self._config.baseline_flags, flags), key=lambda at: precision({at: "x"}) != "default"
        )
        singles = [option for name in names for option in variants.safer(flags, name)]
        lead = log_lead(log.baseline, trial)
        predictor = singles and self._predictor(trial.flags, lead, log)

        def loss(option: Flags) -> float:
            found = self._lead(predictor, option, flags) if predictor else None
            return math.nan if found is None else found

        # With no prediction, scheduling should be idle beside a larger lever, such as speculation.
        at_once, idle = flags, SCHEDULING if not predictor and set(names) - SCHEDULING else set()
        for name in names:
            options = variants.safer(at_once, name)
            at_once = next((at for at in options if name in idle or loss(at) < variants.trifle), at_once)
        # Which of several changes a loss is down to is for their own screens to say.
        yield from [(at_once, 0 if at_once in singles else variants.trifle)] * (at_once != flags)
        overrated = max(0, loss(self._config.baseline_flags) - (lead or math.inf) - SCREEN_NOISE)
        yield from ((at, loss(at) - overrated) for at in singles)

    def reverted(self, winner: Flags) -> dict[str, Flags]:
        """For each change, the winner without it."""
        baseline = self._config.baseline_flags
        names = effective_changes(baseline, winner, self._problem.environment)
        plainer = {name: self._problem.candidates.without(winner, name) for name in names}
        return {name: flags for name, flags in plainer.items() if flags is not None}

    def explained(self, outcome: Outcome, log: Log, *, predict: bool) -> Outcome:
        """A win, with what each flag earned and how both sides should fare under more load."""
        if outcome.verdict != "improved" or outcome.winner is None or outcome.trial is None:
            return outcome
        winner, gain, baseline = outcome.winner, outcome.gain, self._config.baseline_flags
        measured = -math.log1p(-gain.estimate) if gain else None
        predictor = self._predictor(winner, measured, log) if predict else None
        variants = Variants(log, self._problem, log.trial(outcome.trial))
        effects, reverted, reference = [], self.reverted(winner), variants.screen(winner)
        for name, flags in reverted.items():
            effect = Effect(
                flag=name,
                before=self._config.setting(name, baseline),
                after=winner.get(name),
                gain=None,
                source="measured",
            )
            effects.append(effect)
            if len(reverted) == 1:
                effect.gain, effect.note = (gain.estimate, "") if gain else (None, "it is the only change")
            elif reason := unfit(flags, self._problem, variants.trial.max_model_len):
                effect.note = f"cannot be reverted alone: {reason}"
            elif reference and (without := variants.screen(flags)):
                effect.gain = found.estimate if (found := single_gain(without, reference)) else None
                if without.failure:
                    effect.note = f"without it, the launch failed with {without.failure}"
                elif without.violations:
                    effect.note = f"without it, the launch breaks {without.violations[0]}"
            elif predictor and (lead := self._lead(predictor, flags, winner)) is not None:
                effect.source, effect.gain = "simulated", as_share(lead)
            else:
                effect.note = "not measured; `tuner resume --explain` measures it"
        headroom = list(self._headroom(winner, predictor)) if predictor else []
        return outcome.model_copy(update={"effects": effects, "headroom": headroom})

    def _headroom(self, winner: Flags, predictor: Predictor) -> Iterator[Headroom]:
        """None under a capacity objective, whose peak is where the limits break."""
        peak = max(self._config.workload.levels, key=lambda level: level.value)
        for factor in () if self._config.seeks_capacity else _HEADROOM:
            level = replace(peak, value=peak.value * factor)
            if level.kind != "concurrency" or level.value <= MAX_USERS:
                before, after = (predictor.level(at, level) for at in (self._config.baseline_flags, winner))
                yield Headroom(factor=factor, before=before, after=after)

    def _lead(self, predictor: Predictor, before: Flags, after: Flags) -> float | None:
        """How much lower the score of `after` should be. None where the simulator cannot say."""
        if not all(map(predictor.knows, effective_changes(before, after, self._problem.environment))):
            return None
        old, new = (score(predictor.levels(flags) or [], self._config.objective) for flags in (before, after))
        return math.log(old / new) if old and new else None

    def _predictor(self, flags: Flags, lead: float | None, log: Log) -> Predictor | None:
        """The simulator, if it accounts for the measured `lead` of `flags`, as it is or once refitted."""

        def agrees(predictor: Predictor) -> bool:
            predicted = self._lead(predictor, self._config.baseline_flags, flags)
            if predicted is None or lead is None:  # as when the baseline does not run
                return predicted is None and lead is None
            return abs(predicted - lead) <= max(_MISS * abs(lead), SCREEN_NOISE)

        if (key := (str(flags), lead)) not in self._trusted:
            found = None
            with contextlib.suppress(Unsupported):
                predictor = self._problem.predictor()
                whole = log.of("baseline", "trial", "variant", "confirm")
                if agrees(predictor) or agrees(predictor := refit(predictor, whole)):
                    found = predictor
            self._trusted[key] = found
        return self._trusted[key]
