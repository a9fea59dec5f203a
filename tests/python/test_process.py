"""Finding or starting a daemon, and living with fork(), threads and signals."""

import collections
import ctypes
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import attnd
import numpy as np
import pytest
import torch
from attnd import _imported
from support import Daemon

PRELUDE = """
        import os, signal, sys, time
        import numpy as np
        import attnd

        def check(value):
            x = np.full((1, 5, 2, 8), value, np.float32)
            assert np.allclose(attnd.attention(x, x, x), value)
"""


def check(value):
    x = np.full((1, 40, 2, 8), value, np.float32)
    assert np.allclose(attnd.attention(x, x, x), value)


def endless():
    """A call that takes hours, in a few bytes."""
    q, k = (np.broadcast_to(np.float32(1), (1, length, 1, 64)) for length in (4096, 2**29))
    attnd.attention(q, k, k)


def test_a_private_daemon_says_so_once_and_serves_forked_children(python, alone):
    source = """
        check(1)
        check(2)
        shared = attnd.empty((1, 5, 2, 8))
        shared[:] = 4
        cache = attnd.KVCache(1, 2, 8)
        if os.fork() == 0:
            check(3)
            assert np.allclose(attnd.attention(shared, shared, shared), 4)
            try:
                cache.length()
            except ValueError as error:
                print(error)
            del shared, cache
            sys.exit()
        assert os.wait()[1] == 0
        assert np.allclose(attnd.attention(shared, shared, shared), 4) and cache.length() == 0
        assert attnd.connect().private and "torch" not in sys.modules
    """
    result = python(PRELUDE + source, env=alone)
    assert result.stderr == "attnd: no daemon is running, so this process started a private one on cpu\n"
    assert "before fork()" in result.stdout


@pytest.mark.parametrize(
    "ending", ["os.kill(pid, signal.SIGTERM)", "os.killpg(os.getpgid(pid), signal.SIGKILL)"]
)
def test_a_private_daemon_that_ends_is_replaced(python, alone, ending):
    source = f"""
        import select, socket, struct
        for call in (lambda: check(1), lambda: attnd.empty(4), lambda: attnd.KVCache(1, 2, 8)):
            path = attnd.connect().socket
            cache = attnd.KVCache(1, 2, 8)
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
                probe.connect(path)
                pid, _, _ = struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            process = os.pidfd_open(pid)
            {ending}
            select.select([process], [], [])
            call()
            try:
                cache.length()
            except attnd.Error as error:
                print(error.status)
    """
    result = python(PRELUDE + source, env=alone)
    assert result.stderr.count("started a private one") == 4
    assert result.stdout.split() == ["lost"] * 3


def test_a_fork_during_another_threads_first_call_leaves_the_child_working(python, alone):
    source = """
        import threading
        thread, children = threading.Thread(target=check, args=(1,)), []
        thread.start()
        while not children or (thread.is_alive() and len(children) < 8):
            if (child := os.fork()) == 0:
                signal.alarm(120)
                check(2)
                os._exit(0)
            children.append(child)
            time.sleep(0.002)
        assert not any(os.waitpid(child, 0)[1] for child in children)
    """
    python(PRELUDE + source, env=alone)


def test_a_private_daemon_that_cannot_start_says_why(python, alone):
    result = python(PRELUDE + "        check(1)", env=alone | {"ATTND_DEVICE": "abacus"}, status=1)
    assert "a private one did not start" in result.stderr
    assert "abacus" in result.stderr


def test_a_running_daemon_is_found(python, alone, daemon, tmp_path):
    (tmp_path / "attnd").symlink_to(daemon.folder.name)
    before = daemon.requests()
    assert python(PRELUDE + "        check(1)", env=alone | {"XDG_RUNTIME_DIR": str(tmp_path)}).stderr == ""
    assert daemon.requests() == before + 1


def test_a_named_socket_must_be_reached(python, alone, tmp_path):
    missing = tmp_path / "missing.sock"
    result = python(PRELUDE + "        check(1)", env=alone | {"ATTND_SOCKET": str(missing)}, status=1)
    assert f"no daemon listens on {missing}" in result.stderr
    with pytest.raises(attnd.Error) as refusal:
        attnd.connect(missing)
    assert pickle.loads(pickle.dumps(refusal.value)).status == "no_daemon"
    check(1)


