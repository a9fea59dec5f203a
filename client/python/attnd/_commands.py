"""The commands attnd and attnctl, which execute the programs in the package."""

from __future__ import annotations

import sys
from typing import NoReturn

from . import _abi
from ._system import system


def attnd() -> NoReturn:
    system.execute(_abi.program("attnd"), sys.argv[1:])


def attnctl() -> NoReturn:
    system.execute(_abi.program("attnctl"), sys.argv[1:])
