"""Noise-free predictions for many candidates: what the search ranks by, and what `tuner plan` shows."""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tuner.bench.figures import pool, summarise
from tuner.bench.summary import LevelSummary
from tuner.config.flags import Flags, show
from tuner.config.metrics import Metric
from tuner.config.model import Config
from tuner.config.workload import Level
from tuner.experiment.records import Measurement
from tuner.server.seam import Environment
from tuner.simulator.calibration import constants_for
from tuner.simulator.cost import Constants
from tuner.simulator.errors import Unsupported
from tuner.simulator.fitting import Vector, fit, slopes
from tuner.simulator.forecast import Forecast, kind_of
from tuner.simulator.memory import Fit, Memory, budget_memory
from tuner.simulator.server import Machine, SimulatedServer, check_window, startup_s
from tuner.simulator.settings import KNOWN_FLAGS, Settings, foreign
from tuner.workload.plan import LevelPlan
from tuner.workload.source import Workload

__all__ = ["Predictor", "Unsupported", "usable"]

_STEADY_REQUESTS = 128  # enough for a closed loop that has warmed up
_MOST_REQUESTS = 1000
_REFIT_LAUNCHES = 6
# What a refit matches, with the error that each is allowed; and what it may move, with how far.
_REFIT_FIGURES = {
    Metric("latency", "mean"): 0.02,
    Metric("tpot", "mean"): 0.02,
    Metric("itl", "p50"): 0.02,
    Metric("ttft", "mean"): 0.08,
}
_REFIT_DOUBTS = {
    None: {"weight_bandwidth": 0.3, "matmul_flops": 0.3},
    "fp8": {"fp8_bandwidth": 0.3, "fp8_flops": 0.3},
    "int4": {"int4_bandwidth": 0.3, "int4_flops": 0.3},
}
_REFIT_ALWAYS = {"kv_bandwidth": 0.3, "attention_flops": 0.3, "request_ms": 1.0}


def usable(measurement: Measurement) -> bool:
    """Whether a launch says anything about the GPU's speed."""
    return measurement.state == "complete" and bool(measurement.levels) and not measurement.client_limited


