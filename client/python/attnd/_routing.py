"""Routes PyTorch's attention to attnd, in the way that its release allows."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch

from . import _fork
from ._import_hook import after_import
from ._releases import HAS_CUSTOM_OPS

if HAS_CUSTOM_OPS:
    from ._route_kernel import install
else:
    from ._route_function import install


# PyTorch's modules that take seconds to import, and for each the one of ours that routes it.
_MODULES = {"torch.nn.attention.varlen": "_route_varlen"}
if torch.__version__ >= "2.6":
    _MODULES["torch.nn.attention.flex_attention"] = "_route_flex"


class _Route:
    users = 0
    undo = contextlib.ExitStack()


def _route_module(name: str) -> None:
    with _fork.lock:
        if _Route.users:
            _fork.load(_MODULES[name]).install(_Route.undo)


def start_routing() -> None:
    with _fork.lock:
        if _Route.users == 0:
            install(_Route.undo)
        _Route.users += 1
        for name in _MODULES if _Route.users == 1 else ():
            after_import(name, functools.partial(_route_module, name))


@contextlib.contextmanager
def routed() -> Iterator[None]:
    """While this is open, PyTorch's attention goes to attnd, in every thread: scaled_dot_product_attention,
    varlen_attn, and flex_attention with a block mask and no score_mod.

    What attnd cannot take, such as float64, stays with PyTorch, with one warning for each reason.
    """
    start_routing()
    try:
        yield
    finally:
        with _fork.lock:
            _Route.users -= 1
            if _Route.users == 0:
                _Route.undo.close()


if register := getattr(getattr(torch.nn, "attention", None), "register_flash_attention_impl", None):
    register("attnd", register_fn=lambda: _fork.load("_route_flash").Activation())
