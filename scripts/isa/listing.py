"""A code object's kernels, from its notes and its disassembly."""

import dataclasses
import enum
import functools
import re
import shutil
import struct
import subprocess
from pathlib import Path

from .chip import Chip

LINE = re.compile(r"^\t(\w+) *((?:[^/\n]*[^/\s])?) *// ([0-9A-F]+):", re.MULTILINE)
QUARTER_RATE = re.compile(r"v_(mul_lo_u32|mul_hi_[ui]32$|mad_(co_)?[ui]64_[ui]32)")
ACCESS_BYTES = {"byte": 1, "short": 2, "dword": 4}


class Kind(enum.Enum):
    MATRIX = "matrix"
    VECTOR = "vector"
    TRANSCENDENTAL = "transcendental"
    LDS_READ = "LDS read"
    LDS_WRITE = "LDS write"
    SHUFFLE = "shuffle"  # through the LDS's crossbar, but not its memory
    GLOBAL_LOAD = "global load"
    GLOBAL_STORE = "global store"
    BARRIER = "barrier"
    SCALAR = "scalar"


KINDS = [
    (re.compile(r"v_(mfma_|wmma_|dot2c?_f32|fmac_f32_dpp)"), Kind.MATRIX),  # the last two are RDNA2's
    (re.compile(r"v_(s_)?(exp|log|rcp|rsq|sqrt|sin|cos)_"), Kind.TRANSCENDENTAL),
    (re.compile(r"v_"), Kind.VECTOR),
    (re.compile(r"ds_(read|load)"), Kind.LDS_READ),
    (re.compile(r"ds_(b?permute|swizzle)"), Kind.SHUFFLE),
    (re.compile(r"ds_"), Kind.LDS_WRITE),
    (re.compile(r"(global|flat|buffer|scratch)_load"), Kind.GLOBAL_LOAD),
    (re.compile(r"(global|flat|buffer|scratch)_(store|atomic)"), Kind.GLOBAL_STORE),
    (re.compile(r"s_barrier(_wait)?$"), Kind.BARRIER),
]


@functools.cache
def kind_of(opcode: str) -> Kind:
    return next((kind for pattern, kind in KINDS if pattern.match(opcode)), Kind.SCALAR)


