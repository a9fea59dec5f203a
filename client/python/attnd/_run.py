"""Sends an op whose tensors all exist to where it runs: the caller's GPU stream, or the daemon."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from . import _array, _fork, _op, _session
from ._counts import count_served
from ._error import Error
from ._op import Scalars, Tensors


def run(kind: str, tensors: Tensors, scalars: Scalars) -> None:
    session = _session.current()
    if session.direct and getattr(next(iter(tensors.values())), "is_cuda", False):
        _fork.load("_direct").launch(kind, tensors, scalars)
        count_served(kind)
    else:
        session.use(lambda connection: _run_with_fresh_imports(connection, kind, tensors, scalars))


def _run_with_fresh_imports(
    connection: _session.Connection, kind: str, tensors: Tensors, scalars: Scalars
) -> None:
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
    _array.expect_together(tensors)
    first = next(iter(tensors.values()))
    if getattr(first, "is_cuda", False):
        card = _fork.load("_imported").card_of(connection, first.get_device())
        # PyTorch would give the memory of a freed tensor to another.
        description, queues, memory = card.describe(tensors), card.queues, tensors
    else:
        description, queues, memory = (
            connection.host.describe(kind, tensors, scalars),
            connection.queues,
            None,
        )

    with description as described:
        op = _op.encode(kind, described, scalars)
        if sequences:
            op.sequences, op.sequence_count = (ctypes.c_void_p * len(sequences))(*sequences), len(sequences)
            connection.client.run(op, memory)
        else:
            with queues.borrow() as op.queue:
                connection.client.run(op, memory)
    count_served(kind)