def test_a_restart_keeps_shared_memory_and_loses_caches():
    with Daemon("--device=cpu") as daemon:
        attnd.connect(daemon.socket)
        shared, cache = attnd.empty((1, 5, 2, 8)), attnd.KVCache(1, 2, 8)
        shared[:] = 2
        daemon.stop()
        daemon.start()
        assert np.allclose(attnd.attention(shared, shared, shared), 2)
        with pytest.raises(attnd.Error) as refusal:
            cache.length()
        assert refusal.value.status == "lost"


def test_threads_get_their_own_results():
    finished = []

    def work(value):
        for _ in range(50):
            check(value)
        finished.append(value)

    threads = [threading.Thread(target=work, args=(value,)) for value in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(finished) == list(range(8))


def test_ctrl_c_cancels_a_call_that_leaves_other_threads_running(daemon):
    def interrupt_once_it_runs():
        while not any(client["in_flight"] for client in daemon.status()["clients"]):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    thread = threading.Thread(target=interrupt_once_it_runs)
    thread.start()
    with pytest.raises(KeyboardInterrupt):
        endless()
    thread.join()
    signal.signal(signal.SIGINT, previous)
    check(1)
    assert not any(client["in_flight"] for client in daemon.status()["clients"])


def in_flight(daemon):
    return sum(client["in_flight"] for client in daemon.status()["clients"])


def test_a_call_does_not_wait_behind_another_threads(daemon):
    x = np.ones((1, 5, 1, 64), np.float32)
    mine, theirs = attnd.KVCache(1, 1, 64, "float32"), attnd.KVCache(1, 1, 64, "float32")
    theirs.append(0, *[np.broadcast_to(x[:, :1], (1, 2**16, 1, 64))] * 2)
    mine.append(0, x, x)
    mine.publish("kept across moves")
    fork, ends = theirs.fork(), []

    def beside():
        try:
            while not in_flight(daemon):
                time.sleep(0.01)
            check(1)
            assert np.allclose(mine.attend(0, x, x, x), 1)
            assert np.allclose(attnd.cached_attention([mine, fork], 0, x.repeat(2, 0)), 1)
            ends.append((mine.length(), attnd.KVCache.open("kept across moves").length(), in_flight(daemon)))
        finally:
            os.kill(os.getpid(), signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    many = np.broadcast_to(x[:, :1], (1, 2**19, 1, 64))
    for long_call in (endless, lambda: theirs.attend(0, many)):
        thread = threading.Thread(target=beside)
        thread.start()
        with pytest.raises(KeyboardInterrupt):
            long_call()
        thread.join()
    signal.signal(signal.SIGUSR1, previous)
    assert ends == [(10, 5, 1), (15, 5, 1)]


def test_a_signal_ends_every_wait_on_a_stopped_daemon():
    class Timeout(Exception):
        pass

    def raise_timeout(*_):
        raise Timeout

    previous = signal.signal(signal.SIGALRM, raise_timeout)
    with Daemon("--device=cpu") as daemon:
        attnd.connect(daemon.socket)
        check(1)
        cache = attnd.KVCache(1, 2, 8)
        for call in (
            lambda: attnd.connect(daemon.socket),
            lambda: check(1),
            lambda: attnd.empty(4),
            cache.length,
            cache.fork,
        ):
            daemon.process.send_signal(signal.SIGSTOP)
            os.waitpid(daemon.process.pid, os.WUNTRACED)
            try:
                with pytest.raises(Timeout):
                    signal.setitimer(signal.ITIMER_REAL, 0.1)
                    call()
            finally:
                daemon.process.send_signal(signal.SIGCONT)
            check(2)
            assert cache.length() == 0
    signal.signal(signal.SIGALRM, previous)


def test_run_sets_up_and_counts_every_kind_of_child(python, tmp_path, daemon):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import builtins; builtins.customized = True")
    source = """
        import importlib.util, multiprocessing, subprocess

        def work():
            assert customized and "_stand_ins" in importlib.util.find_spec("flash_attn").origin
            check(1)

        if sys.argv[1:] == ["torch"] and __name__ == "__main__":
            import attnd.torch, torch
            for dtype in (torch.float32, torch.float64):
                torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 4, 8, dtype=dtype))
            os.kill(os.getpid(), signal.SIGKILL)
        elif __name__ == "__main__":
            work()
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    pool.apply(work)
            subprocess.run([sys.executable, __file__, "torch"])
    """
    path = os.pathsep.join(filter(None, (str(tmp_path / "site"), os.environ.get("PYTHONPATH"))))
    env = os.environ | {"ATTND_SOCKET": daemon.socket, "ATTND_DEVICE": "cpu", "PYTHONPATH": path}
    result = python(PRELUDE + source, before=["-m", "attnd", "run"], env=env)
    assert result.stderr.endswith(
        "served 5 calls (5 forward, 0 backward); left 1 to PyTorch for torch.float64\n"
    )


@pytest.mark.large
def test_run_suits_compilers_and_libraries_that_look_for_flash_attn(python):
    pytest.importorskip("diffusers")
    source = """
        import torch
        import diffusers.models.attention_dispatch, transformers.modeling_flash_attention_utils

        @torch.compile(fullgraph=True)
        def function(x):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x * 2)

        function(torch.randn(1, 2, 6, 8, requires_grad=True)).sum().backward()
    """
    result = python(source, before=["-m", "attnd", "run"])
    assert result.stderr.endswith("attnd: served 2 calls (1 forward, 1 backward)\n")


def test_run_serves_an_unmodified_program(python, tmp_path):
    (tmp_path / "neighbour.py").touch()
    source = """
        import importlib.metadata, importlib.util, sys
        assert __name__ == "__main__" and sys.argv[1:] == ["-m", "--help"]
        assert importlib.util.find_spec("torch") and "torch" not in sys.modules
        import neighbour
        import torch
        from torch.nn.functional import scaled_dot_product_attention
        import flash_attn
        from flash_attn.bert_padding import pad_input, unpad_input
        from flash_attn.flash_attn_interface import flash_attn_varlen_func
        from flash_attn.layers.rotary import apply_rotary_emb
        assert importlib.metadata.version("flash_attn") == flash_attn.__version__

        x = torch.randn(2, 6, 2, 8, requires_grad=True)
        scaled_dot_product_attention(x, x, x).sum().backward()
        scaled_dot_product_attention(*[x.double()] * 3)

        rows, indices, offsets, longest, _ = unpad_input(x, torch.arange(6) < torch.tensor([[4], [6]]))
        out = flash_attn_varlen_func(rows, rows, rows, offsets, offsets, longest, longest)
        out = pad_input(out, indices, 2, 6)
        torch.testing.assert_close(out[:1, :4], flash_attn.flash_attn_func(*[x[:1, :4]] * 3))
        assert not out[0, 4:].any()
        cos, sin = torch.randn(2, 9, 4)
        torch.testing.assert_close(
            apply_rotary_emb(rows, cos, sin, seqlen_offsets=2, cu_seqlens=offsets),
            apply_rotary_emb(x, cos, sin, seqlen_offsets=2).flatten(0, 1)[indices],
        )
        sys.exit(3)
    """
    result = python(source, "-m", "--help", before=["-m", "attnd", "run"], status=3)
    assert result.stderr.endswith(
        "attnd: served 4 calls (3 forward, 1 backward); left 1 to PyTorch for torch.float64\n"
    )


@pytest.mark.parametrize("program", [["app/__main__.py"], ["app"], ["-m", "app"]])
def test_run_starts_a_program_as_python_does(tmp_path, program):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(
        "import atexit, importlib.util, pickle, sys\n"
        "class Mine: pass\n"
        "print(__file__, sys.argv, sys.path[0])\n"
        "print('numpy' in sys.modules, importlib.util.find_spec('flash_attn'))\n"
        "atexit.register(lambda: print(pickle.dumps(Mine())))\n"
    )

    def output(*before):
        return subprocess.check_output([sys.executable, *before, *program, "--flag"], cwd=tmp_path)

    assert output("-m", "attnd", "run", "--no-flash-attn") == output()


def test_a_failed_export_names_the_remedy_and_leaves_no_error_in_hip(monkeypatch):
    errors = []
    hip = collections.defaultdict(lambda: lambda *_: 0, hipGetLastError=errors.clear)
    hip["hipIpcGetMemHandle"] = lambda *_: errors.append(1) or 1
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: hip)
    with pytest.raises(attnd.Error, match=r"^q: .* HSA_ENABLE_IPC_MODE_LEGACY=0 for both"):
        _imported._Runtime().export("q", 4096)
    assert not errors
