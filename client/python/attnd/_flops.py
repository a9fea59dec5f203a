"""An op's arithmetic as PyTorch's FlopCounterMode counts its own attention: hidden scores are included."""

from __future__ import annotations

import math

from ._op import Scalars, Tensors


def _scores(tensors: Tensors, scalars: Scalars) -> int:
    """Lengths that lie in tensors are not read, so packed sequences and caches count as their longest."""
    k = tensors["k"]
    keys = k.shape[2 if k.ndim == 4 and scalars.get("layout") == "bhsd" else -3]
    if "block_table" in tensors:
        keys *= tensors["block_table"].shape[-1]
    return math.prod(tensors["q"].shape[:-1]) * scalars.get("max_seqlen_k", keys)  # type: ignore[no-any-return]


def forward(tensors: Tensors, scalars: Scalars) -> int:
    return 2 * _scores(tensors, scalars) * (tensors["q"].shape[-1] + tensors["v"].shape[-1])  # type: ignore[no-any-return]


def backward(tensors: Tensors, scalars: Scalars) -> int:
    """The scores again, dq and dk; and the scores' gradient and dv."""
    return 2 * _scores(tensors, scalars) * (3 * tensors["q"].shape[-1] + 2 * tensors["v"].shape[-1])  # type: ignore[no-any-return]
