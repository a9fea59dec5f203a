"""Reasons to leave a routed call to PyTorch that lie in its query, key, value and mask."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from . import _counts, _fork, _session
from ._error import Error

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MOST_HEAD_DIM = 576


def for_kind(tensors: tuple[Any, ...], taken_types: frozenset[object]) -> str | None:
    query, key, value, _ = tensors
    if not taken_types.issuperset(map(type, tensors)) or query.is_nested or key.is_nested or value.is_nested:
        return "nested tensors or a tensor subclass"
    return for_type(query)


def for_type(query: torch.Tensor) -> str | None:
    if query.dtype not in _DTYPES:
        return str(query.dtype)
    if not (query.is_cuda or query.is_cpu):
        return f"tensors on {query.device.type}"
    return None


def for_size(tensors: tuple[Any, ...]) -> str | None:
    query, _, value, _ = tensors
    if query.numel() == 0 or value.numel() == 0:
        return "empty tensors"
    if query.size(-1) > _MOST_HEAD_DIM or value.size(-1) > _MOST_HEAD_DIM:
        return f"a head dim above {_MOST_HEAD_DIM}"
    return None


def for_device(query: torch.Tensor) -> str | None:
    """It comes last, since it may open a card or start a daemon."""
    session = _session.current()
    is_direct = query.is_cuda and session.direct
    failure = _fork.load("_direct").why_unusable(query.get_device()) if is_direct else session.why_unusable()
    return f"a device that it cannot use: {failure}" if failure else None


def for_error(error: Error) -> str:
    """Raises it again, unless the device refused an op that is valid, as for Windows' limit on its time."""
    if error.status != "unsupported":
        raise error
    return "an op that the device refuses"


def note(reason: str, library: str = "PyTorch") -> None:
    if _counts.count_declined(reason) == 1:
        warnings.warn(f"attnd leaves attention to {library} for {reason}", stacklevel=3)
