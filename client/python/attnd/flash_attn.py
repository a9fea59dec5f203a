"""flash-attention 2's functions, with its arguments, defaults and results.

Tensors are [batch, length, heads, head dim], or [total, heads, head dim] when packed, and causal masks are
aligned to the bottom right. Autocast changes nothing.

Beyond flash-attention, they may be float32, on the CPU, and of head dims to 512.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from . import _autograd, _rotary, _shortcut
from ._error import InvalidError
from ._op import Scalars, Tensors
from ._run import run

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _scalars(scale: float | None, causal: bool, window_size: tuple[int, int], softcap: float) -> Scalars:
    scalars: Scalars = {"causal": causal}
    left, right = window_size
    if scale is not None:
        scalars["scale"] = scale
    if left >= 0:
        scalars["window_left"] = left
    if right >= 0:
        scalars["window_right"] = right
    if softcap > 0:
        scalars["softcap"] = softcap
    return scalars


def _translate(_q: Tensor, _k: Tensor, _v: Tensor, *arguments: Any) -> Scalars:
    return _scalars(*arguments)


def _flash_lse(lse: Tensor) -> Tensor:
    """flash-attention marks a row that sees no key with +inf."""
    return lse.masked_fill(lse == -math.inf, math.inf)


def _dropout_signs(tensors: Tensors, scalars: Scalars) -> Tensor:
    """S_dmask: +1 for a score that was kept and -1 for one that was dropped. Empty without dropout."""
    q = tensors["q"]
    if "dropout" not in scalars:
        return q.new_empty(0)  # type: ignore[no-any-return]
    if "cu_seqlens_q" in tensors:
        shape = (
            len(tensors["cu_seqlens_q"]) - 1,
            q.shape[1],
            scalars["max_seqlen_q"],
            scalars["max_seqlen_k"],
        )
    else:
        shape = (q.shape[0], q.shape[2], q.shape[1], tensors["k"].shape[1])
    keep = torch.ones(shape, dtype=torch.bool, device=q.device)
    given = {name: tensors[name] for name in ("rng_state", "cu_seqlens_q", "cu_seqlens_k") if name in tensors}
    run("dropout_mask", {"keep": keep} | given, {"dropout": scalars["dropout"]})
    return keep.to(q.dtype) * 2 - 1


def _attend(
    tensors: Tensors,
    scalars: Scalars,
    dropout_p: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
) -> Any:
    if dropout_p:
        scalars["dropout"] = dropout_p
    if deterministic:
        scalars["deterministic"] = True
    if alibi_slopes is not None:
        tensors["alibi"] = alibi_slopes.detach()
    out, lse = _autograd.forward(tensors, scalars, return_attn_probs, casts=False)
    return (out, _flash_lse(lse), _dropout_signs(tensors, scalars)) if return_attn_probs else out


def _unpack(name: str, packed: Tensor, count: int, rank: int) -> tuple[Tensor, ...]:
    if packed.ndim != rank or packed.shape[-3] != count:
        rows = "batch, length" if rank == 5 else "total"
        raise InvalidError(f"{name}: is {list(packed.shape)} but must be [{rows}, {count}, heads, head dim]")
    return packed.unbind(-3)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Returns out, or with `return_attn_probs` (out, softmax_lse, S_dmask), where S_dmask has only signs."""
    if not dropout_p and alibi_slopes is None and not return_attn_probs:
        out = _shortcut.attend(q, k, v, None, _translate, softmax_scale, causal, tuple(window_size), softcap)
        if out is not None:
            return out
    scalars = _scalars(softmax_scale, causal, window_size, softcap)
    return _attend(
        {"q": q, "k": k, "v": v}, scalars, dropout_p, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with kv as [batch, length, 2, heads, head dim]."""
    k, v = _unpack("kv", kv, 2, 5)
    scalars = _scalars(softmax_scale, causal, window_size, softcap)
    return _attend(
        {"q": q, "k": k, "v": v}, scalars, dropout_p, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with qkv as [batch, length, 3, heads, head dim]."""
    q, k, v = _unpack("qkv", qkv, 3, 5)
    scalars = _scalars(softmax_scale, causal, window_size, softcap)
    return _attend(
        {"q": q, "k": k, "v": v}, scalars, dropout_p, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on packed sequences. A `block_table` makes k and v pages, with no gradient."""
    tensors = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q}
    if block_table is None:
        tensors["cu_seqlens_k"] = cu_seqlens_k
    else:
        tensors.update(block_table=block_table, k_lengths=cu_seqlens_k.diff())
    scalars = _scalars(softmax_scale, causal, window_size, softcap)
    # Callers often pass the tensor that max() gave them.
    for name, longest in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        scalars[name] = longest.item() if isinstance(longest, Tensor) else longest
    return _attend(tensors, scalars, dropout_p, alibi_slopes, deterministic, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with kv as [total, 2, heads, head dim]."""
    k, v = _unpack("kv", kv, 2, 4)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options, return_attn_probs
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with qkv as [total, 3, heads, head dim]."""
    q, k, v = _unpack("qkv", qkv, 3, 4)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, return_attn_probs
    )


def _cache_tensors(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: int | Tensor | None,
    batch_index: Tensor | None,
    block_table: Tensor | None,
) -> Tensors:
    tensors = {"q": q, "k": k_cache, "v": v_cache}
    if batch_index is not None:
        if block_table is not None:
            raise InvalidError("cache_batch_idx: cannot be combined with block_table")
        block_table = batch_index[:, None]
    if block_table is not None:
        tensors["block_table"] = block_table
    elif k_cache.shape[0] > q.shape[0]:
        tensors.update(k=k_cache[: q.shape[0]], v=v_cache[: q.shape[0]])
    if lengths is None:
        lengths = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])
    if not isinstance(lengths, Tensor):
        lengths = torch.full(q.shape[:1], lengths, dtype=torch.int32, device=q.device)
    tensors["k_lengths"] = lengths
    return tensors


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v, if given, into the caches at `cache_seqlens`, and attends. It has no gradient.

    Pages may be of any size. `num_splits` is a tuning hint, and the device makes that choice itself.
    """
    if k is not None and cache_seqlens is None:
        raise InvalidError("cache_seqlens: is missing; it says where k and v go")
    tensors = _cache_tensors(q, k_cache, v_cache, cache_seqlens, cache_batch_idx, block_table)
    if rotary_cos is not None or rotary_sin is not None:
        if rotary_cos is None or rotary_sin is None or k is None:
            raise InvalidError("rotary_cos: needs rotary_sin, k and v")
        first = tensors["k_lengths"]
        # Without a causal mask or a window, every query stands at the first new key.
        advances = causal or max(window_size) >= 0
        tensors["q"] = _rotary.rotate(q, rotary_cos, rotary_sin, first, rotary_interleaved, advances)
        k = _rotary.rotate(k, rotary_cos, rotary_sin, first, rotary_interleaved, True)
    for name, tensor in (("k_new", k), ("v_new", v), ("k_first", cache_leftpad), ("alibi", alibi_slopes)):
        if tensor is not None:
            tensors[name] = tensor
    tensors = {name: x.detach() if x.requires_grad else x for name, x in tensors.items()}
    scalars = _scalars(softmax_scale, causal, window_size, softcap)
    out, lse = _autograd.forward(tensors, scalars, return_softmax_lse, casts=False)
    return (out, _flash_lse(lse)) if return_softmax_lse else out
