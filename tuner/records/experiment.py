"""A recorded experiment. These models are the stored format: add fields with defaults, and rename nothing."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from tuner.config.deployment import gpus_needed
from tuner.config.flags import Flags, FlagValue
from tuner.config.model import Config
from tuner.config.space import Space
from tuner.errors import InputError
from tuner.metrics.harm import Harm
from tuner.metrics.scoring import Violation
from tuner.metrics.summary import LevelSummary
from tuner.records.environment import Environment
from tuner.records.failure import Failure
from tuner.records.quality import QualityCheck, QualityReading, Tally

FORMAT_VERSION = 2

Verdict = Literal["improved", "keep-baseline", "infeasible"]
State = Literal["running", "interrupted", "finished", "failed"]
Ending = Literal["settled", "exhausted", "trials", "time", "gave-up"]
"""Why a search ended: more trials were unlikely to gain, no candidate was left, the trial budget or the time
ran out, or nothing would serve. Only the first two leave nothing undone."""
Purpose = Literal[
    "baseline",
    "trial",
    "rematch",  # a longer screen of flags that are too close to the best to call
    "extension",  # the levels of a screen that lie near a limit, at length
    "variant",  # a screen of a finalist with changes undone
    "strain",  # a screen at twice the peak load, of flags that take something away and of the baseline
    "confirm",
    "recheck",  # a fresh, longer launch of what is reported without a confirmation
    "sample",  # speculation, and the flags without it, on natural prompts of the tuner's own
    "control",  # shows whether the machine still works
    "reproduce",
]


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    id: str
    created_at: datetime
    simulated: bool
    seed: int
    environment: Environment
    space: Space  # as searched, the default one included
    workload_digest: str
    private_prompts: bool = False  # the folder holds text from the user's file
    calibration: dict[str, float] | None = None  # the constants that `server.calibration` gave
    unrecorded_flags: list[str] = []  # listening flags that the run was given, and did not keep
    left_out: list[str] = []  # checkpoints and drafters that it was given, and could not try
    notes: list[str] = []


class Telemetry(BaseModel):
    """The machine during one launch's benchmark. Shares run from 0 to 1; None is unreadable."""

    gpu_utilization_mean: float | None = None
    gpu_memory_max_mib: float | None = None
    gpu_temperature_max_c: float | None = None
    gpu_power_mean_w: float | None = None
    throttled_share: float | None = None
    other_cpu_cores_mean: float | None = None
    disturbances: list[str] = []


class SharedLaunch(BaseModel):
    """A server that was retuned to a measurement's flags, in place of a launch of its own."""

    launch: str  # the id of the measurement that started it, whose folder has the log
    flags: Flags  # where the launch differs from the measurement. CUDA graphs and buffers follow these
    startup_s: float


class Entrant(BaseModel, frozen=True):
    """A trial as it is confirmed: with the changes that earn too little undone."""

    trial: int
    flags: Flags


class ConfirmationPlan(BaseModel, frozen=True):
    """Settled before a confirmation's first launch, and carried by each."""

    name: str
    finalist: Entrant
    alternative: Entrant | None = None  # at the baseline's precision; it shares the baseline's launches
    pairs: int
    sequential: bool = False  # it may end after any pair, so `pairs` is the most
    brief: bool = False  # short pairs for a clear lead: they prove a win, or give way to full ones