@dataclasses.dataclass(eq=False)
class Instruction:
    address: int
    opcode: str
    operands: str

    def __str__(self) -> str:
        return f"{self.address:#x} {self.opcode} {self.operands}"

    @functools.cached_property
    def kind(self) -> Kind:
        return kind_of(self.opcode)

    @property
    def halves(self) -> list["Instruction"]:
        """Two if it is dual-issued."""
        texts = f"{self.opcode} {self.operands}".split(" :: ")
        return [Instruction(self.address, *text.split(" ", 1)) for text in texts]

    @property
    def arguments(self) -> tuple[list[str], dict[str, str]]:
        """The operands, and the modifiers that follow them."""
        *operands, last = self.operands.split(", ")
        last, *modifiers = last.split(" ")
        return [*operands, last], dict(modifier.partition(":")[::2] for modifier in modifiers)

    @functools.cached_property
    def target(self) -> int:
        """Where a branch goes."""
        return self.address + 4 + 4 * ((int(self.operands) ^ 0x8000) - 0x8000)

    @functools.cached_property
    def parts(self) -> tuple[int, int]:
        """How many accesses a lane makes in a load or store, and the bytes of each."""
        count = 2 if re.match(r"ds_[a-z]+_?2", self.opcode) else 1
        if bits := re.search(r"_[biu](\d+)", self.opcode):
            return count, int(bits[1]) // 8
        unit, times = re.findall(r"(byte|short|dword)x?(\d*)", self.opcode)[0]
        return count, ACCESS_BYTES[unit] * int(times or 1)

    @property
    def is_wide_load(self) -> bool:
        return self.kind is Kind.GLOBAL_LOAD and self.parts[1] == 16

    @property
    def is_spill(self) -> bool:
        return bool(re.match(r"scratch_|buffer_\w+ \S+, off, ", f"{self.opcode} {self.operands}"))

    def matrix_macs(self, chip: Chip) -> int:
        if self.kind is not Kind.MATRIX:
            return 0
        if shape := re.search(r"(\d+)x(\d+)x(\d+)", self.opcode):
            return int(shape[1]) * int(shape[2]) * int(shape[3])
        return chip.wave_lanes * (2 if "dot2" in self.opcode else 1)

    def alu_cycles(self, chip: Chip) -> int:
        if self.kind is Kind.MATRIX:
            return max(self.matrix_macs(chip) // chip.matrix_macs, chip.matrix_cycles)
        if self.kind is Kind.TRANSCENDENTAL or QUARTER_RATE.match(self.opcode):
            return 4 * chip.vector_cycles
        return chip.vector_cycles if self.kind is Kind.VECTOR else 0


@dataclasses.dataclass(frozen=True)
class Kernel:
    path: Path
    name: str
    wave_lanes: int
    vector_registers: int  # accumulation registers included
    scalar_registers: int
    scratch_bytes: int  # for each lane
    has_dynamic_stack: bool
    descriptor: int  # where it lies in the file

    @property
    def module(self) -> str:
        return self.path.name.split(".")[0]

    @functools.cached_property
    def instructions(self) -> list[Instruction]:
        text = llvm("objdump", f"--disassemble-symbols={self.name}", str(self.path))
        return [Instruction(int(address, 16), opcode, rest) for opcode, rest, address in LINE.findall(text)]

    @functools.cached_property
    def places(self) -> dict[int, int]:
        """The index of the instruction at each address."""
        return {instruction.address: place for place, instruction in enumerate(self.instructions)}

    @functools.cached_property
    def initial_registers(self) -> tuple[int, int]:
        """The scalar registers that start with the arguments' address, and with the block's index."""
        resources, enabled = struct.unpack_from("<IH", self.path.read_bytes(), self.descriptor + 52)
        return sum(size for bit, size in enumerate((4, 2, 2)) if enabled >> bit & 1), resources >> 1 & 31


@functools.cache
def llvm_program(tool: str) -> str:
    for name in [*(f"llvm-{tool}-{version}" for version in range(30, 18, -1)), f"llvm-{tool}"]:
        if path := shutil.which(name):
            return path
    raise FileNotFoundError(f"llvm-{tool} is not installed; it comes with LLVM 19 or later")


def llvm(tool: str, *arguments: str) -> str:
    return subprocess.run([llvm_program(tool), *arguments], check=True, capture_output=True, text=True).stdout


def kernels_described(path: Path, text: str) -> list[Kernel]:
    entries = re.split(r"^  - ", text, flags=re.MULTILINE)[1:]
    notes = [dict(re.findall(r"^ {4}\.(\w+): +(\S+)", "    " + entry, re.MULTILINE)) for entry in entries]
    descriptors = {
        name: int(at, 16) for at, name in re.findall(r": ([0-9a-f]{16}) .* (\w+)\.kd$", text, re.M)
    }
    return [
        Kernel(
            path,
            note["name"],
            int(note["wavefront_size"]),
            int(note["vgpr_count"]),
            int(note["sgpr_count"]),
            int(note["private_segment_fixed_size"]),
            note.get("uses_dynamic_stack") == "true",
            descriptors[note["name"]],
        )
        for note in notes
        if "name" in note
    ]


@functools.cache
def kernels_in(*paths: Path) -> list[Kernel]:
    text = llvm("readelf", "--notes", "--dyn-syms", *map(str, paths))
    texts = re.split(r"^File: ", text, flags=re.MULTILINE)[-len(paths) :]
    return [
        kernel for path, each in zip(paths, texts, strict=True) for kernel in kernels_described(path, each)
    ]


def embedded_code_objects(build: Path, chip: Chip) -> list[Path]:
    """Those that the daemon carries, which leaves out stale files."""
    listed = (build / "kernels/gpu/embed/embedded.h").read_text()
    return [build / path for path in re.findall(rf'"{chip.code_target}", "[^"]+", "([^"]+)"', listed)]
