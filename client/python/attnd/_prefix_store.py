"""The daemon's cache of prefixes, for a model on one device: its sequences, mapped or copied."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import logging
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import _abi, _direct, _imported, _pages, _session, _user_daemon
from ._client import Buffer, Client, free_with
from ._error import Error, InvalidError
from ._page_table import Group
from ._pages import ALIGNMENT, TOKENS, OwnPages, Pages
from ._queues import Queue
from ._system import system

# A window's pages reach this many tokens further back, so that a prompt's last page can be computed again.
WINDOW_SLACK = TOKENS


class MappingError(Error):
    """The store copies from now on."""


def wants_copies() -> bool:
    value = os.environ.get("ATTND_SHARE") or "auto"
    if value not in ("auto", "copy"):
        raise InvalidError(f"ATTND_SHARE: is {value!r} but must be auto or copy")
    return value == "copy"


class _Slab:
    """Some of the daemon's pages, at `address` in this process until this is collected."""

    def __init__(self, sequence: Sequence, slab_id: int) -> None:
        client, device = sequence.store.client, sequence.store.device
        slab = ctypes.POINTER(_abi.Slab)()
        _abi.call(client.library.attnd_slab_open, sequence.handle, slab_id, slab)
        with contextlib.ExitStack() as undo:
            undo.callback(client.library.attnd_slab_close, slab)
            self.address: int = slab.contents.data
            if not self.address:
                direct = _direct._open(device.index)
                self.address = _abi.make(_abi.direct().attnd_direct_map, direct, slab)
                undo.callback(_abi.direct().attnd_direct_unmap, direct, self.address)
            free_with(self, undo.pop_all().close, parent=client)


class _Transfer(NamedTuple):
    """Which of some pages it moves, their place on the host, and the arguments of the daemon's call."""

    part: slice
    host: Tensor
    arguments: tuple[Any, ...]


def _free_sequence(device: torch.device, handle: int) -> None:
    """The daemon may give its pages to another process at once."""
    _pages.wait_for(device)
    _abi.client().attnd_sequence_free(handle)


class Sequence:
    """The longest prefix of some tokens that the daemon has, in whole pages of a group's layers.

    count  how many pages each layer has that are complete
    pages  once it is mapped: those, and any that are reserved after them
    """

    def __init__(self, store: Store, group: Group, digest: bytes, name: str, tokens: Pages) -> None:
        self.store, self.group, self._library = store, group, store.client.library
        layout, self._window = group.layout, group.window and group.window + WINDOW_SLACK
        shape = _abi.SequenceShape(
            dtype=_abi.DTYPES[layout.dtype], layers=len(group.layers), kv_heads=layout.heads
        )
        shape.head_dim, shape.head_dim_v = layout.head_dims
        model = _abi.Model(digest=tuple(digest), name=name.encode(), window=self._window or 0)
        handle, length, queue = ctypes.c_void_p(), ctypes.c_int64(), store.queue and store.queue.handle
        tokens = np.ascontiguousarray(tokens)
        prompt = tokens.ctypes.data, len(tokens)
        _abi.call(
            self._library.attnd_sequence_match,
            store.client.handle,
            queue,
            shape,
            model,
            *prompt,
            handle,
            length,
        )
        self.handle, self.count = handle.value, length.value // TOKENS
        self.pages = np.zeros((0, len(group.layers)), np.int64)
        self._slabs: list[_Slab] = []
        free_with(self, _free_sequence, store.device, self.handle, parent=(store, self._slabs))
        self._check_layout()

    def _check_layout(self) -> None:
        theirs, ours = _abi.PageLayout(), self.group.layout
        self._library.attnd_sequence_get_layout(self.handle, theirs)
        k, v, *scales = ours.parts
        same_rows = (theirs.bytes, theirs.k_row, theirs.v_row, theirs.v_offset) == (
            ours.bytes,
            k.width,
            v.width,
            v.offset,
        )
        if not same_rows or [theirs.k_scale_offset, theirs.v_scale_offset][: len(scales)] != [
            x.offset for x in scales
        ]:
            raise Error("the daemon lays its pages out in another way than this release", "unsupported")

    def first_kept(self, count: int) -> int:
        """The first page that a sequence of that many has not left behind its window."""
        return max(0, count * TOKENS - self._window) // TOKENS if self._window else 0

    def _reserve(self, count: int, places: Pages | None = None) -> None:
        table = None if places is None else places.ctypes.data
        _abi.call(self._library.attnd_sequence_reserve, self.handle, count * TOKENS, table)

    def map(self, count: int) -> None:
        """Reserves what it lacks of `count` pages."""
        places = np.empty((count, len(self.group.layers), 2), np.int64)
        self._reserve(count, places)
        ids, indices = np.unique(places[..., 0], return_inverse=True)
        slabs = {slab_id: self.store.slab(self, slab_id) for slab_id in ids.tolist() if slab_id}
        starts = np.array([slabs[slab_id].address if slab_id else 0 for slab_id in ids.tolist()], np.int64)
        self.pages = (starts[indices.reshape(places.shape[:2])] + places[..., 1]) // ALIGNMENT
        self._slabs[:] = slabs.values()

    def seal(self, tokens: Pages) -> None:
        """Others can now find the pages. Any that the daemon had already are replaced at the next `map`."""
        tokens = np.ascontiguousarray(tokens)
        _abi.call(
            self._library.attnd_sequence_seal, self.handle, len(tokens), tokens.ctypes.data, len(tokens)
        )
        self.count = len(tokens) // TOKENS

    def release_replaced(self) -> None:
        self._reserve(self.count)

    @contextlib.contextmanager
    def _transfers(self, first: int, count: int) -> Iterator[list[_Transfer]]:
        """They take the two halves of the buffer in turn, so that the daemon and the card copy at once."""
        block_bytes = len(self.group.layers) * self.group.layout.bytes
        most = min(count, _pages.blocks_at_once(self.group.layout, len(self.group.layers)))
        with self.store.transfer_lock:
            buffer, host = self.store.staging(2 * most * block_bytes)
            transfers = []
            for done in range(0, count, most):
                size, offset = min(most, count - done), done // most % 2 * most * block_bytes
                arguments = self.handle, first + done, size, buffer.handle, offset
                transfers.append(
                    _Transfer(slice(done, done + size), host[offset:][: size * block_bytes], arguments)
                )
            try:
                yield transfers
            finally:
                _pages.wait_for(self.store.device)

    def read(self, first: int, own: OwnPages) -> None:
        with self._transfers(first, len(own.pages)) as transfers:
            for part, host, arguments in transfers:
                _abi.call(self._library.attnd_sequence_read, *arguments)
                _pages.wait_for(self.store.device)
                own.memory[part].view(-1).copy_(host, non_blocking=True)

    def write(self, pages: Pages) -> None:
        """Copies these in, after the pages that it has."""
        layout, device = self.group.layout, self.store.device
        self._reserve(self.count + len(pages))
        with self._transfers(self.count, len(pages)) as transfers:
            for ready, coming in itertools.pairwise([None, *transfers, None]):
                _pages.wait_for(device)
                if coming:
                    coming.host.copy_(_pages.read(pages[coming.part], layout, device), non_blocking=True)
                if ready:
                    _abi.call(self._library.attnd_sequence_write, *ready.arguments)


