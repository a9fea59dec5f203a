"""xformers' memory_efficient_attention. It reads the bias classes of an installed xformers and the stand-in's
alike, by their names."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import _decline, _library_call
from ._error import InvalidError
from ._op import Scalars, Tensors

_TOP_LEFT, _BOTTOM_RIGHT = {"causal": True, "align": "top-left"}, {"causal": True}
_BIAS_CLASSES: dict[str, Scalars] = {
    "BlockDiagonalCausalFromBottomRightMask": _BOTTOM_RIGHT,
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask": _BOTTOM_RIGHT,
    "BlockDiagonalCausalLocalAttentionMask": _TOP_LEFT,
    "BlockDiagonalCausalMask": _TOP_LEFT,
    "BlockDiagonalMask": {},
    "LocalAttentionFromBottomRightMask": {},
    "LowerTriangularFromBottomRightLocalAttentionMask": _BOTTOM_RIGHT,
    "LowerTriangularFromBottomRightMask": _BOTTOM_RIGHT,
    "LowerTriangularMask": _TOP_LEFT,
    "LowerTriangularMaskWithTensorBias": _TOP_LEFT,
}


def _is_known(kind: type) -> bool:
    return kind.__name__ in _BIAS_CLASSES and kind.__module__.endswith("fmha.attn_bias")


def window_of(bias: Any) -> Scalars:
    """The options for which keys a query sees within its sequence, by the nearest class that is known."""
    name = next(kind.__name__ for kind in type(bias).__mro__ if _is_known(kind))
    if name == "LocalAttentionFromBottomRightMask":
        return {"window_left": bias.window_left, "window_right": bias.window_right}
    return {**_BIAS_CLASSES[name], **({"window_left": bias._window_size - 1} if "Local" in name else {})}


def _pack(bias: Any, tensors: Tensors, scalars: Scalars) -> None:
    for name, sequences in (("q", bias.q_seqinfo), ("k", bias.k_seqinfo), ("v", bias.k_seqinfo)):
        tensor, wanted = tensors[name], (1, sequences.seqstart_py[-1])
        if tensor.shape[:2] != wanted:
            raise InvalidError(
                f"attn_bias: needs a batch and length of {wanted}, but {name} has {tuple(tensor.shape[:2])}"
            )
        tensors[name] = tensor[0]
        if name != "v":
            tensors[f"cu_seqlens_{name}"] = sequences.seqstart.to(tensor.device)
            scalars[f"max_seqlen_{name}"] = sequences.max_seqlen


def _add_bias(bias: Any, query: Tensor, tensors: Tensors, scalars: Scalars) -> None:
    if _is_known(type(bias)):
        scalars.update(window_of(bias))
        if type(bias).__name__.startswith("BlockDiagonal"):
            _pack(bias, tensors, scalars)
        if not type(bias).__name__.endswith("WithTensorBias"):
            return
        # In some releases these classes are tensors.
        bias = getattr(bias, "_subtensor" if isinstance(bias, Tensor) else "_bias")
    elif not isinstance(bias, Tensor):
        batch, queries, heads, _ = tensors["q"].shape
        shape = (batch, heads, queries, tensors["k"].shape[1])
        bias = bias.materialize(shape, dtype=query.dtype, device=query.device)
    if bias.ndim == query.ndim == 3:
        bias = bias[:, None]
    elif bias.ndim == query.ndim == 5:
        bias = bias.expand(-1, *query.shape[2:4], -1, -1).flatten(1, 2)
    tensors["bias"] = bias


def _to_four_axes(query: Tensor, key: Tensor, value: Tensor) -> Tensors:
    """Five axes have groups of heads, and a group that shares its keys has them expanded."""
    if not 3 <= query.ndim == key.ndim == value.ndim <= 5:
        axes = f"{query.ndim}, {key.ndim} and {value.ndim}"
        raise InvalidError(f"query, key and value: have {axes} axes but must all have 3, 4 or 5")
    if query.ndim == 3:
        query, key, value = query[:, :, None], key[:, :, None], value[:, :, None]
    elif query.ndim == 5:
        if all(x.stride(3) == 0 and not x.requires_grad for x in (key, value)):
            key, value = key[:, :, :, :1], value[:, :, :, :1]
        query, key, value = query.flatten(2, 3), key.flatten(2, 3), value.flatten(2, 3)
    return {"q": query, "k": key, "v": value}


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    if op is not None:
        _library_call.note_no_effect("op")
    tensors = _to_four_axes(query, key, value)
    scalars: Scalars = {"dropout": p} if p else {}
    if scale is not None:
        scalars["scale"] = scale
    if attn_bias is not None:
        _add_bias(attn_bias, query, tensors, scalars)
    out = None
    if output_dtype not in (None, query.dtype):
        out = query.new_empty((*tensors["q"].shape[:-1], value.shape[-1]), dtype=torch.float32)
    out, _ = _library_call.attend(tensors, scalars, out=out)
    return out.view(*query.shape[:-1], value.shape[-1]).to(output_dtype or out.dtype)


@functools.wraps(memory_efficient_attention, assigned=())
def memory_efficient_attention_forward(*arguments: Any, **named: Any) -> Tensor:
    with torch.no_grad():
        return memory_efficient_attention(*arguments, **named)


def _reason_to_decline(
    query: Tensor, key: Tensor, value: Tensor, attn_bias: Any = None, *_: Any, op: Any = None, **__: Any
) -> str | None:
    if op is not None:
        return "a kernel that the program names"
    if _is_known(type(attn_bias)):
        attn_bias = None
    elif attn_bias is not None and not isinstance(attn_bias, Tensor):
        return f"the bias class {type(attn_bias).__name__}"
    if not key.is_floating_point():
        return str(key.dtype)
    return _library_call.reason_to_decline(query, key, value, attn_bias)


def _or_else(function: Callable[..., Tensor], own: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def attend(*arguments: Any, **named: Any) -> Tensor:
        if reason := _reason_to_decline(*arguments, **named):
            _decline.note(reason, "xformers")
        return (own if reason else function)(*arguments, **named)

    return attend


def take_over(ops: ModuleType) -> None:
    """Puts the two functions into the xformers.ops that is installed, and leaves it the rest."""
    for function in (memory_efficient_attention, memory_efficient_attention_forward):
        own = getattr(ops, function.__name__, None)
        for module in (ops, getattr(ops, "fmha", ops)):
            setattr(module, function.__name__, _or_else(function, own) if own else function)
