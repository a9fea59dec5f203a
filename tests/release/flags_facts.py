"""The flags of attnd and attnctl, the settings file, and the variables that the source reads."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

ATTND, ATTNCTL = os.environ["ATTND"], os.environ["ATTNCTL"]
ROOT = Path(os.environ["ATTND_SOURCE"])


def run(*command):
    result = subprocess.run(
        command, capture_output=True, text=True, check=False, env=os.environ | {"LC_ALL": "C"}
    )
    return result.stdout + result.stderr


def attnctl():
    for command in re.findall(r"^  ([a-z]+) +[A-Z]", run(ATTNCTL, "--help"), re.MULTILINE):
        text = run(ATTNCTL, command, "--help")
        for short, flag, value in re.findall(r"^ {2,6}(?:(-\w), )?(--[\w-]+)(?:=(\S+))?", text, re.MULTILINE):
            for name in filter(None, (short, flag)):
                yield f"attnctl {command} {name}" + (" VALUE" if value else "")
            yield from (f"attnctl {command} {flag}={choice}" for choice in value.split("|") if "|" in value)


def attnd():
    """A flag is listed if the daemon does not deny knowing it."""
    settings = re.findall(r"^\.It Cm ([a-z-]+)$", (ROOT / "packaging/attnd.conf.5").read_text(), re.MULTILINE)
    flags = re.findall(r"^  (--[a-z-]+)[ =]", run(ATTND, "--help"), re.MULTILINE)
    for flag in flags + [f"--{scope}-{setting}" for scope in ("total", "user") for setting in settings]:
        if "no such" not in run(ATTND, f"{flag}=1", "--version"):
            yield f"attnd {flag} VALUE"

    # The daemon stops at the first line that it refuses.
    with tempfile.NamedTemporaryFile("w") as file:
        for section in ("total", "user", "user 0", "cache"):
            for setting in settings:
                for value in ("1", "1K", "1GiB", "unlimited", "yes", "no"):
                    Path(file.name).write_text(f"[{section}]\n{setting} = {value}\nend = 1\n")
                    if f"{file.name}:3:" in run(ATTND, "--config", file.name):
                        yield f"attnd.conf [{section}] {setting} = {value}"


def variables():
    for folder in ("client", "daemon", "driver", "kernels", "os", "proto", "self_test"):
        for path in sorted([*ROOT.glob(f"{folder}/**/*.[ch]"), *ROOT.glob(f"{folder}/**/*.py")]):
            yield from (f"variable {name}" for name in re.findall(r'"(ATTND_[A-Z_]+)"', path.read_text()))


def facts():
    yield from attnctl()
    yield from attnd()
    yield from variables()
