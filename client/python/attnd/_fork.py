"""A lock that fork() waits for, around changes that a child must not inherit half done."""

from __future__ import annotations

import functools
import importlib
import threading
from typing import Any

from ._system import system

lock = threading.RLock()
system.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@functools.cache
def load(name: str) -> Any:
    """Imports one of the package's modules. A child would wait for ever for another thread's import of it."""
    with lock:
        return importlib.import_module(f"{__package__}.{name}")
