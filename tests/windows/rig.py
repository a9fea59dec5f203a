"""What the Windows tests share. It does not import PyTorch, which takes seconds."""

import ctypes
import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np
from attnd import _abi

BUILD = Path(os.environ["ATTND_WINDOWS_BUILD"])
HIP = BUILD / "stage/hip"
NATIVE = _abi.program("attnd").parent


class Daemon:
    def __init__(self, *options, socket=None):
        self.socket = socket or f"C:\\tests é 注意\\{os.urandom(8).hex()}"
        self.environment = os.environ | {"ATTND_SOCKET": self.socket}
        self.options = options
        self.start()

    def start(self):
        command = [_abi.program("attnd"), *self.options]
        self.process = subprocess.Popen(command, env=self.environment, stderr=subprocess.PIPE, text=True)
        log = ""
        while "listening on" not in log:
            line = self.process.stderr.readline()
            assert line, log
            log += line

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def run(self, *command, status=0, **options):
        options = {"stdout": subprocess.PIPE, "env": self.environment} | options
        result = subprocess.run(command, stderr=subprocess.PIPE, check=False, **options)
        assert result.returncode == status, (result.stdout, result.stderr)
        return result

    def attnctl(self, *arguments, **options):
        return self.run(_abi.program("attnctl"), *arguments, **options)

    def status(self):
        return json.loads(self.attnctl("status", "--json").stdout)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        is_alive = self.process.poll() is None
        self.kill()
        assert is_alive


class Launches(ctypes.Structure):
    """bridge.c's record."""

    _fields_ = [
        (name, ctypes.c_uint64) for name in ("are_dropped", "count", "blocks", "most_blocks", "last_stream")
    ]

    @staticmethod
    def of(hip):
        hip.bridge_launches.restype = ctypes.POINTER(Launches)
        return hip.bridge_launches().contents


def in_flight(environment=None):
    status = json.loads(
        subprocess.check_output([_abi.program("attnctl"), "status", "--json"], env=environment)
    )
    return sum(client["in_flight"] for client in status["clients"])


def eventually(condition):
    """The patience only ends a test that has failed."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal((3, *shape), np.float32)


def definition(q, k, v):
    scores = np.einsum("bqhd,bkhd->bhqk", q.astype(float), k) / q.shape[-1] ** 0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v)
