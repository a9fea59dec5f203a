"""python -m attnd report, on the CPU and the stand-in."""

import getpass
import importlib.util
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

import pytest
from attnd import _report
from attnd._report import conformance, parts
from attnd._report.privacy import scrub
from support import ROOT

STANDIN = ["--device=hip", f"--hip-library={os.environ.get('ATTND_STANDIN')}"]
needs_standin = pytest.mark.skipif("ATTND_STANDIN" not in os.environ, reason="built without AMD's kernels")


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Runs it in this process. It gives each part's outcome, and the file's text."""

    def run(*arguments, status=0, with_torch=False, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        if not with_torch:  # importing it takes seconds
            monkeypatch.setitem(parts.PARTS, "system", parts.Description("The system", 0.01, lambda _: None))
        got = _report.main(["--seconds=1200", *arguments, "-o", str(tmp_path / "report.md")])
        text = (tmp_path / "report.md").read_text(encoding="utf-8")
        assert got == status, text
        return dict(re.findall(r"^\| ([a-z-]+) \| ([^|]*) \|$", text, re.MULTILINE)), text

    return run


def test_it_has_the_projects_conformance_cases():
    specification = importlib.util.spec_from_file_location("definition", ROOT / "tests/conformance.py")
    definition = sys.modules["definition"] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(definition)
    theirs = {}
    for case in definition.CORE + definition.OPTIONS + definition.BACKWARD + definition.EDGE:
        theirs[case.name.removesuffix("-grad")] = str(case.dtype)[6:], case.shape, case.dim_v, case.backward
    assert {c.name: (c.dtype, c.shape, c.dim_v, c.backward) for c in conformance.CASES} == theirs


def test_the_cpu_passes(report, monkeypatch):
    monkeypatch.setattr(parts, "_BENCHMARKS", ["decode-1"])
    monkeypatch.setattr(
        parts,
        "_TIMINGS",
        {n: f.replace("4096", "256").replace("2048", "256") for n, f in parts._TIMINGS.items()},
    )
    outcomes, text = report("--device=cpu", with_torch=True)
    skipped = dict.fromkeys(("arguments", "idle", "sharing"), "skipped: it is for AMD cards")
    assert outcomes == dict.fromkeys(parts.PARTS, "passed") | skipped
    assert f"{len(conformance.CASES)} of {len(conformance.CASES)} cases passed" in text
    assert text.count("us on the device") == len(parts._TIMINGS)
    assert re.search(r"decode-1 .* pytorch ", text)
    for private in getpass.getuser(), platform.node(), str(Path.home()), tempfile.gettempdir() + os.sep:
        assert not re.search(rf"(?<!\w){re.escape(private)}(?!\w)", text)


@needs_standin
def test_what_only_a_card_can_settle_is_tried(report, tmp_path, monkeypatch):
    (tmp_path / "card0/device/hwmon/hwmon3").mkdir(parents=True)
    (tmp_path / "card0/device/gpu_busy_percent").write_text("7\n")
    (tmp_path / "card0/device/hwmon/hwmon3/power1_average").write_text("21000000\n")
    for name, value in ("_CARDS", tmp_path), ("_SETTLE_SECONDS", 0), ("_SAMPLES", 1):
        monkeypatch.setattr(parts, name, value)
    outcomes, text = report(*STANDIN, "arguments", "idle", "sharing", STANDIN_IN_TREE_DRIVER="1")
    assert set(outcomes.values()) == {"passed"}
    assert re.search(r"in device memory .* us on the device.*\nin host memory .* us on the device", text)
    assert text.count("is 7% busy, 21 W") == 6
    assert re.search(
        r"mapped: works.*\n.*descriptor: works.*\n.*legacy mode: refused.*\n.*dma-buf mode: works", text
    )


@needs_standin
def test_a_card_that_computes_wrongly_is_named(report):
    outcomes, text = report(*STANDIN, "self-test", status=1, STANDIN_SKIP="1")
    assert outcomes["device"] == outcomes["self-test"] == "FAILED"
    assert re.search(r"direct mode, wide: hip:0 \(gfx\w+, HIP 6.3\) fails its self-test", text)


@needs_standin
def test_a_case_that_ends_the_daemon_costs_no_other(report, monkeypatch):
    # The self-test and one-key launch at most five kernels.
    cases = {case.name: case for case in conformance.CASES}
    monkeypatch.setattr(parts, "CASES", [cases[name] for name in ("one-key", "padded-rows", "one-key")])
    _, text = report(*STANDIN, "conformance", status=1, STANDIN_FAULT="7")
    assert "the daemon was ended by SIGABRT" in text
    assert "2 of 3 cases passed" in text


@needs_standin
def test_a_part_that_hangs_is_ended(report, monkeypatch):
    monkeypatch.setitem(parts.PARTS, "device", parts.Description("The device", 0.01, lambda _: None))
    outcomes, _ = report(*STANDIN, "--seconds=2", "self-test", "conformance", status=1, STANDIN_HANG="1")
    assert outcomes["self-test"] == outcomes["conformance"] == "FAILED: out of time"


def test_a_file_that_cannot_be_written_is_refused_first(python, tmp_path):
    command = "import runpy; runpy.run_module('attnd', run_name='__main__')"
    assert "cannot write" in python(command, "report", "-o", tmp_path / "no/file", status=2).stderr


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("/home/jo smith/env/lib/libamdhip64.so: cannot open", ".../libamdhip64.so: cannot open"),
        ('File "/data/project-x/a.py", line 3', 'File ".../a.py", line 3'),
        (r"loading C:\Users\Jo Smith\venv\amdhip64.dll", "loading .../amdhip64.dll"),
        ("user JSmith on lab-7.example.org (lab-7)", "user <user> on <host> (<host>)"),
        ("ROCR_VISIBLE_DEVICES=GPU-4b2c1a9f8d3e6f7a", "ROCR_VISIBLE_DEVICES=<serial>"),
        (r"\\.\pipe\attnd-S-1-5-21-11-22-33-1001", r"\\.\pipe\attnd-<serial>"),
        (
            "/dev/dri/renderD128 and /opt/rocm/lib/x.so, 3 GB/s",
            "/dev/dri/renderD128 and /opt/rocm/lib/x.so, 3 GB/s",
        ),
    ],
)
def test_nothing_tells_whose_machine_it_is(monkeypatch, text, wanted):
    monkeypatch.setattr(os.path, "expanduser", lambda _: "/home/jo smith")
    monkeypatch.setattr(getpass, "getuser", lambda: "jsmith")
    monkeypatch.setattr(platform, "node", lambda: "lab-7.example.org")
    assert scrub(text) == wanted
