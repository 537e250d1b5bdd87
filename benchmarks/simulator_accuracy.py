"""Scores the simulator against public runs of real vLLM. Exits 1 if a target is missed.

Usage: python -m benchmarks.simulator_accuracy [--rows]

Each L40S row is predicted with constants fitted to the other settings alone. No fit sees another GPU.
"""

import sys
from statistics import median

from benchmarks.simulator_data import FIGURES, read
from benchmarks.simulator_fit import Fitter, l40s_runs
from tuner.simulator.cost import Constants
from tuner.simulator.memory import budget_memory

# The most error at the median, and at worst.
TARGETS = {
    "tokens_per_s": (0.05, 0.2),
    "tpot_mean_ms": (0.05, 0.2),
    "ttft_p50_ms": (0.3, None),
    "kv_tokens": (0.05, 0.05),
}


def errors(run, constants):
    predicted = run.predict(constants)
    return {name: predicted[name] / real - 1 for name, real in run.measured.items()}


def held_out(fitter, group_of):
    """Each row's errors, from a fit that saw no row of its group."""
    found = {}
    for group in dict.fromkeys(map(group_of, fitter.runs)):
        constants = fitter.fit([run for run in fitter.runs if group_of(run) != group])
        found |= {run: errors(run, constants) for run in fitter.runs if group_of(run) == group}
    return found


def memory_errors():
    runs = read("simulator_memory.csv")
    return {
        run: {"kv_tokens": budget_memory(run.settings).kv_cache_tokens / int(run.row["kv_tokens"]) - 1}
        for run in runs
    }


def report(title, by_run, judged):
    """Prints one table, and returns whether its targets are met."""
    print(f"\n{title}\n  {'figure':14}{'rows':>5}{'median':>9}{'worst':>9}")
    met = True
    for name in (*FIGURES, "kv_tokens"):
        if sizes := [abs(own[name]) for own in by_run.values() if name in own]:
            line = f"  {name:14}{len(sizes):5}{median(sizes):9.1%}{max(sizes):9.1%}"
            if judged and name in TARGETS:
                middle, worst = TARGETS[name]
                holds = median(sizes) <= middle and (worst is None or max(sizes) <= worst)
                target = " / ".join(f"{limit:.0%}" for limit in (middle, worst) if limit)
                line += f"   target {target}: {'met' if holds else 'MISSED'}"
                met &= holds
            print(line)
    if "--rows" in sys.argv:
        for run, own in by_run.items():
            label = run if "prompt" in run.row else run.row["model"]
            print(f"    {label!s:58}", *(f"{error:+8.1%}" for error in own.values()))
    return met


def main():
    fitter = Fitter(l40s_runs())
    settings = len({run.setting for run in fitter.runs})
    met = report(
        f"L40S, each of {settings} settings left out in turn", held_out(fitter, lambda run: run.setting), True
    )
    report(
        "L40S, each model left out in turn", held_out(fitter, lambda run: run.settings.shape.hidden), False
    )
    report(
        "L40S, each precision left out in turn",
        held_out(fitter, lambda run: run.settings.precision.quantization),
        False,
    )
    for gpu in ("H100", "A100"):
        runs = [run for run in read("simulator_runs.csv") if run.row["gpu"] == gpu]
        report(f"{gpu}, with the L40S's constants", {run: errors(run, Constants()) for run in runs}, False)
    return report("KV cache size, against start-up logs", memory_errors(), True) and met


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