class Measurement(BaseModel, frozen=True):
    """One entry of the log. `stopped` was abandoned because it had lost; `interrupted` was cut short."""

    id: str  # its folder under launches/
    purpose: Purpose = "trial"
    flags: Flags
    precision: str = ""  # equal for flags that compute the same numbers
    phase: str  # chooses the prompts: equal phases send equal requests
    requests: list[int] = []  # at each of the config's levels, where 0 skips one; empty is the full length
    further: list[int] = []  # more at each level, which the other side of its pair does not play
    draw: int = 0  # chooses their lengths and arrivals; each pair has its own, where chance has a part
    short_warmup: bool = False
    unsettled: bool = False  # an older release made it, which may not have waited for the steady state
    seed: int = 0
    plainer_than: int | None = None  # the trial whose changes a variant undoes
    confirmation: ConfirmationPlan | None = None
    session: str = ""  # the command or worker that measured it
    sequence: int = 0  # its place in the log
    state: Literal["running", "complete", "stopped", "failed", "interrupted"] = "running"
    failure: Failure | None = None
    relaunched: bool = False  # its first server failed, so this is the second's result
    abandoned: str = ""  # why it was stopped
    levels: list[LevelSummary] = []
    rechecked: list[LevelSummary] = []  # a screen's levels, as later measurements played them at length
    compared: list[LevelSummary] = []  # `levels` without the `further` requests, and so what is scored
    score: float | None = None  # an estimate where it was stopped
    violations: list[Violation] = []
    kv_cache_tokens: int | None = None
    max_model_len: int | None = None
    argv: list[str] = []
    shared: SharedLaunch | None = None  # None: plain vLLM, started by `argv`
    started_at: datetime | None = None
    startup_s: float = 0  # until its server was ready, any earlier one's waiting and shut-down included
    duration_s: float = 0  # on the clock, with the start-up
    waited_s: float = 0  # for a cluster's GPU, which the two above leave out
    node: str = ""  # in a cluster
    quality_s: float = 0  # the part of its duration that the quality check took
    telemetry: Telemetry | None = None
    replies: Tally | None = None  # what the benchmark's replies were like; None where no model wrote any
    quality: QualityReading | None = None
    quality_check: QualityCheck | None = None  # of its precision, once that has been checked
    notes: list[str] = []

    def changed(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)

    @property
    def feasible(self) -> bool:
        return self.state == "complete" and self.score is not None and not self.violations

    @property
    def barred(self) -> bool:
        """Whether a candidate cannot win, however fast it is."""
        return self.client_limited or bool(self.quality_check and self.quality_check.state == "failed")

    @property
    def eligible(self) -> bool:
        return self.feasible and not self.barred

    @property
    def judged(self) -> list[LevelSummary]:
        """The levels that decide whether it meets the constraints."""
        return list({summary.level: summary for summary in (*self.levels, *self.rechecked)}.values())

    @property
    def as_paired(self) -> Self:
        return self.changed(levels=self.compared or self.levels)

    @property
    def served(self) -> bool:
        return self.failure is None and any(level.succeeded for level in self.levels)

    @property
    def broke_down(self) -> bool:
        """Whether the server died, froze or answered nothing."""
        return not self.served or any("stalled" in level.errors for level in self.levels)

    @property
    def is_unexplained(self) -> bool:
        """Whether it served nothing, and no log line puts that down to its flags."""
        return self.failure.blame != "flags" if self.failure else not self.served

    @property
    def is_unknown(self) -> bool:
        """Whether it ended before it could show anything of its flags, under the present goal."""
        undecided = self.state == "stopped" and self.score is None and not self.violations
        return undecided or self.state in ("running", "interrupted")

    @property
    def gpu_time_s(self) -> float:
        return self.duration_s * gpus_needed(self.flags)

    @property
    def fresh_startup_s(self) -> float:
        return self.shared.startup_s if self.shared else self.startup_s

    @property
    def repeat_s(self) -> float:
        """How long the same measurement should take in a launch of its own."""
        return self.duration_s - self.quality_s - self.startup_s + self.fresh_startup_s

    @property
    def client_limited(self) -> bool:
        return any(level.client_limited for level in self.levels)


class Trial(Measurement, frozen=True):
    """A candidate's screen. `number` is Optuna's."""

    number: int


class Gain(BaseModel):
    """The share by which the score fell: 0.25 is 25% lower, and a negative gain is a loss."""

    estimate: float
    low: float | None = None  # the 95% interval; None where there was one launch of each
    high: float | None = None


class Confirmation(BaseModel):
    """Fresh launches of one finalist and the baseline, accidents included. Equal phases form a pair."""

    trial: int
    finalist: list[Measurement] = []
    baseline: list[Measurement] = []
    closed: bool = False  # it has been judged, and is never extended
    flags: Flags = {}  # the finalist's, which may be plainer than the trial's
    pairs: int = 0  # how many were planned
    sequential: bool = False  # it may end after any pair, so `pairs` is the most
    same_precision: "Confirmation | None" = None  # the alternative, which shares the baseline's launches
    brief: bool = False

    @property
    def broke_at_length(self) -> bool:
        """Whether the finalist crashed, failed too many or fell behind, which a screen may not show."""
        crashed = any(at.failure and at.failure.cause != "killed" for at in self.finalist)
        broken = (found.constraint.metric.name for at in self.finalist for found in at.violations)
        behind = any(level.backlog_growth for at in self.finalist if at.violations for level in at.levels)
        return crashed or behind or "error_rate" in broken

    @property
    def launches(self) -> list[Measurement]:
        return [
            *self.baseline,
            *self.finalist,
            *(self.same_precision.finalist if self.same_precision else []),
        ]


class Effect(BaseModel):
    """What one changed flag is worth: the gain of the winner over the winner with that flag reverted."""

    flag: str
    before: FlagValue
    after: FlagValue
    gain: float | None
    source: Literal["measured", "simulated"]
    note: str = ""


class Capacities(BaseModel):
    """The highest load that meets the constraints, in the levels' own unit. None where no load does."""

    before: float | None
    after: float | None


class Headroom(BaseModel):
    """Simulated figures at a multiple of the heaviest level. None where a side is not expected to start."""

    factor: int
    before: LevelSummary | None
    after: LevelSummary | None
    source: Literal["simulated"] = "simulated"


