"""Windows' side of `_system`. `_linux` says what each name is for."""

from __future__ import annotations

import _winapi
import contextlib
import ctypes
import msvcrt
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NoReturn

assert sys.platform == "win32"

NATIVE_FOLDER = Path(__file__).with_name("native")
PROGRAM_SUFFIX, LIBRARY_SUFFIX = ".exe", ".dll"

_HIP_LIBRARIES = ("amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll")
_SHARE_ALL, _CREATE_NEW, _DELETE_ON_CLOSE = 7, 1, 0x04000000
# A lock keeps others from the bytes that it covers, so it lies past the end.
_LOCK_OFFSET = 2**30

_daemons: dict[str, subprocess.Popen[bytes]] = {}


def register_at_fork(**_: Callable[[], object]) -> None:
    """There is no fork()."""


def execute(program: Path, arguments: list[str]) -> NoReturn:
    """There is no exec() either. The program gets Ctrl-C from the console too, and decides what follows."""
    for number in (signal.SIGINT, signal.SIGBREAK):
        signal.signal(number, lambda *_: None)
    status = subprocess.call([program, *arguments], close_fds=False)
    sys.exit(ctypes.c_int32(status).value)


def gpus_are_wddm() -> bool:
    return True


def loaded_hip_library() -> str | None:
    find = ctypes.WinDLL("kernel32").GetModuleHandleW
    find.restype = ctypes.c_void_p
    return next(
        (_winapi.GetModuleFileName(module) for name in _HIP_LIBRARIES if (module := find(name))), None
    )


def new_private_socket() -> str:
    return f"private-{os.urandom(8).hex()}"


def user_socket(usual: str) -> str:
    return usual


@contextlib.contextmanager
def launch_daemon(
    command: list[str], socket: str, log: IO[bytes], _is_private: bool
) -> Iterator[Callable[[int], bool]]:
    environment = dict(os.environ)
    # HIP opens its other DLLs by name.
    if hip_library := loaded_hip_library():
        environment["PATH"] = os.path.dirname(hip_library) + os.pathsep + environment.get("PATH", "")
    # With no console it gets no Ctrl-C, and it holds none of the user's folders open.
    process = _daemons[socket] = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        env=environment,
        cwd=environment.get("SYSTEMROOT"),
        creationflags=subprocess.DETACHED_PROCESS,
    )

    def wait(milliseconds: int) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(milliseconds / 1000)
        return process.returncode is not None

    yield wait


def daemon_has_ended(socket: str) -> bool:
    process = _daemons.get(socket)
    return process is None or process.poll() is not None


def forget_daemon(socket: str) -> None:
    if daemon_has_ended(socket):
        _daemons.pop(socket, None)


def _open(path: str, disposition: int, flags: int) -> int:
    access = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE
    create = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    create.restype = ctypes.c_ssize_t
    handle = create(path, ctypes.c_uint32(access), _SHARE_ALL, None, disposition, flags, None)
    if handle == -1:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, os.O_APPEND | os.O_NOINHERIT)


def new_shared_file() -> tuple[str, str]:
    path = os.path.join(tempfile.gettempdir(), f"attnd-counts-{os.urandom(8).hex()}")
    _open(path, _CREATE_NEW, _DELETE_ON_CLOSE)
    return path, path


@contextlib.contextmanager
def open_shared_file(path: str, _target: str) -> Iterator[IO[bytes]]:
    """Appending is a seek and then a write, so one process at a time has the file."""
    with open(_open(path, _winapi.OPEN_EXISTING, 0), "r+b", buffering=0) as file:
        file.seek(_LOCK_OFFSET)
        msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
        try:
            file.seek(0)
            yield file
        finally:
            file.seek(_LOCK_OFFSET)
            msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
