"""xformers' attention, and in plain PyTorch what programs that find xformers expect to come with it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from . import fmha as fmha
from .fmha import *  # noqa: F403

unbind = torch.unbind


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    return torch.cat([source[rows].flatten() for source, rows in zip(sources, indices, strict=True)])


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    scaled = source if scaling is None else source * scaling
    return input.index_add_(0, index, scaled.to(input.dtype), alpha=alpha)


class SwiGLU(torch.nn.Module):
    """Checkpoints rely on the names of its layers."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        *,
        _pack_weights: bool = True,
    ) -> None:
        super().__init__()
        self.in_features, self.hidden_features = in_features, hidden_features or in_features
        self.out_features = out_features or in_features
        self.w12 = torch.nn.Linear(in_features, 2 * self.hidden_features, bias) if _pack_weights else None
        if not _pack_weights:
            self.w1, self.w2 = (torch.nn.Linear(in_features, self.hidden_features, bias) for _ in range(2))
        self.w3 = torch.nn.Linear(self.hidden_features, self.out_features, bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, values = (self.w1(x), self.w2(x)) if self.w12 is None else self.w12(x).chunk(2, -1)
        return self.w3(torch.nn.functional.silu(gate) * values)  # type: ignore[no-any-return]
