"""`server.gpu`: the name of a known GPU, or the figures of another."""

from pydantic import Field

from tuner.config.base import Section


class GpuFigures(Section):
    """A GPU that is not in the built-in table."""

    name: str
    memory_gib: float = Field(gt=0)
    """What CUDA reports as total: 44.39 on an L40S."""
    bandwidth_gb_s: float = Field(gt=0)
    bf16_tflops: float = Field(gt=0)
    """Dense, without sparsity."""
    fp8_tflops: float | None = Field(None, gt=0)
    compute_capability: float = Field(gt=0)
