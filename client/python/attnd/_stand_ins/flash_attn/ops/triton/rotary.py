"""flash-attention's rotary embedding without autograd, as ModernBERT uses it."""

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
