"""Tests of the backend in vLLM itself, on the CPU. scripts/test-vllm runs them."""

import os
import sys
from pathlib import Path

import cpu_runner
import pytest
import tomllib

# vLLM reports nothing, runs in this process, and opens sockets only on the loopback interface.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_CPU_CI_ENV="1",  # torch.compile traces a model and generates no code
    ATTND_DEVICE="cpu",
)


@pytest.fixture(scope="session", autouse=True)
def installed(tmp_path_factory):
    """The checkout, with the entry points that its wheel has."""
    project = tomllib.loads(Path(__file__).parents[2].joinpath("pyproject.toml").read_text())["project"]
    metadata = tmp_path_factory.mktemp("site") / "attnd-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: attnd\nVersion: 0\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, points in project["entry-points"].items():
            print(
                f"[{group}]", *(f"{name} = {target}" for name, target in points.items()), sep="\n", file=file
            )
    sys.path.append(str(metadata.parent))
    cpu_runner.install()
