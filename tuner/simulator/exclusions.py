"""Sums up why candidates were ruled out without a launch."""

import re
from collections import defaultdict
from collections.abc import Iterable

from tuner.config.units import count


def summed_up(reasons: Iterable[str]) -> list[str]:
    """As "3 candidates that ...". Reasons that differ only in their numbers are given by the first."""
    kinds = defaultdict(list)
    for reason in reasons:
        kinds[re.sub(r"\d+", "", reason)].append(reason)
    return [
        f"{count(len(same), 'candidate')} that {same[0]}" + ", and the like" * (len(set(same)) > 1)
        for same in kinds.values()
    ]
