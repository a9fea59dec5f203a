"""torch.compiler.disable, with types. Using it imports the compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_disable: Any = torch.compiler.disable


def uncompiled(function: _Function) -> _Function:
    """torch.compile runs the function, and all that it calls, as plain Python."""
    return _disable(function)  # type: ignore[no-any-return]


def uncompiled_frame(function: _Function) -> _Function:
    """Likewise, but what the function calls may be compiled."""
    return _disable(function, recursive=False)  # type: ignore[no-any-return]
