"""Log lines in vLLM's words."""

import os
import time

from .settings import minor_version

CUDA_OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.16 GiB. "
    "GPU 0 has a total capacity of 44.39 GiB of which 412.00 MiB is free."
)


def log(message, process="EngineCore", level="INFO"):
    stamp = time.strftime("%m-%d %H:%M:%S")
    print(f"({process} pid={os.getpid()}) {level} {stamp} [core.py:1] {message}", flush=True)


def log_engine_start(flags, settings):
    tokens, length = settings.kv_cache_tokens, flags["max-model-len"]
    size = f"GPU KV cache size: {tokens:,} tokens"
    concurrency = f"Maximum concurrency for {length:,} tokens per request: {tokens / length:.2f}x"
    log("Model loading took 27.52 GiB memory and 9.412345 seconds")
    log(f"Available KV cache memory: {tokens * 163_840 / 2**30:.2f} GiB")
    for line in [f"{size}, {concurrency}"] if minor_version(settings) >= 35 else [size, concurrency]:
        log(line)
    if not flags["enforce-eager"]:
        log(f"torch.compile {'took' if minor_version(settings) > 11 else 'takes'} 31.20 s in total")
        log("Graph capturing finished in 6 secs, took 0.61 GiB")
    log(f"init engine (profile, create kv cache, warmup model) took {settings.startup_s:.2f} s")
