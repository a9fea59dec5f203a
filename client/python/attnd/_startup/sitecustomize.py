"""Python imports this as it starts, in each process under `python -m attnd run`."""

import importlib
import importlib.util
import os
import sys


def _join() -> None:
    """A child may be another Python, which has another attnd or none."""
    package = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    spec = importlib.util.find_spec("attnd")
    if spec and spec.origin and os.path.dirname(os.path.realpath(spec.origin)) == package:
        importlib.import_module("attnd._launcher").join_parent()


def _import_hidden_module() -> None:
    """The user's or the system's module of this name must run too."""
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


try:
    _import_hidden_module()
finally:
    _join()
