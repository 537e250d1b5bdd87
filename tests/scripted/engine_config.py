"""Fills in vLLM's defaults for an L40S, and applies its rules with its own messages."""

from .options import KV_DTYPES
from .settings import minor_version

QUANTIZATIONS = ["awq", "awq_marlin", "compressed-tensors", "fp8", "gptq", "gptq_marlin", "modelopt", "mxfp4"]


class RejectedFlagsError(Exception):
    def __init__(self, config, reason):
        super().__init__(
            f"pydantic_core._pydantic_core.ValidationError: 1 validation error for {config}\n  {reason}"
        )


def resolve(parsed, settings):
    minor = minor_version(settings)
    flags = dict(parsed)

    def default(name, value):
        if flags[name] is None:
            flags[name] = value

    if flags["max-model-len"] in (None, -1):
        flags["max-model-len"] = settings.model_max_len
    if minor <= 11:
        flags["enable-chunked-prefill"] = True
    default("enable-chunked-prefill", True)
    default("enable-prefix-caching", True)
    default("async-scheduling", minor > 11)
    default("block-size", 64 if minor >= 35 else 16)
    default("served-model-name", [flags["model"]])
    scale = 2 if flags.get("performance-mode") == "throughput" else 1
    whole_prompt = 0 if flags["enable-chunked-prefill"] else flags["max-model-len"]
    usable = (flags["max-num-seqs"] or 256 * scale) * flags["max-model-len"]
    default("max-num-batched-tokens", min(max(2048 * scale, whole_prompt), usable))
    default("max-num-seqs", min(256 * scale, flags["max-num-batched-tokens"]))
    return flags


def validate(flags, settings):
    for config, broken, reason in _rules(flags, settings):
        if broken:
            raise RejectedFlagsError(config, reason)


def _rules(flags, settings):
    tokens, seqs, length = flags["max-num-batched-tokens"], flags["max-num-seqs"], flags["max-model-len"]
    active, threshold = flags.get("max-num-active-seqs") or 0, flags["long-prefill-token-threshold"]
    methods = QUANTIZATIONS + ["fp8_per_tensor"] * (minor_version(settings) >= 35)
    memory = flags["gpu-memory-utilization"]
    yield (
        "ModelConfig",
        length > settings.model_max_len,
        f"Value error, User-specified max_model_len ({length}) is greater than the derived max_model_len "
        f"(max_position_embeddings={settings.model_max_len} in model's config.json).",
    )
    yield (
        "ModelConfig",
        flags["quantization"] not in (None, *methods),
        f"Value error, Unknown quantization method: {flags['quantization']}. Must be one of {methods}.",
    )
    yield (
        "CacheConfig",
        flags["kv-cache-dtype"] not in KV_DTYPES,
        f"Value error, Invalid kv_cache_dtype: {flags['kv-cache-dtype']!r}. Valid values are: {KV_DTYPES}",
    )
    yield "CacheConfig", memory is not None and memory > 1, "Input should be less than or equal to 1"
    yield "SchedulerConfig", min(seqs, tokens) < 1, "Input should be greater than or equal to 1"
    yield (
        "SchedulerConfig",
        tokens < length and not flags["enable-chunked-prefill"],
        f"Value error, max_num_batched_tokens ({tokens}) is smaller than max_model_len ({length}).",
    )
    yield (
        "SchedulerConfig",
        tokens < seqs,
        f"Value error, max_num_batched_tokens ({tokens}) must be greater than or equal to "
        f"max_num_seqs ({seqs}).",
    )
    yield (
        "SchedulerConfig",
        active > seqs,
        f"Value error, max_num_active_seqs ({active}) cannot be greater than max_num_seqs ({seqs}).",
    )
    yield (
        "SchedulerConfig",
        threshold > length,
        f"Value error, long_prefill_token_threshold ({threshold}) cannot be greater than the "
        f"max_model_len ({length}).",
    )
