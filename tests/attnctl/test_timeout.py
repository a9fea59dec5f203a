"""attnctl beside a daemon that does not answer, and one that is only busy."""

import os
import signal
import socket
import subprocess

import numpy as np
import pytest

COMMANDS = ["submit", "bench --shape=1,1,1,1,1,8", "bench --shape=1,1,1,1,1,8 --clients=2"]
COMMANDS += ["status", "top", "metrics", "trace", "doctor"]


@pytest.mark.parametrize("command", COMMANDS)
def test_socket_that_nobody_serves(attnctl, command):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(attnctl.directory / "s"))
        listener.listen()
        result = attnctl.run(*command.split(), "--socket=s", "--timeout=0.1", status=1)
    assert "no answer from the daemon on s" in result.stdout + result.stderr


def test_long_op_outlasts_the_timeout_until_the_daemon_stops(attnctl):
    name = attnctl.save(dict.fromkeys("qkv", np.ones((1, 1 << 20, 1, 1), np.float16)))
    command = [attnctl.program, "submit", name, "--timeout=5"]
    daemon = int(os.environ["ATTND_PID"])
    with subprocess.Popen(command, cwd=attnctl.directory, stderr=subprocess.PIPE, text=True) as process:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(5.5)
        os.kill(daemon, signal.SIGSTOP)
        try:
            assert "no answer from the daemon" in process.communicate(timeout=120)[1]
        finally:
            os.kill(daemon, signal.SIGCONT)
            process.kill()
