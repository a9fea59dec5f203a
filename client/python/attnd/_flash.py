"""flash-attention's arguments, results and errors, to and from attnd's."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._error import Error
from ._op import Scalars, Tensors
from ._run import run

_NAMES = {
    "alibi": "alibi_slopes",
    "dropout": "dropout_p",
    "scale": "softmax_scale",
    "window_left": "window_size[0]",
    "window_right": "window_size[1]",
}


def in_own_words(names: dict[str, str], function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Calls a function, and renames the op's fields in its errors to the caller's arguments."""
    try:
        return function(*arguments, **named)
    except (Error, TypeError) as error:
        words = _NAMES | names
        error.args = (re.sub(r"\w+", lambda word: words.get(word[0], word[0]), str(error)),)
        raise


def scalars(scale: float | None, causal: bool, window_size: tuple[int, int], softcap: float) -> Scalars:
    result: Scalars = {"causal": causal}
    left, right = window_size
    if scale is not None:
        result["scale"] = scale
    if left >= 0:
        result["window_left"] = left
    if right >= 0:
        result["window_right"] = right
    if softcap > 0:
        result["softcap"] = softcap
    return result


def longest(max_seqlen_q: int | Tensor, max_seqlen_k: int | Tensor) -> Scalars:
    """Callers often pass the tensor that max() gave them."""
    given = {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
    return {name: x.item() if isinstance(x, Tensor) else x for name, x in given.items()}


def as_cache(
    tensors: Tensors, cu_seqlens_k: Tensor, longest: int, block_table: Tensor | None, seqused_k: Tensor | None
) -> None:
    """Makes a cache of the keys of packed sequences that are in pages, or are not all in use."""
    if block_table is None:
        # Sequences with gaps between them are a cache with pages of one row.
        k, v = tensors["k"], tensors["v"]
        rows = cu_seqlens_k[:-1, None] + torch.arange(longest, device=k.device)
        block_table, tensors["k"], tensors["v"] = rows.clamp(max=len(k) - 1).int(), k[:, None], v[:, None]
    tensors.update(block_table=block_table, k_lengths=cu_seqlens_k.diff() if seqused_k is None else seqused_k)


def softmax_lse(lse: Tensor) -> Tensor:
    """flash-attention marks a row that sees no key with +inf."""
    return lse.masked_fill(lse == -math.inf, math.inf)


def dropout_signs(tensors: Tensors, options: Scalars) -> Tensor:
    """S_dmask: +1 for a score that was kept and -1 for one that was dropped. Empty without dropout."""
    q = tensors["q"]
    if "dropout" not in options:
        return q.new_empty(0)  # type: ignore[no-any-return]
    if "cu_seqlens_q" in tensors:
        shape = (
            len(tensors["cu_seqlens_q"]) - 1,
            q.shape[1],
            options["max_seqlen_q"],
            options["max_seqlen_k"],
        )
    else:
        shape = (q.shape[0], q.shape[2], q.shape[1], tensors["k"].shape[1])
    keep = torch.ones(shape, dtype=torch.bool, device=q.device)
    given = {name: tensors[name] for name in ("rng_state", "cu_seqlens_q", "cu_seqlens_k") if name in tensors}
    run("dropout_mask", {"keep": keep} | given, {"dropout": options["dropout"]})
    return keep.to(q.dtype) * 2 - 1
