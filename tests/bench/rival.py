"""vLLM's own benchmark, given the same shape as ours."""


def vllm_bench_serve(rig, url, model, shape, target):
    """The command. `shape` is in the workload's words, and the figures go to the JSON file `target`."""
    options = {
        "backend": "openai-chat",
        "endpoint": "/v1/chat/completions",
        "base-url": url,
        "model": model,
        "tokenizer": rig.model,
        "dataset-name": "random",
        "random-input-len": shape["prompt_tokens"],
        "random-output-len": shape["output_tokens"],
        "num-prompts": shape["requests"],
        "max-concurrency": shape["concurrency"],
        "metric-percentiles": "50,95",
        "result-filename": target,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    return [*rig.command, "bench", "serve", *flags, "--save-result", "--disable-tqdm"]
