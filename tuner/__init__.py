"""Finds the vLLM flags that serve your traffic best, and proves the gain."""

__version__ = "0.1.0"
