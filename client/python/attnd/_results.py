"""Allocates an op's results on its inputs' device. On fake tensors, this is all that an op does.

Rows of a packed tensor that belong to no sequence are never written, so packed results start as zeros."""

from __future__ import annotations

from typing import Any

from . import _array
from ._error import InvalidError
from ._op import Scalars, Tensors


def new_out(tensors: Tensors, width: int | None = None) -> Any:
    q, packed = tensors["q"], "cu_seqlens_q" in tensors
    columns = tensors["v"].shape[-1:] if width is None else (width,)
    if q.shape[-1:] == columns:
        return _array.new_like(q, zeroed=packed)
    return _array.new(q, (*q.shape[:-1], *columns), zeroed=packed)


def new_lse(name: str, rows: Any, scalars: Scalars, *columns: int) -> Any:
    """An lse for the tensor `rows`, or its stats if `columns` is 2."""
    if rows.ndim not in (3, 4):
        raise InvalidError(f"{name}: has {rows.ndim} axes but must have 4, or 3 if it is packed")
    *batch, length, heads, _ = rows.shape
    if batch and scalars.get("layout") == "bhsd":
        length, heads = heads, length
    return _array.new(rows, (*batch, heads, length, *columns), "float32", zeroed=not batch)


def new_gradients(tensors: Tensors, with_dbias: bool) -> Tensors:
    packed = "cu_seqlens_q" in tensors
    gradients = {"d" + name: _array.new_like(tensors[name], zeroed=packed) for name in ("q", "k", "v")}
    for name in ("bias", "sinks") if with_dbias else ("sinks",):
        if name in tensors:
            gradients["d" + name] = _array.new(tensors[name], tensors[name].shape)
    return gradients
