"""The `vllm-config` and `json` exports: the settings as data."""

import json
from typing import Any

from tuner.config.flags import FlagValue, show_value
from tuner.output.exports import warmup
from tuner.output.exports.deployment import Deployment
from tuner.output.exports.shell import assignments
from tuner.output.exports.yaml_text import dump


def vllm_config(deployment: Deployment) -> str:
    """A file for `vllm serve --config`. It cannot hold variables or a step, so comments name them."""
    usage = ["Start it with: " + " ".join([*assignments(deployment), "vllm serve --config FILE.yaml"])]
    if deployment.warmup:
        usage.append("Then warm the prefix cache with the script from: tuner export DIR --format warm-up")
    entries = dict(_entry(name, value) for name, value in deployment.pinned_flags.items())
    return deployment.comments(*usage) + dump({"model": deployment.model} | entries)


def _entry(name: str, value: FlagValue) -> tuple[str, Any]:
    """The entry that vLLM turns into the arguments that were measured."""
    if isinstance(value, bool) and "." not in name:
        return name if value else f"no-{name}", True  # vLLM drops a `false`
    if isinstance(value, list):
        return (name, [show_value(item) for item in value]) if value else (name, True)
    if isinstance(value, str) and value.startswith("-"):
        return f"{name}={value}", True  # on its own, the value would be read as another flag
    if isinstance(value, bool | dict):
        return name, show_value(value)  # vLLM 0.11 turns a mapping into Python's repr, which is not JSON
    return name, value


def as_json(deployment: Deployment) -> str:
    experiment = deployment.experiment
    outcome = experiment.outcome
    record = {
        "experiment": {"name": experiment.config.name, "id": experiment.manifest.id},
        "simulated": experiment.manifest.simulated,
        "verdict": outcome.verdict if outcome else None,
        "trial": deployment.trial,
        "confirmed": deployment.confirmed,
        "quality": deployment.quality,
        "summary": deployment.summary,
        "warnings": deployment.warnings,
        "vllm_version": deployment.vllm_version,
        "model": deployment.model,
        "revision": deployment.revision,
        "gpu": experiment.manifest.environment.gpu_label,
        "gpu_count": deployment.gpu_count,
        "flags": deployment.flags,
        "env": deployment.variables,
        "argv": deployment.argv,
        "warmup": warmup.request(deployment) if deployment.warmup else None,
    }
    return json.dumps(record, indent=2) + "\n"
