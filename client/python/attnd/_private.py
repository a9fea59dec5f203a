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


def start(device: str | None, connect: Callable[[str], Client]) -> Client:
    """Starts a daemon that ends with its last client, and returns its first."""
    command = [str(_abi.program("attnd")), f"--idle-exit={_IDLE_SECONDS}", f"--device={device or 'auto'}"]
    if hip_library := system.loaded_hip_library():
        command.append(f"--hip-library={hip_library}")
    with contextlib.ExitStack() as files:
        # A child that another thread forked now would hold the pipes open, and inherit tempfile's lock.
        with _fork.lock:
            socket = system.new_private_socket()
            log = files.enter_context(tempfile.TemporaryFile())
            has_ended = files.enter_context(
                system.launch_daemon([*command, f"--socket={socket}"], socket, log)
            )
        while not has_ended(_RETRY_MS):
            try:
                return _announce(connect(socket))
            except Error as error:
                if error.status not in ("no_daemon", "interrupted"):
                    raise
        system.forget_daemon(socket)
        log.seek(0)
        reason = log.read().decode(errors="replace").strip() or "it was killed"
    raise Error(f"no daemon is running, and a private one did not start: {reason}", "no_daemon")


def _announce(client: Client) -> Client:
    logging.getLogger("attnd").warning(
        "attnd: no daemon is running, so this process started a private one on %s", client.device()
    )
    return client
