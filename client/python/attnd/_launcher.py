"""Sets up a process for `python -m attnd run`, and the environment that sets up its children."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ._tally import Tally

_VARIABLE = "ATTND_RUN"
_STAND_INS, _STARTUP = (str(Path(__file__).with_name(name)) for name in ("_stand_ins", "_startup"))


def _route() -> None:
    """For the rest of the process, since the program's threads may outlive its main module."""
    from ._routing import start_routing

    start_routing()


def _share() -> None:
    importlib.import_module("attnd.transformers")
    importlib.import_module("attnd._sharing").share_every_model()


class _AfterImport(importlib.abc.MetaPathFinder):
    """Waits for the program to import a module, since programs set its environment variables before that."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self._action, self._is_searching = name, action, False

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name != self.name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self._action()

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def _after_import(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    elif not any(isinstance(finder, _AfterImport) and finder.name == name for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterImport(name, action))


def _set_up(tally: Tally, with_flash_attn: bool, shares: bool, place_in_path: int) -> None:
    tally.join()
    if _STAND_INS in sys.path:
        sys.path.remove(_STAND_INS)
    if with_flash_attn:
        sys.path.insert(place_in_path, _STAND_INS)
    _after_import("torch", _route)
    if shares:
        _after_import("transformers.modeling_utils", _share)


def start(with_flash_attn: bool, shares: bool) -> Tally:
    """In the first process, whose path starts with the program's folder."""
    tally = Tally.new()
    _set_up(tally, with_flash_attn, shares, 1)
    os.environ[_VARIABLE] = json.dumps([tally.path, tally.target, with_flash_attn, shares])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (_STARTUP, os.environ.get("PYTHONPATH"))))
    return tally


def join_parent() -> None:
    """In a new interpreter, before the program's folder is put on its path."""
    if _VARIABLE in os.environ:
        path, target, with_flash_attn, shares = json.loads(os.environ[_VARIABLE])
        _set_up(Tally(path, target), with_flash_attn, shares, 0)
