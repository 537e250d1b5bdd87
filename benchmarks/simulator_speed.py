"""The simulator's speed at 64 users, as a multiple of vLLM 0.35's own Scheduler. Exits 1 below the target.

Usage: python -m benchmarks.simulator_speed

A request-step is one request served in one step. Both sides get the same requests, cache and limits. vLLM
only schedules them; the simulator also times each step, drives the users and keeps every token's time.
vLLM's best run is set against the simulator's median, so other load on the machine does not flatter it.
"""

import sys
import time
from itertools import islice
from statistics import median

from tests.rigs.rig import SleeperRig
from tests.simulator.scenarios import request_entry
from tuner.config.model import Config
from tuner.simulator.cost import Constants
from tuner.simulator.memory import budget_memory
from tuner.simulator.server import Machine, SimulatedServer
from tuner.workload.source import Workload

TARGET, USERS, REQUESTS = 30, 64, 512
THEIR_RUNS, OUR_RUNS = 3, 51
_LONG = {"shared_prefix_tokens": 1536, "prompt_tokens": {"min": 500, "max": 3000}, "output_tokens": 200}
CASES = {
    "chat": ({}, {"prompt_tokens": {"min": 50, "max": 500}, "output_tokens": {"min": 50, "max": 400}}),
    "long prompts": ({"quantization": "fp8"}, _LONG),
    "long prompts, cache full": ({}, _LONG),
}


def prepare(flags, shape):
    load = {"concurrency": USERS, "requests": REQUESTS, "warmup": False, "timeout": "1h"}
    config = Config.model_validate({"model": "Qwen/Qwen3-14B", "workload": load | shape})
    settings = Machine(config, "L40S", "0.35.0").settings(
        flags | {"max-model-len": 8192, "max-num-seqs": USERS}
    )
    return settings, Workload.load(config.workload, 0).plan(config.workload.levels[0], "speed")


def scenario(settings, plan):
    """vLLM has no users here, so its queue holds every request and max-num-seqs keeps 64 running."""
    requests = []
    for number, chat in enumerate(islice(plan.chats, REQUESTS)):
        call = chat.requests[0].calls[0]
        shared = [(1, tokens) for _, tokens in call.runs[:-1]]
        requests.append(request_entry(number, shared, call.runs[-1][1], call.output_tokens, 0))
    engine = {
        "max_num_seqs": USERS,
        "max_num_batched_tokens": settings.limits.token_budget,
        "max_model_len": settings.max_model_len,
        "block_size": settings.limits.block_size,
        "num_gpu_blocks_override": budget_memory(settings).kv_blocks,
        "async_scheduling": True,
    }
    return {"engine": engine, "requests": requests}


def simulated_rate(settings, plan):
    """Counts only the steps that yield a token, so it errs against the simulator."""
    server = SimulatedServer(settings, budget_memory(settings), Constants())
    started = time.perf_counter()
    result = server.play(plan)
    return sum(record.output_tokens for record in result.records) / (time.perf_counter() - started)


def main():
    cases = {name: prepare(*case) for name, case in CASES.items()}
    real = SleeperRig().schedule([scenario(*case) for case in cases.values()] * THEIR_RUNS)
    print(f"{'request-steps a second':28}{'vLLM':>10}{'simulator':>12}{'ratio':>8}")
    met = True
    for index, (name, case) in enumerate(cases.items()):
        theirs = max(result["request_steps_per_s"] for result in real[index :: len(cases)])
        ours = median(simulated_rate(*case) for _ in range(OUR_RUNS))
        holds = ours / theirs >= TARGET
        verdict = f"target {TARGET}x: {'met' if holds else 'MISSED'}"
        print(f"{name:28}{theirs:10,.0f}{ours:12,.0f}{ours / theirs:7.0f}x   {verdict}")
        met &= holds
    return met


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
