"""Routes PyTorch's attention to attnd, in the way that its release allows."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from . import _fork
from ._releases import HAS_CUSTOM_OPS

if HAS_CUSTOM_OPS:
    from ._route_kernel import install
else:
    from ._route_function import install


class _Route:
    users = 0
    undo = contextlib.ExitStack()


def start_routing() -> None:
    with _fork.lock:
        if _Route.users == 0:
            install(_Route.undo)
        _Route.users += 1


@contextlib.contextmanager
def routed() -> Iterator[None]:
    """While this is open, PyTorch's scaled_dot_product_attention goes to attnd, in every thread.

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
