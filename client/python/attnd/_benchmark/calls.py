"""Times one case through attnd's scaled_dot_product_attention and through each of PyTorch's back ends."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

import attnd.torch

from .cases import Case, Visibility
from .timing import ATTND, Row, Step, microseconds

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
GPU_BACK_ENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
PEERS = [*GPU_BACK_ENDS, "flex", "pytorch"]
LAST_RESORT = "pytorch"  # its own choice of back end, which on a card with no fused one is the formula

# A GPU's step goes through this much input, or this many sets, so that no call finds its own in a cache.
INPUT_BYTES, MOST_SETS = 192 << 20, 16
TOLERANCE = 0.02  # of the difference between two sides' results, relative to their norm

Attention = Callable[..., Tensor]  # of q, k, v and the bias if there is one


def _inputs(case: Case, row: Row, device: torch.device) -> list[Tensor]:
    """Q, K and V lie as a model's projections leave them, with the heads inside the rows."""
    draw = functools.partial(torch.randn, device=device, dtype=DTYPES[row.dtype])
    tensors = [
        draw(case.batch, case.queries, case.heads, case.dim).transpose(1, 2),
        draw(case.batch, case.keys, case.kv_heads, case.dim).transpose(1, 2),
        draw(case.batch, case.keys, case.kv_heads, case.dim_v or case.dim).transpose(1, 2),
    ]
    if case.bias:
        tensors.append(draw(1, case.heads, case.queries, case.keys))
    return [tensor.requires_grad_(row.direction == "training") for tensor in tensors]


def _dense_mask(case: Case, device: torch.device) -> Tensor | None:
    if case.mask is None:
        return None
    sequence, query, key = (torch.arange(n, device=device) for n in (case.batch, case.queries, case.keys))
    return case.mask(sequence[:, None, None, None], query[None, None, :, None], key[None, None, None, :])


def _through(sdpa: Attention, case: Case, mask: Tensor | None) -> Attention:
    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = mask) -> Tensor:
        return sdpa(q, k, v, bias, case.dropout, case.causal, enable_gqa=q.shape[1] != k.shape[1])

    return attend


def _on_back_end(back_end: SDPBackend, attend: Attention) -> Attention:
    def pinned(*tensors: Tensor) -> Tensor:
        with sdpa_kernel(back_end):
            return attend(*tensors)

    return pinned


def _without_groups(attend: Attention, group: int) -> Attention:
    """What a model does for a back end that has no grouped heads."""

    def ungrouped(q: Tensor, k: Tensor, v: Tensor, *bias: Tensor) -> Tensor:
        if q.shape[2] == 1:  # a group's queries can be the rows of one head, with no copy of K and V
            return attend(q.reshape(*k.shape[:2], group, -1), k, v, *bias).reshape(*q.shape[:3], -1)
        return attend(q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), *bias)

    return ungrouped if group > 1 else attend


def _flex(case: Case, visible: Visibility, device: torch.device) -> Attention:
    """Its block mask is made beforehand, and is not timed."""
    blocks = flex_attention.create_block_mask(
        lambda sequence, _head, query, key: visible(sequence, query, key),
        *(case.batch, None, case.queries, case.keys),
        device=str(device),
    )
    torch.compiler.reset()
    compiled: Attention = torch.compile(flex_attention.flex_attention, dynamic=False)
    return functools.partial(compiled, block_mask=blocks, enable_gqa=case.heads != case.kv_heads)


def _sides(case: Case, device: torch.device, without: Collection[str]) -> dict[str, Attention]:
    mask = _dense_mask(case, device)
    pytorch = _through(torch.nn.functional.scaled_dot_product_attention, case, mask)
    sides = {ATTND: _through(attnd.torch.scaled_dot_product_attention, case, mask)}
    if device.type == "cpu":
        sides["pytorch"] = pytorch
    else:
        sides |= {name: _on_back_end(back_end, pytorch) for name, back_end in GPU_BACK_ENDS.items()}
        sides["efficient"] = _without_groups(sides["efficient"], case.heads // case.kv_heads)
        if case.mask and not case.dropout and "flex" not in without:
            sides["flex"] = _flex(case, case.mask, device)
        sides[LAST_RESORT] = _without_groups(pytorch, case.heads // case.kv_heads)
    return {name: side for name, side in sides.items() if name not in without}


def _results(attend: Attention, tensors: list[Tensor], dout: Tensor | None) -> tuple[Tensor, ...]:
    out = attend(*tensors)
    return (out,) if dout is None else torch.autograd.grad(out, tensors, dout)


def step_of(attend: Attention, sets: list[list[Tensor]], dout: Tensor | None) -> Step:
    """On a GPU it is a captured graph, so that the card never waits for Python."""

    def run() -> None:
        for tensors in sets:
            _results(attend, tensors, dout)

    if not sets[0][0].is_cuda:
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        run()
    return graph.replay


def agree(ours: tuple[Tensor, ...], theirs: tuple[Tensor, ...]) -> bool:
    pairs = ((a.float(), b.float()) for a, b in zip(ours, theirs, strict=True))
    return all(bool(torch.dist(a, b) <= TOLERANCE * torch.linalg.vector_norm(b)) for a, b in pairs)


def measure(case: Case, row: Row, device: torch.device, without: Collection[str]) -> None:
    """Fills in the row. attnd has failed if its results match no peer's, unless dropout makes them differ."""
    sets = [_inputs(case, row, device)]
    if device.type == "cuda":
        count = min(MOST_SETS, INPUT_BYTES // sum(tensor.nbytes for tensor in sets[0]))
        sets += [_inputs(case, row, device) for _ in range(count - 1)]
    q, _, v = sets[0][:3]
    dout = None
    if row.direction == "training":
        dout = q.new_empty(case.batch, case.queries, case.heads, v.shape[3]).normal_().transpose(1, 2)

    steps: dict[str, Step] = {}
    results = {}
    for name, attend in _sides(case, device, without).items():
        if name == LAST_RESORT and steps.keys() - {ATTND}:
            continue
        # A back end that refuses a case warns at length, and then raises.
        with contextlib.nullcontext() if name == ATTND else warnings.catch_warnings(record=True):
            try:
                results[name] = tuple(result.detach() for result in _results(attend, sets[0], dout))
                steps[name] = step_of(attend, sets, dout)
            except (RuntimeError, ValueError, attnd.Error) as error:
                row.note_error(name, error)

    row.us = {name: us / len(sets) for name, us in microseconds(steps, device).items()}
    ours = results.pop(ATTND, None)
    if ours and results and not case.dropout and not any(agree(ours, peer) for peer in results.values()):
        row.errors[ATTND] = "its results differ from every peer's"
