"""share() and its daemon: finding or starting one, and going on without one or without room in it."""

import contextlib
import os
import select
import signal
import socket
import struct
import tempfile
from concurrent.futures import ThreadPoolExecutor

import attnd
import pytest
from attnd import _abi, _prefix_store, _session, _user_daemon
from attnd._client import Client
from attnd._system import system
from sharing import SLIDING, assert_same, cache_of, computed, generate, question, twins
from support import ROOT, Daemon

pytestmark = pytest.mark.filterwarnings("error:attnd")


@contextlib.contextmanager
def own_daemon(*options):
    with Daemon("--device=cpu", "--cpu-threads=1", *options) as daemon:
        attnd.connect(daemon.socket)
        yield daemon


def kill(daemon):
    daemon.process.kill()
    daemon.process.communicate()


def at_length(length, action):
    def process(ids, scores):
        if ids.shape[1] == length:
            action()
        return scores

    return {"logits_processor": [process]}


@pytest.mark.parametrize(("implementation", "length"), [("attnd", 188), ("sdpa", 188), ("sdpa", 190)])
def test_an_answer_outlives_the_daemon(way, implementation, length):
    """It dies before the prompt's last page is sealed, or before the answer needs a page."""
    with own_daemon() as daemon:
        model, eager = twins("mistral", implementation, **SLIDING)
        generate(model, question(0, 100))
        got = generate(model, question(1, 181), max_new_tokens=8, **at_length(length, lambda: kill(daemon)))
        assert_same(got, generate(eager, question(1, 181), max_new_tokens=8))
        assert computed(model, eager, question(2)) == 140
        daemon.start()
        assert [computed(model, eager, question(seed)) for seed in (3, 4)] == [140, 12]


def test_a_cache_goes_on_with_the_next_daemon(way):
    with own_daemon() as daemon:
        model, eager = twins(implementation="sdpa")
        first = generate(model, question(0, 181))
        kill(daemon)
        daemon.start()
        got = generate(model, first.sequences, past_key_values=cache_of(first))
        assert_same(got, generate(eager, first.sequences))
        assert computed(model, eager, got.sequences) == 4


@pytest.mark.parametrize("settings", [{}, SLIDING], ids=["whole", "sliding"])
def test_a_prefix_on_disk_outlives_the_daemon(way, settings, tmp_path):
    with own_daemon(f"--cache-dir={tmp_path}") as daemon:
        model, eager = twins("mistral", "sdpa", **settings)
        assert computed(model, eager, question(0)) == 140
        daemon.stop()
        daemon.start()
        assert computed(model, eager, question(1)) == 12

        daemon.stop()
        for entry in tmp_path.glob("prefixes-1/*-*-*"):
            entry.write_bytes(entry.read_bytes()[:-4] + b"1234")
        daemon.start()
        assert computed(model, eager, question(2)) == 140


@pytest.mark.parametrize("implementation", ["sdpa", "attnd"])
def test_a_full_pool_loses_neither_the_answer_nor_the_hit(way, implementation, caplog, monkeypatch):
    monkeypatch.setattr("attnd._prefixes._noted", set())
    with own_daemon("--user-device-bytes=3M", "--cache-device-bytes=3M"):
        model, eager = twins(implementation=implementation, head_dim=256)
        assert computed(model, eager, question(0)) == 140
        assert computed(model, eager, question(1, 500)) == 507 - 128
    assert "goes on without sharing" in caplog.text


def test_pages_are_copied_if_they_cannot_be_mapped(monkeypatch):
    def refuse(*_):
        raise attnd.Error("the bytes differ", "device")

    with own_daemon():
        pair = twins()
        generate(pair[0], question(0))
        monkeypatch.setattr(_prefix_store._Slab, "__init__", refuse)
        assert [computed(*pair, question(seed, 200)) for seed in (1, 2)] == [79, 15]


def test_two_that_compute_one_prefix_at_once_leave_one_copy():
    with own_daemon() as daemon:
        (model, eager), results = twins(), []
        inner = at_length(
            140, lambda: results.append(ThreadPoolExecutor().submit(generate, model, question(0)).result())
        )
        results.append(generate(model, question(1), **inner))
        for seed, result in enumerate(results):
            assert_same(result, generate(eager, question(seed)))
        first, second = (cache_of(x).layers[0].batch.tables[0].pages[0, :2] for x in results)
        assert first.tolist() == second.tolist()
        assert [x["device_tokens"] for x in daemon.status()["prefixes"]] == [128]


@pytest.fixture
def no_daemon(monkeypatch):
    """A runtime folder with a dead socket, which keeps clients from the system's. Ends what starts there."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "attnd", "attnd.sock")
        os.mkdir(os.path.dirname(path))
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as dead:
            dead.bind(path)
        monkeypatch.setenv("XDG_RUNTIME_DIR", folder)
        monkeypatch.delenv("ATTND_SOCKET", raising=False)
        monkeypatch.delenv("ATTND_DEVICE", raising=False)
        _session._current.clear()
        _prefix_store.forget()
        yield path
        _prefix_store.forget()
        with contextlib.suppress(ConnectionRefusedError, FileNotFoundError):
            end_daemon_at(path)


def end_daemon_at(path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer:
        peer.connect(path)
        pid, _, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        assert os.readlink(f"/proc/{pid}/exe") == str(_abi.program("attnd").resolve())
        os.kill(pid, signal.SIGKILL)
        assert select.select([peer], [], [], 60)[0]


def test_an_unedited_program_leaves_its_prefix_in_a_daemon_that_others_find(python, no_daemon):
    source = f"""
        import sys
        sys.path.append({str(ROOT / "tests/python")!r})
        import support, torch
        prompt = torch.tensor({question(0).tolist()})
        print(support.tiny_decoder("llama", "sdpa").generate(prompt, max_new_tokens=4).tolist())
    """
    result = python(source, before=("-m", "attnd", "run", "--share"), env=dict(os.environ))
    pair = twins(implementation="sdpa")
    assert result.stdout.strip() == str(generate(pair[1], question(0)).sequences.tolist())
    assert computed(*pair, question(1)) == 12

    end_daemon_at(no_daemon)
    assert [computed(*pair, question(seed)) for seed in (2, 3)] == [140, 12]


def test_those_that_start_a_daemon_at_once_get_the_same(no_daemon):
    def join(_):
        return _user_daemon.join("cpu", lambda path: Client(path, None, interactive=False))

    with ThreadPoolExecutor(4) as threads:
        clients = list(threads.map(join, range(4)))
    assert [(client.socket, client.device()) for client in clients] == [(no_daemon, "cpu")] * 4


def test_a_daemon_that_cannot_start_says_why(no_daemon, monkeypatch):
    monkeypatch.setenv("ATTND_DEVICE", "tpu")
    with pytest.raises(attnd.Error, match='did not start: attnd: --device: is "tpu"'):
        twins(implementation="sdpa")


def test_with_no_runtime_folder_the_socket_is_in_one_of_the_users_alone(monkeypatch, tmp_path):
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = tmp_path / f"attnd-{os.geteuid()}"
    assert system.user_socket("") == system.user_socket("") == str(folder / "attnd.sock")
    folder.chmod(0o777)
    with pytest.raises(attnd.Error, match="not a folder of this user's alone"):
        system.user_socket("")
