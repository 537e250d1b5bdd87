"""Real vLLM without a GPU. docs/testing.md says what each rig does and does not prove."""
