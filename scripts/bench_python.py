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
from attnd._benchmark.cases import GPU_CASES, Case
from attnd._benchmark.timing import Step, seconds_each
from attnd.flash_attn import flash_attn_func
from attnd.torch import scaled_dot_product_attention as attnd_sdpa
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa

CASES = {case.name: case for case in GPU_CASES}


def operands(case: Case) -> list[Tensor]:
    sizes = (case.queries, case.heads), (case.keys, case.kv_heads), (case.keys, case.kv_heads)
    return [torch.randn(case.batch, *size, case.dim, device="cuda", dtype=torch.bfloat16) for size in sizes]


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


def measure_direct(case: Case, calls: int = 20) -> None:
    q, k, v = operands(case)
    transposed = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    ours, theirs = (
        functools.partial(function, *transposed, is_causal=case.causal, enable_gqa=True)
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
    plain = functools.partial(attnd.attention, q, k, v, causal=case.causal)
    flash = functools.partial(flash_attn_func, q, k, v, causal=case.causal)
    host = medians(
        *(functools.partial(host_us, step, calls) for step in (ours, plain, flash, theirs)), count=25
    )
    print(
        f"{case.name:14}{kernel:9.1f}{eager:9.1f}{eager / kernel:7.3f}{peer:9.1f} |",
        *(f"{us:9.1f}" for us in host),
    )


def measure_daemon(case: Case) -> None:
    q, k, v = operands(case)

    def step() -> None:
        attnd.attention(q.mul_(1), k, v, causal=case.causal)

    times = []
    for direct in (True, False):
        attnd.connect(direct=direct)
        times += medians(lambda: seconds_each(step, 5, q.device) * 1e6)
    print(f"{case.name:14}", *(f"{us:9.1f}" for us in times))


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, bf16, microseconds a call")
    print("                  graph    eager  ratio  PyTorch | host: sdpa attention flash_attn PyTorch")
    for name in ("llama-prefill", "long", "flux", "sdxl", "bert", "decode-1"):
        measure_direct(CASES[name])
    print("after a kernel of the caller's: direct, daemon")
    for name in ("llama-prefill", "bert", "decode-1"):
        measure_daemon(CASES[name])


if __name__ == "__main__":
    main()
