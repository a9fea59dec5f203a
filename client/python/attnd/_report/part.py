"""One part of the report as it runs: the programs that it starts, what they print, and its deadline."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import _abi
from .._system import system

_HANG_SECONDS, _STOP_SECONDS = 10, 2
_MOST_CHARACTERS = 6000  # of one program's output


class OutOfTimeError(Exception):
    """The part's deadline has passed."""


class NotApplicableError(Exception):
    """The part has nothing to try on this machine. The message says why."""


@dataclasses.dataclass
class Target:
    """What the parts run on. The first of them fills in what the user did not say."""

    device: str
    hip_library: str | None
    torch_release: tuple[int, ...] | None = None
    torch_has_gpu: bool = False

    @property
    def is_amd(self) -> bool:
        return self.device.startswith("hip")

    @property
    def library_flags(self) -> list[str]:
        return [f"--hip-library={self.hip_library}"] if self.hip_library else []


class Process:
    """Its output goes to a file, which no child of its own can keep this process waiting for."""

    def __init__(self, command: Sequence[str | Path], environment: dict[str, str], log: Path) -> None:
        self._log = log
        with log.open("wb") as file:
            self._popen = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment
            )

    @property
    def status(self) -> int | None:
        return self._popen.poll()

    def output(self) -> str:
        text = self._log.read_text(encoding="utf-8", errors="replace").strip()
        half = _MOST_CHARACTERS // 2
        return text if len(text) <= _MOST_CHARACTERS else _whole_lines(text[:half], text[-half:])

    def ending(self) -> str:
        status = self.status or 0
        return f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"

    def stop(self) -> None:
        """A process that is stuck in a GPU's driver may outlast even a kill, and is then left."""
        for end in (self._popen.terminate, self._popen.kill):
            end()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._popen.wait(_STOP_SECONDS)


def _whole_lines(head: str, tail: str) -> str:
    """A name that was cut in two would not be recognised and removed."""
    return "\n".join((head.rpartition("\n")[0], "[...]", tail.partition("\n")[2]))


class Part:
    def __init__(self, target: Target, seconds: float) -> None:
        self.target, self.failures = target, 0
        self._deadline, self._lines = time.monotonic() + seconds, list[str]()
        # The wide self-test is a part of its own. If it fails, the others still show what works.
        self._variables = {
            "ATTND_SELF_TEST": "short",
            "ATTND_DEVICE": "",
            "PYTHONUNBUFFERED": "1",
            "PYTHONIOENCODING": "utf-8",
        }

    def say(self, text: str) -> None:
        self._lines += text.splitlines()

    def text(self) -> str:
        return "\n".join(self._lines).strip()

    def pause(self, seconds: float) -> None:
        if time.monotonic() + seconds > self._deadline:
            raise OutOfTimeError
        time.sleep(seconds)

    @contextlib.contextmanager
    def variables(self, **variables: str) -> Iterator[None]:
        """Sets these for the programs that start meanwhile."""
        before, self._variables = self._variables, self._variables | variables
        try:
            yield
        finally:
            self._variables = before

    @contextlib.contextmanager
    def start(self, *command: str | Path) -> Iterator[Process]:
        """Stops the program at the end. If the part is given up first, the program's output is kept."""
        self.pause(0)
        environment = os.environ | self._variables
        if sys.platform == "win32" and self.target.hip_library:  # HIP opens its other DLLs by name
            environment["PATH"] = os.path.dirname(self.target.hip_library) + os.pathsep + environment["PATH"]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            process = Process(command, environment, Path(folder, "log"))
            try:
                yield process
            except (OutOfTimeError, ChildProcessError):
                self.say(process.output())
                raise
            finally:
                process.stop()

    def await_output(self, process: Process, words: str) -> None:
        while words not in process.output():
            if process.status is not None and words not in process.output():
                self.say(f"This program {process.ending()}:")
                raise ChildProcessError
            self.pause(0.02)

    def run(self, *command: str | Path) -> str:
        """Returns the program's output. If it does not succeed, that is a failure, but the part goes on."""
        with self.start(*command) as process:
            while process.status is None:
                self.pause(0.01)
            if process.status == 0:
                return process.output()
            self.failures += 1
            return f"{process.output()}\nFAILED: it {process.ending()}"

    def attnctl(self, *arguments: str | Path) -> str:
        return self.run(_abi.program("attnctl"), *arguments)

    def probe_command(self, name: str) -> list[str]:
        """One of the functions in probes.py."""
        return [
            sys.executable,
            "-m",
            f"{__package__}.probes",
            name,
            self.target.device,
            self.target.hip_library or "",
        ]

    def probe(self, name: str) -> str:
        return self.run(*self.probe_command(name))

    @contextlib.contextmanager
    def own_socket(self) -> Iterator[None]:
        """Keeps the programs that start meanwhile from any daemon that the machine already has."""
        socket = system.new_private_socket()
        try:
            with self.variables(ATTND_SOCKET=socket):
                yield
        finally:
            system.forget_daemon(socket)

    @contextlib.contextmanager
    def daemon(self) -> Iterator[Process]:
        """A new one, which the programs that start meanwhile connect to. It ends by itself if it is left."""
        flags = [f"--device={self.target.device}", *self.target.library_flags, "--cache-disk-bytes=0"]
        flags += [f"--hang-timeout={_HANG_SECONDS}", "--stop-timeout=1", "--idle-exit=60"]
        with self.own_socket(), self.start(_abi.program("attnd"), *flags) as process:
            self.await_output(process, "listening on")
            yield process
            if process.status is not None:
                self.failures += 1
                self.say(f"FAILED: the daemon {process.ending()}:\n{process.output()}")
