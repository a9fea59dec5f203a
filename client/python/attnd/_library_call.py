"""A call of another library's attention, put as attnd's options. PyTorch computes what attnd cannot take."""

from __future__ import annotations

import itertools
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from . import _autograd, _decline, _shortcut
from ._error import Error
from ._op import Scalars, Tensors
from ._releases import is_compiling

_TAKEN_TYPES = frozenset((*_autograd.PLAIN_TYPES, type(None)))
_noted: set[str] = set()


def note_no_effect(name: str) -> None:
    """For an argument that chooses among a library's kernels or approximations."""
    if not is_compiling() and name not in _noted:
        _noted.add(name)
        warnings.warn(f"{name}: has no effect, since attnd's own exact kernels compute this", stacklevel=2)


def reason_to_decline(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> str | None:
    tensors = q, k, v, mask
    if is_compiling():
        return _decline.for_type(q) or _decline.for_size(tensors)
    return _decline.for_kind(tensors, _TAKEN_TYPES) or _decline.for_size(tensors) or _decline.for_device(q)


def as_bias(queries: int, keys: int, scalars: Scalars, dtype: torch.dtype, device: Any) -> Tensor:
    """[queries, keys]: -inf where the causal mask or the window hides a key, and 0 elsewhere."""
    first = 0 if scalars.get("align") == "top-left" else keys - queries
    lead = torch.arange(keys, device=device) - torch.arange(first, first + queries, device=device)[:, None]
    right = 0 if scalars.get("causal") else scalars.get("window_right", keys + queries)
    is_hidden = (lead > right) | (lead < -scalars.get("window_left", keys + queries))
    return torch.zeros_like(lead, dtype=dtype).masked_fill(is_hidden, -math.inf)


def _dense_by_pytorch(tensors: Tensors, scalars: Scalars, with_lse: bool) -> tuple[Tensor, Any]:
    """Under routed(), PyTorch's function counts the call as declined."""
    axis = 1 if scalars.get("layout") == "bhsd" else 2
    q, k, v = (tensors[name].transpose(1, axis) for name in "qkv")
    if k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    terms = [tensors["bias"].to(q.dtype)] if "bias" in tensors else []
    if "mask" in tensors:
        terms.append(tensors["mask"].to(q.dtype).log())
    if scalars.get("causal") or "window_left" in scalars:
        terms.append(as_bias(q.shape[2], k.shape[2], scalars, q.dtype, q.device))
    bias = sum(terms[1:], terms[0]) if terms else None
    scale = {"scale": scalars["scale"]} if "scale" in scalars else {}
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, scalars.get("dropout", 0), **scale)
    lse = None
    if with_lse:
        scores = q.float() @ k.float().mT * scalars.get("scale", q.shape[-1] ** -0.5)
        lse = (scores if bias is None else scores + bias).logsumexp(-1).float()
    return out.transpose(1, axis), lse


def _packed_by_pytorch(tensors: Tensors, scalars: Scalars) -> Tensor:
    q, k, v = (tensors[name][None] for name in "qkv")
    out = q.new_zeros((*q.shape[:-1], v.shape[-1]))
    spans = (itertools.pairwise(tensors[name].tolist()) for name in ("cu_seqlens_q", "cu_seqlens_k"))
    for query_span, key_span in zip(*spans, strict=True):
        rows, keys = slice(*query_span), slice(*key_span)
        sequence = {"q": q[:, rows], "k": k[:, keys], "v": v[:, keys]}
        out[:, rows], _ = _dense_by_pytorch(sequence, scalars, False)
    return out[0]  # type: ignore[no-any-return]


def _by_attnd(tensors: Tensors, scalars: Scalars, with_lse: bool, out: Tensor | None) -> tuple[Tensor, Any]:
    q, k, v = tensors["q"], tensors["k"], tensors["v"]
    if "bias" in tensors and tensors["bias"].is_floating_point() and tensors["bias"].dtype != q.dtype:
        tensors["bias"] = tensors["bias"].float()
    is_plain = len(tensors) == 3 and not with_lse and out is None and not is_compiling()
    if is_plain and (repeated := _shortcut.attend_with_options(q, k, v, scalars)) is not None:
        return repeated.contiguous(), None
    result, lse = _autograd.forward(tensors, scalars, with_lse, out, casts=not q.dtype == k.dtype == v.dtype)
    return result.contiguous(), lse


def attend(
    tensors: Tensors, scalars: Scalars, with_lse: bool = False, out: Tensor | None = None
) -> tuple[Tensor, Any]:
    """A contiguous result, and lse if asked. Autocast applies only to tensors whose types differ."""
    mask = tensors.get("bias", tensors.get("mask"))
    if not reason_to_decline(tensors["q"], tensors["k"], tensors["v"], mask):
        try:
            return _by_attnd(tensors, scalars, with_lse, out)
        except Error as error:
            _decline.for_error(error)
    if "cu_seqlens_q" in tensors:
        result, lse = _packed_by_pytorch(tensors, scalars), None
    else:
        result, lse = _dense_by_pytorch(tensors, scalars, with_lse)
    return result.contiguous() if out is None else out.copy_(result), lse
