"""Routes the attention of PyTorch before 2.4, by replacing torch.nn.functional.scaled_dot_product_attention.

A module that had already imported the function by name keeps PyTorch's."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from . import _autograd, _decline, _sdpa
from ._error import Error

_NAME = "scaled_dot_product_attention"
_PYTORCHS = getattr(torch._C._nn, _NAME)
_TAKEN_TYPES = frozenset((*_autograd.PLAIN_TYPES, type(None)))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    tensors = query, key, value, attn_mask
    reason = "compiling or tracing" if _autograd.is_traced() else _decline.for_kind(tensors, _TAKEN_TYPES)
    reason = reason or _decline.for_size(tensors) or _decline.for_device(query)
    if reason is None:
        try:
            # As PyTorch's math back end leaves it, which is the one that these releases have on AMD cards.
            return _sdpa.attend(query, key, value, attn_mask, dropout_p, is_causal, scale, False).contiguous()
        except Error as error:
            reason = _decline.for_error(error)
    _decline.note(reason)
    return _PYTORCHS(*tensors, dropout_p, is_causal, **({} if scale is None else {"scale": scale}))


def install(undo: contextlib.ExitStack) -> None:
    undo.callback(setattr, torch.nn.functional, _NAME, getattr(torch.nn.functional, _NAME))
    setattr(torch.nn.functional, _NAME, _attention)
