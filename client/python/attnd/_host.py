"""Passes host arrays to the daemon: in place if they lie in shared memory, and otherwise by a copy."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import threading
import weakref
from collections.abc import Iterator

import numpy as np

from . import _abi, _array, _op
from ._array import View
from ._client import Buffer, Client
from ._error import InvalidError

_ALIGNMENT = 256
_SPARE_LEAST_BYTES = 1 << 20
# A staging buffer up to this size is kept for the next call, which saves mapping its pages again.
_SPARE_MOST_BYTES = 256 << 20


def _compact(view: View) -> tuple[View, int]:
    """The view without gaps between its elements, and its size in bytes. A broadcast axis stays broadcast."""
    strides, elements = list(view.strides), 1
    for axis in sorted(range(len(strides)), key=lambda axis: abs(strides[axis])):
        if strides[axis] != 0 and view.shape[axis] != 1:
            strides[axis] = elements
            elements *= view.shape[axis]
    return view._replace(strides=tuple(strides)), elements * view.item_bytes


def _elements(view: View) -> np.ndarray:
    """Each of a view's elements once, as unsigned integers."""
    shape = tuple(length if stride else 1 for length, stride in zip(view.shape, view.strides, strict=True))
    return np.asarray(view._replace(shape=shape))


def _copy(to: View, source: View, size: int) -> None:
    if to.strides == source.strides:
        ctypes.memmove(to.address, source.address, size)
    else:
        np.copyto(_elements(to), _elements(source))


def _appended_rows(views: dict[str, View], row_axis: int) -> tuple[np.ndarray | slice, ...]:
    """An index into k, v and their scales, of the rows that an append has written."""
    lengths = np.asarray(views["k_lengths"]).astype(np.int64)
    if "cu_seqlens_q" in views:
        counts = np.diff(np.asarray(views["cu_seqlens_q"])).astype(np.int64)
    else:
        counts = np.full(len(lengths), views["k_new"].shape[row_axis])
    places = np.repeat(np.arange(len(counts)), counts)
    rows = np.arange(len(places)) + (lengths + counts - counts.cumsum())[places]
    if "block_table" in views:
        entries, rows = np.divmod(rows, views["k"].shape[row_axis])
        places = np.asarray(views["block_table"])[places, entries]
    return (places, rows) if row_axis == 1 else (places, slice(None), rows)


class HostMemory:
    """One client's shared memory: the caller's arrays, and staging buffers for the rest."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._spares: list[Buffer] = []
        # Sorted by address, and replaced whole, so that readers need no lock.
        self._shared: list[tuple[int, weakref.ref[Buffer]]] = []
        self._lock = threading.Lock()

    def allocate(self, size: int) -> Buffer:
        buffer = Buffer.shared(self._client, size)
        with self._lock:
            live = [entry for entry in self._shared if entry[1]() is not None]
            bisect.insort(live, (buffer.address, weakref.ref(buffer)), key=lambda entry: entry[0])
            self._shared = live
        return buffer

    def _find(self, address: int) -> Buffer | None:
        shared = self._shared
        after = bisect.bisect(shared, address, key=lambda entry: entry[0])
        buffer = shared[after - 1][1]() if after else None
        return buffer if buffer and address < buffer.address + buffer.size else None

    def _staging_buffer(self, size: int) -> Buffer:
        with contextlib.suppress(IndexError):
            spare = self._spares.pop()
            if spare.size >= size:
                return spare
        if size <= _SPARE_MOST_BYTES:
            size = max(1 << (size - 1).bit_length(), _SPARE_LEAST_BYTES)
        return Buffer.shared(self._client, size)

    @contextlib.contextmanager
    def describe(
        self, kind: str, tensors: _op.Tensors, scalars: _op.Scalars
    ) -> Iterator[dict[str, _abi.Tensor]]:
        """Describes the tensors in buffers, and afterwards copies back what the op wrote."""
        written, cache = _op.written(kind, tensors), _op.appended_to(tensors)
        described, plain, views = {}, {}, {}
        for name, tensor in tensors.items():
            view = views[name] = _array.view(name, tensor)
            if name in written and isinstance(tensor, np.ndarray) and not tensor.flags.writeable:
                raise InvalidError(f"{name}: is written, but the array is read-only")
            if 0 in view.shape:
                described[name] = view.describe()
            elif buffer := self._find(view.address):
                described[name] = view.describe(buffer=buffer.handle, offset=view.address - buffer.address)
            else:
                plain[name] = view
        if not plain:
            yield described
            return

        # The daemon cannot tell this from the copies.
        if {"k", "v", "v_scale"} <= set(cache) and views["k"].address == views["v"].address:
            raise InvalidError("v_scale: v is a view of k and shares k_scale, so leave it out")
        staging, copies = self._stage(plain)
        for name, (copy, size) in copies.items():
            described[name] = copy.describe(buffer=staging.handle, offset=copy.address - staging.address)
            # A cache is read too, and a packed output has rows that the op does not write.
            if name not in written or name in cache or "cu_seqlens_q" in tensors:
                _copy(copy, plain[name], size)
        yield described
        for name in copies.keys() & written:
            if name not in cache:
                _copy(plain[name], *copies[name])
            elif 0 not in views["k_new"].shape:
                # Another thread or process may have appended to other rows meanwhile.
                rows = _appended_rows(views, 2 if scalars.get("layout") == "bhsd" else 1)
                np.asarray(plain[name])[rows] = np.asarray(copies[name][0])[rows]
        if staging.size <= _SPARE_MOST_BYTES:
            self._spares.append(staging)

    def _stage(self, plain: dict[str, View]) -> tuple[Buffer, dict[str, tuple[View, int]]]:
        """Places a copy of each view in one staging buffer."""
        compact = {name: _compact(view) for name, view in plain.items()}
        staging = self._staging_buffer(sum(size + _ALIGNMENT for _, size in compact.values()))
        address, copies = staging.address, {}
        for name, (view, size) in compact.items():
            copies[name] = view._replace(address=address), size
            address += size + -size % _ALIGNMENT
        return staging, copies
