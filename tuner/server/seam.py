"""The one seam between the search and whatever serves: real vLLM, or the simulator."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from pydantic import BaseModel

from tuner.config.flags import Flags

if TYPE_CHECKING:
    from tuner.bench.records import LevelResult, RequestRecord
    from tuner.workload.plan import LevelPlan

StopRule = Callable[["RequestRecord"], bool]
"""Sees each measured request as it ends, and must be cheap. True abandons the level."""


class Failure(BaseModel):
    """Why a launch gave no result. Only what the flags caused teaches the search."""

    cause: str  # a stable name, such as `out_of_memory`
    blame: Literal["flags", "machine", "unknown"]
    evidence: str  # the log line that shows it
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.cause.replace('_', ' ')}: {self.evidence}"


class LaunchError(Exception):
    """The server did not start, or died under load."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(str(failure))
        self.failure = failure


class Environment(BaseModel):
    """What a result depends on besides the config. None is unknown."""

    vllm_version: str
    gpu: str | None = None
    gpu_count: int = 0
    gpu_memory_gib: float | None = None
    compute_capability: float | None = None
    driver: str | None = None
    cpu: str | None = None
    cpu_count: int | None = None
    system: str | None = None
    model_revisions: dict[str, str] = {}  # hub name to commit; a folder has a digest, `sha256:...`
    variables: dict[str, str] = {}  # inherited ones that steer vLLM; never secrets
    packages: dict[str, str] = {}  # python, tuner, optuna

    @property
    def gpu_label(self) -> str | None:
        """The GPU for a reader, who must not take one that the config merely names for one that was seen."""
        return (
            f"{self.gpu} (named in the config, not detected)" if self.gpu and not self.gpu_count else self.gpu
        )


@dataclass(frozen=True)
class Endpoint:
    """An OpenAI-compatible server."""

    url: str  # the root, without /v1
    model: str
    api_key: str | None = field(default=None, repr=False)
    ca_file: Path | None = None
    trust_env: bool = False  # whether proxy variables apply


class Server(Protocol):
    @property
    def endpoint(self) -> Endpoint | None:
        """Where to count tokens and probe quality. None when simulated."""

    @property
    def kv_cache_tokens(self) -> int | None: ...

    @property
    def max_model_len(self) -> int | None: ...

    def play(self, plan: "LevelPlan", stop: StopRule | None = None) -> "LevelResult":
        """Plays one level. Raises LaunchError if the server dies."""


class Launcher(Protocol):
    @property
    def simulated(self) -> bool: ...

    def environment(self) -> Environment: ...

    def clock(self) -> float:
        """Monotonic seconds; virtual when simulated, where launching and playing advance it."""

    def launch(self, flags: Flags, log: Path, seed: int) -> AbstractContextManager[Server]:
        """A ready server, gone again on exit. Raises LaunchError. `seed` picks a simulated launch's noise."""
