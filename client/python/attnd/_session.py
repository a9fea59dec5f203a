"""The process's connection to a daemon: made at the first call that needs it, and again after fork()."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from . import _abi, _private
from ._client import Client
from ._error import Error, InvalidError
from ._host import HostMemory
from ._queues import QueuePool
from ._system import system

if TYPE_CHECKING:
    from ._imported import Card

_Result = TypeVar("_Result")

# The statuses of a call whose daemon has ended.
GONE = ("no_daemon", "interrupted", "lost")


class _Thread(threading.local):
    has_spare_daemon = False


_thread = _Thread()


@dataclasses.dataclass(frozen=True)
class Daemon:
    """The daemon that this process uses: its socket, the device for host tensors, and who started it."""

    socket: str
    device: str
    private: bool


class Connection:
    def __init__(self, client: Client, private: bool) -> None:
        self.client, self.private = client, private
        self.host = HostMemory(client)
        self.queues = QueuePool(client, client.device().encode(), None)
        self.is_refused = False
        self.cards: dict[int, Card] = {}

    def has_ended(self) -> bool:
        """libattnd reconnects to a daemon that was restarted, but nobody restarts a private one."""
        return self.private and (self.is_refused or system.daemon_has_ended(self.client.socket))


class Session:
    """What the caller or the environment asked for, and the connection made for it."""

    def __init__(
        self, socket: str | None, device: str | None, interactive: bool, direct: bool | None
    ) -> None:
        self.socket = socket or os.environ.get("ATTND_SOCKET")
        self.device = device or os.environ.get("ATTND_DEVICE")
        self.interactive = interactive
        default = not self.socket or system.gpus_are_wddm()
        self.direct = _direct_by_environment(default) if direct is None else direct
        self.private_socket: str | None = None
        self._self_test_failure: str | None = None
        self.forget_connection()

    def forget_connection(self) -> None:
        self._connection: Connection | None = None
        self._spare: Session | None = None
        self._lock = threading.Lock()

    def connection(self) -> Connection:
        with self._lock:
            if self._connection is None or self._connection.has_ended():
                self._connection = self._connect()
            return self._connection

    def prefer_direct_mode(self) -> None:
        self.direct = _direct_by_environment(True)

    def use(self, action: Callable[[Connection], _Result]) -> _Result:
        try:
            return self._use_own(action)
        except Error as error:
            if not (_thread.has_spare_daemon and error.status in (*GONE, "quota")):
                raise
        self._spare = self._spare or _PrivateSession(None, self.device, self.interactive, self.direct)
        return self._spare._use_own(action)

    def _use_own(self, action: Callable[[Connection], _Result]) -> _Result:
        """Calls `action`, and again with a new private daemon if it found that the old one had ended."""
        connection = self.connection()
        try:
            return action(connection)
        except Error as error:
            if not (connection.private and error.status == "no_daemon"):
                raise
        connection.is_refused = True
        return action(self.connection())

    def why_unusable(self) -> str | None:
        """Connects if need be, and gives a private daemon's error if its device failed the self-test."""
        if self._connection is None and self._self_test_failure is None:
            try:
                self.connection()
            except Error as error:
                self._self_test_failure = str(error) if "fails its self-test" in str(error) else None
        return self._self_test_failure

    def _client(self, socket: str) -> Client:
        return Client(socket, self.device, self.interactive)

    def _connect(self) -> Connection:
        if self.socket:
            return Connection(self._client(self.socket), private=False)
        return self._connect_to_any(self.private_socket, default_socket())

    def _connect_to_any(self, *sockets: str | None) -> Connection:
        for socket in filter(None, sockets):
            if client := _private.try_connecting(self._client, socket):
                return Connection(client, private=socket == self.private_socket)
        if self.private_socket:
            system.forget_daemon(self.private_socket)
        client = _private.start(self.device, self._client)
        self.private_socket = client.socket
        return Connection(client, private=True)


class _PrivateSession(Session):
    def _connect(self) -> Connection:
        return self._connect_to_any(self.private_socket)


@contextlib.contextmanager
def spare_daemon() -> Iterator[None]:
    """Meanwhile, an op of this thread's goes to a private daemon if its own has ended or has no room."""
    outer, _thread.has_spare_daemon = _thread.has_spare_daemon, True
    try:
        yield
    finally:
        _thread.has_spare_daemon = outer


def _direct_by_environment(default: bool) -> bool:
    value = os.environ.get("ATTND_DIRECT", "")
    if value not in ("", "0", "1"):
        raise InvalidError(f"ATTND_DIRECT: is {value!r} but must be 0 or 1")
    return value == "1" if value else default


def default_socket() -> str:
    path = ctypes.create_string_buffer(4096)
    _abi.call(_abi.client().attnd_socket_path, path, len(path))
    return os.fsdecode(path.value)


# The one session, once there is one. setdefault() lets threads race to make it.
_current: dict[str, Session] = {}


def current() -> Session:
    return _current.get("session") or _current.setdefault("session", Session(None, None, False, None))


def connect(
    socket: str | os.PathLike[str] | None = None,
    *,
    device: str | None = None,
    interactive: bool = False,
    direct: bool = False,
) -> Daemon:
    """Chooses the daemon for this process's later calls, and connects to it. Calling this is optional.

    socket       default: $ATTND_SOCKET, else the usual place, else a private daemon is started
    device       where host tensors are computed: "cpu", "hip:1" or a PCI address; default: the least loaded
    interactive  go ahead of bulk work
    direct       keep GPU tensors in direct mode; by default they go to the daemon from now on
    """
    session = Session(os.fspath(socket) if socket else None, device, interactive, direct)
    if session.device == current().device:
        session.private_socket = current().private_socket
    connection = session.connection()
    _current["session"] = session
    return Daemon(connection.client.socket, connection.client.device(), connection.private)


def _after_fork() -> None:
    for session in _current.values():
        session.forget_connection()


system.register_at_fork(after_in_child=_after_fork)
