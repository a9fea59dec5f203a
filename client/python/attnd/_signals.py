"""Lets Python's signal handlers run while libattnd waits for the daemon, and their exceptions end the wait.

libattnd calls `keep_waiting` every 50 ms, and a handler runs at the first Python code after its signal. In a
function that is before any `try`, and ctypes would drop the exception. So the only Python code that the
callback reaches is a generator, which resumes inside its `try`."""

from __future__ import annotations

import ctypes
import itertools
import operator
import threading
from collections.abc import Iterator
from typing import Any


class _Thread(threading.local):
    answers: Iterator[bool] = itertools.repeat(True)


_thread = _Thread()
_own_answers = map(operator.attrgetter("answers"), itertools.repeat(_thread))
_callback = ctypes.CFUNCTYPE(ctypes.c_bool)(map(next, _own_answers).__next__)

# For attnd_options. It takes the next of the calling thread's answers, and ignores its arguments.
KEEP_WAITING = ctypes.cast(_callback, ctypes.c_void_p)


def _answers(raised: list[BaseException]) -> Iterator[bool]:
    try:
        while True:
            yield True
    except GeneratorExit:
        raise
    except BaseException as exception:
        raised.append(exception)
    while True:
        yield False


def call(function: Any, *arguments: Any) -> Any:
    """Calls a function of libattnd, and raises what a signal's handler raised meanwhile."""
    raised: list[BaseException] = []
    outer, answers = _thread.answers, _answers(raised)
    next(answers)
    try:
        _thread.answers = answers
        result = function(*arguments)
    finally:
        _thread.answers = outer
    if raised:
        raise raised.pop()
    return result
