"""Follows a block's waves through a code object, and records the instructions that each executes.

Everything that follows from the launch's arguments is computed, lane by lane. A tensor's numbers are not.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .access import Action, global_load_action, lds_action, scalar_load_action, shuffle_action, spill_action
from .alu import alu_action
from .listing import Instruction, Kernel, Kind
from .memory import Memory
from .value import DATA, known
from .wave import Wave, registers_in

ARGUMENTS_ADDRESS = 0x1000
MOST_INSTRUCTIONS = 1_000_000  # of a wave
WITHOUT_RESULT = re.compile(
    r"s_(wait|nop|delay|clause|setprio|sendmsg|inst_|set_inst|setreg|sleep|barrier|endpgm|denorm|round|c?branch)"
    r"|v_nop|buffer_(gl|wb|inv)|global_(inv|wb)"
)


@dataclasses.dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: int
    threads: int
    lds_bytes: int
    arguments: bytes

    @property
    def waves(self) -> int:
        return self.threads // self.kernel.wave_lanes


class Executed(NamedTuple):
    instruction: Instruction
    lds_cycles: int = 0
    least_lds_cycles: int = 0  # if there were no bank conflict


Trace = list[Executed]


class Decoded(NamedTuple):
    executed: Executed
    action: Action | None
    is_taken: Callable[[Wave], bool] | None


def action_of(instruction: Instruction) -> Action | None:
    kind = instruction.kind
    if instruction.is_spill:
        return spill_action(instruction)
    if kind is Kind.GLOBAL_STORE or WITHOUT_RESULT.match(instruction.opcode):
        return None
    if kind is Kind.MATRIX:
        products = dict.fromkeys(registers_in(instruction.arguments[0][0]), DATA)
        return lambda wave: wave.registers.update(products)
    if instruction.opcode.startswith("s_load"):
        return scalar_load_action(instruction)
    makers = {
        Kind.LDS_READ: lds_action,
        Kind.LDS_WRITE: lds_action,
        Kind.SHUFFLE: shuffle_action,
        Kind.GLOBAL_LOAD: global_load_action,
    }
    return makers[kind](instruction) if kind in makers else alu_action(instruction)


def branch_test(instruction: Instruction) -> Callable[[Wave], bool] | None:
    if not (test := re.fullmatch(r"s_cbranch_(scc|vcc|exec)(0|1|z|nz)", instruction.opcode)):
        return (lambda _: True) if instruction.opcode == "s_branch" else None
    register, if_set = test[1], test[2] in ("1", "nz")

    def is_taken(wave: Wave) -> bool:
        names = ("scc",) if register == "scc" else getattr(wave, register)
        return bool(known(wave.read(names), "a branch")) == if_set

    return is_taken


@functools.cache
def decoded(instruction: Instruction) -> Decoded:
    return Decoded(Executed(instruction), action_of(instruction), branch_test(instruction))


def follow(kernel: Kernel, wave: Wave, trace: Trace) -> Iterator[bool]:
    """Yields at each barrier."""
    code, places, place = kernel.instructions, kernel.places, 0
    while (instruction := code[place]).opcode != "s_endpgm":
        try:
            executed, action, is_taken = decoded(instruction)
            cycles = action and action(wave)
            place = places[instruction.target] if is_taken and is_taken(wave) else place + 1
        except LookupError as error:
            raise LookupError(f"{kernel.path.name}, at {instruction}: {error}") from error
        trace.append(Executed(instruction, *cycles) if cycles else executed)
        if is_taken and len(trace) > MOST_INSTRUCTIONS:
            raise LookupError(f"{kernel.path.name}, at {instruction}: the wave does not end")
        if instruction.kind is Kind.BARRIER:
            yield True


def block_traces(launch: Launch, block: int, waves: range, memory: Memory) -> list[Trace]:
    """One for each of those waves of the block."""
    kernel, lds, traces, running = launch.kernel, Memory(), list[Trace](), list[Iterator[bool]]()
    arguments_register, block_register = kernel.initial_registers
    memory.place(ARGUMENTS_ADDRESS, launch.arguments)
    for number in waves:
        wave = Wave(kernel.wave_lanes, memory, lds)
        wave.registers["v0"] = list(range(number * wave.lanes, (number + 1) * wave.lanes))
        wave.registers[f"s{arguments_register}"] = ARGUMENTS_ADDRESS
        wave.registers[f"s{block_register}"] = wave.registers["ttmp9"] = block  # RDNA4 has it in the second
        traces.append([])
        running.append(follow(kernel, wave, traces[-1]))
    while running:
        running = [steps for steps in running if next(steps, False)]
    return traces
