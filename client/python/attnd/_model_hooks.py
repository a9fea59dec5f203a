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
from ._model_state import closure, is_own_function

# By thread.
_watches: dict[int, HookWatch] = {}


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


@functools.lru_cache(256)
def _has_a_write(code: CodeType) -> bool:
    """Whether it assigns to a slice, or calls a method that works in place."""
    kinds = {step.opname for step in dis.get_instructions(code)}
    has_axes = kinds & {"BUILD_SLICE", "BUILD_TUPLE"} or any(
        isinstance(x, tuple | slice) for x in code.co_consts
    )
    return bool(
        ("STORE_SUBSCR" in kinds and has_axes)
        or any(name.endswith("_") and not name.endswith("__") for name in code.co_names)
        or any(isinstance(x, CodeType) and _has_a_write(x) for x in code.co_consts)
    )


@functools.lru_cache(256)
def _returns_a_value(code: CodeType) -> bool:
    returns = [
        (a, b) for a, b in itertools.pairwise(dis.get_instructions(code)) if b.opname == "RETURN_VALUE"
    ]
    return code.co_name != "<lambda>" and any(
        a.opname != "LOAD_CONST" or b.is_jump_target for a, b in returns
    )


def _may_write(hook: Any) -> bool:
    """By its own code, and that of the program's functions and methods that it names."""
    while isinstance(hook, _WatchedHook | functools.partial):
        hook = hook.func
    first = inspect.unwrap(hook if inspect.isroutine(hook) else type(hook).__call__)
    if not hasattr(first, "__code__"):
        return False
    kind, functions = type(getattr(hook, "__self__", hook)), [first]
    for function in functions:
        names = function.__code__.co_names
        named = [
            *map(function.__globals__.get, names),
            *(getattr(kind, x, None) for x in names),
            *closure(function),
        ]
        functions += {x for x in named if is_own_function(x) and x not in functions}
    return _returns_a_value(first.__code__) or any(_has_a_write(x.__code__) for x in functions)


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
        return any(_may_write(table[key]) for table, key in self._places if key in table)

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
