"""Times this GPU's kernels, beside what the simulator assumes of vLLM's. It needs PyTorch 2.10 with CUDA.

python -m benchmarks.kernels [--rows]

The 16-bit products are the cuBLAS calls that vLLM makes. For FP8 and attention vLLM has its own kernels,
so PyTorch's show only what the card can do.
"""

import argparse
import itertools
import statistics
import sys

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tuner.simulator.kernels import KERNELS
from tuner.simulator.links import host_link_gb_s
from tuner.vllm.gpu_specs import find_gpu, kinship, unknown_gpu

# The four matrices of a layer, as inputs and outputs: Qwen3-1.7B, Llama 3.1 8B and Qwen3-14B.
MATRICES = [
    *[(2048, 4096), (2048, 2048), (2048, 12288), (6144, 2048)],
    *[(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)],
    *[(5120, 7168), (5120, 5120), (5120, 34816), (17408, 5120)],
]
TOKENS = (1, 16, 64, 128, 256, 512, 2048, 8192)
HEADS, KV_HEADS, HEAD = 40, 8, 128
BEYOND_CACHE = 2**29  # bytes of weights that take turns, so that none is found in the L2 cache
FP8 = torch.float8_e4m3fn


def seconds(calls):
    """For one of the calls: the median over replays of a CUDA graph of them all."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks)) / 1e3 / len(calls)


def noise(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16).to(dtype)


def product_times(dtype):
    """Seconds, by the matrix's weights and the tokens."""
    one = torch.ones((), device="cuda")

    def product(x, weight):
        if dtype == FP8:
            return lambda: torch._scaled_mm(x, weight.T, one, one, out_dtype=torch.bfloat16)
        return lambda: functional.linear(x, weight)

    times = {}
    for inputs, outputs in MATRICES:
        copies = max(4, BEYOND_CACHE // (inputs * outputs * dtype.itemsize))
        weights = [noise(outputs, inputs, dtype=dtype) for _ in range(copies)]
        for tokens in TOKENS:
            x = noise(tokens, inputs, dtype=dtype)
            times[inputs * outputs, tokens] = seconds([product(x, weight) for weight in weights])
    return times


def attention_s(batch, queries, context):
    """The faster of PyTorch's two fused kernels. To decode, the heads that share keys go in as one."""
    decoding = queries == 1
    q = noise(batch, KV_HEADS, HEADS // KV_HEADS, HEAD) if decoding else noise(batch, HEADS, queries, HEAD)
    k, v = (noise(batch, KV_HEADS, context, HEAD) for _ in range(2))

    def attend():
        functional.scaled_dot_product_attention(q, k, v, is_causal=not decoding, enable_gqa=not decoding)

    def on(backend):
        with sdpa_kernel(backend):
            return seconds([attend] * 4)

    return min(map(on, (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION)))


def host_gb_s():
    host = torch.ones(2**28, dtype=torch.uint8).pin_memory()
    device = host.cuda()
    return host.numel() / seconds([lambda: device.copy_(host, non_blocking=True)]) / 1e9


def product_rows(name, dtype, bandwidth, flops, assumed, show_rows):
    fixed_us, read, matmul, power = assumed
    times = product_times(dtype)
    sizes = sorted({size for size, _ in times})
    # Weighted, so that a small matrix counts as much as a large one.
    alone = np.array([times[size, 1] for size in sizes])
    per_weight_s, fixed_s = np.polyfit(sizes, alone, 1, w=1 / alone)
    shares = [2 * size * tokens / took / flops for (size, tokens), took in times.items() if tokens >= 2048]
    yield f"{name}: microseconds for a product, however small", fixed_s * 1e6, fixed_us
    yield f"{name}: share of the bandwidth", dtype.itemsize / per_weight_s / bandwidth, read
    yield f"{name}: share of the arithmetic", statistics.fmean(shares), matmul

    def predicted_s(size, tokens):
        parts = size * dtype.itemsize / (bandwidth * read), 2 * size * tokens / (flops * matmul)
        return fixed_us / 1e6 + np.linalg.norm(parts, power)

    for tokens in TOKENS:
        timed, predicted = (
            sum(of(size, tokens) for size in sizes) for of in (lambda *at: times[at], predicted_s)
        )
        yield f"{name}: all matrices at {tokens} tokens, microseconds", timed * 1e6, predicted * 1e6
    if show_rows:
        for (size, tokens), took in times.items():
            yield f"{name}: {size:,} weights at {tokens}", took * 1e6, predicted_s(size, tokens) * 1e6


def rows(gpu, show_rows):
    kernels = KERNELS[kinship(gpu).card]
    bandwidth, flops = gpu.bandwidth_gb_s * 1e9, gpu.bf16_tflops * 1e12
    assumed = kernels.matrix_us, kernels.read, kernels.matmul, kernels.overlap
    yield from product_rows("16-bit", torch.bfloat16, bandwidth, flops, assumed, show_rows)
    if gpu.fp8_tflops:
        assumed = kernels.matrix_us, kernels.read_8bit, kernels.matmul_8bit, kernels.overlap
        yield from product_rows("FP8", FP8, bandwidth, gpu.fp8_tflops * 1e12, assumed, show_rows)
    for batch, context in ((32, 4096), (128, 2048)):
        read = batch * context * 2 * KV_HEADS * HEAD * 2 / attention_s(batch, 1, context) / bandwidth
        yield f"Decoding {batch} x {context}: share of the bandwidth", read, kernels.read_kv
    for batch, length in ((4, 2048), (1, 16384)):
        share = 2 * batch * HEADS * HEAD * length**2 / attention_s(batch, length, length) / flops
        yield f"Prefill attention {batch} x {length}: share of the arithmetic", share, kernels.attention
    yield "From the host's memory, GB/s", host_gb_s(), host_link_gb_s(gpu)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", action="store_true", help="also each matrix by itself")
    options, name = parser.parse_args(), torch.cuda.get_device_name()
    if not (gpu := find_gpu(name)):
        sys.exit(unknown_gpu(name))
    print(f"{name}, PyTorch {torch.__version__}\n{'':62}{'timed':>10}{'assumed':>10}{'ratio':>7}")
    for words, timed, assumed in rows(gpu, options.rows):
        ratio = f"{timed / assumed:.2f}" if assumed else ""
        print(f"{words:62}{timed:10.2f}{assumed:10.2f}{ratio:>7}", flush=True)


if __name__ == "__main__":
    main()
