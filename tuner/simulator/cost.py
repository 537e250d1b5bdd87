"""How long one engine step takes: bytes read, arithmetic done, and what the host adds."""

from dataclasses import dataclass

from tuner.simulator.settings import Settings

# Tensor parallelism is in no public row, so these are data-sheet figures: bytes a second, and seconds.
_NVLINK = (200e9, 10e-6)
_PCIE = (18e9, 25e-6)
_NVLINK_FROM_GB_S = 1500  # the cards with HBM are the ones with NVLink


@dataclass(frozen=True)
class Constants:
    """Fitted to public L40S runs by benchmarks/simulator_fit.py. A share is of the GPU's peak figure."""

    weight_bandwidth: float = 0.848
    """Share reached while reading 16-bit weights."""
    fp8_bandwidth: float = 0.699
    """The same for 8-bit kernels."""
    int4_bandwidth: float = 0.811
    """The same for kernels that unpack weights to 16 bits."""
    kv_bandwidth: float = 0.809
    """The same for attention reading the KV cache."""
    matmul_flops: float = 0.54
    """Share reached by large 16-bit matrix products."""
    fp8_flops: float = 0.385
    int4_flops: float = 0.598
    attention_flops: float = 0.475
    overlap: float = 2.18
    """Reading and arithmetic combine as a p-norm of this power: 1 adds them, a high one takes the larger."""
    layer_us: float = 36
    """The small kernels of one layer, whatever the batch."""
    sample_ns: float = 0.0346
    """Sampling, for each logit."""
    ungraphed_layer_us: float = 61.9
    """Added for each layer of a step that is larger than the largest CUDA graph."""
    launch_layer_us: float = 600
    """The host's time to launch one layer of such a step, which the step cannot beat."""
    host_step_ms: float = 1.99
    """Scheduling and preparing a step. Async scheduling hides it unless the GPU was idle."""
    request_ms: float = 1.91
    """The API server's time for one request. Requests take their turn."""
    tokenize_us: float = 1.49
    """Added to that for each prompt token."""


class StepCost:
    """Seconds for the steps of one launch. `slowdown` scales everything, and is how noise enters."""

    def __init__(self, settings: Settings, constants: Constants, slowdown: float = 1) -> None:
        shape, gpu, precision = settings.shape, settings.gpu, settings.precision
        gpus, width = settings.tensor_parallel, precision.activation_bytes
        bandwidth = gpu.bandwidth_gb_s * 1e9 / slowdown
        flops = gpu.bf16_tflops * 1e12 / slowdown * (1 if width == 2 else 0.25)
        read_share, matmul_share = _kernel_shares(settings, constants)
        plain_read = bandwidth * constants.weight_bandwidth
        layers_us = shape.layers * 1e-6 * slowdown

        self._power = max(1.0, constants.overlap)
        self._read_s = shape.layer_parameters * precision.weight_bytes / gpus / (bandwidth * read_share)
        self._multiply_s = 2 * shape.layer_parameters / gpus / (flops * matmul_share)
        self._fixed_s = shape.head_parameters * width / gpus / plain_read + layers_us * constants.layer_us
        # Norms, activations and residuals are bound by memory, and unfused when nothing is compiled.
        passes = 1 if settings.compiled else 1.5
        moved = shape.layers * width * (8 * shape.hidden + 3 * shape.intermediate / gpus)
        self._token_s = passes * moved / plain_read
        if gpus > 1:
            link, latency_s = _NVLINK if gpu.bandwidth_gb_s >= _NVLINK_FROM_GB_S else _PCIE
            self._fixed_s += 2 * shape.layers * latency_s
            self._token_s += 2 * shape.layers * shape.hidden * width * 2 * (gpus - 1) / gpus / link
        self._sample_s = shape.vocab * constants.sample_ns * 1e-9 * slowdown
        self._sample_s += 2 * shape.head_parameters / gpus / (flops * constants.matmul_flops)
        self._pair_s = (
            4 * shape.layers * shape.heads * shape.head_dim / gpus / flops / constants.attention_flops
        )
        self._ungraphed_s = layers_us * constants.ungraphed_layer_us
        self._launch_s = layers_us * constants.launch_layer_us

        self.graph_tokens = settings.graph_tokens
        self.context_s = settings.kv_bytes_per_token / (bandwidth * constants.kv_bandwidth)
        self.host_s = constants.host_step_ms * 1e-3 * slowdown
        self.request_s = constants.request_ms * 1e-3 * slowdown
        self.tokenize_s = constants.tokenize_us * 1e-6 * slowdown

    def step_s(self, tokens: int, samples: int, context: int, pairs: float) -> float:
        """A step that reads `context` cached tokens and scores `pairs` of query and key while prefilling."""
        power = self._power
        seconds: float = (
            (self._read_s**power + (tokens * self._multiply_s) ** power) ** (1 / power)
            + self._fixed_s
            + tokens * self._token_s
            + samples * self._sample_s
            + context * self.context_s
            + pairs * self._pair_s
        )
        return seconds if tokens <= self.graph_tokens else self.ungraphed_s(seconds)

    def ungraphed_s(self, graphed_s: float) -> float:
        return max(graphed_s + self._ungraphed_s, self._launch_s)

    def is_launch_bound(self, seconds: float) -> bool:
        return seconds <= self._launch_s


def _kernel_shares(settings: Settings, constants: Constants) -> tuple[float, float]:
    """Of peak bandwidth, and of the 16-bit peak of arithmetic."""
    gpu, quantization = settings.gpu, settings.precision.quantization
    if quantization is None:
        return constants.weight_bandwidth, constants.matmul_flops
    if quantization == "int8" or (quantization == "fp8" and gpu.compute_capability >= 8.9):
        speedup = gpu.fp8_tflops / gpu.bf16_tflops if gpu.fp8_tflops else 2
        return constants.fp8_bandwidth, constants.fp8_flops * speedup
    return constants.int4_bandwidth, constants.int4_flops
