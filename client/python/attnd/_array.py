"""One interface to NumPy arrays and PyTorch tensors. PyTorch is never imported from here."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _abi
from ._error import InvalidError


class View(NamedTuple):
    """Where an array's elements are. Strides are in elements."""

    dtype: int
    item_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int

    def describe(self, **place: int) -> _abi.Tensor:
        return _abi.Tensor(
            dtype=self.dtype, rank=len(self.shape), shape=self.shape, strides=self.strides, **place
        )

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "typestr": f"u{self.item_bytes}".rjust(3, "="),
            "shape": self.shape,
            "strides": tuple(stride * self.item_bytes for stride in self.strides),
            "data": (self.address, False),
        }


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_compiling() -> bool:
    """For a caller that has a tensor, and cannot import one of attnd's modules while it is being compiled."""
    torch = sys.modules["torch"]
    return hasattr(torch.library, "register_autograd") and bool(torch.compiler.is_compiling())


def is_flex_mask(value: object) -> bool:
    """Compares the type's name, since importing FlexAttention takes seconds."""
    return type(value).__name__ == "BlockMask"


def expect_array(name: str, value: object) -> None:
    if not isinstance(value, np.ndarray) and not is_tensor(value):
        raise TypeError(f"{name}: is a {type(value).__name__} but must be a NumPy array or a PyTorch tensor")


@functools.cache
def dtype_code(name: str, dtype: Any) -> int:
    """`dtype` is NumPy's, PyTorch's, or the name of either."""
    word = str(np.dtype(dtype) if isinstance(dtype, type) else dtype).removeprefix("torch.")
    if word not in _abi.DTYPES:
        raise InvalidError(f"{name}: is {word}, but attnd takes {', '.join(_abi.DTYPES)}; convert it")
    return _abi.DTYPES[word]


def view(name: str, array: Any) -> View:
    expect_array(name, array)
    dtype = dtype_code(name, array.dtype)
    size = array.itemsize if isinstance(array, np.ndarray) else array.element_size()
    if array.ndim > _abi.MAX_RANK:
        raise InvalidError(f"{name}: has {array.ndim} axes, and the most is {_abi.MAX_RANK}")
    if not isinstance(array, np.ndarray):
        if array.is_neg():
            raise InvalidError(f"{name}: is a negated view of its memory; pass {name}.resolve_neg()")
        return View(dtype, size, tuple(array.shape), array.stride(), array.data_ptr())
    if any(stride % size for stride in array.strides):
        raise InvalidError(f"{name}: its strides are not whole elements; pass a copy")
    strides = tuple(stride // size for stride in array.strides)
    return View(dtype, size, array.shape, strides, array.__array_interface__["data"][0])


def expect_together(tensors: dict[str, Any]) -> None:
    """The tensors must be on one device, whose memory attnd can reach."""
    places = {}
    for name, tensor in tensors.items():
        expect_array(name, tensor)
        places[name] = "cpu" if isinstance(tensor, np.ndarray) else str(tensor.device)
    first, first_place = next(iter(places.items()))
    for name, place in places.items():
        if place != first_place:
            raise InvalidError(f"{name}: is on {place} but {first} is on {first_place}")
    if not first_place.startswith(("cpu", "cuda")):
        raise InvalidError(f"{first}: is on {first_place}, but attnd takes tensors on cpu and cuda")


def note_write(array: Any) -> None:
    """Raises a tensor's version, so that autograd notices if it had saved the old values."""
    if not is_tensor(array) or array.is_inference():
        return
    if increment := getattr(sys.modules["torch"].autograd.graph, "increment_version", None):
        increment(array)
    else:  # PyTorch 2.0
        array.detach().as_strided((0,), (1,)).zero_()


def new(model: Any, shape: Sequence[int], dtype: str | None = None, *, zeroed: bool = False) -> Any:
    """An array of `model`'s library and device, and by default of its dtype."""
    if isinstance(model, np.ndarray):
        return (np.zeros if zeroed else np.empty)(shape, dtype or model.dtype)
    make = model.new_zeros if zeroed else model.new_empty
    return make(shape, dtype=dtype and getattr(sys.modules["torch"], dtype))


def new_like(model: Any, *, zeroed: bool = False) -> Any:
    """A tensor keeps the order of `model`'s axes in memory, as PyTorch's own attention does."""
    if isinstance(model, np.ndarray) or model.stride()[-1:] != (1,):
        return new(model, model.shape, zeroed=zeroed)
    torch = sys.modules["torch"]
    return torch.zeros_like(model) if zeroed else torch.empty_like(model)
