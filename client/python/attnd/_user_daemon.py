"""The daemon that all of a user's processes share prefixes through."""

from __future__ import annotations

import time
from collections.abc import Callable

from . import _private, _session
from ._client import Client
from ._error import Error
from ._system import system

_IDLE_SECONDS = 600
_RETRY_SECONDS = 0.1
_ATTEMPTS = 300


def join(device: str, connect: Callable[[str], Client]) -> Client:
    """Connects to the user's daemon or else the system's, or starts one on `device`."""
    usual = _session.default_socket()
    for _ in range(_ATTEMPTS):
        if client := _private.try_connecting(connect, usual):
            return client
        socket = system.user_socket(usual)
        outcome = _private.try_connecting(connect, socket) or _private.launch(
            socket, device, _IDLE_SECONDS, connect, is_private=False
        )
        if isinstance(outcome, Client):
            return outcome
        # The other has been started by another process just now, or is ending.
        if "in use by another daemon" not in outcome:
            break
        time.sleep(_RETRY_SECONDS)
    raise Error(f"no daemon is running, and one did not start: {outcome}", "no_daemon")
