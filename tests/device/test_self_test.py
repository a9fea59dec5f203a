#!/usr/bin/env python3
"""The self-test of the daemon and of direct mode, on the stand-in: what it reaches, and what it catches."""

import ctypes
import functools
import os
import re
import subprocess
import sys
import unittest
from pathlib import Path

ARCH, STANDIN = os.environ["STANDIN_ARCH"], Path(os.environ["ATTND_STANDIN"])
MODULES = set(os.environ["MODULES"].split())
ROOT = Path(__file__).resolve().parents[2]

DAEMON = [ROOT / "tests/with-daemon", f"standin-{ARCH}", "sh", "-c", 'cat "${ATTND_SOCKET%/*}/log" >&2']
DIRECT = [sys.executable, __file__, "--open"]
BEHIND_A_HUNG_KERNEL = [*DIRECT, "--hang"]


class Failure(ctypes.Structure):
    _fields_ = [("size", ctypes.c_uint32), ("status", ctypes.c_int), ("message", ctypes.c_char * 504)]


def open_direct():
    hip, direct = (
        ctypes.CDLL(STANDIN.with_name("libamdhip64-standin.so")),
        ctypes.CDLL(os.environ["ATTND_DIRECT_LIBRARY"]),
    )
    failure, made = Failure(ctypes.sizeof(Failure)), ctypes.c_void_p()
    if "--hang" in sys.argv:
        hang_default_stream(hip)
    if direct.attnd_direct_open(None, ctypes.byref(made), ctypes.byref(failure)):
        sys.exit(failure.message.decode())


def hang_default_stream(hip):
    """With STANDIN_HANG=1. Since the kernel never runs, it needs no arguments."""
    module, kernel, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(0)
    code = Path(os.environ["SMALL_CODE"]).read_bytes()
    extra = (ctypes.c_void_p * 5)(1, ctypes.addressof(size), 2, ctypes.addressof(size), 3)
    assert hip.hipModuleLoadData(ctypes.byref(module), code) == 0
    assert hip.hipModuleGetFunction(ctypes.byref(kernel), module, b"small_zero") == 0
    assert hip.hipModuleLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, None, extra) == 0


def run(command, scope="", **settings):
    """An empty scope is the default, which the stand-in then leaves as it is."""
    settings = {f"STANDIN_{name.upper()}": str(value) for name, value in settings.items()}
    environment = os.environ | settings | {"ATTND_SELF_TEST": scope}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False, timeout=240)


@functools.cache
def launches(is_direct, scope=""):
    """Each one's module and kernel, in order."""
    result = run(DIRECT if is_direct else DAEMON, scope, verbose=1)
    assert result.returncode == 0, result.stderr
    return re.findall(r"^launch of (\w+) (\w+)$", result.stderr, re.MULTILINE)


def kind_of(module):
    """Its name without its dims, but for whether they are so many that waves share them out."""
    return re.sub(r"_(\d+)", lambda dim: "_wide" if int(dim[1]) > 256 else "", module)


def helper_kernels():
    """The modules that hold several kernels, with each of those."""
    for module in MODULES - {module for module in MODULES if re.search(r"_(fp|bf)\d+_", module)}:
        symbols = subprocess.check_output(["nm", "-D", STANDIN.with_name(f"{module}.{ARCH}.so")], text=True)
        yield from ((module, kernel) for kernel in re.findall(r" T (\w+)", symbols))


class Reach(unittest.TestCase):
    maxDiff = None

    def test_by_default(self):
        # Direct mode has no batches, and the daemon no checksums.
        batches = {("small", "small_append_batch"), ("quantize", "quantize_append_batch")}
        for is_direct, unused in (False, {("small", "small_checksum")}), (True, batches):
            reached = set(launches(is_direct))
            self.assertEqual({kind_of(module) for module, _ in reached}, set(map(kind_of, MODULES)))
            self.assertEqual(set(helper_kernels()) - reached, unused)

    def test_full(self):
        self.assertEqual({module for module, _ in launches(True, "full")}, MODULES)

    def test_short(self):
        self.assertEqual([len(launches(is_direct, "short")) for is_direct in (False, True)], [1, 1])


class Faults(unittest.TestCase):
    def expect_failure(self, is_direct, number, fault):
        with self.subTest(is_direct=is_direct, launch=launches(is_direct)[number - 1], fault=fault):
            result = run(DIRECT if is_direct else DAEMON, rocm="7.1", **{fault: number})
            self.assertEqual(result.returncode, 1)
            self.assertIn(f"hip:0 ({ARCH}, HIP 7.1) fails its self-test in ", result.stderr)

    def first_of_each(self, is_direct):
        """The number of each kernel's first launch, by its source and not its variant."""
        numbered = reversed(list(enumerate(launches(is_direct), 1)))
        return {(module.split("_")[0], kernel): number for number, (module, kernel) in numbered}

    def test_a_kernel_that_writes_nothing(self):
        for number in self.first_of_each(True).values():
            self.expect_failure(True, number, "skip")
        for kernel in ("decode", "attention"), ("small", "small_append_batch"):
            self.expect_failure(False, self.first_of_each(False)[kernel], "skip")

    def test_one_wrong_value(self):
        for is_direct in False, True:
            for source in "forward", "keys":
                self.expect_failure(is_direct, self.first_of_each(is_direct)[source, "attention"], "spoil")

    def test_a_kernel_that_faults(self):
        for is_direct in False, True:
            self.expect_failure(is_direct, 2, "fault")


class Streams(unittest.TestCase):
    def test_an_idle_program_gets_no_further_hardware_queue(self):
        result = run(DIRECT, "short", verbose=1)
        self.assertEqual(result.returncode, 0)
        self.assertNotIn("hardware queue", result.stderr)

    def test_the_programs_work_is_not_waited_for(self):
        result = run(BEHIND_A_HUNG_KERNEL, "short", verbose=1, hang=1)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn("hardware queue", result.stderr)


if __name__ == "__main__":
    open_direct() if "--open" in sys.argv else unittest.main()
