"""Tests of the Python package, against a daemon of their own."""

import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import attnd
import pytest
import torch
from support import Daemon


def pytest_addoption(parser):
    parser.addoption(
        "--large", action="store_true", help="also run the tests that take minutes or large models"
    )


def pytest_configure(config):
    # PyTorch's threads spin, which makes them very slow beside other tests.
    torch.set_num_threads(1)
    config.addinivalue_line("markers", "large: runs only with --large")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "large" in item.keywords and not config.getoption("--large"):
            item.add_marker(pytest.mark.skip(reason="needs --large"))


@pytest.fixture(scope="session")
def daemon():
    with Daemon("--device=cpu", *(["--device=auto"] if torch.cuda.is_available() else [])) as started:
        yield started


@pytest.fixture(autouse=True)
def connected(daemon):
    attnd.connect(daemon.socket, device="cpu", direct=True)
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "gpu-direct", "gpu-daemon"])
def device(request, daemon, connected):
    """Makes new tensors go to the CPU or the GPU, and the GPU's to direct mode or the daemon."""
    if request.param != "cpu" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if request.param == "gpu-daemon":
        attnd.connect(daemon.socket)
    with torch.device("cpu" if request.param == "cpu" else "cuda") as chosen:
        yield chosen


@pytest.fixture
def alone():
    """The environment of a process that knows of no daemon. Its private ones must end by themselves."""
    with tempfile.TemporaryDirectory() as folder:
        # A socket that nothing listens on, which keeps a client from looking for the system's.
        Path(folder, "attnd").mkdir()
        Path(folder, "attnd", "attnd.sock").touch()
        inherited = {name: value for name, value in os.environ.items() if name != "ATTND_SOCKET"}
        yield inherited | {"XDG_RUNTIME_DIR": folder, "ATTND_DEVICE": "cpu"}
        deadline = time.monotonic() + 30
        while os.listdir(folder) != ["attnd"]:
            assert time.monotonic() < deadline, "a private daemon outlived its clients"
            time.sleep(0.05)


@pytest.fixture
def python(daemon, tmp_path):
    """Runs Python in another process: by default on a script, and with the tests' daemon."""

    def run(source, *arguments, before=(), env=None, status=0):
        script = tmp_path / "main.py"
        script.write_text(textwrap.dedent(source))
        result = subprocess.run(
            [sys.executable, *before, script, *arguments],
            env=env or os.environ | {"ATTND_SOCKET": daemon.socket, "ATTND_DEVICE": "cpu"},
            capture_output=True,
            text=True,
            timeout=240,
            check=False,
        )
        assert result.returncode == status, result.stderr
        return result

    return run


@pytest.fixture
def no_prefixes(daemon):
    from sharing import drop_prefixes

    drop_prefixes(daemon)


@pytest.fixture(params=["auto", "copy"])
def way(request, monkeypatch):
    """To the daemon's pages: mapping or copying."""
    monkeypatch.setenv("ATTND_SHARE", request.param)
    return request.param
