"""The libraries' symbols, and the headers' functions, constants and struct layouts on a 64-bit machine."""

import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

HEADERS = [Path(path) for path in os.environ["ATTND_HEADERS"].split(":")]
COMPILER = [*shlex.split(os.environ.get("CC", "cc")), *(f"-I{header.parent}" for header in HEADERS)]
INCLUDES = "".join(f'#include "{header.name}"\n' for header in HEADERS)


def output_of(*command, **options):
    return subprocess.check_output(command, text=True, env=os.environ | {"LC_ALL": "C"}, **options)


def symbols(library):
    soname = re.search(r"SONAME\s+(\S+)", output_of("objdump", "-p", library))[1]
    for line in output_of("nm", "-DP", "--defined-only", library).splitlines():
        name, kind, *_ = line.split()
        if kind == "T":
            yield f"{soname} exports {name}"


def split_declaration(text):
    """Gives ("count", "int [4]") for "int count[4]"."""
    before, name, after = re.fullmatch(r"(.*?)(\w+)(\[.*\]|\)\(.*\))?", " ".join(text.split())).groups("")
    return name, (before + after).strip()


def functions(source):
    for result, name, parameters in re.findall(
        r"^(\w[\w *]*?)\b(attnd_\w+)\(([^)]*)\)", source, re.MULTILINE
    ):
        types = ", ".join(split_declaration(each)[1] for each in parameters.split(","))
        yield f"{result.removeprefix('ATTND_API ')}{name}({types})"


def members(body):
    for statement in body.split(";")[:-1]:
        first, *others = [statement] if "(" in statement else statement.split(",")
        name, kind = split_declaration(first)
        yield name, kind
        yield from ((split_declaration(other)[0], kind) for other in others)


def measurements(source):
    """A format for printf, and its arguments."""
    for name in re.findall(r"(?:#define )?\b(ATTND_\w+)(?: =)? \d", source):
        yield f"{name} is %zu", f"(size_t){name}"
    for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", source, re.DOTALL):
        fields = list(members(body))
        starts = [f"offsetof({struct}, {name})" for name, _ in fields]
        # A member's padding counts: an older program may leave anything there, so no new member can use it.
        for (name, kind), start, end in zip(fields, starts, [*starts[1:], f"sizeof({struct})"], strict=True):
            yield f"{struct}.{name} is {kind} in bytes %zu to %zu", f"{start}, {end}"
    yield "attnd_error never grows past %zu bytes", "sizeof(attnd_error)"


def facts():
    for library in os.environ["ATTND_LIBRARIES"].split(":"):
        yield from symbols(library)
    source = re.sub(r"/\*.*?\*/", "", "".join(header.read_text() for header in HEADERS), flags=re.DOTALL)
    yield from functions(source)

    prints = "".join(f'printf("{text}\\n", {arguments});\n' for text, arguments in measurements(source))
    with tempfile.TemporaryDirectory() as folder:
        program = f"{INCLUDES}#include <stdio.h>\nint main(void) {{\n{prints}}}\n"
        output_of(*COMPILER, "-xc", "-", "-o", f"{folder}/measure", input=program)
        yield from output_of(f"{folder}/measure").splitlines()
