"""What keeps a gain from being recommended: harm to other figures, and answers that nobody checked."""

import math
from collections.abc import Sequence

from tuner.config.model import Config
from tuner.metrics.harm import Harm, harms
from tuner.metrics.scoring import scored
from tuner.records.experiment import Measurement
from tuner.records.quality import QualityCheck
from tuner.records.ranking import log_lead, pooled_levels
from tuner.search.comparison import compare
from tuner.search.policy import NEAR_LIMIT


def is_unvouched(check: QualityCheck | None, config: Config) -> bool:
    """A simulated run has no answers to check, and a user may waive the check."""
    wanted = config.quality.check and config.server.launcher != "simulated"
    return wanted and check is not None and check.state == "unchecked"


def screened_harms(
    baseline: Measurement | None, screen: Measurement, config: Config, margin: float = NEAR_LIMIT
) -> list[Harm]:
    """Those that outweigh the lead by more than `margin`: by default, what one screen's tails can be off.

    Where the baseline breaks a limit, mending that comes first.
    """
    if not (baseline and baseline.feasible) or (lead := log_lead(baseline, screen)) is None:
        return []
    found = harms(baseline.levels, screen.levels, config)
    return [harm for harm in found if math.log(harm.after / harm.before) > max(lead, 0) + margin]


def paired_harms(
    before: Sequence[Measurement], after: Sequence[Measurement], lead: float, config: Config, errors: int = 1
) -> list[Harm]:
    """Those that outweigh `lead` by more than so many of their standard errors."""

    def logs(launches: Sequence[Measurement], harm: Harm) -> list[float]:
        levels = (level for launch in launches for level in launch.levels if str(level.level) == harm.level)
        return [math.log(scored(level, harm.metric) or harm.before) for level in levels]

    def outweighs(harm: Harm) -> bool:
        loss = compare(logs(after, harm), logs(before, harm), 0.5, noise="paired")
        return loss.mean - errors * loss.error > lead

    return list(filter(outweighs, harms(pooled_levels(before), pooled_levels(after), config)))
