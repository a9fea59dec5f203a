"""The counts of all the processes under `python -m attnd run`, in a file that ends with the first.

A process appends a record for each thing that it counts, and then raises the count through a mapping. So the
counts of a worker that is killed, or that runs no exit handlers, are kept too."""

from __future__ import annotations

import collections
import contextlib
import mmap
import struct

from . import _counts
from ._system import system

# A count, then "served" and a kind of op, or "declined" and a reason. Each can be mapped alone.
_RECORD = struct.Struct(f"Q16s{mmap.ALLOCATIONGRANULARITY - 24}s")


class Tally:
    def __init__(self, path: str, target: str) -> None:
        self.path, self.target = path, target
        self._own: dict[tuple[str, str], memoryview] = {}

    @classmethod
    def new(cls) -> Tally:
        return cls(*system.new_shared_file())

    def join(self) -> None:
        """Adds this process's counts from now on, and those of the children that it forks."""
        _counts.observers.append(self._count)
        system.register_at_fork(after_in_child=self._own.clear)

    def _new_count(self, group: str, name: str) -> memoryview:
        with contextlib.suppress(OSError), system.open_shared_file(self.path, self.target) as file:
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
        with contextlib.suppress(OSError), system.open_shared_file(self.path, self.target) as file:
            for count, group, name in _RECORD.iter_unpack(file.read()):
                totals[group.rstrip(b"\0").decode(), name.rstrip(b"\0").decode()] += count
        return totals
