"""The ctypes declarations against the C headers."""

import ctypes
import os
import re
import shlex
import subprocess

import attnd
from attnd import _abi, _op
from support import ROOT

STRUCTS = {
    "attnd_error": _abi.Failure,
    "attnd_device": _abi.Device,
    "attnd_tensor": _abi.Tensor,
    "attnd_op": _abi.Op,
    "attnd_options": _abi.ClientOptions,
    "attnd_import": _abi.Import,
    "attnd_sequence_shape": _abi.SequenceShape,
    "attnd_model": _abi.Model,
    "attnd_page_layout": _abi.PageLayout,
    "attnd_slab": _abi.Slab,
    "attnd_direct_options": _abi.DirectOptions,
}
HEADERS = [ROOT / "client/attnd.h", ROOT / "client/direct/attnd_direct.h"]


def facts():
    for name, struct in STRUCTS.items():
        yield f"sizeof({name})", ctypes.sizeof(struct)
        for field, kind in struct._fields_:
            member = f"(({name} *)0)->{field}"
            yield f"offsetof({name}, {field})", getattr(struct, field).offset
            yield f"sizeof({member})", ctypes.sizeof(kind)
            yield (
                f"_Generic({member}, float: 1, double: 1, default: 0)",
                int(kind in (ctypes.c_float, ctypes.c_double)),
            )
    numbers = {"ok": _abi.OK, "invalid": _abi.INVALID, "pending": _abi.PENDING, "max_rank": _abi.MAX_RANK}
    numbers |= {name: getattr(_abi, name) for name in ("PAGE_TOKENS", "PAGE_ALIGNMENT", "DIGEST_BYTES")}
    numbers |= _abi.KINDS
    for word, code in _abi.DTYPES.items():
        name = word.replace("bfloat", "bf").replace("float", "fp")
        numbers[name.removesuffix("fn").replace("fnuz", "_fnuz")] = code
    numbers |= {word: words.index(word) for words in _abi.WORDS.values() for word in words}
    for word, number in numbers.items():
        yield "ATTND_" + word.upper().replace("-", "_"), number


def test_structs_and_numbers():
    source = "".join(f'#include "{header}"\n' for header in HEADERS)
    source += "".join(f'_Static_assert({fact} == {value}, "{fact} in Python");\n' for fact, value in facts())
    compiler = shlex.split(os.environ.get("CC", "cc"))
    subprocess.run(
        [*compiler, "-fsyntax-only", f"-I{ROOT}/proto/op", "-xc", "-"], input=source, text=True, check=True
    )


def test_functions_take_as_many_arguments_as_declared():
    headers = "".join(header.read_text() for header in HEADERS)
    for name, (_, *arguments) in (_abi._CLIENT | _abi._DIRECT).items():
        declared = re.search(rf"^\w[^(\n]*\b{name}\(([^)]*)\);", headers, re.MULTILINE)[1]
        assert len(arguments) == (0 if declared == "void" else declared.count(",") + 1), name


def test_every_option_is_documented():
    words = re.findall(r"\w+", attnd.Options.__doc__)
    assert set(_op.OPTION_TYPES) <= set(words)
