"""The package as a user gets it: built by pip, and installed in a new environment outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import ROOT

# The GPU kernels take minutes to build, and are the same files as in any other build.
CPU_ONLY = "--config-settings=setup-args=-Dgpu_targets="
# So does optimising the rest, which changes nothing about how it is packaged.
UNOPTIMISED = "--config-settings=setup-args=-Dc_args=-O0 -g0 -DCPU_TEST_BUILD"


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def pip(*arguments, python=sys.executable):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return run(sys.executable, "-m", "pip", "--python", python, *arguments, env=clean)


def check_installed(folder, environment, *requirement):
    """Runs the README's example, and the commands."""
    programs = folder / "venv/bin"
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    pip("install", "--no-compile", *requirement, python=programs / "python")
    environment = {name: environment[name] for name in ("XDG_RUNTIME_DIR", "ATTND_DEVICE", "PATH")}
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    result = run(programs / "python", "-c", example, cwd=folder, env=environment)
    assert result.stdout == "(1, 1024, 8, 64)\n"
    assert "started a private one" in result.stderr
    for command in ("attnd", "attnctl"):
        assert command in run(programs / command, "--help", env=environment).stdout
    plugins = "import importlib.metadata as m; m.entry_points(group='vllm.general_plugins')['attnd'].load()"
    run(programs / "python", "-c", plugins, cwd=folder, env=environment)


def test_a_repaired_wheel_is_self_contained(tmp_path, alone):
    pytest.importorskip("auditwheel")
    if not shutil.which("patchelf"):
        pytest.skip("needs patchelf")
    pip("wheel", "--no-deps", CPU_ONLY, UNOPTIMISED, "--wheel-dir", tmp_path / "built", ROOT)
    run(
        sys.executable,
        "-m",
        "auditwheel",
        "repair",
        "-w",
        tmp_path / "repaired",
        *(tmp_path / "built").iterdir(),
    )
    (wheel,) = (tmp_path / "repaired").iterdir()
    assert "-py3-none-manylinux" in wheel.name

    with zipfile.ZipFile(wheel) as archive:
        names = [name.split(".data/purelib/")[-1] for name in archive.namelist()]
    package = ROOT / "client/python"
    sources = [path for path in (package / "attnd").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert {str(path.relative_to(package)) for path in sources} <= set(names)
    carried = {
        re.match(r"attnd.libs/lib([a-z]+)", name)[1] for name in names if name.startswith("attnd.libs/lib")
    }
    assert carried - {"msgpackc", "msgpack"} == {"uv", "inih", "jansson", "sodium", "sqlite", "xxhash"}
    check_installed(tmp_path, alone, wheel)


@pytest.mark.large
def test_install_from_a_git_url(tmp_path, alone):
    check_installed(tmp_path, alone, CPU_ONLY, f"git+file://{ROOT}")
