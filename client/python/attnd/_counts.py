"""How many calls attnd has served, and how many it has left to PyTorch."""

from __future__ import annotations

import collections
from collections.abc import Callable

from . import _abi

_served = dict.fromkeys(_abi.KINDS, 0)
_declined: collections.Counter[str] = collections.Counter()

# Each is called with "served" and the op's kind, or "declined" and the reason.
observers: list[Callable[[str, str], None]] = []


def calls_served() -> dict[str, int]:
    """How many ops attnd has run for this process, by kind: "forward", "backward" and so on."""
    return dict(_served)


def calls_declined() -> dict[str, int]:
    """How many calls `routed` has left to PyTorch, by reason."""
    return dict(_declined)


def count_served(kind: str) -> None:
    _served[kind] += 1
    for observer in observers:
        observer("served", kind)


def count_declined(reason: str) -> int:
    """Returns the new count for that reason."""
    _declined[reason] += 1
    for observer in observers:
        observer("declined", reason)
    return _declined[reason]
