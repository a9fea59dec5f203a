"""flash-attention's rotary embedding."""

from __future__ import annotations

from typing import Any

import torch
from attnd import InvalidError, _rotary
from torch import Tensor

from ..ops.triton.rotary import _overwrite, apply_rotary_emb
from ..ops.triton.rotary import apply_rotary as apply_rotary


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of the last axis by a right angle."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)  # type: ignore[no-untyped-call]
    return torch.stack((-b, a), axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """The tables have a row for each of x's, and perhaps a batch axis. The result has the wider type."""
    width = 2 * cos.shape[-1]
    cos, sin = (torch.stack((t, t), -1 if interleaved else -2).flatten(-2).unsqueeze(-2) for t in (cos, sin))
    turning, rest = x.split((width, x.shape[-1] - width), -1)  # type: ignore[no-untyped-call]
    return torch.cat((turning * cos + rotate_half(turning, interleaved) * sin, rest), -1)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place. qkv is [B, S, 3, H, D], or with `num_heads_q` [B, S, H + 2 Hk, D]."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif qkv.ndim == 4 and num_heads_q is not None and (qkv.shape[2] - num_heads_q) % 2 == 0:
        q, k, v = qkv.tensor_split((num_heads_q, (qkv.shape[2] + num_heads_q) // 2), 2)
    else:
        raise InvalidError(
            f"qkv: is {list(qkv.shape)} but must be [B, S, 3, H, D] or [B, S, num_heads_q + 2 Hk, D]"
        )
    q = _rotary.rotate(q, cos, sin, seqlen_offsets, interleaved, True)
    k = _rotary.rotate(
        k, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k, seqlen_offsets, interleaved, True
    )
    return _overwrite(qkv, torch.cat((q, k, v), 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates k in place. kv is [B, S, 2, H, D]."""
    k, v = kv.unbind(2)
    return _overwrite(kv, torch.stack((_rotary.rotate(k, cos, sin, seqlen_offsets, interleaved, True), v), 2))


class ApplyRotaryEmb:
    apply = staticmethod(apply_rotary_emb)


class ApplyRotaryEmbQKV_:
    apply = staticmethod(apply_rotary_emb_qkv_)


class ApplyRotaryEmbKV_:
    apply = staticmethod(apply_rotary_emb_kv_)


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables, and rotates q and k. With `scale_base`, it also scales them as xPos does.

    Subclasses read, set and override every name here, those with an underscore included."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        scale = None if scale_base is None else (self._pair_fractions(device) + 0.4) / 1.4
        self.register_buffer("scale", scale, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _pair_fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device).float() / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return torch.pow(self.base, self._pair_fractions(device)).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        cached = self._cos_cached
        if (
            cached is not None
            and seqlen <= self._seq_len_cached
            and (cached.device, cached.dtype) == (device, dtype)
        ):
            return
        self._seq_len_cached = seqlen
        # Tables from inference mode could not be used in training later.
        with torch.inference_mode(False):
            # Converting the model to 16 bits has rounded the buffer.
            is_usable = self.inv_freq.dtype == torch.float32 and not self.inv_freq.is_meta
            steps = self.inv_freq if is_usable else self._compute_inv_freq(device=device)
            positions = torch.arange(seqlen, device=device).float()[:, None]
            angles = positions * steps.to(positions.device)
            cos, sin = angles.cos(), angles.sin()
            if self.scale is not None and self.scale_base is not None:
                factors = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
                self._cos_k_cached, self._sin_k_cached = (cos / factors).to(dtype), (sin / factors).to(dtype)
                cos, sin = cos * factors, sin * factors
            self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates in place. Beside kv, qkv is q alone."""
        if max_seqlen is None:
            max_seqlen = qkv.shape[1] + (
                int(seqlen_offset.max()) if isinstance(seqlen_offset, Tensor) else seqlen_offset
            )
        self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        for_q = self._cos_cached, self._sin_cached
        for_k = for_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *for_q, *for_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *for_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *for_k, self.interleaved, seqlen_offset)
