"""Where -o writes, and what it leaves after a failure. Every file, pipe and terminal is the test's own."""

import json
import os
import pty
import resource
import signal
import subprocess
import tempfile

import numpy as np
import pytest
from safetensors.numpy import load


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))


def save_large(attnctl):
    """Each tensor's shared memory is under the limit, and the file that holds the results is over it."""
    return attnctl.save({name: np.ones((1, 32, 2, 32), np.float16) for name in ("q", "k", "v", "dout")})


def run_into(attnctl, stream, *arguments, **options):
    return attnctl.run(*arguments, capture_output=False, stdout=stream, stderr=subprocess.PIPE, **options)


@pytest.fixture(params=["-", "link"])
def stdout_name(request, attnctl):
    """The link is like /dev/stdout."""
    (attnctl.directory / "link").symlink_to("/proc/self/fd/1")
    yield request.param
    assert (attnctl.directory / "link").is_symlink() and not (attnctl.directory / "-").exists()


def test_failed_run_leaves_the_output_untouched(attnctl, qkv):
    output = attnctl.directory / "out"
    output.write_text("precious")
    attnctl.refusal("submit", attnctl.save(qkv | {"k": qkv["k"][..., :8]}), "-o", "out")
    attnctl.refusal("submit", attnctl.save(qkv), "-o", "out", "--socket=nowhere")

    large = save_large(attnctl)
    assert "cannot write out" in attnctl.refusal("submit", large, "-o", "out", preexec_fn=limit_file_size)
    assert output.read_text() == "precious"
    assert sorted(os.listdir(attnctl.directory)) == ["in.safetensors", "out"]


def test_output_keeps_its_link_and_mode(attnctl, qkv):
    target, link = attnctl.directory / "target", attnctl.directory / "link"
    target.touch(0o600)
    link.symlink_to(target)
    attnctl.submit(qkv, output="link")
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600


def test_link_to_a_file_that_does_not_exist_yet(attnctl, qkv):
    folder = attnctl.directory / "folder"
    folder.mkdir()
    (folder / "link").symlink_to("x" * 255)
    attnctl.submit(qkv, output="folder/link")
    assert (folder / "link").is_symlink() and (folder / ("x" * 255)).is_file()


def test_bad_place_is_refused_before_the_work(attnctl):
    (attnctl.directory / "loop").symlink_to("loop")
    (attnctl.directory / "closed").symlink_to("/proc/self/fd/3")
    causes = {
        "absent/out": "No such file",
        "": "No such file",
        ".": "directory",
        "loop": "links",
        "closed": "not open",
    }
    for path, cause in causes.items():
        message = attnctl.refusal("submit", "-o", path, "--socket=nowhere")
        assert "cannot write" in message and cause in message


@pytest.mark.parametrize(("command", "parse"), [("submit", load), ("trace", json.loads)])
def test_standard_output_is_written_in_place(attnctl, stdout_name, command, parse):
    with (
        tempfile.TemporaryFile(dir=attnctl.directory) as unlinked,
        open(attnctl.directory / "log", "a+b") as log,
    ):
        for stream in (unlinked, log):
            os.write(stream.fileno(), b"earlier")
            run_into(attnctl, stream, command, "-o", stdout_name)
            stream.seek(0)
            assert stream.read(7) == b"earlier" and parse(stream.read())


def test_failed_write_leaves_standard_output_as_it_was(attnctl, stdout_name):
    log = attnctl.directory / "log"
    log.write_text("earlier")
    with open(log, "ab") as stream:
        run_into(
            attnctl,
            stream,
            "submit",
            save_large(attnctl),
            "-o",
            stdout_name,
            status=1,
            preexec_fn=limit_file_size,
        )
    assert log.read_text() == "earlier"


def test_binary_never_goes_to_a_terminal(attnctl, stdout_name):
    controller, terminal = pty.openpty()
    with open(controller, "rb", buffering=0) as screen, open(terminal, "wb", buffering=0) as stream:
        for path in (stdout_name, os.ttyname(terminal)):
            assert "is a terminal" in run_into(attnctl, stream, "submit", "-o", path, status=1).stderr
        stream.write(b"first")
        assert screen.read(5) == b"first"


def test_named_pipe_is_written_in_place(attnctl):
    pipe = attnctl.directory / "pipe"
    os.mkfifo(pipe)
    with subprocess.Popen([attnctl.program, "submit", "-o", pipe], stdout=subprocess.PIPE) as process:
        assert "out" in load(pipe.read_bytes())
        process.communicate()
    assert process.returncode == 0 and pipe.is_fifo()


def test_closed_standard_output_does_not_spoil_the_file(attnctl):
    attnctl.refusal("submit", "-o", "out", preexec_fn=lambda: os.close(1))
    assert "out" in load((attnctl.directory / "out").read_bytes())
    assert "not open" in attnctl.refusal("submit", "-o", "-", preexec_fn=lambda: os.close(1))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_during_the_write_leaves_no_partial_file(attnctl, number):
    tensors = {"q": np.ones((1, 1 << 16, 1, 64), "f4"), "k": np.ones((1, 1, 1, 64), "f4")}
    folder = attnctl.directory / "results"
    folder.mkdir()
    command = [attnctl.program, "submit", attnctl.save(tensors | {"v": tensors["k"]}), "-o", "results/out"]

    def is_writing():
        try:
            return any(str(folder) in os.readlink(fd) for fd in os.scandir(f"/proc/{process.pid}/fd"))
        except OSError:
            return False

    options = {"cwd": attnctl.directory, "preexec_fn": lambda: signal.signal(number, signal.SIG_DFL)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        while process.poll() is None and not is_writing():
            os.sched_yield()
        process.send_signal(number)
    assert os.listdir(folder) in ([], ["out"])
    for path in folder.iterdir():
        assert (load(path.read_bytes())["out"] == 1).all()
