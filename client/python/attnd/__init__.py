"""Fused attention for NumPy and PyTorch, computed by the attnd daemon or on the caller's own GPU stream.

`attnd.torch`, `attnd.flash_attn`, `attnd.transformers` and `attnd.distributed` need PyTorch, and are imported
when they are first named.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from . import _abi, _fork
from ._error import Error, InvalidError

if TYPE_CHECKING:
    from ._cache import KVCache, cached_attention
    from ._counts import calls_served
    from ._functions import attention, attention_backward, dropout_mask, empty, merge
    from ._options import Options
    from ._session import Daemon, connect

__all__ = [
    "Daemon",
    "Error",
    "InvalidError",
    "KVCache",
    "Options",
    "attention",
    "attention_backward",
    "cached_attention",
    "calls_served",
    "connect",
    "dropout_mask",
    "empty",
    "merge",
]
__version__: str = _abi.client().attnd_version().decode()

# These import NumPy. `python -m attnd run` must not, before its program has set up the environment.
_LAZY_NAMES = {
    "_cache": ("KVCache", "cached_attention"),
    "_counts": ("calls_served",),
    "_functions": ("attention", "attention_backward", "dropout_mask", "empty", "merge"),
    "_options": ("Options",),
    "_session": ("Daemon", "connect"),
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name in ("torch", "flash_attn", "transformers", "distributed"):
            return importlib.import_module(f"{__name__}.{name}")
        for module, names in _LAZY_NAMES.items():
            if name in names:
                globals()[name] = getattr(_fork.load(module), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
