"""A code object's kernels, from its notes and its disassembly."""

import dataclasses
import enum
import functools
import re
import shutil
import subprocess
from pathlib import Path

from .chip import LDS_BYTES_A_CYCLE, MATRIX_MACS_A_CYCLE, QUARTER_RATE, TRANSCENDENTAL, Chip

LINE = re.compile(r"\s+(\w+)\s*(.*?)\s*// ([0-9A-F]+):")
LDS_ACCESS = re.compile(r"ds_(read|load|write|store)(2|_2addr)?(?:st64|_stride64)?_[biu](\d+)")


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
    (re.compile(r"v_(mfma|wmma)_"), Kind.MATRIX),
    (TRANSCENDENTAL, Kind.TRANSCENDENTAL),
    (re.compile(r"v_"), Kind.VECTOR),
    (re.compile(r"ds_(read|load)"), Kind.LDS_READ),
    (re.compile(r"ds_(b?permute|swizzle)"), Kind.SHUFFLE),
    (re.compile(r"ds_"), Kind.LDS_WRITE),
    (re.compile(r"(global|flat|buffer|scratch)_load"), Kind.GLOBAL_LOAD),
    (re.compile(r"(global|flat|buffer|scratch)_(store|atomic)"), Kind.GLOBAL_STORE),
    (re.compile(r"s_barrier"), Kind.BARRIER),
]


@functools.cache
def kind_of(opcode: str) -> Kind:
    return next((kind for pattern, kind in KINDS if pattern.match(opcode)), Kind.SCALAR)


@dataclasses.dataclass(frozen=True)
class Instruction:
    address: int
    opcode: str
    operands: str

    @property
    def kind(self) -> Kind:
        return kind_of(self.opcode)

    @property
    def target(self) -> int | None:
        """Where a branch goes."""
        if not self.opcode.startswith(("s_branch", "s_cbranch")):
            return None
        words = (int(self.operands) ^ 0x8000) - 0x8000
        return self.address + 4 + 4 * words

    @property
    def is_wide_load(self) -> bool:
        return self.opcode in ("global_load_dwordx4", "global_load_b128")

    @property
    def lds_parts(self) -> tuple[int, int]:
        """How many accesses a lane makes, and the bytes of each."""
        access = LDS_ACCESS.match(self.opcode)
        return (2 if access[2] else 1, int(access[3]) // 8) if access else (1, 4)

    def lds_cycles(self, chip: Chip) -> int:
        """Without bank conflicts."""
        if not self.opcode.startswith("ds_"):
            return 0
        parts, size = self.lds_parts
        return parts * chip.wave_lanes * max(size, 4) // LDS_BYTES_A_CYCLE

    def alu_cycles(self, chip: Chip) -> int:
        if shape := re.match(r"v_(?:mfma|wmma)_f32_(\d+)x(\d+)x(\d+)(f32)?", self.opcode):
            macs = int(shape[1]) * int(shape[2]) * int(shape[3])
            return macs // MATRIX_MACS_A_CYCLE * (4 if shape[4] else 1)
        if self.kind is Kind.TRANSCENDENTAL or QUARTER_RATE.match(self.opcode):
            return 4 * chip.vector_cycles
        return chip.vector_cycles if self.kind is Kind.VECTOR else 0


@dataclasses.dataclass(frozen=True)
class Kernel:
    path: Path
    name: str
    vector_registers: int  # accumulation registers included
    scalar_registers: int
    scratch_bytes: int  # for each lane
    has_dynamic_stack: bool

    @property
    def module(self) -> str:
        return self.path.name.split(".")[0]

    def instructions(self) -> list[Instruction]:
        text = llvm("objdump", f"--disassemble-symbols={self.name}", str(self.path))
        return [
            Instruction(int(m[3], 16), m[1], m[2]) for line in text.splitlines() if (m := LINE.match(line))
        ]


@functools.cache
def llvm_program(tool: str) -> str:
    for name in [*(f"llvm-{tool}-{version}" for version in range(30, 18, -1)), f"llvm-{tool}"]:
        if path := shutil.which(name):
            return path
    raise FileNotFoundError(f"llvm-{tool} is not installed; it comes with LLVM 19 or later")


def llvm(tool: str, *arguments: str) -> str:
    return subprocess.run([llvm_program(tool), *arguments], check=True, capture_output=True, text=True).stdout


def kernels_in(path: Path) -> list[Kernel]:
    entries = re.split(r"^  - ", llvm("readelf", "--notes", str(path)), flags=re.MULTILINE)[1:]
    notes = [dict(re.findall(r"^ {4}\.(\w+): +(\S+)", "    " + entry, re.MULTILINE)) for entry in entries]
    return [
        Kernel(
            path,
            note["name"],
            int(note["vgpr_count"]),
            int(note["sgpr_count"]),
            int(note["private_segment_fixed_size"]),
            note.get("uses_dynamic_stack") == "true",
        )
        for note in notes
        if "name" in note
    ]


def embedded_code_objects(build: Path, chip: Chip) -> list[Path]:
    """Those that the daemon carries, which leaves out stale files."""
    listed = (build / "kernels/gpu/embed/embedded.h").read_text()
    return [build / path for path in re.findall(rf'"{chip.code_target}", "[^"]+", "([^"]+)"', listed)]
