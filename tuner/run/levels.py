"""One benchmark on a server that is up: plays a step's levels, and scores them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from tuner.config.secrets import scrub
from tuner.config.workload import Level
from tuner.metrics.capacity import at_capacity
from tuner.metrics.raw import LevelResult
from tuner.metrics.scoring import require_objective
from tuner.metrics.summarise import summarise
from tuner.metrics.summary import LevelSummary
from tuner.quality.tally import with_level
from tuner.records.experiment import Measurement
from tuner.run import refusals
from tuner.run.recording import Recording
from tuner.search.accidents import is_stray_failure
from tuner.search.comparison import judged
from tuner.search.step import Step
from tuner.serving import Server, Watch
from tuner.setup.prepare import Setup
from tuner.store.folder import Folder
from tuner.workload.length import strained

_FURTHER_DRAW = 50  # beyond that of any pair in the same confirmation


@dataclass(frozen=True)
class Benchmark:
    setup: Setup
    folder: Folder
    server: Server
    step: Step
    recording: Recording
    _spoilers: list[str] = field(default_factory=list)
    _results: dict[Level, LevelResult] = field(default_factory=dict)  # the latest play of each

    def run(
        self, watch: Callable[[], AbstractContextManager[Watch]], baseline: Measurement | None
    ) -> dict[str, Any]:
        """The result's fields. The levels are played once more if an accident spoilt them."""
        recording, race = self.recording, self.step.race
        for last_try in (False, True):
            with watch() as watched:
                lost = self._play_levels()
            recording.set(telemetry=watched.result)
            self._spoilers.extend(watched.result.disturbances if watched.result else [])
            if last_try or not self._spoilers:
                break
            recording.note(f"disturbed, so measured again: {self._spoilers[0]}")
            recording.set(phase=f"{recording.launch.phase}-again")  # new prompts for the warm cache
        if lost:
            recording.set(abandoned=lost, notes=[*recording.launch.notes, f"abandoned: {lost}"])
        result = judged(
            recording.launch.changed(state="stopped" if lost else "complete"), baseline, self.setup.config
        )
        score = race.estimate(result.levels) if race and lost else result.score
        return {"state": result.state, "score": score, "violations": result.violations}

    def _play_levels(self) -> str | None:
        """The heaviest load goes first: it tells candidates apart soonest. Says why any were left out."""
        launch, config, race = self.recording.launch, self.setup.config, self.step.race
        if config.seeks_capacity and launch.purpose != "control":
            self.recording.set(levels=[at_capacity(self._play, config)])
            return None
        if launch.purpose == "strain":
            self.recording.set(levels=[self._play(*strained(config, self.setup.workload))])
            return None
        order, played = config.workload.levels, []
        lengths = dict(zip(order, launch.requests, strict=False))
        wanted = sorted((level for level in order if lengths.get(level) != 0), key=lambda level: -level.value)
        for level in wanted:
            played.append(self._play(level, lengths.get(level), abandonable=True))
            self.recording.set(levels=sorted(played, key=lambda summary: order.index(summary.level)))
            unfinished = played[-1].stopped_early or len(played) < len(wanted)
            if race and unfinished and (reason := race.reason_to_stop(launch, played)):
                return reason
        if launch.further:
            self.recording.set(compared=self.recording.launch.levels)
            self.recording.set(levels=list(map(self._extended, self.recording.launch.levels, launch.further)))
        return None

    def _extended(self, summary: LevelSummary, requests: int) -> LevelSummary:
        if not requests or summary.stopped_early:
            return summary
        first, draw = self._results[summary.level], self.recording.launch.draw
        self._play(summary.level, requests, again="-further", draw=draw and draw + _FURTHER_DRAW)
        return self._summarise([first, self._results[summary.level]], shortened=True)

    def _play(
        self, level: Level, requests: int | None, *, abandonable: bool = False, again: str = "", draw: int = 0
    ) -> LevelSummary:
        launch, config, workload = self.recording.launch, self.setup.config, self.setup.workload
        self.recording.doing(f"measuring {level}")
        plan = workload.plan(level, launch.phase + again, requests, draw or launch.draw)
        shortened = plan.measured < workload.requests_at(level)
        plan = replace(plan, short_warmup=shortened and launch.short_warmup)
        race = self.step.race if abandonable else None
        result = self.server.play(plan, race.stop_rule(launch, plan) if race else None)
        if finding := refusals.examine(self.server, workload, config, plan, result):
            if launch.purpose == "baseline" and not finding.adapted:
                raise refusals.RefusedError(finding.message)
            self.recording.note(finding.message)
            if finding.adapted:
                return self._play(
                    level, requests, abandonable=abandonable, again=f"{again}-adapted", draw=draw
                )
        name, secrets = f"{launch.phase}{again}-{level.kind}-{level.value:g}", config.server.secrets
        self.folder.save_timings(launch, name, scrub(result.to_json(), secrets))
        self.recording.set(replies=with_level(self.recording.launch.replies, result))
        self._results[level] = result
        summary = self._summarise([result], shortened=shortened)
        if launch.purpose == "baseline":
            require_objective(summary, config.objective)
        if summary.client_limited and not config.seeks_capacity:
            self._spoilers.append("the load generator lagged")
        # Where launches are pooled, every failure counts. A capacity keeps no trace of the loads that broke.
        if is_stray_failure(summary, config) and (config.seeks_capacity or not self.step.pooled):
            self._spoilers.append(f"one failed request broke a limit at {level}")
        return summary

    def _summarise(self, results: list[LevelResult], *, shortened: bool) -> LevelSummary:
        config = self.setup.config
        summary = summarise(results, config, shortened=shortened)
        summary.error_messages = [scrub(message, config.server.secrets) for message in summary.error_messages]
        return summary
