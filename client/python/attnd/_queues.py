"""Queues for a process's threads. A queue runs one op at a time, so ops that are to overlap need one each."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from . import _abi
from ._client import Client, free_with
from ._error import Error


class Queue:
    def __init__(self, client: Client, device: bytes) -> None:
        self.handle = _abi.make(client.library.attnd_queue_new, client.handle, device, client.priority)
        free_with(self, client.library.attnd_queue_free, self.handle, parent=client)


class QueuePool:
    """As many queues on one device as there have been ops at once."""

    def __init__(self, client: Client, device: bytes, first: Queue | None) -> None:
        """None stands for the connection's first queue, which is kept free for new sequences."""
        self._client, self._device, self._first = client, device, first
        self._idle: list[Queue | None] = [first] if first else []

    def _take(self) -> tuple[Queue | None, bool]:
        """A queue, and whether the caller has it alone. At the quota, ops share one."""
        with contextlib.suppress(IndexError):
            return self._idle.pop(), True
        try:
            return Queue(self._client, self._device), True
        except Error as error:
            if error.status != "quota":
                raise
        return self._first, False

    @contextlib.contextmanager
    def borrow(self) -> Iterator[int | None]:
        queue, is_own = self._take()
        try:
            yield queue.handle if queue else None
        finally:
            if is_own:
                self._idle.append(queue)
