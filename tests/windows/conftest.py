"""Tests of the installed wheel, in a Windows Python. run.sh starts them."""

import os
import subprocess
import sys
import textwrap

import pytest
from rig import Daemon


@pytest.fixture(scope="session")
def daemon():
    with Daemon("--device=cpu", "--cpu-threads=2") as started:
        yield started


@pytest.fixture
def python(tmp_path):
    """Runs a script in another Python, with these variables added."""

    def run(source, *arguments, before=(), status=0, cwd=None, **variables):
        script = tmp_path / "main.py"
        script.write_text(textwrap.dedent(source))
        result = subprocess.run(
            [sys.executable, *before, script, *arguments],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            cwd=cwd,
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == status, result.stderr
        return result

    return run
