"""The daemon and libattnd."""

import _winapi
import contextlib
import json
import os
import subprocess
import sys
import threading

import attnd
import numpy as np
import pytest
from attnd import _abi
from rig import BUILD, HIP, NATIVE, Daemon, definition, eventually, in_flight, random

# Many minutes of the CPU's time, in little memory.
LONG_OP = """
import attnd, numpy as np
q = attnd.empty((1, 1_000_000, 1, 32), np.float32)
attnd.attention(q, q, q)
"""


def with_dlls(daemon):
    return daemon.environment | {"PATH": f"{NATIVE};{os.environ['PATH']}"}


def test_the_op_matches_float64(daemon):
    environment = with_dlls(daemon) | {"CK_EXCLUDE_TAGS": "slow", "ATTND_TEST_CASES": "100"}
    assert b"Failures: 0, Errors: 0" in daemon.run(BUILD / "tests/op/test_op.exe", env=environment).stdout


@pytest.mark.parametrize("options", [[], ["--cache-device-bytes=0"]])
def test_prefixes_are_shared_by_copying(options):
    with Daemon("--device=cpu", *options) as daemon:
        result = daemon.run(BUILD / "tests/prefix/test_sequences.exe", env=with_dlls(daemon))
        assert b"Failures: 0, Errors: 0" in result.stdout


def test_the_pipe(daemon):
    daemon.run(BUILD / "tests/windows/test_pipe.exe", env=with_dlls(daemon))


def test_programs_link_with_what_the_wheel_holds(daemon):
    assert b"is 1.50" in daemon.run(BUILD / "stage/first-mingw.exe", env=with_dlls(daemon)).stdout
    daemon.run(BUILD / "stage/msvc.exe", env=with_dlls(daemon))


def test_a_gpu_stages_host_tensors_and_reports_the_limits_of_windows():
    with Daemon("--device=hip", f"--hip-library={HIP / 'amdhip64_6.dll'}", "--hang-timeout=600") as daemon:
        assert b"hip:0" in daemon.attnctl("submit").stdout + daemon.attnctl("status").stdout
        attnd.connect(daemon.socket)
        q, k, v = random(1, 40, 2, 64).astype(np.float16)
        np.testing.assert_allclose(attnd.attention(q, k, v), definition(q, k, v), atol=3e-3)
        k = np.broadcast_to(k[:, :1], (1, 2**29, 2, 64))
        with pytest.raises(attnd.Error, match=r"would hold the GPU .* the limit is 250;"):
            attnd.attention(q, k, k)


def test_a_client_that_is_killed_in_mid_op_leaves_nothing():
    with Daemon("--device=cpu", "--cpu-threads=1") as daemon:
        for _ in range(2):
            client = subprocess.Popen([sys.executable, "-c", LONG_OP], env=daemon.environment)
            eventually(lambda: in_flight(daemon.environment))
            # Another client gets its share meanwhile.
            daemon.attnctl("submit")
            assert in_flight(daemon.environment)
            client.kill()
            client.communicate()
            eventually(lambda: len(daemon.status()["clients"]) == 1)
            eventually(lambda: daemon.status()["users"][0]["held"]["host_bytes"] < 2**20)


def test_ctrl_c_cancels_a_call(daemon, python):
    source = """
        import signal, threading, attnd, numpy as np, rig
        q = attnd.empty((1, 1_000_000, 1, 32), np.float32)

        def interrupt():
            rig.eventually(rig.in_flight)
            signal.raise_signal(signal.SIGINT)

        threading.Thread(target=interrupt).start()
        try:
            attnd.attention(q, q, q)
        except KeyboardInterrupt:
            print(attnd.attention(q[:, :2], q[:, :2], q[:, :2] + 1).mean())
    """
    assert python(source, ATTND_SOCKET=daemon.socket).stdout == "1.0\n"


def test_a_restart_keeps_shared_memory():
    with Daemon("--device=cpu") as daemon:
        attnd.connect(daemon.socket)
        q = attnd.empty((1, 9, 2, 16), np.float32)
        q[...] = random(*q.shape)[0]
        daemon.kill()
        daemon.start()
        np.testing.assert_allclose(attnd.attention(q, q, q), definition(q, q, q), atol=1e-5)


