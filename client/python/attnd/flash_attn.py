"""flash-attention 2's functions, with its arguments, defaults and results.

Tensors are [batch, length, heads, head dim], or [total, heads, head dim] when packed, and causal masks are
aligned to the bottom right. Autocast changes nothing.

Beyond flash-attention, they may be float32, on the CPU, and of head dims to 576.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _autograd, _flash, _rotary, _shortcut
from ._error import InvalidError
from ._op import Scalars, Tensors

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


_KV = {"k": "kv", "v": "kv"}
_QKV = {"q": "qkv", "k": "qkv", "v": "qkv"}
_QKV |= {name + end: name for name in ("cu_seqlens", "max_seqlen") for end in ("_q", "_k")}
_KVCACHE = {"k": "k_cache", "v": "v_cache", "k_new": "k", "v_new": "v"}
_KVCACHE |= {"k_lengths": "cache_seqlens", "k_first": "cache_leftpad"}


def _translate(_q: Tensor, _k: Tensor, _v: Tensor, *arguments: Any) -> Scalars:
    return _flash.scalars(*arguments)


def _attend(
    names: dict[str, str],
    tensors: Tensors,
    scalars: Scalars,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
) -> Any:
    scalars.update(_flash.scalars(softmax_scale, causal, window_size, softcap))
    if dropout_p:
        scalars["dropout"] = dropout_p
    if deterministic:
        scalars["deterministic"] = True
    if alibi_slopes is not None:
        tensors["alibi"] = alibi_slopes.detach()
    out, lse = _flash.in_own_words(names, _autograd.forward, tensors, scalars, return_attn_probs, casts=False)
    return (
        (out, _flash.softmax_lse(lse), _flash.dropout_signs(tensors, scalars)) if return_attn_probs else out
    )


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
        scoring = softmax_scale, causal, tuple(window_size), softcap
        if (
            out := _flash.in_own_words({}, _shortcut.attend, q, k, v, None, _translate, *scoring)
        ) is not None:
            return out
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend({}, {"q": q, "k": k, "v": v}, {}, *options, return_attn_probs)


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
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(_KV, {"q": q, "k": k, "v": v}, {}, *options, return_attn_probs)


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
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(_QKV, {"q": q, "k": k, "v": v}, {}, *options, return_attn_probs)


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
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    scalars = _flash.longest(max_seqlen_q, max_seqlen_k)
    return _attend({"k_lengths": "cu_seqlens_k"}, tensors, scalars, *options, return_attn_probs)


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
    tensors = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return _attend(_KV, tensors, _flash.longest(max_seqlen_q, max_seqlen_k), *options, return_attn_probs)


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
    tensors = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens}
    return _attend(_QKV, tensors, _flash.longest(max_seqlen, max_seqlen), *options, return_attn_probs)


def _cache_tensors(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: int | Tensor | None,
    added: int,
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
    capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])
    if lengths is None:
        lengths = capacity
    if not isinstance(lengths, Tensor):
        # In a GPU's memory, the length could no longer be checked.
        if not 0 <= lengths <= capacity - added:
            raise InvalidError(
                f"cache_seqlens: is {lengths} and k adds {added}, but k_cache holds {capacity}"
            )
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
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache), ("k", k), ("v", v)):
        if tensor is not None and tensor.ndim != 4:
            raise InvalidError(f"{name}: has {tensor.ndim} axes but must have 4")
    added = 0 if k is None else k.shape[1]
    tensors = _cache_tensors(q, k_cache, v_cache, cache_seqlens, added, cache_batch_idx, block_table)
    if rotary_cos is not None or rotary_sin is not None:
        if rotary_cos is None or rotary_sin is None or k is None:
            raise InvalidError("rotary_cos: needs rotary_sin, k and v")
        first = cache_seqlens if isinstance(cache_seqlens, int) else tensors["k_lengths"]
        # Without a causal mask or a window, every query stands at the first new key.
        advances = causal or max(window_size) >= 0
        names, tables = (
            {"cos": "rotary_cos", "sin": "rotary_sin"},
            (rotary_cos, rotary_sin, first, rotary_interleaved),
        )
        tensors["q"] = _flash.in_own_words(names, _rotary.rotate, q, *tables, advances)
        k = _flash.in_own_words(names, _rotary.rotate, k, *tables, True)
    for name, tensor in (("k_new", k), ("v_new", v), ("k_first", cache_leftpad), ("alibi", alibi_slopes)):
        if tensor is not None:
            tensors[name] = tensor
    tensors = {name: x.detach() if x.requires_grad else x for name, x in tensors.items()}
    scalars = _flash.scalars(softmax_scale, causal, window_size, softcap)
    names = _KVCACHE if cache_batch_idx is None else {**_KVCACHE, "block_table": "cache_batch_idx"}
    out, lse = _flash.in_own_words(
        names, _autograd.forward, tensors, scalars, return_softmax_lse, casts=False
    )
    return (out, _flash.softmax_lse(lse)) if return_softmax_lse else out
