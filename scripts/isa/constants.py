"""Follows the integers that a wave can work out from its thread index alone, as its first lane sees them.

That is enough to tell which branches a wave takes because of its place in the block, and to see through the
flags that the compiler sets when it turns `if (c) a; else b;` into `if (c) a; if (flag) b;`. A lane mask is
held as all ones or all zeros, by that lane's bit. Whatever is not modelled here makes its result unknown.
"""

import functools
import operator
import re
from collections.abc import Callable

from .listing import Instruction, Kind

Known = dict[str, int]  # by register; a register that is absent may hold anything
ONES = 0xFFFFFFFF

ARITHMETIC: dict[str, Callable[..., int]] = {
    "mov": int,
    "movk": int,
    "readfirstlane": int,
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "add": operator.add,
    "sub": operator.sub,
    "lshl": lambda a, b: a << (b & 31),
    "lshr": lambda a, b: a >> (b & 31),
    "lshlrev": lambda a, b: b << (a & 31),
    "lshrrev": lambda a, b: b >> (a & 31),
}
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")} | {
    "lg": operator.ne
}
LEAVES_SCC = re.compile(
    r"s_(mov|cmov|cselect|mul|load|buffer|wait|nop|barrier|delay|clause|c?branch|set|pack)"
)
WRITES_TWO = re.compile(r"v_\w+_co_|v_mad_[iu]64|v_div_scale|v_swap")


@functools.cache
def registers(operand: str) -> list[str]:
    if span := re.fullmatch(r"([sv])\[(\d+):(\d+)]", operand):
        return [f"{span[1]}{number}" for number in range(int(span[2]), int(span[3]) + 1)]
    name = re.fullmatch(r"([sv]\d+|vcc|exec)(_lo|\.[lh])?", operand)
    return [name[1]] if name else []


def value_of(known: Known, operand: str) -> int | None:
    if re.fullmatch(r"-?\d+|0x[0-9a-f]+", operand):
        return int(operand, 0) & ONES
    return known.get(names[0]) if (names := registers(operand)) else None


def compare(name: str, signed: bool, a: int | None, b: int | None) -> int | None:
    if a is None or b is None:
        return None
    bias = 1 << 31 if signed else 0
    return ONES * bool(COMPARISONS[name](a ^ bias, b ^ bias))


def calculate(name: str, sources: list[int | None]) -> int | None:
    for operation, place, decisive, result in (
        ("and", 0, 0, 0),
        ("and", -1, 0, 0),
        ("andn2", 0, 0, 0),
        ("andn2", -1, ONES, 0),
        ("or", 0, ONES, ONES),
        ("or", -1, ONES, ONES),
    ):
        if name == operation and sources[place] == decisive:
            return result
    return ARITHMETIC[name](*sources) & ONES if name in ARITHMETIC and None not in sources else None


def choose(condition: int | None, if_set: int | None, otherwise: int | None) -> int | None:
    return None if condition is None else if_set if condition else otherwise


def effects(known: Known, opcode: str, operands: list[str]) -> dict[str, int | None]:
    """What an ALU instruction writes, by operand."""
    values = [value_of(known, operand) for operand in operands]
    if test := re.match(r"(s_cmpk?|v_cmpx?)_(\w+?)_([iuf])(\d+)", opcode):
        modelled = test[2] in COMPARISONS and test[3] != "f" and test[4] == "32"
        result = compare(test[2], test[3] == "i", *values[-2:]) if modelled else None
        if test[1].startswith("s"):
            return {"scc": result}
        return {"exec" if test[1] == "v_cmpx" else operands[0]: calculate("and", [result, known.get("exec")])}
    if opcode.startswith("s_bitcmp"):
        bit = calculate("and", [calculate("lshr", values), 1])
        return {"scc": compare("eq", False, bit, int(opcode[len("s_bitcmp")]))}

    parts = re.fullmatch(r"[sv]_(\w+?)(_saveexec|_nc)?_[biu](?:32|64)(?:_e32|_e64)?", opcode)
    name = parts[1].replace("_not1", "n2") if parts else ""
    if parts and parts[2] == "_saveexec":
        mask = calculate(name, [values[1], known.get("exec")])
        return {operands[0]: known.get("exec"), "exec": mask, "scc": mask}
    if name == "writelane":  # scalar registers are spilt to the lanes of a vector one
        return {f"{operands[0]}@{operands[2]}": values[1], operands[0]: None}
    if name == "readlane":
        result = known.get(f"{operands[1]}@{operands[2]}")
    elif name == "cselect":
        result = choose(known.get("scc"), values[1], values[2])
    elif name == "cndmask":
        result = choose(values[3] if len(values) > 3 else known.get("vcc"), values[2], values[1])
    else:
        result = calculate(name, values[1:])

    written: dict[str, int | None] = dict.fromkeys(operands[: 2 if WRITES_TWO.match(opcode) else 1])
    if opcode.startswith("s_") and not LEAVES_SCC.match(opcode):
        written["scc"] = None if name in ("add", "sub") else result
    return written | dict.fromkeys(operands[:1], result)


def operations(instruction: Instruction) -> list[tuple[str, list[str]]]:
    """Opcodes and operands: two if it is dual-issued, and none if it writes no register."""
    if instruction.target is not None or instruction.kind in (
        Kind.LDS_WRITE,
        Kind.GLOBAL_STORE,
        Kind.BARRIER,
    ):
        return []
    halves = f"{instruction.opcode} {instruction.operands}".replace("v_dual_", "v_").split(" :: ")
    return [
        (opcode, operands.split(", ")) for opcode, _, operands in (half.partition(" ") for half in halves)
    ]


def execute(known: Known, instruction: Instruction) -> None:
    written = dict[str, int | None]()
    for opcode, operands in operations(instruction):
        written |= effects(known, opcode, operands)
    for operand, value in written.items():
        names = registers(operand) or [operand]
        for name in names:
            known.pop(name, None)
        if value is not None:
            known[names[0]] = value


def needed_before(needed: set[str], instruction: Instruction) -> set[str]:
    """From the registers that can decide a branch after the instruction, those that can before it."""
    if test := re.match(r"s_cbranch_(scc|vcc|exec)", instruction.opcode):
        return needed | {test[1]}
    written, read = set[str](), set[str]()
    for opcode, operands in operations(instruction):
        results = {
            name for operand in effects({}, opcode, operands) for name in registers(operand) or [operand]
        }
        written |= results
        if results & needed:
            sources = operands if re.match(r"s_(bit)?cmp|v_cmpx", opcode) else operands[1:]
            read |= {name for operand in sources for name in registers(operand)} | {"exec"}
            read |= {"scc"} if "cselect" in opcode else {"vcc"} if "cndmask" in opcode else set()
            read |= {"@".join(operands[1:])} if "readlane" in opcode else set()
    return needed - written | read


def branch_is_taken(known: Known, branch: Instruction) -> bool | None:
    test = re.fullmatch(r"s_cbranch_(scc|vcc|exec)(0|1|z|nz)", branch.opcode)
    return None if not test or test[1] not in known else bool(known[test[1]]) == (test[2] in ("1", "nz"))
