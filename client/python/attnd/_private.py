"""A private daemon, for a process that finds none running."""

from __future__ import annotations

import contextlib
import logging
import tempfile
from collections.abc import Callable

from . import _abi, _fork
from ._client import Client
from ._error import Error
from ._system import system

_IDLE_SECONDS = 2
_RETRY_MS = 5


def try_connecting(connect: Callable[[str], Client], socket: str) -> Client | None:
    """None if no daemon is there."""
    try:
        return connect(socket)
    except Error as error:
        if error.status not in ("no_daemon", "interrupted"):
            raise
    return None


def launch(
    socket: str, device: str, idle_seconds: int, connect: Callable[[str], Client], is_private: bool
) -> Client | str:
    """The first client of a new daemon, or why it did not start."""
    command = [str(_abi.program("attnd")), f"--idle-exit={idle_seconds}", f"--device={device}"]
    if hip_library := system.loaded_hip_library():
        command.append(f"--hip-library={hip_library}")
    with contextlib.ExitStack() as files:
        # A child that another thread forked now would hold the pipes open, and inherit tempfile's lock.
        with _fork.lock:
            log = files.enter_context(tempfile.TemporaryFile())
            has_ended = files.enter_context(
                system.launch_daemon([*command, f"--socket={socket}"], socket, log, is_private)
            )
        while not has_ended(_RETRY_MS):
            if client := try_connecting(connect, socket):
                return client
        log.seek(0)
        return log.read().decode(errors="replace").strip() or "it was killed"


def start(device: str | None, connect: Callable[[str], Client]) -> Client:
    """Starts a daemon that ends with its last client, and returns its first."""
    with _fork.lock:
        socket = system.new_private_socket()
    outcome = launch(socket, device or "auto", _IDLE_SECONDS, connect, is_private=True)
    if isinstance(outcome, str):
        system.forget_daemon(socket)
        raise Error(f"no daemon is running, and a private one did not start: {outcome}", "no_daemon")
    logging.getLogger("attnd").warning(
        "attnd: no daemon is running, so this process started a private one on %s", outcome.device()
    )
    return outcome