def _pin(buffer: Buffer, device: torch.device) -> None:
    """A card copies pinned memory several times as fast, and other memory just as correctly."""
    runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    with torch.cuda.device(device):
        if int(runtime.cudaHostRegister(buffer.address, buffer.size, 0)) == 0:
            # Finalizers run newest first, so this precedes the buffer's own.
            free_with(buffer, runtime.cudaHostUnregister, buffer.address)
            return
        # The error stays in the runtime until PyTorch's next launch reports it.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=device)


class Store:
    """It maps pages if the daemon keeps them on the same device, and otherwise copies them."""

    def __init__(self, client: Client, device: torch.device) -> None:
        self.client, self.device, self.transfer_lock = client, device, threading.Lock()
        self.queue = self._queue_on_device()
        self._can_map = self.queue is not None
        self._slabs: weakref.WeakValueDictionary[int, _Slab] = weakref.WeakValueDictionary()
        self._staging: Buffer | None = None

    @property
    def maps(self) -> bool:
        return self._can_map and not wants_copies()

    def _queue_on_device(self) -> Queue | None:
        if self.device.type != "cpu" and system.gpus_are_wddm():
            return None
        try:
            return Queue(
                self.client, b"cpu" if self.device.type == "cpu" else _imported.pci_address(self.device.index)
            )
        except Error as error:
            if error.status in _session.GONE:
                raise
        return None

    def slab(self, sequence: Sequence, slab_id: int) -> _Slab:
        try:
            return self._slabs.get(slab_id) or self._slabs.setdefault(slab_id, _Slab(sequence, slab_id))
        except Error as error:
            if error.status in _session.GONE:
                raise
            self._can_map = False
            logging.getLogger("attnd").info("attnd: pages are copied, since they cannot be mapped: %s", error)
            raise MappingError(str(error), error.status) from error

    def staging(self, size: int) -> tuple[Buffer, Tensor]:
        """The caller has the lock."""
        if self._staging is None or self._staging.size < size:
            self._staging = Buffer.shared(self.client, 1 << (size - 1).bit_length())
            if self.device.type != "cpu":
                _pin(self._staging, self.device)
        return self._staging, torch.from_numpy(np.asarray(self._staging))


@functools.lru_cache(16)
def _open(_pid: int, socket: str | None, daemon_device: str | None, device: torch.device) -> Store:
    def connect(path: str) -> Client:
        return Client(path, daemon_device, interactive=True)

    served = daemon_device or ("cpu" if device.type == "cpu" else "auto")
    return Store(connect(socket) if socket else _user_daemon.join(served, connect), device)


def current(device: torch.device) -> Store:
    session = _session.current()
    return _open(os.getpid(), session.socket, session.device, device)


def forget() -> None:
    """The next store has a new connection, perhaps to a new daemon."""
    _open.cache_clear()
