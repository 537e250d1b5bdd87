"""The answer as the terminal and the report both give it. Each figure that it cites is in its tables."""

from dataclasses import dataclass

from tuner.config.metrics import COST, PER_GPU, Metric
from tuner.errors import TunerError
from tuner.metrics.scoring import BEHIND_FOR_S, score
from tuner.output import level_tables, trial_tables, wording
from tuner.output.cautions import cautions, winner_regressions
from tuner.output.exports.arguments import diff
from tuner.output.exports.deployment import choose
from tuner.output.exports.shell import launch_command, launch_parts
from tuner.output.highlights import Highlight, highlights, lesser_losses
from tuner.output.level_tables import Sides
from tuner.output.offers import offer_words
from tuner.output.production_words import production_table
from tuner.output.regressions import Regression, paired
from tuner.output.same_precision import choice_words
from tuner.output.table import Cell, Table
from tuner.output.text import capitalised, listed, sentence
from tuner.records.experiment import Experiment


@dataclass(frozen=True)
class FirstScreen:
    headline: Cell
    summary: list[str]
    highlights: list[Highlight]
    cautions: list[Cell]
    regressions: list[Regression]
    losses: str
    sides: Sides
    figures: list[Table]  # of all traffic, then of each tier
    flags: Table
    headroom: Table
    production: Table
    command: str | None
    parts: list[str]  # of several servers: a sentence on what the command starts, then each role's own
    deployed_from: str | None  # the file that the config was imported from
    diff: list[str]  # against that file


def first_screen(experiment: Experiment) -> FirstScreen:
    config, outcome = experiment.config, experiment.outcome
    sides, changed = trial_tables.sides(experiment), wording.recommends_change(experiment)
    regressions = winner_regressions(experiment)
    cited = [*config.objective, *(found.worst.metric for found in regressions)]
    if len({summary.gpus for _, levels in sides for summary in levels}) > 1:
        cited.append(Metric(PER_GPU))
    if config.server.gpu_hour_cost:
        cited.append(Metric(COST))
    try:
        chosen = choose(experiment)
        command, parts, lines = launch_command(chosen), launch_parts(chosen), diff(chosen)
    except TunerError:
        command, parts, lines = None, [], []  # there is nothing to launch, and the summary says why
    figures = level_tables.figure_tables(sides, cited) if sides else []
    for table in figures if config.seeks_capacity else ():
        table.note = "Each row is at the highest load that met the constraints, or else the lowest tried."
    choice = choice_words(experiment)
    remarks = [*choice[:1], *cautions(experiment), *choice[1:], *offer_words(experiment)]
    return FirstScreen(
        headline=Cell(*wording.headline(experiment)),
        summary=[*wording.summary(experiment), *_gain(experiment)],
        highlights=highlights(sides, config.objective, changed=changed),
        cautions=[Cell(*caution) for caution in remarks],
        regressions=regressions,
        losses=listed(lesser_losses(sides, level_tables.columns(cited))) if changed else "",
        sides=sides,
        figures=figures,
        flags=trial_tables.flags_table(experiment),
        headroom=level_tables.headroom_table(outcome.headroom if outcome else [], changed=changed),
        production=production_table(experiment),
        command=command,
        parts=parts,
        deployed_from=config.origin.file if config.origin else None,
        diff=lines,
    )


def _gain(experiment: Experiment) -> list[str]:
    """The headline's figure, what it is the mean of, and how sure it is."""
    outcome, objective = experiment.outcome, experiment.config.objective
    if outcome is None or outcome.gain is None:
        return []
    name, gain = capitalised(wording.subject(objective)), wording.gain_words(outcome.gain.estimate, objective)
    interval = wording.interval_words(outcome.gain, objective)
    doubt = f"95% interval: {interval}" if interval else "one launch of each, so no interval"
    before, after = score(outcome.before, objective), score(outcome.after, objective)
    lead, lines = f"{name} of the {wording.challenger(experiment)} against the baseline:", []
    if not (before and after):
        return [f"{lead} {gain} ({doubt})."]
    then, now = (trial_tables.score_words(value, objective) for value in (before, after))
    if (pooled := wording.gain_words(1 - after / before, objective)) == gain:
        lines.append(f"{lead} {now} against {then}, {gain} ({doubt}).")
    else:
        lines.append(f"{lead} {gain} ({doubt}), by the test that decided.")
        lines.append(f"The table's launches give {now} against {then}, {pooled}.")
    shorter = any(old.sent < new.sent for old, new in paired(outcome.before, outcome.after))
    if shorter and outcome.verdict == "improved":
        lines.append("The baseline lost by far, so it played fewer requests, and its tails are rough.")
    if any(at.never_settles(metric) for at in (*outcome.before, *outcome.after) for metric in objective):
        lines.append(
            f"Where a server falls behind, its waits count as they would be {BEHIND_FOR_S // 60} minutes on."
        )
    if len(objective) > 1 or len(outcome.before) > 1:
        lines.append(sentence(f"{name} here is {wording.objective_words(objective)}"))
    return lines
