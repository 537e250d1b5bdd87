"""vLLM itself: flags by version, its process, logs and metrics, the host and the GPU."""
