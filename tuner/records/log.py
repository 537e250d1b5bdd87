"""All that has been measured, in order. Every decision is a function of one such snapshot."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from tuner.config.flags import Flags
from tuner.config.model import Config
from tuner.metrics.scoring import violations
from tuner.metrics.summary import LevelSummary
from tuner.records.experiment import (
    Confirmation,
    ConfirmationPlan,
    Entrant,
    Experiment,
    Manifest,
    Measurement,
    Outcome,
    Purpose,
    RunState,
    Trial,
)
from tuner.records.quality import QualityCheck
from tuner.records.ranking import best_so_far
from tuner.records.warm_start import WarmStart

Entry = TypeVar("Entry", bound=Measurement)


@dataclass(frozen=True)
class Log:
    config: Config
    entries: Sequence[Measurement]  # with the trials that are being measured right now
    run: RunState = field(default_factory=RunState)
    warm_start: WarmStart | None = None
    session: str | None = None  # of the process that reads it, where that also measures

    @cached_property
    def believed(self) -> list[Measurement]:
        """The entries that say something of their flags.

        A failure with no known cause does so only if the machine served again afterwards, or still may.
        """
        working, found = {self.session}, []
        for entry in reversed(self.entries):
            if entry.served:
                working.add(entry.session)
            if not entry.is_unknown and (entry.session in working or not entry.is_unexplained):
                found.append(entry)
        return found[::-1]

    def of(self, *purposes: Purpose, flags: Flags | None = None) -> list[Measurement]:
        """The believed entries with one of these purposes, and with these flags if any are given."""
        return [
            entry for entry in self.believed if entry.purpose in purposes and flags in (None, entry.flags)
        ]

    @cached_property
    def baseline(self) -> Measurement | None:
        tries = [entry for entry in self.entries if entry.purpose == "baseline" and not entry.is_unknown]
        return self.informed(tries[-1]) if tries else None

    @cached_property
    def trials(self) -> list[Trial]:
        found = (self.informed(entry) for entry in self.entries if isinstance(entry, Trial))
        return sorted(found, key=lambda trial: trial.number)

    def trial(self, number: int) -> Trial:
        return next(trial for trial in self.trials if trial.number == number)

    @cached_property
    def quality(self) -> dict[str, QualityCheck]:
        """The latest check of each precision."""
        return {entry.precision: entry.quality_check for entry in self.entries if entry.quality_check}

    def informed(self, screen: Entry) -> Entry:
        """With what other entries know: its figures at length, and the check of its precision."""
        if (check := self.quality.get(screen.precision)) != screen.quality_check and not screen.is_unknown:
            screen = screen.changed(quality_check=check)
        longer = [levels for flags, levels in self._at_length if flags == screen.flags]
        if longer and screen.levels and not screen.failure:
            screen = screen.changed(rechecked=[*screen.rechecked, *(at for each in longer for at in each)])
            screen = screen.changed(violations=violations(screen.judged, self.config.limits))
        return screen

    @cached_property
    def _at_length(self) -> list[tuple[Flags, list[LevelSummary]]]:
        played = self.of("extension", "recheck")
        return [(entry.flags, entry.levels) for entry in played if entry.levels and not entry.failure]

    @cached_property
    def plans(self) -> list[ConfirmationPlan]:
        return list({plan.name: plan for entry in self.entries if (plan := entry.confirmation)}.values())

    @cached_property
    def confirmations(self) -> list[Confirmation]:
        """One for each plan. Only the last can be open."""
        closed = max(self.run.closed, len(self.plans) - 1)
        return [self.confirmation(plan, closed=at < closed) for at, plan in enumerate(self.plans)]

    @cached_property
    def nodes(self) -> dict[str, str]:
        """The node of each pair, by its phase."""
        return {entry.phase: entry.node for entry in self.of("confirm") if entry.served}

    def confirmation(self, plan: ConfirmationPlan, *, closed: bool = False) -> Confirmation:
        """Where a pair had to move to another node, what it had measured on the first is left out."""
        launches = [
            entry
            for entry in self.of("confirm")
            if entry.confirmation == plan and (not entry.served or entry.node == self.nodes[entry.phase])
        ]

        def side(entrant: Entrant) -> Confirmation:
            played = [entry for entry in launches if entry.flags == entrant.flags]
            return Confirmation(trial=entrant.trial, flags=entrant.flags, finalist=played, pairs=plan.pairs)

        test = side(plan.finalist)
        test.baseline = [entry for entry in launches if entry.flags == self.config.baseline_flags]
        test.closed, test.sequential, test.brief = closed, plan.sequential, plan.brief
        test.same_precision = side(plan.alternative) if plan.alternative else None
        return test

    def unused_id(self, name: str) -> str:
        taken = {entry.id for entry in self.entries}
        names = (f"{name}.{turn}" if turn > 1 else name for turn in range(1, len(taken) + 2))
        return next(name for name in names if name not in taken)

    def experiment(self, manifest: Manifest, outcome: Outcome | None, *, live: bool) -> Experiment:
        """For readers. `live` says whether a tuner is at work on it."""
        state = "interrupted" if self.run.state == "running" and not live else self.run.state
        by_purpose = defaultdict(list)
        for entry in self.entries:
            by_purpose[entry.purpose].append(entry)
        experiment = Experiment(
            config=self.config,
            manifest=manifest,
            state=state,
            error=self.run.error,
            baseline=self.baseline,
            trials=[
                trial.changed(state="interrupted") if trial.state == "running" != state else trial
                for trial in self.trials
            ],
            rematches=by_purpose["rematch"],
            confirmations=self.confirmations,
            explanations=by_purpose["variant"],
            rechecks=by_purpose["extension"] + by_purpose["recheck"],
            samples=by_purpose["sample"],
            levers=self.run.levers,
            search_ending=self.run.ending,
            search_notes=self.run.notes,
            estimates=self.run.estimates,
        )
        shown = {entry.id for entry in (*experiment.launches, *experiment.samples)}
        experiment.discarded = [entry for entry in self.entries if entry.id not in shown]
        experiment.outcome = outcome or best_so_far(experiment)
        return experiment
