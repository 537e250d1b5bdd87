"""`tuner status` and `tuner compare`."""

import json
from typing import Annotated

import typer

from tuner.cli.options import AsJson, Place, StudyName, out
from tuner.experiment.records import Experiment


def status(place: Place, study: StudyName = None, as_json: AsJson = False) -> None:
    """Show a run's state, its trials and the best so far, also while it goes on."""
    from tuner.experiment.store import read_experiment
    from tuner.output.terminal import print_status

    experiment = read_experiment(place, study)
    if as_json:
        print(status_json(experiment))
    else:
        print_status(experiment, out)


def compare(
    first: Annotated[str, typer.Argument(metavar="A", help="An experiment folder.")],
    second: Annotated[str, typer.Argument(metavar="B", help="The one to set beside it.")],
    as_json: AsJson = False,
) -> None:
    """Set two experiments side by side."""
    from tuner.experiment.store import read_experiment
    from tuner.output.comparison import Comparison, print_comparison

    comparison = Comparison.of(read_experiment(first), read_experiment(second))
    if as_json:
        print(comparison.model_dump_json(indent=2))
    else:
        print_comparison(comparison, out)


def status_json(experiment: Experiment) -> str:
    record = experiment.model_dump(mode="json", exclude={"config"})
    outcome = record["outcome"] or {}
    winner = outcome.get("winner")
    own_trial = winner != experiment.config.baseline_flags
    summary = {
        "name": experiment.config.name,
        "state": experiment.state,
        "verdict": outcome.get("verdict"),
        "simulated": experiment.manifest.simulated,
        "winner": None
        if winner is None
        else {
            "flags": winner,
            "trial": outcome["trial"] if own_trial else None,
            "confirmed": outcome["confirmed"],
        },
        "gpu_time_s": experiment.gpu_time_s,
    }
    return json.dumps(summary | record, indent=2)
