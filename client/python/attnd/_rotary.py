"""Rotary position embedding, as flash-attention applies it."""

from __future__ import annotations

import torch
from torch import Tensor

from ._error import InvalidError


def rotate_at(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """x is [..., heads, head dim] and `positions` is [...]. The tables are [length, rotated dims / 2]."""
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise InvalidError("cos: it and sin must both be [length, at most half the head dim]")
    half = cos.shape[1]
    cos, sin = (table[positions].unsqueeze(-2).float() for table in (cos, sin))
    turning = x[..., : 2 * half].float()
    a, b = (
        (turning[..., 0::2], turning[..., 1::2])
        if interleaved
        else (turning[..., :half], turning[..., half:])
    )
    turned = torch.stack((a * cos - b * sin, a * sin + b * cos), dim=-1 if interleaved else -2)
    return torch.cat((turned.flatten(-2).to(x.dtype), x[..., 2 * half :]), dim=-1)


def rotate_packed(
    x: Tensor, cos: Tensor, sin: Tensor, first: int | Tensor, interleaved: bool, cu_seqlens: Tensor | None
) -> Tensor:
    """x is [total, heads, head dim], or without `cu_seqlens` as for `rotate`."""
    if cu_seqlens is None:
        return rotate(x, cos, sin, first, interleaved, True)
    rows = torch.arange(x.shape[0], device=x.device)
    sequences = torch.bucketize(rows, cu_seqlens[1:-1], right=True)
    return rotate_at(x, cos, sin, rows + (first - cu_seqlens[:-1])[sequences], interleaved)


def rotate(
    x: Tensor, cos: Tensor, sin: Tensor, first: int | Tensor, interleaved: bool, advances: bool
) -> Tensor:
    """x is [batch, length, heads, head dim], and each sequence's first row stands at `first`."""
    rows = x.shape[1] if advances else 1
    if isinstance(first, Tensor):
        first = first.reshape(-1, 1)
    elif not 0 <= first <= len(cos) - rows:
        raise InvalidError(f"cos: has {len(cos)} rows, but {rows} are needed from position {first}")
    return rotate_at(x, cos, sin, first + torch.arange(rows, device=x.device), interleaved)
