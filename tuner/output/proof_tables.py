"""Tables of the evidence behind a win: the confirmation launches and the quality checks."""

from collections.abc import Sequence

from tuner.output import wording
from tuner.output.cautions import quality_words
from tuner.output.table import Cell, Table
from tuner.output.text import listed, number, percent, sentence
from tuner.output.trial_tables import fate, score_words
from tuner.records.experiment import Experiment, Measurement
from tuner.records.quality import QualityCheck


def confirmation_table(experiment: Experiment) -> Table:
    objective = experiment.config.objective
    headings = ["flags", f"{wording.subject(objective)} of each launch", "problems"]
    note = "Fresh launches on fresh prompts, in alternating order. The gain is measured on these alone."
    table = Table("Confirmation", headings, (), note)
    for test in experiment.confirmations:
        rows = [("baseline", test.baseline), (f"trial {test.trial}", test.finalist)]
        for index, (name, launches) in enumerate(row for row in rows if row[1]):
            scores = ", ".join(score_words(launch.score, objective) for launch in launches)
            table.add(name, scores, _problems(launches), opens_group=not index)
    return table


def _problems(launches: Sequence[Measurement]) -> Cell:
    breaking = [launch for launch in launches if launch.violations]
    others = (fate(launch) for launch in launches if not launch.violations)
    problems = list(dict.fromkeys(cell.text for cell in others if cell.tone))
    if breaking:
        limits = wording.broken([found for launch in breaking for found in launch.violations])
        problems.append(f"{len(breaking)} of {len(launches)} broke a constraint: {listed(limits)}")
    return Cell("; ".join(problems), "warn") if problems else Cell("none", "quiet")


def quality_table(experiment: Experiment) -> Table:
    """One row for each distinct comparison, since trials of one precision share theirs."""
    groups: dict[str, tuple[QualityCheck, list[str]]] = {}
    for trial in experiment.trials:
        if (check := trial.quality_check) and check.state != "same":
            groups.setdefault(check.model_dump_json(), (check, []))[1].append(str(trial.number))
    readings = [reading for check, _ in groups.values() for reading in (check.baseline, check.candidate)]
    figures = {
        name: words
        for name, words in (("perplexity", number), ("retrieval", percent), ("score", number))
        if any(getattr(reading, name, None) is not None for reading in readings)
    }
    note = "Each pair is the baseline's figure, then the candidate's." if figures else ""
    table = Table("By precision", ["trials", "result", *figures, "why"], range(2, 2 + len(figures)), note)
    for check, trials in groups.values():
        pairs = (
            " to ".join(words(getattr(reading, name, None)) for reading in (check.baseline, check.candidate))
            for name, words in figures.items()
        )
        result = Cell(check.state, quality_words(check)[1])
        table.add(", ".join(trials), result, *pairs, sentence(check.reason))
    return table