def test_threads_get_their_own_results(daemon):
    attnd.connect(daemon.socket)
    errors = []

    def work(seed):
        for step in range(10):
            inputs = random(1, 20, 2, 16, seed=100 * seed + step)
            errors.append(abs(attnd.attention(*inputs) - definition(*inputs)).max())

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(errors) == 60
    assert max(errors) < 1e-5


def test_another_process_continues_a_published_cache(daemon, python):
    attnd.connect(daemon.socket)
    q, k, v = random(1, 9, 2, 16)
    cache = attnd.KVCache(1, 2, 16, np.float32)
    cache.append(0, k[:, :8], v[:, :8])
    cache.publish("prompt")
    source = """
        import json, attnd, rig
        last = (x[:, 8:] for x in rig.random(1, 9, 2, 16))
        print(json.dumps(attnd.KVCache.open("prompt").attend(0, *last).tolist()))
    """
    got = json.loads(python(source, ATTND_SOCKET=daemon.socket).stdout)
    np.testing.assert_allclose(got, definition(q[:, 8:], k, v), atol=1e-5)


def test_a_second_daemon_is_refused(daemon):
    socket = daemon.socket.upper()
    assert (
        b"in use by another daemon" in daemon.run(_abi.program("attnd"), "--socket", socket, status=1).stderr
    )


@pytest.mark.parametrize(("flag", "status"), [("--socket-mode=666", 1), ("--config=attnd.conf", 2)])
def test_what_windows_lacks_is_refused_by_name(daemon, flag, status):
    message = daemon.run(_abi.program("attnd"), flag, status=status).stderr.decode()
    assert flag.split("=")[0] + ": " in message
    assert "Windows" in message


def test_a_cache_directory_is_refused_by_name(daemon):
    flags = ["--device=cpu", f"--socket={daemon.socket}-2", "--cache-dir=cache"]
    assert b"--cache-dir: on Windows" in daemon.run(_abi.program("attnd"), *flags, status=1).stderr


def test_a_client_finds_the_users_own_pipe(python):
    process = subprocess.Popen([_abi.program("attnd"), "--device=cpu"], stderr=subprocess.PIPE, text=True)
    try:
        line = next(line for line in process.stderr if "listening on" in line)
        assert "\\\\.\\pipe\\attnd-S-1-" in line
        assert python("import attnd; print(attnd.connect().socket)").stdout.strip() in line
    finally:
        process.kill()
        process.communicate()


def test_a_private_daemon_starts_is_replaced_and_ends(python):
    source = """
        import attnd, numpy as np, rig
        from attnd import _windows
        q = np.ones((1, 2, 1, 8), np.float32)
        for _ in range(2):
            assert attnd.attention(q, q, q).mean() == 1
            (process,) = _windows._daemons.values()
            process.kill()
            process.wait()
        print(_windows._daemons[attnd.connect().socket].pid)
    """
    result = python(source, ATTND_DEVICE="cpu")
    assert result.stderr.count("started a private one on cpu") == 3
    with contextlib.suppress(OSError):  # which means that it has ended
        process = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, int(result.stdout))
        eventually(lambda: _winapi.WaitForSingleObject(process, 0) == _winapi.WAIT_OBJECT_0)


def test_a_private_daemon_that_cannot_start_says_why(python):
    result = python("import attnd; attnd.connect(device='tpu')", status=1)
    assert 'a private one did not start: attnd: --device: is "tpu"' in result.stderr


def test_run_counts_the_calls_of_children(daemon, python):
    source = """
        import subprocess, sys, attnd, numpy as np
        attnd.attention(*np.ones((3, 1, 2, 1, 8), np.float32))
        if len(sys.argv) == 1:
            subprocess.run([sys.executable, __file__, "child"], check=True)
    """
    result = python(source, before=("-m", "attnd", "run"), ATTND_SOCKET=daemon.socket)
    assert "attnd: served 2 calls" in result.stderr
