"""Decides an experiment's folder again under another goal, and makes the copy that `resume` confirms."""

import shutil
import uuid
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from tuner.config.metrics import TIMINGS, Constraint, Metric
from tuner.config.model import Config
from tuner.errors import InputError
from tuner.metrics.summarise import summarise
from tuner.metrics.summary import Figures, LevelSummary
from tuner.output.report import write_report
from tuner.records.experiment import FORMAT_VERSION, Experiment, Manifest, Measurement, Outcome
from tuner.records.log import Log
from tuner.search.candidates import Candidates
from tuner.search.effects import Effects
from tuner.search.problem import Problem
from tuner.search.restating import decided_again
from tuner.simulator.cost import Constants
from tuner.store.access import new_study, open_study, read_workload
from tuner.store.folder import Folder
from tuner.store.study import Study

Figured = TypeVar("Figured", bound=Figures)


def decide_again(
    place: Path,
    start: Config,
    objective: str | Sequence[str],
    constraints: str | Sequence[str],
    out: Path | None,
) -> Experiment:
    """`start` has the goal to revise."""
    folder, config = Folder(place), _revised(start, objective, constraints)
    if out is not None:
        if out.resolve().is_relative_to(place.resolve()):
            raise InputError(f"--out lies inside {place}, which is never changed. Use another folder.")
        Folder(out).require_unused()
    with open_study(str(place)) as study:
        past, log = study.experiment(folder.is_live), study.log()
        if past.outcome is None or log.baseline is None:
            raise InputError("this run has measured nothing yet. Finish it with `tuner resume`.")
        manifest, outcome = past.manifest, past.outcome
        if not config.has_goal_of(past.config):
            if config.seeks_capacity or past.config.seeks_capacity:
                raise InputError(
                    "under `capacity`, the goal decides which loads are played, so another goal needs "
                    "another run. `tuner run CONFIG --warm-start DIR` starts from this one."
                )
            workload = read_workload(str(place), past)
            candidates = Candidates(config, manifest.space, manifest.environment)
            problem = Problem(config, workload, manifest.environment, candidates, Constants)
            entries = [_with_new_figures(entry, folder, past.config, config) for entry in log.entries]
            log, outcome = decided_again(replace(log, entries=entries), problem, outcome)
            outcome = Effects(problem).explained(outcome, log, predict=False)
            log.run.state, log.run.error = "finished", None
        if out is None:
            return log.experiment(manifest, outcome, live=past.state == "running")
        return _copy(study, folder, Folder(out), log, manifest, outcome)


def _revised(config: Config, objective: str | Sequence[str], constraints: str | Sequence[str]) -> Config:
    def parsed(
        option: str, kind: type[Metric] | type[Constraint], given: str | Sequence[str]
    ) -> list[Metric | Constraint]:
        try:
            return [kind.parse(text) for text in ([given] if isinstance(given, str) else given)]
        except ValueError as error:
            raise InputError(f"{option}: {error}") from None

    metrics = [at for at in parsed("--objective", Metric, objective) if isinstance(at, Metric)]
    limits = [at for at in parsed("--constraint", Constraint, constraints) if isinstance(at, Constraint)]
    try:
        return config.with_goal(metrics, limits)
    except ValidationError as error:
        raise InputError(str(error.errors()[0]["ctx"]["error"])) from None


def _with_new_figures(launch: Measurement, folder: Folder, old: Config, new: Config) -> Measurement:
    """A summary has the usual percentiles, and a goodput for its own limits. Raw timings give others."""
    named = [*new.objective, *(limit.metric for limit in new.limits)]
    tails = {metric.statistic for metric in named if metric.statistic}
    timed = [{limit for limit in config.limits if limit.metric.name in TIMINGS} for config in (old, new)]
    stale = timed[0] != timed[1]
    needed = [f"the {tail}" for at in launch.judged for tail in tails - at.latency_ms.keys()]
    needed += ["goodput"] * (stale and any(metric.name == "goodput" for metric in named))
    if not launch.levels or launch.failure or not (needed or stale):
        return launch
    played = list(folder.timings(launch))

    def anew(summary: LevelSummary) -> LevelSummary:
        alike = [result for result in played if result.level == summary.level]
        for results in (*combinations(alike, 1), *combinations(alike, 2)):  # two, with `further` requests
            sent, duration_s = sum(len(at.records) for at in results), sum(at.duration_s for at in results)
            if (sent, duration_s) == (summary.sent, summary.duration_s):
                fresh = summarise(results, new)
                return _merged(summary, fresh).model_copy(
                    update={
                        "tiers": {name: _merged(at, fresh.tiers[name]) for name, at in summary.tiers.items()}
                    }
                )
        if needed:
            raise InputError(
                f"{needed[0]} takes the raw timings of {launch.id}, which are not in {folder.path}. "
                "Copy them from the worker that measured it, or use a mean, p50, p95 or p99."
            )
        return summary

    parts = ("levels", "rechecked", "compared")
    return launch.changed(**{name: list(map(anew, getattr(launch, name))) for name in parts})


def _merged(stored: Figured, fresh: Figures) -> Figured:
    """What was stored stays to the digit: the raw timings are rounded."""
    timings = {f"{name}_ms": getattr(fresh, f"{name}_ms") | getattr(stored, f"{name}_ms") for name in TIMINGS}
    return stored.model_copy(update=timings | {"goodput": fresh.goodput})


def _copy(
    study: Study, source: Folder, target: Folder, log: Log, manifest: Manifest, outcome: Outcome
) -> Experiment:
    note = f"It was decided again from the measurements of {manifest.id}."
    name = f"{log.config.name[:60]}-{uuid.uuid4().hex[:8]}"
    manifest = manifest.model_copy(
        update={"id": name, "format_version": FORMAT_VERSION, "notes": [*manifest.notes, note]}
    )
    log = replace(
        log, entries=[at.changed(state="interrupted") if at.state == "running" else at for at in log.entries]
    )
    with target.owned():
        if (source.path / "launches").is_dir():
            shutil.copytree(source.path / "launches", target.path / "launches")
        if source.sample.is_file():
            shutil.copy2(source.sample, target.sample)
        target.describe(log.config, manifest)
        for entry in log.entries:
            target.save_launch(entry)
        with new_study(target, log.config, manifest) as copy:
            copy.copy_log(study, log)
            copy.save(run=log.run, outcome=outcome if outcome.verdict else None, warm_start=log.warm_start)
            experiment = copy.experiment(live=False)
    write_report(experiment, target.path)
    return experiment
