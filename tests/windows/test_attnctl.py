"""attnctl's parts that are Windows' own: flags, files, streams, clients and the doctor."""

import getpass
import json
import os
import re
import struct

import numpy as np
import pytest
from rig import HIP, NATIVE, definition, random


@pytest.fixture
def inputs(tmp_path):
    folder = tmp_path / "a=b é 注意"
    folder.mkdir()
    for name, array in zip("qkv", random(1, 33, 2, 16), strict=True):
        np.save(folder / f"{name}.npy", array)
    return [folder / f"{name}.npy" for name in "qkv"]


def check_results(data):
    (length,) = struct.unpack_from("<Q", data)
    start, end = json.loads(data[8 : 8 + length])["out"]["data_offsets"]
    out = np.frombuffer(data[8 + length :][start:end], np.float32).reshape(1, 33, 2, 16)
    np.testing.assert_allclose(out, definition(*random(1, 33, 2, 16)), atol=1e-5)


def test_a_file_is_replaced_whole_and_nothing_is_left_beside_it(daemon, inputs):
    output = inputs[0].with_name("résultat 1.safetensors")
    for _ in range(2):
        daemon.attnctl("submit", *inputs, "-o", output, "--check")
        check_results(output.read_bytes())
    daemon.attnctl("submit", *inputs[:2], "-o", output, status=1)
    check_results(output.read_bytes())
    assert set(output.parent.iterdir()) == {*inputs, output}


def test_redirected_results_are_binary(daemon, inputs, tmp_path):
    piped = daemon.attnctl("submit", "--output=-", *inputs).stdout
    assert b"\n" in piped
    check_results(piped)
    with open(tmp_path / "out", "wb") as file:
        daemon.attnctl("submit", *inputs, "-o", "-", stdout=file)
    check_results((tmp_path / "out").read_bytes())
    daemon.attnctl("submit", *inputs, "-o", "NUL")


def test_a_bad_path_is_named(daemon, inputs):
    missing = inputs[0].with_name("néant") / "q.npy"
    assert f"cannot open {missing}" in daemon.attnctl("submit", missing, status=1).stderr.decode()
    assert "cannot write" in daemon.attnctl("submit", "-o", missing.with_name("x"), status=1).stderr.decode()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["submit", "--bogus"], "unrecognized option '--bogus'"),
        (["submit", "--window"], "'--window' requires an argument"),
        (["submit", "--window", "x"], "--window takes 2 whole numbers"),
        (["status", "extra"], "Too many arguments"),
        (["bench"], "--shape B,H,HKV,SQ,SK,D is needed"),
    ],
)
def test_a_mistake_in_the_flags_is_named(daemon, arguments, message):
    assert message in daemon.attnctl(*arguments, status=2).stderr.decode()


def test_help_lists_every_option(daemon):
    text = daemon.attnctl("submit", "--help").stdout.decode()
    assert all(
        word in text for word in ("-o, --output=", "The op:", "--causal", "--socket=PATH", "Examples:")
    )


@pytest.mark.parametrize("flags", [[], ["--paged"], ["--clients=3"]])
def test_bench_runs_prepared_ops(daemon, flags):
    result = daemon.attnctl("bench", "--shape=1,4,2,1,4096,64", "--duration=0.3", "--json", *flags)
    assert json.loads(result.stdout)["runs"] >= 3


def test_the_reports(daemon):
    daemon.attnctl("submit")
    assert json.loads(daemon.attnctl("trace").stdout)["traceEvents"]
    assert b"PID" in daemon.attnctl("top", "--interval=0.01").stdout
    metrics = daemon.attnctl("metrics").stdout
    assert b"attnd_" in metrics
    assert b"\r" not in metrics


def test_the_doctor_opens_each_gpu(daemon):
    environment = daemon.environment | {"STANDIN_ARCH": "gfx1010,gfx1102"}
    text = daemon.attnctl("doctor", f"--hip-library={HIP / 'amdhip64.dll'}", env=environment).stdout.decode()
    assert all(
        line in text for line in ("HIP 5.7", "hip:0: gfx1010 is not", "hip:1 is gfx1102", "a daemon answers")
    )
    assert "set HIP_PATH" in daemon.attnctl("doctor").stdout.decode()


def test_the_command_that_pip_installs_passes_on_bytes_and_the_status(daemon, inputs):
    command = NATIVE.parents[1] / "bin/attnctl.exe"
    check_results(daemon.run(command, "submit", *inputs, "-o", "-").stdout)
    daemon.run(command, "status", env=os.environ | {"ATTND_SOCKET": "none"}, status=1)


REPORT = """
    import sys
    from attnd import _report
    from attnd._report import parts

    parts.CASES = [case for case in parts.CASES if case.name in ("one-key", "empty-sequences")]
    sys.exit(_report.main(["--seconds=1200", *sys.argv[1:]]))
"""


def test_the_report_of_a_card(python, tmp_path):
    file = tmp_path / "é 注意.md"
    parts = "conformance", "arguments", "idle", "sharing"
    python(REPORT, *parts, "--device=hip", f"--hip-library={HIP / 'amdhip64_6.dll'}", "-o", file)
    text = file.read_text(encoding="utf-8")
    assert "serving hip:0" in text and "2 of 2 cases passed" in text and text.count("us on the device") == 2
    assert "| sharing | skipped: Windows" in text
    assert getpass.getuser() not in text and not re.search(r"[A-Z]:\\", text)
