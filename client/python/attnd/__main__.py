"""python -m attnd: `run` gives an unmodified program attnd as its attention, `comfyui` installs a node,
and `report` tests a card."""

from __future__ import annotations

import argparse
import atexit
import builtins
import importlib.machinery
import io
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from types import ModuleType

from . import _fork, _launcher
from ._tally import Tally


def _report(tally: Tally, pid: int) -> None:
    if os.getpid() != pid:
        return
    totals = tally.totals()
    forward, backward = totals["served", "forward"], totals["served", "backward"]
    line = f"attnd: served {forward + backward} calls ({forward} forward, {backward} backward)"
    for (group, reason), count in totals.items():
        if group == "declined":
            line += f"; left {count} to PyTorch for {reason}"
    print(line, file=sys.stderr)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m attnd")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("report", help="test and time a card, and write a file to attach to an issue")
    comfyui = commands.add_parser(
        "comfyui",
        help="install the attnd node in ComfyUI",
        description="Writes one file in ComfyUI's custom_nodes. Any Python that has attnd may run this.",
    )
    comfyui.add_argument("folder", metavar="FOLDER", help="ComfyUI's folder, or the portable one around it")
    comfyui.add_argument("--remove", action="store_true", help="remove the node")
    run = commands.add_parser(
        "run",
        help="run a program with its attention computed by attnd",
        usage="%(prog)s [--share] [--no-LIBRARY] [-m] PROGRAM [ARGUMENT ...]",
        description="Runs a Python program with PyTorch's scaled_dot_product_attention routed to attnd, and "
        "with attnd as its flash_attn, sageattention and xformers. Reports at the end how many calls attnd "
        "served. Its children count too.",
        epilog="example: python -m attnd run main.py --listen",
    )
    run.add_argument(
        "-m", dest="is_module", action="store_true", help="PROGRAM is a module, as for python -m"
    )
    run.add_argument(
        "--share", action="store_true", help="as if attnd.transformers.share() were called on every model"
    )
    for library in _launcher.LIBRARIES:
        flag = "--no-" + library.replace("_", "-")
        run.add_argument(flag, action="store_true", help=f"leave `import {library}` as it is")
    run.add_argument("program", nargs=argparse.REMAINDER, metavar="PROGRAM")
    parsed = parser.parse_args(arguments)
    if parsed.command != "run":
        return parsed
    if not parsed.program:
        run.error("name the program to run")
    if not parsed.is_module and not os.path.exists(parsed.program[0]):
        run.error(f"there is no file {parsed.program[0]}")
    return parsed


def _run_as_main(program: str, is_module: bool) -> None:
    """As the interpreter does it. runpy's public functions would leave __file__ relative, and take __main__
    away from the threads and exit handlers that outlive its last line."""
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    if is_module:
        run_module(program)
        return

    path = os.path.abspath(program)
    if sys.path[0] == os.getcwd():
        del sys.path[0]
    if pkgutil.get_importer(path):
        sys.path.insert(0, path)
        run_module("__main__", alter_argv=False)
        return
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    module.__file__, module.__loader__ = path, importlib.machinery.SourceFileLoader("__main__", path)
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(module))


def main() -> None:
    if sys.argv[1:2] == ["report"]:
        sys.exit(_fork.load("_report").main(sys.argv[2:]))
    parsed = _parse(sys.argv[1:])
    if parsed.command == "comfyui":
        sys.exit(_fork.load("_comfyui_install").main(parsed.folder, parsed.remove))
    sys.argv = parsed.program
    libraries = [library for library in _launcher.LIBRARIES if not getattr(parsed, f"no_{library}")]
    atexit.register(_report, _launcher.start(libraries, parsed.share), os.getpid())
    _run_as_main(sys.argv[0], parsed.is_module)


if __name__ == "__main__":
    main()
