"""Memory, scheduler and step cost of vLLM on a GPU, in virtual time."""