class Offer(BaseModel):
    """Flags that gain more than what is recommended, at a price that is the user's to accept."""

    trial: int
    flags: Flags
    gain: Gain | None
    confirmed: bool
    harms: list[Harm] = []  # figures that they worsen by more than they gain, the worst first
    unchecked: bool = False  # no check could judge their answers


class SpeculationOffer(BaseModel):
    """What speculation did on the tuner's own prompts, where the workload has no text to judge it by."""

    speculation: FlagValue  # as `speculative-config`, beside the recommended flags
    users: int
    gain: float  # in the time for each token
    tokens_per_step: float
    acceptance: float  # the share of the drafted tokens that was kept
    break_even: float  # the share at which it would neither gain nor lose


class LeverAccount(BaseModel):
    """What became of one lever. The baseline's own value is in neither list."""

    name: str
    flag: str
    why: str  # it may pay
    tried: list[FlagValue] = []
    untried: list[FlagValue] = []
    reason: str = ""  # for `untried`, or for the lever's absence from the space


class Outcome(BaseModel):
    """The answer. Until a run ends, it is the best so far, with no verdict and `confirmed` false."""

    verdict: Verdict | None
    confirmed: bool
    reason: str  # one or two plain sentences
    winner: Flags | None  # the baseline's under keep-baseline; None when nothing met the constraints
    trial: int | None = None  # the trial that `after` shows: the winner, beaten finalist or nearest miss
    gain: Gain | None = None
    before: list[LevelSummary] = []  # the baseline, pooled over its launches
    after: list[LevelSummary] = []
    violations: list[Violation] = []  # what `after` breaks
    quality: QualityCheck | None = None
    effects: list[Effect] = []
    conclusive: bool = False  # false where more measuring could change the verdict; `reason` says how
    undone: list[str] = []  # flags in which the winner departs from its trial, since they earned nothing
    capacity: Capacities | None = None  # under `objective: [capacity]`
    same_precision: "Outcome | None" = None  # where the winner changes the model's arithmetic
    headroom: list[Headroom] = []
    offers: list[Offer] = []
    speculation: list[SpeculationOffer] = []


class RunState(BaseModel):
    """Where the job stands, for `resume` and for workers. Only the tuner that owns the folder writes it."""

    state: State = "running"
    stage: Literal["baseline", "search", "confirm"] = "baseline"
    error: str | None = None
    ends_at: float | None = None  # Unix time
    window_s: float | None = None  # the time that the whole run may take
    explain: bool = False
    ending: Ending | None = None  # of the search
    estimates: dict[int, float] = {}  # by trial, the sampler's; they only choose the finalists
    levers: list[LeverAccount] = []
    closed: int = 0  # how many confirmations have been judged, and so are never extended
    notes: list[str] = []


class Heartbeat(BaseModel):
    """Written every few seconds by a live run."""

    at: float = 0  # Unix time
    elapsed_s: float = 0  # of `budget.time`, over all resumes


class Experiment(BaseModel):
    """The log, sorted by purpose for its readers. This is the JSON of `tuner status`."""

    config: Config
    manifest: Manifest
    state: State
    error: str | None = None  # why the run failed
    baseline: Measurement | None = None
    trials: list[Trial] = []
    rematches: list[Measurement] = []  # further plays of launches that were too close to call
    confirmations: list[Confirmation] = []
    explanations: list[Measurement] = []  # a finalist with some of its changes undone
    rechecks: list[Measurement] = []  # longer plays of what lies near a limit, or is reported unconfirmed
    discarded: list[Measurement] = []  # controls, and accidents that another launch made up for
    search_notes: list[str] = []  # the sampler used, what was skipped, why the search ended
    levers: list[LeverAccount] = []  # once the search has ended
    samples: list[Measurement] = []  # on the tuner's own prompts, to say what speculation may add
    search_ending: Ending | None = None  # None until it has ended, and in folders that did not record it
    estimates: dict[int, float] = Field({}, exclude=True)  # as in RunState
    outcome: Outcome | None = None  # None until something is measured

    @property
    def launches(self) -> list[Measurement]:
        """All that played the user's workload."""
        repeats = [launch for test in self.confirmations for launch in test.launches]
        return [
            *([self.baseline] if self.baseline else []),
            *self.trials,
            *self.rematches,
            *self.rechecks,
            *repeats,
            *self.explanations,
            *self.discarded,
        ]

    @property
    def gpu_time_s(self) -> float:
        return sum(launch.gpu_time_s for launch in (*self.launches, *self.samples))

    def trial(self, number: int) -> Trial:
        for trial in self.trials:
            if trial.number == number:
                return trial
        raise InputError(f"there is no trial {number}. `tuner status` lists the trials.")
