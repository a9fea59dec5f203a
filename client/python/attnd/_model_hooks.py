"""Watches whether a model's forward hooks change what passes through them. Others do no harm."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from . import _fork

# By thread.
_watches: dict[int, HookWatch] = {}


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _code_of(hook: Any) -> CodeType | None:
    while isinstance(hook, _WatchedHook | functools.partial):
        hook = hook.func
    function = inspect.unwrap(hook if inspect.isroutine(hook) else type(hook).__call__)
    return getattr(function, "__code__", None)


@functools.lru_cache(256)
def _has_a_write(code: CodeType) -> bool:
    """Whether it assigns to a slice, calls a method that works in place, or has a `return` with a value."""
    steps = list(dis.get_instructions(code))
    kinds = {step.opname for step in steps}
    has_axes = kinds & {"BUILD_SLICE", "BUILD_TUPLE"} or any(
        isinstance(x, tuple | slice) for x in code.co_consts
    )
    returns = [(a, b) for a, b in itertools.pairwise(steps) if b.opname == "RETURN_VALUE"]
    returns_value = any(a.opname != "LOAD_CONST" or b.is_jump_target for a, b in returns)
    return bool(
        ("STORE_SUBSCR" in kinds and has_axes)
        or any(name.endswith("_") and not name.endswith("__") for name in code.co_names)
        or (code.co_name != "<lambda>" and returns_value)
    )


class _WatchedHook:
    """It takes a hook's place while any thread watches."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.func, self.watchers = hook, 0

    def __call__(self, module: Any, *arguments: Any) -> Any:
        watch = _watches.get(threading.get_ident())
        if watch is None or watch.saw_change:
            return self.func(module, *arguments)
        leaves = tree_leaves(arguments)
        before = [(x, _version(x), x.clone()) for x in leaves if type(x) is Tensor]
        result = self.func(module, *arguments)
        watch.saw_change = (
            result is not None
            or list(map(id, leaves)) != list(map(id, tree_leaves(arguments)))
            or not all(_version(x) == version and x.equal(copy) for x, version, copy in before)
        )
        return result


class HookWatch:
    """A context in which this thread's calls of the hooks are watched."""

    def __init__(self, tables: Sequence[dict[int, Any]]) -> None:
        # transformers' own hooks collect hidden states.
        self._places = [
            (table, key)
            for table in tables
            for key, hook in list(table.items())
            if not str(getattr(hook, "__module__", None)).startswith("transformers.")
        ]
        self.hook_ids = frozenset(key for _, key in self._places)
        self.saw_change = False

    def may_write(self) -> bool:
        """A hook that waits for some place in the prompt would never be seen to, if that place is cached."""
        codes = (_code_of(table.get(key)) for table, key in self._places)
        return any(code and _has_a_write(code) for code in codes)

    def __enter__(self) -> None:
        with _fork.lock:
            for table, key in self._places:
                if key in table:
                    if not isinstance(table[key], _WatchedHook):
                        table[key] = _WatchedHook(table[key])
                    table[key].watchers += 1
        _watches[threading.get_ident()] = self

    def __exit__(self, *_: object) -> None:
        _watches.pop(threading.get_ident(), None)
        with _fork.lock:
            for table, key in self._places:
                if watched := table.get(key):
                    watched.watchers -= 1
                    if not watched.watchers:
                        table[key] = watched.func
