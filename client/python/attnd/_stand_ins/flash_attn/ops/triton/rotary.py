"""flash-attention's rotation of one tensor: without autograd, as ModernBERT uses it, and with."""

from __future__ import annotations

import torch
from attnd import _rotary
from torch import Tensor


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`conjugate` turns the other way. Callers write their own gradient, so autograd sees nothing of this."""
    with torch.no_grad():
        sin = -sin if conjugate else sin
        rotated = _rotary.rotate_packed(x, cos, sin, seqlen_offsets, interleaved, cu_seqlens)
        if inplace:
            x.data.copy_(rotated)
    return x if inplace else rotated


def _overwrite(x: Tensor, rotated: Tensor) -> Tensor:
    """flash-attention also writes to leaves and to results of unbind(), which autograd forbids. The gradient
    of those flows only through what is returned."""
    try:
        return x.copy_(rotated)
    except RuntimeError:
        x.data.copy_(rotated)
        return rotated


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x is [batch, length, heads, head dim], or with `cu_seqlens` [total, heads, head dim]."""
    rotated = _rotary.rotate_packed(x, cos, sin, seqlen_offsets, interleaved, cu_seqlens)
    return _overwrite(x, rotated) if inplace else rotated
