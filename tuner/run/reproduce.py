"""Measures a past result again from its folder alone, and judges whether it still holds."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Self

from pydantic import BaseModel

from tuner.config.flags import Flags
from tuner.errors import InfeasibleError, InputError, TunerError
from tuner.metrics.scoring import Violation, violations
from tuner.metrics.summary import LevelSummary
from tuner.quality.again import answers_again
from tuner.quality.judgement import is_silent
from tuner.records.differences import Difference, environment_differences
from tuner.records.environment import Environment
from tuner.records.experiment import Experiment, Measurement
from tuner.records.failure import Failure
from tuner.records.log import Log
from tuner.records.quality import QualityCheck
from tuner.records.ranking import pooled_levels
from tuner.run.deadline import Deadline
from tuner.run.executor import Executor
from tuner.run.job import Options
from tuner.run.preflight import examine_machine
from tuner.run.progress import Progress
from tuner.run.start import start
from tuner.search.accidents import is_settled, sound
from tuner.search.comparison import log_ratios
from tuner.search.policy import HARMLESS, RULED_OUT, TRIES
from tuner.search.repeats import Repeat, repeat, slower_figures
from tuner.search.step import Step
from tuner.setup.prepare import Setup
from tuner.store.access import read_experiment
from tuner.store.folder import Folder

_MOST_LAUNCHES = 6
_UNSETTLED = (
    "But the release that recorded it did not wait for the steady state, so the two may not compare. "
    "`tuner resume DIR --confirm 4` records it again"
)
_REPEATED = {"flags", "precision", "phase", "requests", "further", "draw", "short_warmup", "seed", "shared"}


class Reproduction(BaseModel):
    """The JSON of `tuner reproduce`."""

    reproduced: bool
    conclusive: bool  # false where the launches vary too much to tell, which is never a pass
    simulated: bool
    reason: str
    flags: Flags
    change: float | None  # of the score: 0.3 is 30% worse
    tolerance: float  # the most change that passes
    launches: int
    differences: list[Difference]
    failure: Failure | None
    violations: list[Violation]
    slower: list[str]  # the figures that are much worse, whatever the score
    answers: QualityCheck
    recorded: list[LevelSummary]
    levels: list[LevelSummary]

    @classmethod
    def judge(
        cls, past: Experiment, then: Sequence[Measurement], now: Sequence[Measurement], here: Environment
    ) -> Self:
        partial = bool(then[0].draw) and len(now) < len(then)  # the limits held for all the draws together
        if drawn := bool(then[0].draw):  # other requests have other figures
            then = list(islice(cycle(then), len(now)))
        recorded, levels = pooled_levels(then) or then[0].levels, pooled_levels(now)
        ratios = log_ratios(levels, recorded, past.config.objective)
        if levels and recorded and past.config.seeks_capacity:
            ratios = [math.log(recorded[0].level.value / levels[0].level.value)]
        change = math.expm1(statistics.fmean(ratios)) if ratios else None
        scores = ([launch.score for launch in side if launch.score] for side in (then, now))
        # The simulator repeats a launch to the digit, so its noise is the same on both sides.
        verdict = Repeat("holds", HARMLESS, 0) if change == 0 else repeat(change or 0, *scores, drawn=drawn)
        failure = next((launch.failure for launch in now if launch.failure), None)
        excused = {str(found.constraint) for found in violations(recorded, past.config.limits) if partial}
        broken = [at for at in violations(levels, past.config.limits) if str(at.constraint) not in excused]
        answers, slower = answers_again(past, then, now), slower_figures(then, now)
        state, wrong = verdict.state, answers.state == "failed"
        if failure or wrong:
            reason = f"it failed with {failure}" if failure else f"its answers are worse: {answers.reason}"
        elif broken or change is None:
            reason = f"it breaks {broken[0]}" if broken else "it has no score"
        elif slower and state != "worse" and (slower[0].sure or state == "holds"):
            state = "worse" if slower[0].sure else "unclear"
            reason = slower[0].words + f", which may be noise. {_advice(len(now))}" * (not slower[0].sure)
        else:
            reason = _words(change, verdict, len(now))
        if then[0].unsettled and state == "worse" and not (failure or wrong or broken):
            state, reason = "unclear", f"{reason}. {_UNSETTLED}"
        state = "worse" if failure or wrong or broken or change is None else state
        if not (failure or wrong) and state == "worse" and any(run.client_limited for run in now):
            raise TunerError(f"cannot judge: {reason}, but the load generator lagged. Use a quieter machine.")
        found = environment_differences(past.manifest.environment.of(then[0].flags), here.of(now[0].flags))
        if not failure and then[0].kv_cache_tokens != now[0].kv_cache_tokens:
            sizes = {"before": then[0].kv_cache_tokens, "after": now[0].kv_cache_tokens}
            found.append(Difference(name="KV cache capacity (tokens)", **sizes))
        return cls(
            reproduced=state == "holds",
            conclusive=state != "unclear",
            simulated=past.manifest.simulated,
            reason=reason,
            flags=now[0].flags,
            change=change,
            tolerance=verdict.tolerance,
            launches=len(now),
            differences=found,
            failure=failure,
            violations=broken,
            slower=[figure.words for figure in slower],
            answers=answers,
            recorded=recorded,
            levels=levels,
        )


def evidence(experiment: Experiment, trial: int | None = None) -> list[Measurement]:
    """The launches that a result rests on: one trial's, or the confirmation of what the run recommends."""
    if trial is not None:
        chosen = experiment.trial(trial)
        if chosen.state not in ("complete", "stopped"):
            raise InputError(f"trial {trial} has no result to reproduce, since it is {chosen.state}.")
        return [chosen]
    outcome = experiment.outcome
    if outcome is None:
        raise InputError("this run has measured nothing yet. Finish it with `tuner resume`.")
    if outcome.winner is None:
        raise InfeasibleError(f"there is no winner. {outcome.reason} --trial N repeats any trial.")
    alike = [run for run in experiment.launches if run.flags == outcome.winner and run.state == "complete"]
    alike = sound(alike) or alike  # a record that lagged would excuse a slower server
    confirming = [run for run in alike if run.purpose == "confirm"]
    same_length = [run for run in confirming if run.requests == confirming[-1].requests]
    return same_length or [run for run in alike if run.purpose == "recheck"][-1:] or alike[:1]


