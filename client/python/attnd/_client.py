"""libattnd's client and buffers, each freed with its last reference. Any thread may use them."""

from __future__ import annotations

import ctypes
import itertools
import math
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from . import _abi, _signals

# The longest delay before a signal's handler runs.
_WAIT_MS = 50
# A cancelled op ends with its slice. A daemon that takes this long is not answering.
_CANCEL_SECONDS = 2


def free_with(owner: object, free: Callable[..., None], *arguments: Any, parent: object = None) -> Any:
    """Frees a handle when `owner` is collected or the result is called, and keeps `parent` until then."""
    finalizer = weakref.finalize(owner, lambda _parent: _signals.call(free, *arguments), parent)
    # Other threads may still be running at exit, and the daemon frees what a closed connection held.
    finalizer.atexit = False
    return finalizer


class Client:
    def __init__(self, socket: str, device: str | None, interactive: bool) -> None:
        self.library = _abi.client()
        self.socket, self.priority, self.pid = socket, int(interactive), os.getpid()
        options = _abi.ClientOptions(
            priority=self.priority,
            device=device.encode() if device else None,
            socket=os.fsencode(socket),
            keep_waiting=_signals.KEEP_WAITING,
            name=os.fsencode(os.path.basename(sys.argv[0]) if sys.argv else "") or None,
        )
        self._abandoned_memory: list[object] = []
        self.handle = _abi.make(self.library.attnd_connect, options)
        free_with(self, self.library.attnd_disconnect, self.handle)

    def device(self) -> str:
        device = _abi.Device()
        _abi.call(self.library.attnd_queue_device, self.handle, None, device)
        return str(device.name.decode())

    def run(self, op: _abi.Op, memory: object = None) -> None:
        """Runs an op whose tensors lie in buffers. An exception from a signal's handler cancels it.

        `memory` is never freed if the daemon does not confirm that, since the op may still write to it."""
        request, failure, statuses = ctypes.c_void_p(), _abi.Failure(), [_abi.PENDING]
        try:
            _abi.call(self.library.attnd_submit, self.handle, op, request)
            self._wait(request, statuses, failure, math.inf)
        finally:
            if request and statuses[-1] == _abi.PENDING:
                self._cancel(request, statuses, memory)
        if statuses[-1] != _abi.OK:
            raise failure.exception()

    def _cancel(self, request: ctypes.c_void_p, statuses: list[int], memory: object) -> None:
        try:
            _signals.call(self.library.attnd_cancel, request)
            self._wait(request, statuses, _abi.Failure(), time.monotonic() + _CANCEL_SECONDS)
        finally:
            if statuses[-1] == _abi.PENDING:
                self._abandoned_memory.append(memory)
                self.library.attnd_abandon(request)

    def _wait(
        self, request: ctypes.c_void_p, statuses: list[int], failure: _abi.Failure, until: float
    ) -> None:
        # The status says whether the request has been freed. KeyboardInterrupt can come between a call and
        # an assignment of its result, but not inside extend().
        while statuses[-1] == _abi.PENDING and time.monotonic() < until:
            statuses.extend(itertools.starmap(self.library.attnd_wait, [(request, _WAIT_MS, None, failure)]))


class Buffer:
    """Memory that the daemon can reach, and that this process sees at `address`."""

    def __init__(self, client: Client, handle: int, address: int, size: int) -> None:
        self.handle, self.address, self.size = handle, address, size
        free_with(self, client.library.attnd_buffer_free, handle, parent=client)

    @classmethod
    def shared(cls, client: Client, size: int) -> Buffer:
        handle = _abi.make(client.library.attnd_buffer_new, client.handle, size)
        return cls(client, handle, client.library.attnd_buffer_data(handle), size)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "typestr": "|u1", "shape": (self.size,), "data": (self.address, False)}
