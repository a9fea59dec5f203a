"""Sets up a process for `python -m attnd run`, and the environment that sets up its children."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import _comfyui_run
from ._import_hook import Context, after_import
from ._tally import Tally

_VARIABLE = "ATTND_RUN"
_STAND_INS, _STARTUP = (str(Path(__file__).with_name(name)) for name in ("_stand_ins", "_startup"))

# The libraries whose attention attnd answers for.
LIBRARIES = ("flash_attn", "sageattention", "xformers")


def _route() -> None:
    """For the rest of the process, since the program's threads may outlive its main module."""
    from ._routing import start_routing

    start_routing()


def _share() -> None:
    importlib.import_module("attnd.transformers")
    importlib.import_module("attnd._sharing").share_every_model()


@contextlib.contextmanager
def _without_flash_attn() -> Iterator[None]:
    """xformers would look for the compiled module of any flash_attn that it finds."""
    if _STAND_INS not in sys.path:
        yield
        return
    modules: dict[str, Any] = sys.modules
    imported, modules["flash_attn"] = modules.get("flash_attn"), None
    try:
        yield
    finally:
        del modules["flash_attn"]
        modules.update({"flash_attn": imported} if imported else {})


def _answer(library: str, module: str, context: Context = contextlib.nullcontext) -> None:
    """A library that is installed keeps all but the attention in `module`. Otherwise it has a stand-in."""

    def take_over() -> None:
        if not (sys.modules[module].__file__ or _STAND_INS).startswith(_STAND_INS):
            importlib.import_module(f"attnd._{library}").take_over(sys.modules[module])

    after_import(module, take_over, context)
    spec = importlib.util.find_spec(library)
    if not (spec and spec.origin):
        sys.path.append(os.path.join(_STAND_INS, f"for-{library}"))


def _set_up(tally: Tally, libraries: list[str], shares: bool, place_in_path: int) -> None:
    tally.join()
    sys.path[:] = [folder for folder in sys.path if not folder.startswith(_STAND_INS)]
    if "flash_attn" in libraries:
        sys.path.insert(place_in_path, _STAND_INS)
    if "sageattention" in libraries:
        _answer("sageattention", "sageattention")
    if "xformers" in libraries:
        _answer("xformers", "xformers.ops", _without_flash_attn)
    # Programs set the environment variables of PyTorch before they import it.
    after_import("torch", _route)
    for name in _comfyui_run.CHANGES:
        after_import(name, functools.partial(_comfyui_run.change, name))
    if shares:
        after_import("transformers.modeling_utils", _share)


def start(libraries: list[str], shares: bool) -> Tally:
    """In the first process, whose path starts with the program's folder."""
    tally = Tally.new()
    _set_up(tally, libraries, shares, 1)
    os.environ[_VARIABLE] = json.dumps([tally.path, tally.target, libraries, shares])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (_STARTUP, os.environ.get("PYTHONPATH"))))
    return tally


def join_parent() -> None:
    """In a new interpreter, before the program's folder is put on its path."""
    if _VARIABLE in os.environ:
        path, target, libraries, shares = json.loads(os.environ[_VARIABLE])
        _set_up(Tally(path, target), libraries, shares, 0)
