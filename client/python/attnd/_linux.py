"""Linux's side of `_system`."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import stat
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NoReturn

from ._error import Error

# Where meson-python puts a wheel's libraries.
NATIVE_FOLDER = Path(__file__).parent.with_name(".attnd.mesonpy.libs")
PROGRAM_SUFFIX, LIBRARY_SUFFIX = "", ".so.0"

_SOCKET_PATH_BYTES = 107

# If this process is a service, these are meant for it alone.
_SERVICE_VARIABLES = (
    "NOTIFY_SOCKET",
    "LISTEN_FDS",
    "WATCHDOG_USEC",
    "CONFIGURATION_DIRECTORY",
    "JOURNAL_STREAM",
)

# The daemon may outlive this process, so it runs in a background shell, which then removes a private
# daemon's folder.
_LAUNCHER = '{ "$@"; rm -rf -- "$0"; } &'

register_at_fork = os.register_at_fork


def execute(program: Path, arguments: list[str]) -> NoReturn:
    # Python ignores SIGPIPE, and a program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(program, [program.name, *arguments])


def gpus_are_wddm() -> bool:
    """Whether Windows drives the GPUs, as it does under WSL2."""
    return os.path.exists("/dev/dxg")


def loaded_hip_library() -> str | None:
    """PyTorch's ROCm wheels bring their own HIP, which may be the only one on the machine."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        return next((line[line.index("/") :].strip() for line in maps if "/libamdhip64.so" in line), None)


def new_private_socket() -> str:
    parent = os.environ.get("XDG_RUNTIME_DIR", "")
    if not os.access(parent, os.W_OK):
        parent = tempfile.gettempdir()
    fits = len(os.fsencode(parent)) + len("/attnd-12345678/attnd.sock") <= _SOCKET_PATH_BYTES
    return os.path.join(tempfile.mkdtemp(prefix="attnd-", dir=parent if fits else "/tmp"), "attnd.sock")


def user_socket(_usual: str) -> str:
    """Where this user's processes meet at a daemon that one of them starts."""
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    if os.access(runtime, os.W_OK):
        return os.path.join(runtime, "attnd", "attnd.sock")
    folder = os.path.join(tempfile.gettempdir(), f"attnd-{os.geteuid()}")
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    status = os.lstat(folder)
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
        raise Error(f"{folder} is not a folder of this user's alone; set XDG_RUNTIME_DIR to one", "denied")
    return os.path.join(folder, "attnd.sock")


@contextlib.contextmanager
def launch_daemon(
    command: list[str], socket: str, log: IO[bytes], is_private: bool
) -> Iterator[Callable[[int], bool]]:
    """Gives a function that waits some milliseconds for the daemon to end, and says whether it has."""
    # The pipe closes when both the daemon and its shell have ended.
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb"):
            subprocess.run(
                ["/bin/sh", "-c", _LAUNCHER, os.path.dirname(socket) if is_private else "", *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[writer],
                env={name: value for name, value in os.environ.items() if name not in _SERVICE_VARIABLES},
                cwd="/",
                start_new_session=True,
                check=True,
            )
        ended = select.poll()
        ended.register(reader)
        yield lambda milliseconds: bool(ended.poll(milliseconds))


def daemon_has_ended(socket: str) -> bool:
    return not os.path.exists(socket)


def forget_daemon(socket: str) -> None:
    """A daemon's folder is left behind if its shell was killed with it."""
    shutil.rmtree(os.path.dirname(socket), ignore_errors=True)


def new_shared_file() -> tuple[str, str]:
    """A file that lasts as long as this process: a link in /proc, and its text."""
    fd = os.memfd_create(f"attnd-counts-{os.urandom(8).hex()}")
    return f"/proc/{os.getpid()}/fd/{fd}", os.readlink(f"/proc/self/fd/{fd}")


def open_shared_file(path: str, target: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Reads from the start, and each write is appended whole."""
    if os.readlink(path) != target:
        raise FileNotFoundError(path)
    return open(os.open(path, os.O_RDWR | os.O_APPEND), "r+b", buffering=0)
