"""attnd behind the signatures of ComfyUI's attention functions. Each takes first the one that it stands for,
which gets the calls that attnd cannot take."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _autograd, _counts, _decline, _sdpa
from ._error import Error
from ._releases import HAS_CUSTOM_OPS, is_compiling

_Attention = Callable[..., Tensor]

VAE_FUNCTIONS = ("normal_attention", "pytorch_attention", "xformers_attention")
_TAKEN_TYPES = frozenset((*_autograd.PLAIN_TYPES, type(None)))
_log = logging.getLogger("attnd")


def note(reason: str) -> None:
    if _counts.count_declined(reason) == 1:
        _log.warning("attnd leaves attention to ComfyUI for %s", reason)


def _for_compiled_device(device: torch.device) -> str | None:
    return _decline.for_device(torch.empty(0, device=device))


# As torch.compiler.assume_constant_result marks it, which would take seconds to import the compiler.
_for_compiled_device._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _reason_to_decline(tensors: tuple[Any, ...]) -> str | None:
    if not HAS_CUSTOM_OPS and _autograd.is_traced():
        return "compiling or tracing"
    if reason := _decline.for_kind(tensors, _TAKEN_TYPES) or _decline.for_size(tensors):
        return reason
    return _for_compiled_device(tensors[0].device) if is_compiling() else _decline.for_device(tensors[0])


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """On [batch, heads, length, head dim]. None leaves the call to ComfyUI."""
    try:
        reason = _reason_to_decline((q, k, v, mask))
        if reason is None:
            # The fastest kernels need the elements of a row side by side, and a VAE's are not.
            q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
            return _sdpa.attend(q, k, v, mask, 0.0, False, scale, enable_gqa)
    except Error as error:
        reason = f"an op that it cannot run: {error}"
    note(reason)
    return None


def _attend_in_model(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    **options: Any,
) -> Tensor | None:
    """The arguments of ComfyUI's attention_pytorch. Scores are in float32 whatever `attn_precision` is."""
    batch, enable_gqa = q.shape[0], options.get("enable_gqa", False)
    if not skip_reshape:
        dim = q.shape[-1] // heads
        kv_heads = k.shape[-1] // dim if enable_gqa else heads
        q = q.reshape(batch, -1, heads, dim).transpose(1, 2)
        k, v = (x.reshape(batch, -1, kv_heads, dim).transpose(1, 2) for x in (k, v))
    if mask is not None:
        mask = mask[:, None] if mask.ndim == 3 else mask
        mask = mask if mask.dtype in (torch.bool, q.dtype) else mask.float()
    out = _attend(q, k, v, mask, options.get("scale"), enable_gqa)
    if out is None or skip_output_reshape:
        return out
    return out.transpose(1, 2).reshape(batch, -1, heads * out.shape[-1])


def model_attention(own: _Attention, /, *arguments: Any, **named: Any) -> Tensor:
    out = _attend_in_model(*arguments, **named)
    return own(*arguments, **named) if out is None else out


def vae_attention(own: _Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One head, on [batch, channels, *positions]."""
    rows = [x.flatten(2).mT[:, None] for x in (q, k, v)]
    out = _attend(rows[0], rows[1], rows[2])
    return own(q, k, v) if out is None else out.mT.contiguous().view(q.shape)
