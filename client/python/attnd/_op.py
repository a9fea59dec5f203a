"""An op as the package passes it around, and as the C libraries take it.

An op is a kind, a dict of tensors and a dict of scalars, all named as in attnd_op."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import Any

from . import _abi
from ._error import InvalidError
from ._options import Options

Tensors = dict[str, Any]
Scalars = dict[str, Any]

_SCHEMA_TYPES: dict[Any, str] = {
    ctypes.POINTER(_abi.Tensor): "Tensor",
    ctypes.c_bool: "bool",
    ctypes.c_float: "float",
    ctypes.c_double: "float",
    ctypes.c_int: "str",
    ctypes.c_int64: "SymInt",
    ctypes.c_uint32: "int",
    ctypes.c_uint64: "int",
}
_FIELDS = {field[0]: field[1] for field in _abi.Op._fields_}

# The options of the forward and backward passes, each with its type in a PyTorch schema.
OPTION_TYPES = {name: _SCHEMA_TYPES[_FIELDS[name]] for name in Options.__annotations__}
TENSOR_OPTIONS = tuple(name for name, kind in OPTION_TYPES.items() if kind == "Tensor")
SCALAR_OPTIONS = tuple(name for name, kind in OPTION_TYPES.items() if kind != "Tensor")

_RESULTS = ("out", "lse", "stats")
_WRITTEN = {
    "forward": _RESULTS,
    "backward": ("dq", "dk", "dv", "dbias", "dsinks"),
    "merge": _RESULTS,
    "dropout_mask": ("keep",),
    "append": (),
}


def split(tensors: Tensors, options: Any) -> tuple[Tensors, Scalars]:
    """Separates a caller's tensors from its scalars. None stands for one that is not given."""
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    scalars: Scalars = {}
    for name, value in options.items():
        is_scalar = name in SCALAR_OPTIONS
        if not is_scalar and name not in TENSOR_OPTIONS:
            raise TypeError(f"{name}: there is no such option")
        if value is not None:
            (scalars if is_scalar else tensors)[name] = value
    return tensors, scalars


def given(names: Iterable[str], values: Iterable[Any]) -> dict[str, Any]:
    return {name: value for name, value in zip(names, values, strict=True) if value is not None}


def appended_to(tensors: Tensors) -> tuple[str, ...]:
    """The tensors of a caller's cache, if the op writes rows of them."""
    if "k_new" not in tensors:
        return ()
    has_row_scales = getattr(tensors.get("k_scale"), "ndim", 0) > 1
    names = ("k", "v", "k_scale", "v_scale") if has_row_scales else ("k", "v")
    return tuple(name for name in names if name in tensors)


def written(kind: str, tensors: Tensors) -> tuple[str, ...]:
    return _WRITTEN[kind] + appended_to(tensors)


def _set_scalar(op: _abi.Op, name: str, value: Any) -> None:
    if name in _abi.WORDS:
        words = _abi.WORDS[name]
        if value not in words:
            raise InvalidError(f"{name}: is {value!r} but must be {words[0]!r} or {words[1]!r}")
        value = words.index(value)
    elif name in ("seed", "seed_offset") and isinstance(value, int):
        value %= 1 << 64
    _abi.assign(op, name, value)
    if "has_" + name in _FIELDS:
        setattr(op, "has_" + name, True)


def encode(kind: str, tensors: dict[str, _abi.Tensor], scalars: Scalars) -> _abi.Op:
    op = _abi.Op(kind=_abi.KINDS[kind])
    for name, tensor in tensors.items():
        setattr(op, name, ctypes.pointer(tensor))
    for name, value in scalars.items():
        _set_scalar(op, name, value)
    return op
