"""attnctl doctor, on machines that are made up of folders, and a HIP library that only knows its version."""

import os
import re
import resource
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

VARIABLES = (
    "HSA_OVERRIDE_GFX_VERSION",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
)
MI210, RX7900, RX5700, RAPHAEL = 90010, 110000, 100100, 100306
NOBODY, SOME_GROUP = 65534, 20

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")


class Machine:
    def __init__(self, attnctl, root):
        self.attnctl, self.root = attnctl, root
        self.variables = {name: value for name, value in os.environ.items() if name not in VARIABLES}

    def write(self, path, text=""):
        path = self.root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o666)
        return path

    def plug_in(self, vendor):
        self.write("sys/bus/pci/devices/0000:03:00.0/vendor", vendor + "\n")
        self.write("sys/bus/pci/devices/0000:03:00.0/class", "0x030000\n")

    def install(self, *chips, hip=60342134):
        self.write("dev/kfd")
        self.write("dev/dri/renderD128")
        for node, chip in enumerate([0, *chips], start=8):
            self.write(
                f"sys/class/kfd/kfd/topology/nodes/{node}/properties",
                f"simd_count 1\ngfx_target_version {chip}\n",
            )
        source = self.write("lib/hip.c", f"int hipRuntimeGetVersion(int *v) {{ *v = {hip}; return 0; }}")
        subprocess.run(
            ["cc", "-shared", "-fPIC", source, "-o", self.root / "lib/libamdhip64.so.6"], check=True
        )
        self.variables["ROCM_PATH"] = str(self.root)

    def doctor(self, *flags, status=1, **options):
        return self.attnctl.run(
            "doctor", f"--root={self.root}", *flags, status=status, env=self.variables, **options
        ).stdout

    def doctor_as_nobody(self, *flags):
        """The build may lie where that user cannot read it."""
        program = shutil.copy(self.attnctl.program, self.root)
        libraries = subprocess.run(["ldd", self.attnctl.program], check=True, capture_output=True, text=True)
        for library in re.findall(r"=> (.*/libattnd.*) \(", libraries.stdout):
            shutil.copy(library, self.root)
        self.variables["LD_LIBRARY_PATH"] = str(self.root)
        return self.doctor(
            *flags, executable=program, cwd=self.root, user=NOBODY, group=NOBODY, extra_groups=[]
        )


@pytest.fixture
def machine(attnctl):
    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, 0o755)
        yield Machine(attnctl, Path(root))


def test_no_gpu_is_no_problem(machine):
    printed = machine.doctor(status=0)
    assert "no AMD GPU" in printed and "the daemon has cpu" in printed


def test_healthy_card_that_the_daemon_does_not_use(machine):
    machine.install(MI210)
    printed = machine.doctor(status=0)
    assert "hip:0 is gfx90a" in printed and "HIP 6.3" in printed and "the daemon uses no GPU" in printed


@pytest.mark.parametrize(("vendor", "remedy"), [("0x1002", "modprobe amdgpu"), ("0x10de", "modprobe nvidia")])
def test_card_without_its_driver(machine, vendor, remedy):
    machine.plug_in(vendor)
    assert remedy in machine.doctor()


def test_wsl2_needs_no_kfd(machine):
    machine.plug_in("0x1002")
    machine.install()
    (machine.root / "dev/kfd").rename(machine.root / "dev/dxg")
    printed = machine.doctor(status=0)
    assert "WSL2" in printed and "dev/dxg can be used" in printed and "HIP 6.3" in printed


def test_container_without_render_nodes(machine):
    machine.install(RX7900)
    (machine.root / "dev/dri/renderD128").unlink()
    assert "--device /dev/dri" in machine.doctor()


@needs_root
def test_not_in_the_group(machine):
    machine.install(RX7900)
    os.chown(machine.root / "dev/kfd", 0, SOME_GROUP)
    os.chmod(machine.root / "dev/kfd", 0o660)
    printed = machine.doctor_as_nobody(f"--socket={machine.root}/none")
    assert "dev/kfd: Permission denied" in printed and "usermod -aG" in printed


def test_no_hip_library(machine):
    machine.install(RX7900)
    printed = machine.doctor(f"--hip-library={machine.root}/absent.so")
    assert "no HIP library" in printed and "ROCM_PATH" in printed


def test_old_hip_library(machine):
    machine.install(RX7900, hip=40421432)
    assert "too old" in machine.doctor()


def test_unsupported_chip(machine):
    machine.install(RX5700)
    printed = machine.doctor()
    assert "gfx1010, which attnd does not support" in printed and "--device cpu" in printed


def test_ipc_mode_on_the_kernels_own_driver(machine):
    remedy = "HSA_ENABLE_IPC_MODE_LEGACY=0"
    machine.install(RX7900)
    machine.variables["HSA_ENABLE_IPC_MODE_LEGACY"] = "0"
    assert remedy not in machine.doctor(status=0)
    del machine.variables["HSA_ENABLE_IPC_MODE_LEGACY"]
    assert remedy in machine.doctor(status=0)
    machine.write("sys/module/amdgpu/version", "6.10.5\n")
    assert remedy not in machine.doctor(status=0)


def test_old_nvidia_driver(machine):
    machine.write("dev/nvidiactl")
    source = machine.write("lib/cuda.c", "int cuDriverGetVersion(int *v) { *v = 11020; return 0; }")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", machine.root / "lib/libcuda.so.1"], check=True)
    machine.variables["LD_LIBRARY_PATH"] = f"{machine.root}/lib:{os.environ.get('LD_LIBRARY_PATH', '')}"
    assert "release 515" in machine.doctor()


def test_integrated_gpu_first(machine):
    machine.install(RAPHAEL, RX7900)
    printed = machine.doctor(status=0)
    assert "integrated GPU is listed first" in printed and "--device hip:1" in printed


@pytest.mark.parametrize("name", VARIABLES)
def test_variable_is_set(machine, name):
    machine.variables[name] = "1\x1b"
    assert f"warning  {name}=1\\x1b" in machine.doctor(status=0)


def test_low_memlock_limit(machine):
    machine.install(MI210)
    printed = machine.doctor(
        status=0, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
    )
    assert "memlock limit is 64.0 KiB" in printed and "ulimit -l" in printed


def test_no_daemon(machine):
    assert f"{machine.root}/none" in machine.doctor(f"--socket={machine.root}/none")


@needs_root
@pytest.mark.parametrize("barrier", ["run/attnd.sock", "run"])
def test_socket_permissions(machine, barrier):
    (machine.root / "run").mkdir()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{machine.root}/run/attnd.sock")
        os.chown(machine.root / barrier, 0, SOME_GROUP)
        os.chmod(machine.root / barrier, 0o770)
        printed = machine.doctor_as_nobody(f"--socket={machine.root}/run/attnd.sock")
    assert "attnd.sock: Permission denied" in printed and "usermod -aG" in printed
