"""Routes torch.nn.attention.varlen, by giving its ops kernels for the CPU and the GPU.

Compilers see only the ops, so compiled code follows routed() as it opens and closes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _flash_op
from ._flash_op import Call

_OPS: Any = torch.ops.torch_attn
_PYTORCHS = torch._C.DispatchKey.CompositeExplicitAutograd
# An attribute of the storage of a forward pass's rng_state, which autograd hands to the backward pass.
_MARK = "is_from_attnd"


class _Route:
    is_open = False


@functools.cache
def _pads_lse() -> bool:
    """Whether lse is [B, H, max_q] and not [H, total], as it may be on ROCm."""
    rows, offsets = torch.empty(2, 1, 8, device="meta"), torch.empty(2, dtype=torch.int32, device="meta")
    return bool(_OPS._varlen_attn(rows, rows, rows, offsets, offsets, 2, 2)[1].ndim == 3)


def _padded(lse: Tensor, call: Call) -> Tensor:
    rows = call["cu_seq_q"][:-1, None] + torch.arange(call["max_q"], device=lse.device)
    return lse[:, rows.clamp(max=lse.shape[1] - 1)].transpose(0, 1).contiguous()


def _packed(lse: Tensor, call: Call) -> Tensor:
    offsets = call["cu_seq_q"]
    rows = torch.arange(len(call["query"]), dtype=offsets.dtype, device=lse.device)
    sequences = torch.searchsorted(offsets[1:-1], rows, right=True)
    return lse[sequences, :, (rows - offsets[sequences]).clamp(max=call["max_q"] - 1)].mT


def _renamed(call: Call) -> Call:
    left, right = call.get("window_size") or (-1, -1)
    offsets = {"cum_seq_q": call["cu_seq_q"], "cum_seq_k": call["cu_seq_k"]}
    return call | offsets | {"window_size_left": left, "window_size_right": right}


def _forward(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    out, lse = _flash_op.forward(_renamed(call))
    rng_state = _flash_op.no_rng_state(out)
    setattr(rng_state.untyped_storage(), _MARK, True)
    return out, _padded(lse, call) if _pads_lse() else lse, rng_state


def _forward_in_place(call: Call) -> Tensor:
    return _forward(call)[1]


def _backward(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    lse = call["lse"]
    return _flash_op.backward(_renamed(call) | {"logsumexp": _packed(lse, call) if lse.ndim == 3 else lse})


def _pytorchs(op: Any, _keys: Any, *arguments: Any, **named: Any) -> Any:
    return op._op_dk(_PYTORCHS, *arguments, **named)


def _kernel(op: Any, attend: Callable[[Call], Any]) -> Callable[..., Any]:
    return _flash_op.kernel_for(op, attend, functools.partial(_pytorchs, op))


def _register(kernels: dict[Any, Callable[..., Any]]) -> Any:
    library: Any = torch.library.Library("torch_attn", "IMPL")  # type: ignore[no-untyped-call]
    for op, kernel in kernels.items():
        for key in ("CPU", "CUDA"):
            library.impl(op, kernel, key, with_keyset=True)
    return library


@functools.cache
def _route_backward() -> Any:
    """For good, since a backward pass may come after routed() has closed."""
    op = _OPS._varlen_attn_backward.default
    ours, place = _kernel(op, _backward), [x.name for x in op._schema.arguments].index("rng_state")

    def kernel(keys: Any, *arguments: Any, **named: Any) -> Any:
        if _Route.is_open or hasattr(arguments[place].untyped_storage(), _MARK):
            return ours(keys, *arguments, **named)
        return _pytorchs(op, keys, *arguments, **named)

    return _register({op: kernel})


def install(undo: contextlib.ExitStack) -> None:
    _route_backward()
    passes = {"_varlen_attn": _forward, "_varlen_attn_out": _forward_in_place}
    ops = {getattr(_OPS, name).default: attend for name, attend in passes.items() if hasattr(_OPS, name)}
    undo.callback(_register({op: _kernel(op, attend) for op, attend in ops.items()})._destroy)
    undo.callback(setattr, _Route, "is_open", False)
    _Route.is_open = True