def measure_again(
    experiment: Experiment,
    then: Sequence[Measurement],
    launches: int | None,
    setup: Setup,
    original: Folder,
    folder: Folder,
    progress: Progress,
) -> list[Measurement]:
    """The flags and requests of `then`, until they can be judged. All are repeated where that is free."""
    fewest = launches or (1 if "sockets" in setup.needs else len(then))
    most = launches or max(fewest, _MOST_LAUNCHES)
    examine_machine(setup, folder, progress)
    executor, made = Executor(setup, folder, progress, Deadline(setup.launcher)), list[Measurement]()
    executor.gate = replace(executor.gate, record=original)
    now: list[Measurement] = []
    with folder.owned(), progress.shown():
        while len(now) < most:
            past = then[len(now) % len(then)]
            fields = {name: value for name, value in past if name in _REPEATED}
            launch = Measurement(id=f"reproduce-{len(made) + 1}", purpose="reproduce", **fields)
            log = Log(setup.config, [*experiment.launches, *made])
            executor.run(Step(launch, pooled=fewest > 1), log, made.append, past.telemetry)
            if (failure := made[-1].failure) and failure.blame == "machine":
                advice = f"{failure.fix} The log is {folder.log(launch)}"
                raise TunerError(f"vLLM cannot run on this machine ({failure})\n{advice}")
            lost = [each for each in made if each.broke_down or is_silent(each.quality_check)]
            if made[-1] in lost and not (is_settled(lost) if made[-1].broke_down else len(lost) >= TRIES):
                progress.say(f"{launch.id} failed with {failure or 'no answer'}. That may be an accident.")
                continue
            now.append(made[-1])
            if failure or (
                len(now) >= fewest and Reproduction.judge(experiment, then, now, setup.environment).conclusive
            ):
                break
    return now


def search_again(setup: Setup, folder: Folder, progress: Progress) -> list[Measurement]:
    """Runs the whole study anew, and gives the launches that its result rests on."""
    start(setup, folder, Options(), progress)
    experiment = read_experiment(str(folder.path))
    outcome = experiment.outcome
    if outcome and outcome.winner is not None:
        return evidence(experiment)
    reason = outcome.reason if outcome else ""
    failure = Failure(cause="no_winner", blame="flags", evidence=reason)
    return [Measurement(id="search", flags={}, phase="", state="failed", failure=failure)]


def _words(change: float, found: Repeat, launches: int) -> str:
    direction = "worse" if change > 0 else "better"
    moved = f"{abs(change):.1%} {direction} than recorded" if change else "exactly as recorded"
    if found.state == "holds":
        return f"the score is {moved}"
    if found.state == "worse":
        return f"the score is {moved}, which is over {HARMLESS:.0%} and more than the noise"
    doubt = (
        "one launch of each cannot tell that from noise"
        if found.worst is None
        else f"with this noise it may be {found.worst:.0%} worse, and a pass must rule out {RULED_OUT:.0%}"
    )
    return f"the score is {moved}, but {doubt}. {_advice(launches)}"


def _advice(launches: int) -> str:
    return (
        f"Try --launches {2 * launches + 2} on a quiet machine, "
        "or record the result again with more confirmation launches"
    )
