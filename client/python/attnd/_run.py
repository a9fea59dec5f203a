"""Sends an op whose tensors all exist to where it runs: the caller's GPU stream, or the daemon."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence

from . import _abi, _array, _op, _session
from ._counts import count_served
from ._error import Error
from ._op import Scalars, Tensors


@functools.cache
def _direct_launch() -> Callable[[str, Tensors, Scalars], None]:
    from ._direct import launch

    return launch


def run(kind: str, tensors: Tensors, scalars: Scalars) -> None:
    session = _session.current()
    if session.direct and getattr(next(iter(tensors.values())), "is_cuda", False):
        _direct_launch()(kind, tensors, scalars)
        count_served(kind)
        return

    connection = session.connection()
    try:
        run_on(connection, kind, tensors, scalars)
    except Error as error:
        if error.status != "lost":
            raise
        # The op never began: the GPU memory that it names was imported by an earlier daemon.
        for card in list(connection.cards.values()):
            card.forget_imports()
        run_on(connection, kind, tensors, scalars)


def run_on(
    connection: _session.Connection,
    kind: str,
    tensors: Tensors,
    scalars: Scalars,
    sequences: Sequence[int] = (),
) -> None:
    def send(described: dict[str, _abi.Tensor], queue: int | None) -> None:
        op = _op.encode(kind, described, scalars)
        if sequences:
            op.sequences, op.sequence_count = (ctypes.c_void_p * len(sequences))(*sequences), len(sequences)
        else:
            op.queue = queue
        connection.client.run(op)

    _array.expect_together(tensors)
    first = next(iter(tensors.values()))
    if getattr(first, "is_cuda", False):
        from ._imported import card_of

        card = card_of(connection, first.get_device())
        with card.lend(tensors) as described:
            send(described, card.queue)
    else:
        with connection.host.lend(kind, tensors, scalars) as described:
            send(described, None)
    count_served(kind)
