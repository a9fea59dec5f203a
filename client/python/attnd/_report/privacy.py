"""Takes out of the report whatever would tell whose machine it is from."""

from __future__ import annotations

import contextlib
import getpass
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

# A GPU's UUID, as in ROCR_VISIBLE_DEVICES, and a Windows account's SID.
_SERIAL_NUMBER = re.compile(r"\b(GPU|MIG)-[0-9a-f-]{8,}|S-1-(5-21|12-1)-[0-9-]+", re.IGNORECASE)

# Of any other path that is not the system's own, only the file's name is left.
_FOLDERS = re.compile(
    r"(?<![\w>/.])/(?!(?:dev|sys|proc|usr|etc|opt/rocm[-\d.]*)/)(?:[^\s/:\"']+/)+"
    r"|\b[A-Z]:[\\/](?:[^\n\\/:\"']+[\\/]+)+",
    re.IGNORECASE,
)


def _folders() -> list[str]:
    """They may have spaces in them, which a pattern could not tell from the end of the path."""
    known = [
        os.path.expanduser("~"),
        tempfile.gettempdir(),
        os.getcwd(),
        sys.prefix,
        str(Path(__file__).parents[2]),
    ]
    return sorted({folder for folder in known if len(Path(folder).parts) > 1}, key=len, reverse=True)


def _names() -> dict[str, str]:
    users = [os.path.basename(os.path.expanduser("~")), os.environ.get("SUDO_USER", "")]
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        users.append(getpass.getuser())
    hosts = [platform.node(), platform.node().partition(".")[0], os.environ.get("USERDOMAIN", "")]
    return dict.fromkeys(hosts, "<host>") | dict.fromkeys(users, "<user>")


def scrub(text: str) -> str:
    for folder in _folders():
        text = re.sub(re.escape(folder) + r"(?![\w-])", lambda _: Path(folder).anchor + "folder", text)  # noqa: B023
    text = _SERIAL_NUMBER.sub("<serial>", _FOLDERS.sub(".../", text))
    names = {name.lower(): stand_in for name, stand_in in _names().items() if name}
    either = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
    return re.sub(
        rf"(?<![^\W_])({either})(?![^\W_])",
        lambda name: names.get(name[1].lower(), "<user>"),
        text,
        flags=re.IGNORECASE,
    )
