"""Stops a run whose launches keep failing, before it burns the night."""

from collections.abc import Sequence
from itertools import takewhile

from tuner.errors import TunerError
from tuner.experiment.records import Measurement, Trial
from tuner.experiment.study import Study
from tuner.search.measure import MachineError, Measurer

_UNEXPLAINED = 2  # in a row, before a launch that once worked is tried as a control
_NEVER_STARTED_UNEXPLAINED = 3
_NEVER_STARTED = 8


def stop_if_hopeless(launches: Sequence[Measurement], measurer: Measurer, study: Study) -> None:
    """`launches` are the baseline and the trials that teach the search, in order."""
    streak = list(takewhile(lambda run: run.failure and run.failure.blame == "unknown", reversed(launches)))
    working = next((launch for launch in launches if launch.state != "failed"), None)
    last = launches[-1]
    if last.failure is None:
        return
    if working and streak and len(streak) % _UNEXPLAINED == 0:
        control = Measurement(id=f"control-after-{last.id}", flags=working.flags, phase="")
        measurer.progress.phase(control.id, f"checking that {working.id} still starts")
        if failure := measurer.starts(control):
            _excuse(streak, study)
            raise MachineError(failure, measurer.folder.log(control))
    if not working and len(streak) >= _NEVER_STARTED_UNEXPLAINED:
        _excuse(streak, study)
        raise MachineError(last.failure, measurer.folder.log(last))
    if not working and len(launches) >= _NEVER_STARTED:
        raise nothing_started(launches, measurer)


def nothing_started(launches: Sequence[Measurement], measurer: Measurer) -> TunerError:
    last = launches[-1]
    fix = last.failure.fix if last.failure else ""
    return TunerError(
        f"every launch failed, the last with {last.failure}\n{fix} The log is {measurer.folder.log(last)}"
    )


def _excuse(launches: Sequence[Measurement], study: Study) -> None:
    """The flags were not to blame after all, so a resumed run tries them again."""
    numbers = [launch.number for launch in launches if isinstance(launch, Trial)]
    study.save(excused=study.read().excused + numbers)
