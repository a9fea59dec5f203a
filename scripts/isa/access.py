"""Carries out the instructions that load and store. Those of the LDS return its cycles."""

import functools
import re
from collections.abc import Callable

from .arithmetic import WORD, signed
from .listing import Instruction, Kind
from .memory import Memory, lds_cycles
from .value import DATA, PartlyKnown, Unknown, Value, each_lane, from_lanes, in_lane, known, lanewise
from .wave import Wave, reader, registers_in

Addresses = tuple[int | None, ...]  # None for an inactive lane
Action = Callable[[Wave], tuple[int, int] | None]


def addresses_in(wave: Wave, value: Value) -> Addresses:
    if type(value) is list and wave.is_whole:
        return tuple(value)
    lanes = zip(wave.active, each_lane(value), strict=False)
    return tuple(known(address, "an address") if active else None for active, address in lanes)


@functools.lru_cache(maxsize=4096)
def words_at(addresses: Addresses, offset: int, size: int) -> frozenset[int]:
    starts = {address + offset & -4 for address in addresses if address is not None}
    return frozenset(start + place for start in starts for place in range(0, size, 4))


def load(memory: Memory, addresses: Addresses, offset: int, size: int) -> list[Value]:
    """A value for each register."""
    if memory.words.keys().isdisjoint(words_at(addresses, offset, size)):
        return [DATA] * -(-size // 4)
    return [
        from_lanes([0 if at is None else memory.load(at + offset + place, min(size, 4)) for at in addresses])
        for place in range(0, size, 4)
    ]


def store(memory: Memory, addresses: Addresses, offset: int, size: int, values: list[Value]) -> None:
    if all(value is DATA for value in values):
        for overwritten in memory.words.keys() & words_at(addresses, offset, size):
            del memory.words[overwritten]
        return
    for place, value in enumerate(values):
        for address, word in zip(addresses, each_lane(value), strict=False):
            if address is not None:
                memory.store(address + offset + 4 * place, word, min(size, 4))


def set_loaded(wave: Wave, opcode: str, size: int, names: tuple[str, ...], values: list[Value]) -> None:
    if size < 4 and re.search(r"_(i8|i16|sbyte|sshort)", opcode):
        values = [lanewise(lambda number: signed(number, size * 8) & WORD, values[0])]
    if "d16" in opcode and values[0] is not DATA:  # to half of a register
        shift, old = 16 * ("_hi" in opcode), wave.registers[names[0]]
        old = 0 if isinstance(old, Unknown | PartlyKnown) else old
        values = [lanewise(lambda a, b: a & 0xFFFF0000 >> shift | (b & 0xFFFF) << shift, old, values[0])]
    for name, value in zip(names, values, strict=True):
        wave.set(name, value)


def lds_action(instruction: Instruction) -> Action:
    is_write, (parts, size) = instruction.kind is Kind.LDS_WRITE, instruction.parts
    operands, modifiers = instruction.arguments
    unit = size * (64 if re.search("st(ride)?64", instruction.opcode) else 1)
    offsets = [int(modifiers.get("offset", "0"), 0)]
    if parts == 2:
        offsets = [int(modifiers.get(f"offset{part}", "0")) * unit for part in range(parts)]
    address, names = reader(operands[0 if is_write else 1]), registers_in(operands[0])

    def act(wave: Wave) -> tuple[int, int]:
        addresses = addresses_in(wave, address(wave))
        if is_write:
            for offset, operand in zip(offsets, operands[1:], strict=True):
                store(wave.lds, addresses, offset, size, [wave.registers[r] for r in registers_in(operand)])
        else:
            values = [value for offset in offsets for value in load(wave.lds, addresses, offset, size)]
            set_loaded(wave, instruction.opcode, size, names, values)
        cycles, least = lds_cycles(addresses, size, is_write)
        return cycles * parts, least * parts

    return act


def shuffle_action(instruction: Instruction) -> Action:
    operands, modifiers = instruction.arguments
    sources = [reader(operand) for operand in operands[1:]]

    def act(wave: Wave) -> tuple[int, int]:
        value = sources[-1](wave)
        if isinstance(value, list) and "bpermute" in instruction.opcode:
            offset, addresses = int(modifiers.get("offset", "0")), addresses_in(wave, sources[0](wave))
            value = from_lanes([in_lane(value, ((at or 0) + offset) // 4 % wave.lanes) for at in addresses])
        elif isinstance(value, list):
            value = Unknown(instruction.opcode)
        wave.set(registers_in(operands[0])[0], value)
        return wave.lanes // 32, wave.lanes // 32

    return act


def spill_action(instruction: Instruction) -> Action:
    """Each word of scratch memory passes for a vector register."""
    operands, modifiers = instruction.arguments
    names = registers_in(next(operand for operand in operands if operand != "off"))
    slots = [f"v@{int(modifiers.get('offset', '0')) + 4 * place}" for place in range(len(names))]
    moves = list(
        zip(names, slots, strict=True) if "load" in instruction.opcode else zip(slots, names, strict=True)
    )

    def act(wave: Wave) -> None:
        for destination, source in moves:
            wave.set(destination, wave.registers[source])

    return act


def global_load_action(instruction: Instruction) -> Action:
    """Stores are left out, since no kernel that is followed reads its own."""
    (destination, *sources), modifiers = instruction.arguments
    names, size, offset = registers_in(destination), instruction.parts[1], int(modifiers.get("offset", "0"))
    if not instruction.opcode.startswith("global_"):
        return lambda wave: wave.write(names, DATA)
    vector, scalar = map(reader, sources)

    def act(wave: Wave) -> None:
        addresses = addresses_in(wave, lanewise(int.__add__, vector(wave), scalar(wave)))
        for address in set(addresses):
            if address is not None:
                wave.memory.bytes_read[address >> 32] += size
        set_loaded(wave, instruction.opcode, size, names, load(wave.memory, addresses, offset, size))

    return act


def scalar_load_action(instruction: Instruction) -> Action:
    (destination, base, offset), modifiers = instruction.arguments
    names, size, parts = registers_in(destination), instruction.parts[1], [reader(base)]
    constant = int(modifiers.get("offset", "0"), 0)
    if "0x" in offset:
        constant += int(offset, 0)
    else:
        parts.append(reader(offset))

    def act(wave: Wave) -> None:
        address = constant + sum(known(part(wave), "an address") for part in parts)
        values = [wave.memory.load(address + place, min(size, 4)) for place in range(0, size, 4)]
        set_loaded(wave, instruction.opcode, size, names, values)

    return act
