"""The counts of all the processes under `python -m attnd run`, in a file in the first one's memory.

A process appends a record for each thing that it counts, and then raises the count through a mapping. So the
counts of a worker that is killed, or that runs no exit handlers, are kept too."""

from __future__ import annotations

import collections
import contextlib
import mmap
import os
import struct

from . import _counts

# A count, then "served" and a kind of op, or "declined" and a reason. A mapping must start at a page.
_RECORD = struct.Struct(f"Q16s{mmap.PAGESIZE - 24}s")


class Tally:
    def __init__(self, path: str, target: str) -> None:
        """`path` is a link in /proc to `target`, for as long as the first process lives."""
        self.path, self.target = path, target
        self._own: dict[tuple[str, str], memoryview] = {}

    @classmethod
    def new(cls) -> Tally:
        fd = os.memfd_create(f"attnd-counts-{os.urandom(8).hex()}")
        path = f"/proc/{os.getpid()}/fd/{fd}"
        return cls(path, os.readlink(f"/proc/self/fd/{fd}"))

    def join(self) -> None:
        """Adds this process's counts from now on, and those of the children that it forks."""
        _counts.observers.append(self._count)
        os.register_at_fork(after_in_child=self._own.clear)

    def _open(self) -> int:
        if os.readlink(self.path) != self.target:
            raise FileNotFoundError(self.path)
        return os.open(self.path, os.O_RDWR | os.O_APPEND)

    def _new_count(self, group: str, name: str) -> memoryview:
        with contextlib.suppress(OSError), open(self._open(), "r+b", buffering=0) as file:
            file.write(_RECORD.pack(0, group.encode(), name.encode()))
            return memoryview(mmap.mmap(file.fileno(), _RECORD.size, offset=file.tell() - _RECORD.size)).cast(
                "Q"
            )
        # The first process has ended, or belongs to another user, so nobody would read the count.
        return memoryview(bytearray(8)).cast("Q")

    def _count(self, group: str, name: str) -> None:
        count = self._own.get((group, name)) or self._own.setdefault(
            (group, name), self._new_count(group, name)
        )
        count[0] += 1

    def totals(self) -> collections.Counter[tuple[str, str]]:
        totals: collections.Counter[tuple[str, str]] = collections.Counter()
        with contextlib.suppress(OSError), open(self._open(), "rb") as file:
            for count, group, name in _RECORD.iter_unpack(file.read()):
                totals[group.rstrip(b"\0").decode(), name.rstrip(b"\0").decode()] += count
        return totals
