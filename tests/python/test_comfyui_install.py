"""`python -m attnd comfyui`, and the file that it installs."""

import os
import subprocess
import sys
from pathlib import Path

import attnd
import pytest
from attnd import _comfyui_install


@pytest.fixture
def portable(tmp_path):
    root = tmp_path / "Comfy's \u00fc\u7d75 portable"
    (root / "ComfyUI" / "custom_nodes").mkdir(parents=True)
    return root


@pytest.fixture
def node(portable):
    return portable / "ComfyUI" / "custom_nodes" / "attnd_node.py"


@pytest.fixture
def command(capsys):
    def run(folder, removes=False, status=0):
        assert _comfyui_install.main(str(folder), removes) == status
        return capsys.readouterr()[status]

    return run


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Another attnd as the one that installs. Its adapter marks what it is given."""
    folder = tmp_path / "another Python \u00e9" / "attnd"
    folder.mkdir(parents=True)
    (folder / "__init__.py").touch()
    (folder / "comfyui.py").write_text("patch_model = patch_vae = str.upper")
    source = Path(attnd.__file__).with_name("_comfyui_node.py").read_text()
    (folder / "_comfyui_node.py").write_text(source + "# Another release.\n")
    monkeypatch.setattr(_comfyui_install, "_PACKAGE", folder)
    return folder


def start_comfyui(node, *path):
    """Loads the node in a Python that has no packages but those on `path`, and runs it."""
    source = f"import runpy, sys; sys.path += {[str(x) for x in path]!a}; "
    source += f"print(*runpy.run_path({str(node)!a})['NODE_CLASS_MAPPINGS']['Attnd']().patch('model', 'vae'))"
    command = [sys.executable, "-Xutf8", "-ISBc", source]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    return result.stdout.strip(), result.stderr


def test_the_command_installs_and_removes(portable, node):
    def run(*flags):
        command = [sys.executable, "-m", "attnd", "comfyui", *flags, portable]
        return subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, text=True)

    assert run().startswith("Installed") and os.listdir(node.parent) == [node.name]
    assert run("--remove").startswith("Removed") and not os.listdir(node.parent)


@pytest.mark.parametrize("tail", ["", '"', "/ComfyUI", "/ComfyUI/", "/ComfyUI/custom_nodes"])
def test_each_way_to_name_the_folder(command, portable, node, tail):
    assert str(node) in command(f"{portable}{tail}") and node.is_file()


def test_a_wrong_folder_is_refused(command, tmp_path):
    assert "there is no folder" in command(tmp_path / "absent", status=1)
    assert "has no custom_nodes" in command(tmp_path, status=1)
    assert not os.listdir(tmp_path)


def test_twice_is_as_once(command, portable, node):
    command(portable)
    # As Git or an editor on Windows may leave it.
    node.write_bytes(text := node.read_text().replace("\n", "\r\n").encode())
    assert "up to date" in command(portable) and node.read_bytes() == text
    assert "Removed" in command(portable, removes=True)
    assert "no attnd node" in command(portable, removes=True)


def test_another_release_replaces_the_node(command, portable, node, request):
    command(portable)
    request.getfixturevalue("package")
    assert command(portable).startswith("Updated") and node.read_text().endswith("# Another release.\n")


@pytest.mark.parametrize("removes", [False, True])
def test_nothing_of_the_users_is_lost(command, portable, node, removes):
    command(portable)
    for theirs in (node.read_bytes() + b"# Mine.\n", b"\xff not UTF-8", b""):
        node.write_bytes(theirs)
        assert "left as it is" in command(portable, removes, status=1) and node.read_bytes() == theirs
    node.unlink()
    node.mkdir()
    assert "left as it is" in command(portable, removes, status=1) and node.is_dir()


def test_the_node_finds_the_attnd_that_installed_it_unless_comfyui_has_one(command, node, package, tmp_path):
    command(node.parent)
    assert start_comfyui(node) == ("MODEL VAE", "")
    (package / "comfyui.py").write_text("patch_model = patch_vae = str.title")
    (tmp_path / "attnd").mkdir()
    assert start_comfyui(node, tmp_path) == ("Model Vae", "")
    (tmp_path / "attnd" / "__init__.py").touch()
    (tmp_path / "attnd" / "comfyui.py").write_text("patch_model = patch_vae = len")
    assert start_comfyui(node, tmp_path) == ("5 3", "")


@pytest.mark.parametrize("missing", ["__init__.py", "comfyui.py"])
def test_workflows_run_without_attnd(command, node, package, missing):
    command(node.parent)
    (package / missing).unlink()
    results, log = start_comfyui(node)
    [warning] = log.splitlines()
    assert results == "model vae" and "attnd cannot be loaded" in warning and sys.executable in warning
