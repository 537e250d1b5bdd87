"""The `workload` section: what is sent, and how hard."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tuner.config.base import Section, as_list
from tuner.config.metrics import ConstraintField
from tuner.config.units import PositiveSeconds


@dataclass(frozen=True)
class Level:
    """One load: closed-loop users, arrivals a second, or a trace's speed-up."""

    kind: Literal["concurrency", "rate", "speedup"]
    value: float

    def __str__(self) -> str:
        if self.kind == "concurrency":
            return f"{self.value:g} user{'' if self.value == 1 else 's'}"
        return f"{self.value:g} req/s" if self.kind == "rate" else f"trace x{self.value:g}"


class TierConfig(Section):
    name: str
    constraints: tuple[ConstraintField, ...] = ()


class WorkloadConfig(Section):
    concurrency: Annotated[tuple[Annotated[int, Field(ge=1, le=1024)], ...], BeforeValidator(as_list)] = (
        1,
        2,
        4,
        8,
    )
    requests: int | None = Field(None, ge=1)
    warmup: bool = True
    timeout: PositiveSeconds = 120
    shared_prefix_tokens: int = Field(0, ge=0)
    prompt_tokens: int = 512
    output_tokens: int = 128
    file: str | None = None
    tiers: tuple[TierConfig, ...] = ()

    @property
    def levels(self) -> list[Level]:
        return [Level("concurrency", users) for users in self.concurrency]
