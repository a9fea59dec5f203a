"""The daemon's sequences, and which queue each is on.

The sequences of one op must be on one queue, and other sequences on it would wait behind the op. So before
an op, sequences move to a queue of their own unless they have one."""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from . import _abi
from ._client import free_with
from ._error import Error, InvalidError
from ._queues import Queue
from ._session import Connection


class _Place:
    """A queue and the sequences that are on it. None stands for the connection's first queue."""

    def __init__(self, queue: Queue | None) -> None:
        self.queue = queue
        self.sequences: weakref.WeakSet[Handle] = weakref.WeakSet()


class Handle:
    """A sequence, freed with its last reference, so that closing a cache cannot free it during a call."""

    def __init__(self, connection: Connection, value: int, place: _Place | None = None) -> None:
        self.connection, self.library = connection, connection.client.library
        self.lock = threading.RLock()
        self._take(value, place or _Place(None))

    def _take(self, value: int, place: _Place) -> None:
        self.value, self.place, self._is_published = value, place, False
        self._free = free_with(
            self, self.library.attnd_sequence_free, value, parent=(self.connection.client, place.queue)
        )
        place.sequences.add(self)

    def fork(self) -> Handle:
        with using([self]):
            return Handle(
                self.connection, _abi.make(self.library.attnd_sequence_fork, self.value), self.place
            )

    def publish(self, name: bytes) -> None:
        with using([self]):
            _abi.call(self.library.attnd_sequence_publish, self.value, name)
            self._is_published = True

    def call(self, function: Any, *arguments: Any) -> None:
        with using([self]):
            _abi.call(function, self.value, *arguments)

    def move(self, place: _Place) -> None:
        """Opening a published sequence forks it onto another queue, and copies no pages."""
        assert place.queue
        client, name = self.connection.client, f"moving-{secrets.token_hex(16)}".encode()
        # A name lasts as long as the handle that published it.
        source = self.fork() if self._is_published else self
        _abi.call(self.library.attnd_sequence_publish, source.value, name)
        value = _abi.make(self.library.attnd_sequence_open, client.handle, place.queue.handle, name)
        free, was_published = self._free, self._is_published
        self.place.sequences.discard(self)
        self._take(value, place)
        if not was_published:
            free()


@contextlib.contextmanager
def using(handles: Sequence[Handle]) -> Iterator[None]:
    """Keeps other threads from moving the sequences."""
    if any(handle.connection.client.pid != os.getpid() for handle in handles):
        raise InvalidError("the cache was made before fork(); publish it there and open it here")
    with contextlib.ExitStack() as locks:
        for handle in sorted(handles, key=id):
            locks.enter_context(handle.lock)
        try:
            yield
        except Error as error:
            if error.status == "no_daemon" and handles[0].connection.private:
                raise Error("the cache was lost with the private daemon that held it", "lost") from None
            raise


def gather(handles: Sequence[Handle]) -> None:
    """Puts the sequences of an op on one queue. The caller is `using` them."""
    connection, place, unique = handles[0].connection, handles[0].place, set(handles)
    if any(handle.connection is not connection for handle in unique):
        raise InvalidError("caches: were made on different connections, with attnd.connect() between them")
    are_together = all(handle.place.queue is place.queue for handle in unique)
    are_alone = place.queue is not None and len(place.sequences) == len(unique)
    if are_together and (are_alone or threading.active_count() == 1):
        return
    try:
        place = _Place(Queue(connection.client, connection.client.device().encode()))
        for handle in unique:
            handle.move(place)
    except Error as error:
        # At the quota, sequences that are together can stay where they are.
        if error.status != "quota" or len({handle.place.queue for handle in unique}) > 1:
            raise
