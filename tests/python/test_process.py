"""Finding or starting a daemon, and living with fork(), threads and signals."""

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


def test_a_private_daemon_that_dies_is_replaced(python, alone):
    source = """
        import socket, struct
        first = attnd.connect().socket
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
            probe.connect(first)
            pid, _, _ = struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        os.kill(pid, signal.SIGKILL)
        while os.path.exists(first):
            time.sleep(0.01)
        check(1)
    """
    assert python(PRELUDE + source, env=alone).stderr.count("started a private one") == 2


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
