"""A private daemon, for a process that finds none running."""

from __future__ import annotations

import contextlib
import logging
import os
import select
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from typing import IO

from . import _abi, _fork
from ._client import Client
from ._error import Error

_IDLE_SECONDS = 2
_RETRY_MS = 5
_SOCKET_PATH_BYTES = 107

# If this process is a service, these are meant for it alone.
_SERVICE_VARIABLES = (
    "NOTIFY_SOCKET",
    "LISTEN_FDS",
    "WATCHDOG_USEC",
    "CONFIGURATION_DIRECTORY",
    "JOURNAL_STREAM",
)

# The shell leaves the daemon to init, since it may outlive this process, and removes its folder after it.
_LAUNCHER = '{ "$@"; rm -rf -- "$0"; } &'


def loaded_hip_library() -> str | None:
    """PyTorch's ROCm wheels bring their own HIP, which may be the only one on the machine."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        return next((line[line.index("/") :].strip() for line in maps if "/libamdhip64.so" in line), None)


def _make_folder() -> str:
    parent = os.environ.get("XDG_RUNTIME_DIR", "")
    if not os.access(parent, os.W_OK):
        parent = tempfile.gettempdir()
    fits = len(os.fsencode(parent)) + len("/attnd-12345678/attnd.sock") <= _SOCKET_PATH_BYTES
    return tempfile.mkdtemp(prefix="attnd-", dir=parent if fits else "/tmp")


def remove_folder(socket: str) -> None:
    """A daemon's folder is left behind if its shell was killed with it."""
    shutil.rmtree(os.path.dirname(socket), ignore_errors=True)


def _launch(device: str | None, socket: str, log: IO[bytes]) -> IO[bytes]:
    """Returns a pipe that closes when both the daemon and its shell have ended."""
    command = [str(_abi.native_file("attnd")), f"--idle-exit={_IDLE_SECONDS}", f"--device={device or 'auto'}"]
    if hip_library := loaded_hip_library():
        command.append(f"--hip-library={hip_library}")
    reader, writer = os.pipe()
    ended = open(reader, "rb")  # noqa: SIM115
    with open(writer, "wb"):
        subprocess.run(
            ["/bin/sh", "-c", _LAUNCHER, os.path.dirname(socket), *command, f"--socket={socket}"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[writer],
            env={name: value for name, value in os.environ.items() if name not in _SERVICE_VARIABLES},
            cwd="/",
            start_new_session=True,
            check=True,
        )
    return ended


def start(device: str | None, connect: Callable[[str], Client]) -> Client:
    """Starts a daemon that ends with its last client, and returns its first."""
    with contextlib.ExitStack() as files:
        # A child that another thread forked now would hold the pipes open, and inherit tempfile's lock.
        with _fork.lock:
            socket = os.path.join(_make_folder(), "attnd.sock")
            log = files.enter_context(tempfile.TemporaryFile())
            ended = select.poll()
            ended.register(files.enter_context(_launch(device, socket, log)))
        while not ended.poll(_RETRY_MS):
            try:
                return _announce(connect(socket))
            except Error as error:
                if error.status not in ("no_daemon", "interrupted"):
                    raise
        remove_folder(socket)
        log.seek(0)
        reason = log.read().decode(errors="replace").strip() or "it was killed"
    raise Error(f"no daemon is running, and a private one did not start: {reason}", "no_daemon")


def _announce(client: Client) -> Client:
    logging.getLogger("attnd").warning(
        "attnd: no daemon is running, so this process started a private one on %s", client.device()
    )
    return client
