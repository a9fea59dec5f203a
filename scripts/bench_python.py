"""What a call from Python costs on a GPU, beside PyTorch's own attention. It needs attnd installed.

usage: python scripts/bench_python.py
"""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Callable

import attnd
import torch
from attnd.flash_attn import flash_attn_func
from attnd.torch import scaled_dot_product_attention as attnd_sdpa
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa

# Batch, heads, KV heads, queries, keys, head dim, and whether it is causal.
Shape = tuple[int, int, int, int, int, int, bool]
SHAPES: dict[str, Shape] = {
    "llama-prefill": (4, 32, 8, 4096, 4096, 128, True),
    "long": (1, 16, 16, 16384, 16384, 128, False),
    "flux": (1, 24, 24, 4608, 4608, 128, False),
    "sdxl": (2, 10, 10, 4096, 4096, 64, False),
    "bert": (32, 12, 12, 512, 512, 64, False),
    "decode-1": (1, 32, 8, 1, 4096, 128, False),
}
Step = Callable[[], object]


def operands(shape: Shape) -> list[Tensor]:
    batch, heads, kv_heads, queries, keys, dim, _ = shape
    sizes = (queries, heads), (keys, kv_heads), (keys, kv_heads)
    return [torch.randn(batch, *size, dim, device="cuda", dtype=torch.bfloat16) for size in sizes]


def time_us(step: Step, calls: int) -> float:
    """A call's share of a run of them, to the end of the GPU's work."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls * 1e6


def gpu_us(step: Step, calls: int) -> float:
    """A call's share of a run of them, by the card's clock. One more goes first, so that the run does not
    start on an idle card."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    step()
    start.record()
    for _ in range(calls):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / calls * 1e3


def host_us(step: Step, calls: int) -> float:
    """The median time until a call returns. A mean would count how long a core takes to wake after a wait."""
    torch.cuda.synchronize()
    moments = [time.perf_counter()]
    for _ in range(calls):
        step()
        moments.append(time.perf_counter())
    return statistics.median(end - start for start, end in itertools.pairwise(moments)) * 1e6


def medians(*measures: Callable[[], float], count: int = 5) -> list[float]:
    """Takes turns, so that all see the same clock speeds. The first round is a warm-up."""
    rounds = [[measure() for measure in measures] for _ in range(1 + count)]
    return [statistics.median(column[1:]) for column in zip(*rounds, strict=True)]


def measure_direct(name: str, shape: Shape, calls: int = 20) -> None:
    q, k, v = operands(shape)
    transposed = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    ours, theirs = (
        functools.partial(function, *transposed, is_causal=shape[6], enable_gqa=True)
        for function in (attnd_sdpa, pytorch_sdpa)
    )
    ours()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            ours()
    kernel, eager, peer = medians(
        lambda: gpu_us(graph.replay, 1) / calls,
        lambda: gpu_us(ours, calls),
        lambda: gpu_us(theirs, calls),
    )
    plain = functools.partial(attnd.attention, q, k, v, causal=shape[6])
    flash = functools.partial(flash_attn_func, q, k, v, causal=shape[6])
    host = medians(
        *(functools.partial(host_us, step, calls) for step in (ours, plain, flash, theirs)), count=25
    )
    print(
        f"{name:14}{kernel:9.1f}{eager:9.1f}{eager / kernel:7.3f}{peer:9.1f} |",
        *(f"{us:9.1f}" for us in host),
    )


def measure_daemon(name: str, shape: Shape) -> None:
    q, k, v = operands(shape)

    def step() -> None:
        attnd.attention(q.mul_(1), k, v, causal=shape[6])

    times = []
    for direct in (True, False):
        attnd.connect(direct=direct)
        times += medians(lambda: time_us(step, 5))
    print(f"{name:14}", *(f"{us:9.1f}" for us in times))


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, bf16, microseconds a call")
    print("                  graph    eager  ratio  PyTorch | host: sdpa attention flash_attn PyTorch")
    for name, shape in SHAPES.items():
        measure_direct(name, shape)
    print("after a kernel of the caller's: direct, daemon")
    for name in ("llama-prefill", "bert", "decode-1"):
        measure_daemon(name, SHAPES[name])


if __name__ == "__main__":
    main()
