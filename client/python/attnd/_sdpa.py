"""The arguments of PyTorch's scaled_dot_product_attention, as an op of attnd's."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from . import _array, _autograd, _shortcut
from ._error import InvalidError
from ._op import Scalars, split


def _is_causal_bias(mask: Tensor | None) -> bool:
    """Compares the type's name, since importing torch.nn.attention.bias takes seconds."""
    return type(mask).__name__ == "CausalBias"


def _kv_heads(heads: int, key: Tensor, value: Tensor, enable_gqa: bool) -> int:
    for name, tensor in (("key", key), ("value", value)):
        own = tensor.shape[-3]
        if own not in (1, heads) and not (enable_gqa and own and heads % own == 0):
            remedy = "a divisor of it" if enable_gqa else "the same, unless enable_gqa is set"
            raise InvalidError(f"{name}: has {own} heads but query has {heads}; it must be {remedy}")
    return key.shape[-3] if value.shape[-3] in (1, key.shape[-3]) else heads


def _fold(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """Broadcasts to [*batch, heads, length, columns], and joins the batch's axes into one."""
    if tensor.shape[-3] not in (1, heads):
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], dim=-3)
    rest = (heads, *tensor.shape[-2:])
    return tensor.expand(*batch, *rest).reshape(math.prod(batch), *rest)


def _to_four_axes(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, tuple[int, ...]]:
    """The operands as attnd takes them, and the result's leading axes."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.ndim < 2:
            raise InvalidError(f"{name}: has {tensor.ndim} axes but needs at least 2")
    rank = max(query.ndim, key.ndim, value.ndim)
    query, key, value = (x[(None,) * (max(rank, 4) - x.ndim)] for x in (query, key, value))
    batch = tuple(torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3]))  # type: ignore[no-untyped-call]
    heads = max(key.shape[-3], value.shape[-3]) if query.shape[-3] == 1 else query.shape[-3]
    kv_heads = _kv_heads(heads, key, value, enable_gqa)
    if mask is not None and mask.ndim > 3 and len(batch) > 1:
        is_shared = math.prod(mask.shape[:-3]) == 1
        mask = mask.reshape(mask.shape[-3:]) if is_shared else _fold(mask, batch, mask.shape[-3])
    leading = (*batch, heads)[max(4 - rank, 0) :]
    return (
        _fold(query, batch, heads),
        _fold(key, batch, kv_heads),
        _fold(value, batch, kv_heads),
        mask,
        leading,
    )


def _are_regular(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    q, k, v = query.shape, key.shape, value.shape
    return (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and (enable_gqa or q[1] == k[1])
    )


def _scalars(align: str, is_causal: bool, scale: float | None, dropout_p: float) -> Scalars:
    scalars: Scalars = {"layout": "bhsd", "align": align, "causal": is_causal}
    if scale is not None:
        scalars["scale"] = scale
    if dropout_p:
        scalars["dropout"] = dropout_p
    return scalars


def _translate(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool, *arguments: Any
) -> Scalars | None:
    return _scalars(*arguments) if _are_regular(query, key, value, enable_gqa) else None


def _attend_blocks(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, enable_gqa: bool, scalars: Scalars
) -> Tensor:
    from ._flex import options_for

    options = options_for(mask, query, key, "bhsd")
    query, key, value, _, _ = _to_four_axes(query, key, value, None, enable_gqa)
    return _autograd.forward(*split({"q": query, "k": key, "v": value}, scalars | options))[0]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    if dropout_p == 1:
        value, dropout_p = value * 0, 0.0
    align, leading, others = "top-left", None, {}
    if attn_mask is not None and _is_causal_bias(attn_mask):
        align = "bottom-right" if attn_mask.variant.name == "LOWER_RIGHT" else align
        attn_mask, is_causal = None, True
    if attn_mask is not None and _array.is_flex_mask(attn_mask):
        return _attend_blocks(
            query, key, value, attn_mask, enable_gqa, _scalars(align, is_causal, scale, dropout_p)
        )
    if attn_mask is not None:
        others["mask" if attn_mask.dtype == torch.bool else "bias"] = attn_mask
    if dropout_p:
        others["rng_state"] = _autograd.new_rng_state(query) if rng_state is None else rng_state
    arguments = align, is_causal, scale, dropout_p
    if (out := _shortcut.attend(query, key, value, others, _translate, enable_gqa, *arguments)) is not None:
        return out

    if not _are_regular(query, key, value, enable_gqa):
        query, key, value, attn_mask, leading = _to_four_axes(query, key, value, attn_mask, enable_gqa)
        others.update({name: attn_mask for name in ("mask", "bias") if name in others})
    out, _ = _autograd.forward({"q": query, "k": key, "v": value, **others}, _scalars(*arguments))
    return out if leading is None else out.reshape(*leading, *out.shape[-2:])