class Predictor:
    """Raises Unsupported if the GPU or the baseline's model cannot be simulated."""

    def __init__(
        self, config: Config, workload: Workload, environment: Environment, constants: Constants | None = None
    ) -> None:
        gpu = config.server.gpu or environment.gpu
        if gpu is None:
            raise Unsupported("no GPU was found to simulate. Name one under server.gpu.")
        self._config, self._workload = config, workload
        self._machine = Machine(config, gpu, environment.vllm_version)
        check_window(self._machine.settings(config.baseline_flags).shape, workload.longest_context)
        self.constants = constants or constants_for(config)
        self._plans: dict[Level, tuple[LevelPlan, float]] = {}
        self._forecasts: dict[object, list[Forecast]] = defaultdict(list)

    def knows(self, flag_name: str) -> bool:
        return flag_name in KNOWN_FLAGS

    def fit(self, flags: Flags) -> Fit:
        """`no` is certain. `edge` is for the server to decide, as is whatever is not modelled."""
        launch = self._launch(flags)
        return "edge" if launch is None or foreign(flags, launch[0].shape) else launch[1].fit

    def memory(self, flags: Flags) -> Memory | None:
        """None for a checkpoint that cannot be simulated."""
        launch = self._launch(flags)
        return launch[1] if launch else None

    def kv_cache_tokens(self, flags: Flags) -> int | None:
        memory = self.memory(flags)
        return memory.kv_cache_tokens if memory and not memory.failure else None

    def levels(self, flags: Flags) -> list[LevelSummary] | None:
        """None where the launch is not expected to start. The summaries are shared: do not change them."""
        forecasts = self._forecast_all(flags, self._config.workload.levels)
        return None if forecasts is None else [forecast.summary for forecast in forecasts]

    def duration_s(self, flags: Flags) -> float:
        """GPU time for one launch and its benchmark."""
        launch = self._launch(flags) or self._launch(self._config.baseline_flags)
        assert launch is not None
        forecasts = self._forecast_all(flags, self._config.workload.levels) or []
        return startup_s(*launch) + sum(forecast.elapsed_s for forecast in forecasts)

    def calibrated(self, measurements: Sequence[Measurement]) -> "Predictor":
        """A predictor whose constants are refitted to these launches of the same workload."""
        measured = self._worth_fitting(measurements)
        doubts = dict(_REFIT_ALWAYS)
        for flags, _ in measured:
            stored = self._machine.settings(flags).precision.quantization
            doubts |= _REFIT_DOUBTS.get(stored, _REFIT_DOUBTS["fp8"] | _REFIT_DOUBTS["int4"])

        def misses(constants: Constants) -> Vector:
            predictor = self._with(constants)
            return np.array([miss for flags, seen in measured for miss in predictor._misses(flags, seen)])

        if not measured:
            return self
        return self._with(fit(misses, self.constants, doubts, slopes(misses, self.constants, list(doubts))))

    def _worth_fitting(self, measurements: Sequence[Measurement]) -> list[tuple[Flags, list[LevelSummary]]]:
        """A few distinct launches that are fully modelled, each precision among them, with repeats pooled."""
        repeats: dict[str, list[Measurement]] = defaultdict(list)
        for launch in filter(usable, measurements):
            known = self._launch(launch.flags)
            if known and not known[1].failure and not foreign(launch.flags, known[0].shape):
                repeats[show(dict(sorted(launch.flags.items())))].append(launch)
        seen: dict[object, int] = defaultdict(int)
        ranked = []
        for launches in sorted(repeats.values(), key=len, reverse=True):
            precision = self._machine.settings(launches[0].flags).precision
            seen[precision] += 1
            levels = [pool(same) for same in zip(*(launch.levels for launch in launches), strict=False)]
            ranked.append((seen[precision], launches[0].flags, levels))
        return [(flags, levels) for _, flags, levels in sorted(ranked, key=lambda own: own[0])][
            :_REFIT_LAUNCHES
        ]

    def _misses(self, flags: Flags, measured: list[LevelSummary]) -> list[float]:
        forecasts = self._forecast_all(flags, [summary.level for summary in measured]) or []
        pairs = (
            (forecast.summary.value(metric), summary.value(metric), allowed)
            for forecast, summary in zip(forecasts, measured, strict=True)
            for metric, allowed in _REFIT_FIGURES.items()
        )
        return [math.log(ours / real) / allowed if ours and real else 0 for ours, real, allowed in pairs]

    def _with(self, constants: Constants) -> "Predictor":
        if constants == self.constants:
            return self
        other = copy.copy(self)
        other.constants, other._forecasts = constants, defaultdict(list)
        return other

    def _launch(self, flags: Flags) -> tuple[Settings, Memory] | None:
        try:
            settings = self._machine.settings(flags)
            check_window(settings.shape, self._workload.longest_context)
        except Unsupported:
            return None
        return settings, budget_memory(settings)

    def _forecast_all(self, flags: Flags, levels: Sequence[Level]) -> list[Forecast] | None:
        launch = self._launch(flags)
        if launch is None or launch[1].failure:
            return None
        settings, memory = launch
        kind, forecasts = kind_of(settings, memory, self._workload.longest_context), []
        for level in levels:
            earlier = self._forecasts[kind, level]
            forecast = next((own for own in earlier if own.stands_for(settings, memory.kv_blocks)), None)
            if forecast is None:
                forecast = self._simulate(settings, memory, level)
                earlier.append(forecast)
            forecasts.append(forecast)
        return forecasts

    def _simulate(self, settings: Settings, memory: Memory, level: Level) -> Forecast:
        plan, share = self._plan(level)
        server = SimulatedServer(settings, memory, self.constants)
        result = server.play(plan)
        return Forecast(
            summary=summarise([result], self._config),
            elapsed_s=result.elapsed_s + result.duration_s * (1 / share - 1),
            settings=settings,
            blocks=memory.kv_blocks,
            cost=server.cost,
            prefill_steps=server.prefill_steps,
            most_tokens=max((tokens for tokens, _ in server.prefill_steps), default=0),
            budget_was_short=server.scheduler.budget_was_short,
            most_blocks=server.scheduler.pool.size - server.scheduler.pool.least_free + 1,
        )

    def _plan(self, level: Level) -> tuple[LevelPlan, float]:
        """A long level is cut short. The second value is the share of its requests that is left."""
        if level not in self._plans:
            plan = self._workload.plan(level, "prediction")
            steady = plan.warmup and plan.users
            most = max(_STEADY_REQUESTS if steady else _MOST_REQUESTS, 2 * (plan.users or 0))
            short = self._workload.plan(level, "prediction", most) if plan.measured > most else plan
            self._plans[level] = short, short.measured / plan.measured
        return self._plans[level]
