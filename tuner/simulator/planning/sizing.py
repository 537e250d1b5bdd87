"""How many replicas a load needs, on this GPU and on others."""

import math
from dataclasses import replace

from tuner.bench.scoring import violations
from tuner.bench.summary import LevelSummary
from tuner.config.flags import Flags, integer
from tuner.config.gpu import GpuFigures
from tuner.config.metrics import Constraint
from tuner.config.workload import MAX_USERS, Level
from tuner.server.rules import gpus_needed
from tuner.server.setup import Setup
from tuner.simulator.gpus import DEFAULT_GPU
from tuner.simulator.planning.outline import Fleet, Sizing
from tuner.simulator.predictor import Predictor
from tuner.workload.source import Workload

_COMPARED_GPUS = ("L4", "L40S", "A100", "H100", "H200")
_REQUESTS = 1000  # long enough for a queue that grows without end to show
_LIGHTEST_RATE = 0.02
_KEEPS_UP = 0.95  # of the arrivals


def size(setup: Setup, load: Level, flags: Flags) -> Sizing:
    """`flags` were chosen for the config's levels, so a max-num-seqs that a search picked may be lifted."""
    config = setup.config
    steady = config.workload.model_copy(update={"warmup": True, "requests": _REQUESTS})
    workload = Workload.load(steady, config.seed)
    options = [flags]
    if sizes := [value for value in setup.candidates.space.get("max-num-seqs", []) if isinstance(value, int)]:
        roomy = min(max(sizes), integer(flags, "max-num-batched-tokens") or 2048)
        options += (
            [flags | {"max-num-seqs": roomy}] if roomy > (integer(flags, "max-num-seqs") or roomy) else []
        )
    here = _Sizer(setup, workload, config.server.gpu or DEFAULT_GPU, load)
    needed = here.fewest(options)
    others = [_Sizer(setup, workload, gpu, load) for gpu in _COMPARED_GPUS if gpu != needed.gpu]
    return Sizing(
        users=int(load.value) if load.kind == "concurrency" else None,
        rate=load.value if load.kind == "rate" else None,
        needed=needed,
        with_baseline=here.fewest([config.baseline_flags]),
        one_more=here.fleet(needed.flags, needed.replicas + 1) if needed.replicas else None,
        other_gpus=[sizer.fewest(options) for sizer in others],
    )


class _Sizer:
    def __init__(self, setup: Setup, workload: Workload, gpu: str | GpuFigures, load: Level) -> None:
        server = setup.config.server.model_copy(update={"gpu": gpu})
        config = setup.config.model_copy(update={"server": server})
        self._predictor = Predictor(config, workload, setup.environment)
        here = gpu == (setup.config.server.gpu or DEFAULT_GPU)
        self._gpu = (setup.environment.gpu or "") if here else str(gpu)
        self._load = load
        # A limit tied to one of the config's levels says nothing about this load.
        self._limits = [limit for limit in config.limits if limit.metric.level is None]

    def fewest(self, options: list[Flags]) -> Fleet:
        return min((self._fewest(flags) for flags in options), key=lambda own: own.replicas or math.inf)

    def fleet(self, flags: Flags, replicas: int) -> Fleet:
        """`problem` says what that many fail at."""
        load, share = self._load, self._load.value / replicas
        level = replace(load, value=math.ceil(share) if load.kind == "concurrency" else share)
        summary = self._predictor.level(flags, level) if level.value <= MAX_USERS else None
        problem = self._problem(summary, replicas) if summary else self._unplayed(flags)
        gpus = gpus_needed(flags)
        return Fleet(
            gpu=self._gpu, replicas=replicas, gpus_each=gpus, flags=flags, level=summary, problem=problem
        )

    def _fewest(self, flags: Flags) -> Fleet:
        """Halves the fleet from one so large that each replica is nearly idle, then bisects."""
        lightest = 1 if self._load.kind == "concurrency" else _LIGHTEST_RATE
        high = math.ceil(self._load.value / lightest)
        enough = self.fleet(flags, high)
        if enough.problem:
            return enough.model_copy(update={"replicas": None})
        low = 0
        while high - low > 1:
            middle = (low + high) // 2
            fleet = self.fleet(flags, middle)
            low, high, enough = (middle, high, enough) if fleet.problem else (low, middle, fleet)
        return enough

    def _problem(self, summary: LevelSummary, replicas: int) -> str | None:
        # A floor under throughput is the whole service's, so each replica owes its share.
        limits = [
            Constraint(own.metric, own.limit / replicas) if own.metric.higher_is_better else own
            for own in self._limits
        ]
        if broken := violations([summary], limits):
            return f"misses {broken[0]}"
        if summary.rate and summary.requests_per_s < _KEEPS_UP * summary.rate * (1 - summary.error_rate):
            return "the queue grows without end"
        return None

    def _unplayed(self, flags: Flags) -> str:
        memory = self._predictor.memory(flags)
        return "does not fit" if memory is None or memory.failure else "too much load for one replica"
