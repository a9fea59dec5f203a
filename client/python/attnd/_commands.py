"""The commands attnd and attnctl, which hand over to the programs that the package carries."""

from __future__ import annotations

import sys
from typing import NoReturn

from . import _abi
from ._system import system


def attnd() -> NoReturn:
    system.become(_abi.program("attnd"), sys.argv[1:])


def attnctl() -> NoReturn:
    system.become(_abi.program("attnctl"), sys.argv[1:])
