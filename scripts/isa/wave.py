"""A wave's registers, and the operands that name them."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable

from .arithmetic import WORD, from_float
from .memory import Memory
from .value import DATA, PartlyKnown, Unknown, Value, first_unknown, known, lanewise, select


@functools.cache
def lane_bits(mask: int, lanes: int) -> tuple[int, ...]:
    return tuple(mask >> lane & 1 for lane in range(lanes))


def word_of(value: Value, first: int) -> Value:
    if type(value) is int:
        return value >> first & WORD
    if type(value) is list:
        return [number >> first & WORD for number in value]
    return value if type(value) is Unknown else lanewise(lambda number: number >> first & WORD, value)


@dataclasses.dataclass
class Wave:
    lanes: int
    memory: Memory
    lds: Memory
    registers: dict[str, Value] = dataclasses.field(default_factory=lambda: collections.defaultdict(int))
    active: tuple[int, ...] = ()  # a bit for each lane, from exec
    is_whole: bool = True  # every lane is active

    def __post_init__(self) -> None:
        self.exec, self.vcc = (registers_in(name)[: self.lanes // 32] for name in ("exec", "vcc"))
        self.write(self.exec, (1 << self.lanes) - 1)

    def read(self, names: tuple[str, ...]) -> Value:
        """One register, or a pair as one number. Where only a result's lower half is wanted, the compiler
        leaves anything in a source's upper half, so a tensor's numbers there count as 0."""
        if len(names) == 1:
            return self.registers[names[0]]
        low, high = self.registers[names[0]], self.registers[names[1]]
        if type(low) is int and type(high) is int:
            return high << 32 | low
        if high is DATA or type(high) is PartlyKnown:
            return low
        return lanewise(lambda low, high: high << 32 | low, low, high)

    def set(self, name: str, value: Value) -> None:
        """Only the active lanes of a vector register change."""
        if not self.is_whole and name[0] in "va" and name[1] != "c":
            value = select(self.active, value, self.registers[name])
        self.registers[name] = value

    def write(self, names: tuple[str, ...], value: Value) -> None:
        """Drops the bits that do not fit."""
        for place, name in enumerate(names):
            self.set(name, word_of(value, 32 * place))
        if "exec_lo" in names or "exec_hi" in names:
            self.active = lane_bits(known(self.read(self.exec), "exec"), self.lanes)
            self.is_whole = 0 not in self.active


Reader = Callable[[Wave], Value]
FIELDS = {"l": (0, 16), "h": (16, 16)} | {
    f"{unit}_{n}": (n * bits, bits) for unit, bits in (("WORD", 16), ("BYTE", 8)) for n in range(32 // bits)
}


@functools.cache
def registers_in(operand: str) -> tuple[str, ...]:
    if span := re.search(r"\b([sva]|ttmp)\[(\d+):(\d+)]", operand):
        return tuple(f"{span[1]}{number}" for number in range(int(span[2]), int(span[3]) + 1))
    if operand in ("vcc", "exec"):
        return f"{operand}_lo", f"{operand}_hi"
    name = re.search(r"\b(([sva]|ttmp)\d+|(vcc|exec)_(lo|hi)|m0)\b", operand)
    return (name[1],) if name else ()


def constant_in(operand: str, bits: int) -> Value:
    if operand in ("off", "null"):
        return 0
    if re.fullmatch(r"-?\d+|0x[0-9a-f]+", operand):
        return int(operand, 0) & (1 << bits) - 1
    return from_float(float(operand)) if re.fullmatch(r"-?\d+\.\d+", operand) else Unknown(operand)


def reader(operand: str, bits: int = 32, field: str = "") -> Reader:
    """`bits` is the width of a constant, and `field` the part of a register that SDWA selects."""
    if not (names := registers_in(operand)):
        constant = constant_in(operand, bits)
        return lambda _: constant
    if len(names) > 2 or "sext" in operand:
        return lambda wave: first_unknown(wave.registers[name] for name in names) or Unknown(operand)
    if part := FIELDS.get(field or operand.partition(".")[2]):
        first, count = part
        return lambda wave: lanewise(lambda word: word >> first & (1 << count) - 1, wave.read(names))
    if "|" in operand or operand[0] == "-":
        kept, flipped = WORD >> ("|" in operand), (operand[0] == "-") << 31
        return lambda wave: lanewise(lambda word: word & kept ^ flipped, wave.read(names))
    return (lambda wave: wave.registers[names[0]]) if len(names) == 1 else lambda wave: wave.read(names)
