"""What the report tries. The parts that are likeliest to bring a driver down come last."""

from __future__ import annotations

import dataclasses
import json
import os
import platform
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from .. import _abi
from .._system import system
from .conformance import CASES
from .part import NotApplicableError, Part

_VARIABLES = """ATTND_KERNELS CUDA_VISIBLE_DEVICES GPU_MAX_HW_QUEUES HIP_FORCE_DEV_KERNARG HIP_VISIBLE_DEVICES
    HSA_ENABLE_IPC_MODE_LEGACY HSA_ENABLE_SDMA HSA_OVERRIDE_GFX_VERSION HSA_XNACK ROCR_VISIBLE_DEVICES"""
_SYSTEM_FILES = {
    "/etc/os-release": r'PRETTY_NAME="?([^"\n]*)',
    "/proc/cpuinfo": r"model name\s*: (.*)",
    "/sys/module/amdgpu/version": r"(.+)",
    "/opt/rocm/.info/version": r"(.+)",
}

# attnctl bench's flags on a GPU. The CPU gets a sixteenth of the heads.
_TIMINGS = {
    "plain": "--shape=1,{heads},{heads},4096,4096,128",
    "causal": "--shape=1,{heads},{heads},4096,4096,128 --causal",
    "window": "--shape=1,{heads},{heads},4096,4096,128 --causal --window=1024,-1",
    "backward": "--shape=1,{heads},{heads},2048,2048,128 --causal --backward",
    "decode": "--shape={heads},32,8,1,4096,128 --paged",
}
_FIGURES = (
    "{device_us:.1f} us on the device, {round_trip_us:.1f} in all; {tflops:.1f} TFLOPS, {gb_per_s:.0f} GB/s"
)
_BENCHMARKS = ["bert", "bert-padded", "decode-1"]
_GPU_BENCHMARKS = ["llama-prefill", "sdxl", "llama-padded", "t5", "decode-32", "decode-padded"]

_CARDS = Path("/sys/class/drm")
_SETTLE_SECONDS, _SAMPLES = 2.0, 10


def _describe_system(part: Part) -> None:
    part.say(
        f"{platform.system()} {platform.release()} {platform.machine()}, Python {platform.python_version()}"
    )
    for path, pattern in _SYSTEM_FILES.items():
        if os.path.exists(path) and (found := re.search(pattern, Path(path).read_text(errors="replace"))):
            part.say(f"{path}: {found[1]}")
    for name in _VARIABLES.split():
        if name in os.environ:
            part.say(f"{name}={os.environ[name]}")
    part.say(part.run(_abi.program("attnd"), "--version"))

    torch, _, library = part.probe("torch").partition("\nHIP library: ")
    part.say(torch)
    if release := re.search(r"^PyTorch (\d+)\.(\d+)", torch, re.MULTILINE):
        part.target.torch_release = int(release[1]), int(release[2])
        part.target.torch_has_gpu = "sees GPU" in torch
    part.target.hip_library = part.target.hip_library or library.partition("\n")[0].strip() or None


def _find_device(part: Part) -> None:
    """The daemon names its device even if that fails, and the doctor's advice then matters most."""
    try:
        with part.daemon() as daemon:
            part.say(daemon.output())
            part.say(part.attnctl("doctor", *part.target.library_flags))
    except ChildProcessError:
        with part.own_socket():
            part.say(part.attnctl("doctor", *part.target.library_flags))
        raise
    finally:
        if named := re.search(r"serving (\S+): |(\w+:\d+) \(.*\) fails its self-test", part.text()):
            part.target.device = named[1] or named[2]


def _run_self_tests(part: Part) -> None:
    """NVIDIA's driver would take minutes to compile every module."""
    for scope in ["short"] if part.target.device.startswith("cuda") else ["wide", "full"]:
        with part.variables(ATTND_SELF_TEST=scope):
            if part.target.device.startswith(("hip", "cuda")):
                part.say(f"direct mode, {scope}: {part.probe('open')}")
            start = time.monotonic()
            with part.daemon():
                part.say(f"the daemon, {scope}: started in {time.monotonic() - start:.2f} s")


def _check_conformance(part: Part) -> None:
    """A case that ends the daemon costs the others nothing: they get a new one."""
    waiting, passed = list(CASES), 0
    try:
        while waiting:
            with part.daemon() as daemon:
                while waiting and daemon.status is None:
                    failures = part.failures
                    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                        output = part.attnctl("submit", "--check", *waiting[0].write(Path(folder)))
                    case = waiting.pop(0)
                    if part.failures > failures:
                        part.say(f"{case.name}: {output}")
                        part.pause(0.2)  # for a daemon that has lost its card to end
                    else:
                        passed += 1
    finally:
        part.say(
            f"{passed} of {len(CASES)} cases passed" + (f"; stopped at {waiting[0].name}" if waiting else "")
        )


def _bench(part: Part, title: str, flags: str) -> None:
    with part.daemon():
        output = part.attnctl("bench", "--json", "--duration=0.3", *flags.split())
    try:
        output = _FIGURES.format_map(json.loads(output[output.index("{") :]))
    except ValueError:
        part.failures += 1
    part.say(f"{title} ({flags}): {output}")


