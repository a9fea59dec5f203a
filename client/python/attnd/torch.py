"""PyTorch's scaled_dot_product_attention computed by attnd, and a way to route PyTorch's own calls to it."""

from __future__ import annotations

from torch import Tensor

from . import _sdpa
from ._counts import calls_declined
from ._routing import routed

__all__ = ["calls_declined", "routed", "scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch.nn.functional.scaled_dot_product_attention, for float16, bfloat16 and float32.

    A mask may be combined with `is_causal`. A row that sees no key gives zeros.
    """
    out = _sdpa.attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return out if query.ndim == 4 else out.contiguous()
