"""A finalist with changes undone. Every change is a risk, so it keeps only those that earn their place."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from statistics import fmean

from tuner.config.deployment import gpus_needed, pruned
from tuner.config.flags import Flags, changes, integer, overlay
from tuner.config.units import count
from tuner.host.gpus import parallel_range
from tuner.metrics.scoring import worst_excess
from tuner.records.experiment import Measurement, Purpose, Trial
from tuner.records.log import Log
from tuner.records.ranking import log_lead
from tuner.search.accidents import is_settled
from tuner.search.comparison import log_ratios, unequal_work
from tuner.search.policy import NEAR_LIMIT, SCREEN_NOISE, WIDE
from tuner.search.problem import Problem
from tuner.search.safety import screened_harms
from tuner.vllm.defaults import effective_flags, taken_away
from tuner.vllm.rules import rejection

_ROOM = 4  # sequences for each user at the peak
_SCREENS: tuple[Purpose, ...] = ("baseline", "trial", "variant")
REPEAT_DRAW = 1


def unfit(flags: Flags, problem: Problem, max_model_len: int | None) -> str | None:
    """Why a mix of a finalist's flags and the baseline's must not be launched, or None."""
    if reason := rejection(flags, problem.environment, max_model_len):
        return reason
    if (needed := gpus_needed(flags)) > parallel_range(problem.config)[1]:
        return f"that would take {count(needed, 'GPU')}, more than any candidate"
    return None


class Variants:
    """Of one trial. Only a measurement undoes a change, and any one that shows it idle does.

    A trial's last change is for its confirmation to judge, unless it is `offered` without one.
    """

    def __init__(self, log: Log, problem: Problem, trial: Trial, *, offered: bool = False) -> None:
        self._log, self._problem, self._config, self.trial = log, problem, problem.config, trial
        self._key, self._offered = problem.candidates.key, offered
        self.trifle = -math.log1p(-min(max(self._config.confirm.min_gain, SCREEN_NOISE), 0.99))

    def screen(self, flags: Flags, draw: int = 0) -> Measurement | None:
        """The last word on these flags: at the trial's length, or under another `draw` their repeat."""
        found = self._last(flags, draw, *_SCREENS)
        return found and self._log.informed(found)

    def strain(self, flags: Flags) -> Measurement | None:
        return self._last(flags, 0, "strain")

    def loss(self, plainer: Flags, than: Flags, draw: int = 0) -> float:
        """Infinite where that is unknown, or `plainer` breaks a limit or brings one nearer."""
        screen, reference = (
            self.screen(plainer, draw),
            self.screen(than, draw) or (None if draw else self.trial),
        )
        if not (screen and reference and screen.eligible) or (loss := log_lead(screen, reference)) is None:
            return math.inf
        limits = self._config.limits
        excesses = ([worst_excess(at.levels, limit) or 0 for at in (reference, screen)] for limit in limits)
        return math.inf if any(new > max(old + self.trifle, -NEAR_LIMIT) for old, new in excesses) else loss

    def does_as_well(self, plainer: Flags, than: Flags) -> bool:
        """Whether it loses a trifle, or ends a harm, and all that is undone leaves over half the lead."""
        baseline, screen, reference = (
            self._log.baseline,
            self.screen(plainer),
            self.screen(than) or self.trial,
        )
        if screen is None or math.isinf(first := self.loss(plainer, than)):
            return False
        loss = min(first, self.loss(plainer, than, REPEAT_DRAW))
        if screen.purpose == "baseline":
            return loss < self.trifle
        lead = log_lead(baseline, self.trial) if baseline and baseline.feasible else None
        harmed, harms = (screened_harms(baseline, at, self._config) for at in (reference, screen))
        in_all = (log_lead(reference, self.trial) or 0) + loss
        return (loss < self.trifle or bool(harmed and not harms)) and (lead is None or in_all < lead / 2)

    def is_missed(self, plainer: Flags) -> bool:
        """Whether undoing just what `plainer` undoes has lost by far, from any flags that were screened."""
        undone = changes(self.earned, plainer)
        kept = {name: self.earned.get(name) for name in undone}
        played = (at for at in self._log.of(*_SCREENS) if not (at.draw or at.broke_down or at.client_limited))
        screens = {
            self._key(at.flags): [level for level in at.levels if not level.stopped_early] for at in played
        }

        def loss(flags: Flags) -> float:
            ours, theirs = (screens.get(self._key(overlay(flags, side)), []) for side in (kept, undone))
            lost = fmean(log_ratios(theirs, ours, self._config.objective) or [0])
            return lost - unequal_work(theirs, ours, self._config)

        return any(loss(screen.flags) > WIDE for screen in self._log.of(*_SCREENS))

    @cached_property
    def earned(self) -> Flags:
        """The safest flags that have been seen to do as well."""
        flags, baseline = self.trial.flags, self._config.baseline_flags
        for variant in self._log.of("variant"):
            if variant.plainer_than == self.trial.number and self.does_as_well(variant.flags, flags):
                flags = variant.flags
        for name in changes(baseline, flags):
            if self._key(unspelt := overlay(flags, {name: baseline.get(name)})) == self._key(flags):
                flags = pruned(unspelt)  # it only spelt out a default
        while True:
            options = (option for name in changes(baseline, flags) for option in self.safer(flags, name))
            if (plainer := next((at for at in options if self.does_as_well(at, flags)), None)) is None:
                return flags
            flags = plainer

    @cached_property
    def taken_away(self) -> list[str]:
        """The changes that must also bear a heavier load, unless the baseline breaks a limit."""
        baseline = self._log.baseline
        if not (baseline and baseline.feasible) or self._config.seeks_capacity:
            return []
        return taken_away(baseline.flags, self.earned, self._problem.environment, baseline.max_model_len)

    @cached_property
    def plainest(self) -> Flags:
        """With all that was taken away given back, if the baseline does better under strain."""
        baseline = self._config.baseline_flags
        ours, theirs = self.strain(self.earned), self.strain(baseline)
        if not (self.taken_away and ours and theirs and theirs.served):
            return self.earned
        objective = [replace(metric, level=None) for metric in self._config.objective]
        loss = fmean(log_ratios(ours.levels, theirs.levels, objective) or [math.inf])
        if loss < self.trifle and ours.levels[0].error_rate <= theirs.levels[0].error_rate + SCREEN_NOISE:
            return self.earned
        restored = pruned(overlay(self.earned, {name: baseline.get(name) for name in self.taken_away}))
        return baseline if unfit(restored, self._problem, self.trial.max_model_len) else restored

    def safer(self, flags: Flags, name: str) -> Iterator[Flags]:
        """Other values of one flag, best first: the baseline's, vLLM's default, and room above the peak."""
        config, problem = self._config, self._problem
        searched = problem.candidates.space.get(name, [])
        if (undone := problem.candidates.without(flags, name)) is None:
            return
        options, unset = [undone], overlay(flags, {name: None})
        listed = self._key(unset) in (self._key(overlay(flags, {name: value})) for value in searched)
        if name != "model" and (listed or not config.search):
            options.append(unset)
        seqs, peak = integer(flags, name) or 0, problem.workload.peak_concurrency or math.inf
        if name == "max-num-seqs" and 0 < seqs < _ROOM * peak:
            options.append(flags | {name: max([seqs, *(v for v in searched if isinstance(v, int))])})
        for option in map(pruned, options):
            if self._key(option) == self._key(flags):  # what follows is no safer
                return
            # vLLM warns that a model may answer wrongly without chunked prefill.
            unchunked = not effective_flags(option, problem.environment)["enable-chunked-prefill"]
            risky = unchunked and name == "enable-chunked-prefill"
            if not (
                risky or self._key(option) in self._taken or unfit(option, problem, self.trial.max_model_len)
            ):
                yield option

    def _last(self, flags: Flags, draw: int, *purposes: Purpose) -> Measurement | None:
        tries = [
            launch
            for launch in self._log.of(*purposes)
            if launch.draw == draw
            and launch.state != "stopped"
            and 0 not in launch.requests
            and self._key(launch.flags) == self._key(flags)
        ]
        return tries[-1] if is_settled(tries) else None

    @cached_property
    def _taken(self) -> set[str]:
        barred = [trial.flags for trial in self._log.trials if trial.barred]
        broke = [
            test.flags
            for test in self._log.confirmations
            if test.trial != self.trial.number and test.broke_at_length
        ]
        baseline = [self._config.baseline_flags] * (not self._offered)
        return set(map(self._key, (*baseline, *broke, *barred)))