def _time_daemon(part: Part) -> None:
    for title, flags in _TIMINGS.items():
        _bench(part, title, flags.format(heads=1 if part.target.device == "cpu" else 16))


def _time_beside_pytorch(part: Part) -> None:
    target = part.target
    if not target.torch_release or target.torch_release < (2, 5):
        raise NotApplicableError("it needs PyTorch 2.5 or later")
    if target.device != "cpu" and not target.torch_has_gpu:
        raise NotApplicableError("this PyTorch has no GPU")
    # FlexAttention needs a compiler.
    command = [sys.executable, "-m", "attnd._benchmark", "--without=flex", *_BENCHMARKS]
    if target.device == "cpu":
        with part.daemon():
            part.say(part.run(*command, "--dtype=bf16", "--device=cpu"))
        return
    # Without this, PyTorch leaves its fused attention off on most Radeons.
    with part.variables(TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL="1"):
        part.say(
            part.run(
                *command, *_GPU_BENCHMARKS, "--dtype=fp16", f"--device={target.device.replace('hip', 'cuda')}"
            )
        )


def _need_amd(part: Part) -> None:
    if not part.target.is_amd:
        raise NotApplicableError("it is for AMD cards")


def _time_arguments(part: Part) -> None:
    _need_amd(part)
    for value, place in ("1", "device"), ("0", "host"):
        with part.variables(HIP_FORCE_DEV_KERNARG=value):
            _bench(part, f"in {place} memory", "--shape=1,8,2,1,256,64")


def _sample_load(part: Part, title: str, cards: list[Path]) -> None:
    part.pause(_SETTLE_SECONDS)
    for card in cards:
        sensors = [(card / "gpu_busy_percent", 1.0, "% busy")]
        sensors += [(path, 1e-6, " W") for path in card.glob("hwmon/*/power1_[ai]*")]
        samples = []
        for _ in range(_SAMPLES):
            part.pause(0.05)
            samples.append([_read_sensor(path) * factor for path, factor, _ in sensors])
        means = (statistics.fmean(column) for column in zip(*samples, strict=True))
        figures = (f"{mean:.0f}{unit}" for mean, (_, _, unit) in zip(means, sensors, strict=True))
        part.say(f"{title}: {card.resolve().name} is {', '.join(figures)}")


def _read_sensor(path: Path) -> float:
    """A card that is asleep refuses to be read."""
    try:
        return float(path.read_text())
    except (OSError, ValueError):
        return float("nan")


def _measure_idle_load(part: Part) -> None:
    _need_amd(part)
    cards = sorted(path.parent for path in _CARDS.glob("card*/device/gpu_busy_percent"))
    if not cards:
        raise NotApplicableError("the driver does not show the card's load")
    _sample_load(part, "with nothing running", cards)
    with part.start(*part.probe_command("hold")) as program:
        part.await_output(program, "opened")
        _sample_load(part, "beside a program in direct mode", cards)
    for title, variables in ("its own number of", {}), ("four", {"GPU_MAX_HW_QUEUES": "4"}):
        with part.variables(**variables), part.daemon():
            _sample_load(part, f"beside a new daemon with {title} hardware queues", cards)
            output = part.attnctl("bench", "--shape=1,2,2,64,64,64", "--clients=3", "--duration=0.1")
            if part.failures:
                part.say(output)
            _sample_load(part, "and after it has had three clients", cards)


def _share_memory(part: Part) -> None:
    """A refusal is a finding and no failure, since each driver has only some of these ways."""
    _need_amd(part)
    if system.gpus_are_wddm():
        raise NotApplicableError("Windows and WSL2 share no device memory")
    for title, probe, variables in [
        ("the daemon's KV pages, mapped", "pages", {}),
        ("by descriptor", "descriptor", {}),
        ("by IPC handle, legacy mode", "handle", {"HSA_ENABLE_IPC_MODE_LEGACY": "1"}),
        ("by IPC handle, dma-buf mode", "handle", {"HSA_ENABLE_IPC_MODE_LEGACY": "0"}),
    ]:
        with part.variables(**variables), part.daemon():
            part.say(f"{title}: {part.probe(probe)}")


@dataclasses.dataclass(frozen=True)
class Description:
    title: str
    weight: int  # its share of the time; about the seconds that it gets if every part uses all of its own
    perform: Callable[[Part], None]


# The others depend on what these find.
ALWAYS = ("system", "device")

PARTS = {
    "system": Description("The system", 30, _describe_system),
    "device": Description("The device", 15, _find_device),
    "self-test": Description("The self-test", 25, _run_self_tests),
    "conformance": Description("Conformance", 60, _check_conformance),
    "timing": Description("Times in the daemon", 20, _time_daemon),
    "pytorch": Description("Times beside PyTorch", 65, _time_beside_pytorch),
    "arguments": Description("A short decode step, by where its kernel's arguments lie", 10, _time_arguments),
    "idle": Description("The card's load when it is idle", 30, _measure_idle_load),
    "sharing": Description("Sharing device memory with the daemon", 25, _share_memory),
}
