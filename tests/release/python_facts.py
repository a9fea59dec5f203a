"""The Python package's public names and signatures, those of its flash_attn, and its command's flags."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
import typing
from pathlib import Path

import attnd

PACKAGES = ("attnd", "flash_attn")


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").split(".")[0] in PACKAGES


def signature(name, function):
    """A fact for each way to pass each parameter, so that optional ones can be added."""
    parameters = list(inspect.signature(function).parameters.values())
    is_variadic = {each.name: each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters}
    needed = [each.name for each in parameters if each.default is each.empty and not is_variadic[each.name]]
    yield f"{name} needs ({', '.join(needed)})"
    for position, each in enumerate(parameters):
        if is_variadic[each.name]:
            yield f"{name} takes {each.kind.description} arguments"
            continue
        default = "" if each.default is each.empty else "=" + re.sub(r" at 0x\w+", "", repr(each.default))
        place = "by keyword" if each.kind == each.KEYWORD_ONLY else f"at {position}"
        yield f"{name} takes {each.name}{default} {place}"


def describe_class(name, kind):
    yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-1] if base.__name__[0] != "_")
    if typing.is_typeddict(kind):
        yield from (f"{name} has {key}" for key in kind.__annotations__)
        return
    if dataclasses.is_dataclass(kind):
        yield from (f"{name} has {field.name}" for field in dataclasses.fields(kind))
    for member in dict.fromkeys(member for base in kind.__mro__ if is_ours(base) for member in vars(base)):
        if member[0] != "_" or member in ("__init__", "__call__", "__len__", "__enter__", "__exit__"):
            yield from describe(f"{name}.{member}", getattr(kind, member))


def describe(name, thing):
    if inspect.isclass(thing):
        yield from describe_class(name, thing)
    elif callable(thing):
        yield from signature(name, thing)
    else:
        yield f"{name} exists"


def modules():
    sys.path.insert(0, str(Path(attnd.__file__).with_name("_stand_ins")))
    for package in map(importlib.import_module, PACKAGES):
        yield package
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if "._" not in found.name:
                yield importlib.import_module(found.name)


def facts():
    for module in modules():
        own = [name for name, thing in vars(module).items() if name[0] != "_" and is_ours(thing)]
        for name in getattr(module, "__all__", own):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    text = subprocess.check_output([sys.executable, "-B", "-m", "attnd", "run", "--help"], text=True)
    yield from (f"python -m attnd run {flag}" for flag in re.findall(r"^  (--[\w-]+)", text, re.MULTILINE))
