"""Direct mode: GPU tensors are computed on the caller's current stream, with no daemon and no wait.

A model repeats a few shapes, so an op is encoded and planned once, and later calls only fill in addresses."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import torch

from . import _abi, _array, _op
from ._error import Error, InvalidError
from ._op import Scalars, Tensors

# A plan holds for every address with the same remainder by this.
ALIGNMENT = 256
_MOST_PLANS = 1024


class Described:
    """Tensors of an op that are no PyTorch tensors, and are the same at every launch."""

    def __init__(self, tensors: dict[str, _abi.Tensor]) -> None:
        self.tensors = tensors


def _wants_portable_kernels() -> bool:
    value = os.environ.get("ATTND_KERNELS") or "auto"
    if value not in ("auto", "portable"):
        raise InvalidError(f"ATTND_KERNELS: is {value!r} but must be auto or portable")
    return value == "portable"


def is_zluda(index: int) -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_name(index).endswith("[ZLUDA]")


# A card that has failed its self-test is not tried again. One that was out of memory is.
_failures: dict[int, tuple[str, str]] = {}


@functools.cache
def _open(index: int) -> int:
    if index in _failures:
        raise Error(*_failures[index])
    device = f"{'hip' if torch.version.hip else 'zluda' if is_zluda(index) else 'cuda'}:{index}"
    options = _abi.DirectOptions(portable=_wants_portable_kernels(), device=device.encode())
    try:
        return _abi.make(_abi.direct().attnd_direct_open, options)
    except Error as error:
        if error.status not in ("invalid", "no_memory"):
            _failures[index] = str(error), error.status
        raise


def why_unusable(index: int) -> str | None:
    """Opens the card if need be. A wrong setting is the caller's to hear of, and is raised."""
    try:
        _open(index)
    except InvalidError:
        raise
    except Error as error:
        return str(error)
    return None


class Plan:
    """An op that can be launched again on other tensors with the same shapes, strides and alignment."""

    def __init__(self, kind: str, tensors: Tensors, scalars: Scalars, fixed: Described | None = None) -> None:
        _array.expect_together(tensors)
        views = {name: _array.view(name, tensor) for name, tensor in tensors.items()}
        described = {name: view.describe(data=view.address) for name, view in views.items()}
        self.scalars, self.shapes = dict(scalars), [view.shape for view in views.values()]
        self._tensors = tuple(described.values())
        described |= fixed.tensors if fixed else {}
        # A scalar that is given as a tensor is hashed by identity, and its value may change.
        self.is_reusable = not any(isinstance(value, torch.Tensor) for value in scalars.values())
        self._op, self._failure = _op.encode(kind, described, scalars), _abi.Failure()
        self._op_address, self._failure_address = ctypes.addressof(self._op), ctypes.addressof(self._failure)
        self._index = next(iter(tensors.values())).get_device()
        self._direct, self._launch = _open(self._index), _abi.direct().attnd_direct_launch
        self._size_workspace()

    def _size_workspace(self) -> None:
        size = ctypes.c_uint64()
        if _abi.direct().attnd_direct_plan(self._direct, self._op, size, self._failure):
            raise self._failure.exception()
        self._workspace_bytes = size.value

    def resize(self, tensors: Tensors) -> bool:
        """Describes these in place of the op's first tensors, unless a rank differs."""
        for index, x in enumerate(tensors.values()):
            described, shape = self._tensors[index], x.shape
            rank = len(shape)
            if rank != described.rank:
                return False
            described.shape[:rank] = self.shapes[index] = shape
            described.strides[:rank], described.data = x.stride(), x.data_ptr()
        self._size_workspace()
        return True

    def launch(self, addresses: Sequence[int]) -> None:
        """The workspace comes from PyTorch's allocator, without the cost of a tensor. The allocator works on
        the current GPU, and reuses the memory only for later work on the same stream."""
        cuda: Any = torch._C
        size = self._workspace_bytes
        if size and cuda._cuda_getDevice() != self._index:
            with torch.cuda.device(self._index):
                return self.launch(addresses)
        for described, address in zip(self._tensors, addresses):  # noqa: B905
            described.data = address
        stream = cuda._cuda_getCurrentRawStream(self._index)
        workspace = size and cuda._cuda_cudaCachingAllocator_raw_alloc(size, stream)
        try:
            if self._launch(self._direct, self._op_address, stream, workspace, size, self._failure_address):
                raise self._failure.exception()
        finally:
            if size:
                cuda._cuda_cudaCachingAllocator_raw_delete(workspace)


class _Thread(threading.local):
    """A launch writes to its plan, so threads share none."""

    def __init__(self) -> None:
        self.plans: dict[tuple[Any, ...], Plan] = {}
        self.latest_sizes: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def remember(self, key: tuple[Any, ...], plan: Plan) -> Plan:
        if len(self.plans) >= _MOST_PLANS:
            self.plans.clear()
            self.latest_sizes.clear()
        if plan.is_reusable:
            self.plans[key] = plan
        return plan


thread = _Thread()


def launch(kind: str, tensors: Tensors, scalars: Scalars, fixed: Described | None = None) -> Plan:
    facts, addresses = [kind, fixed, *scalars.items()], []
    try:
        for name, x in tensors.items():
            address = x.data_ptr()
            addresses.append(address)
            facts += name, x.dtype, x.shape, x.stride(), x.is_neg(), x.get_device(), address % ALIGNMENT
    except AttributeError:
        _array.expect_together(tensors)
        raise
    key = tuple(facts)
    plan = thread.plans.get(key) or thread.remember(key, Plan(kind, tensors, scalars, fixed))
    plan.launch(addresses)
    return plan


def checksum(ranges: torch.Tensor, sums: torch.Tensor) -> None:
    """`ranges` is int64 [N, 2], of addresses and sizes in bytes, and `sums` is int64 [N]."""
    index = ranges.get_device()
    arguments = ranges.data_ptr(), len(sums), sums.data_ptr(), torch._C._cuda_getCurrentRawStream(index)
    _abi.call(_abi.direct().attnd_direct_checksum, _open(index), *arguments)
