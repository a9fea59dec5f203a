"""Finds the instructions that a wave executes in a usual iteration of a kernel's main loop.

The main loop is the smallest that holds the most matrix instructions. Its usual iteration is the cheapest
path through it that does all the work: as many matrix instructions, barriers, 128-bit loads and LDS writes as
any path that is open to the wave. That leaves out the blocks for edges and for rescaling.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable

from .chip import Chip
from .constants import ONES, Known, branch_is_taken, execute, needed_before
from .listing import Instruction, Kind

Merit = tuple[int, ...]
Way = tuple[Merit, list[Instruction]]


@dataclasses.dataclass(eq=False)
class Block:
    instructions: list[Instruction]
    taken: "Block | None" = None
    following: "Block | None" = None
    sources: list["Block"] = dataclasses.field(default_factory=list)

    @property
    def successors(self) -> list["Block"]:
        return [block for block in (self.following, self.taken) if block]


def split_blocks(instructions: list[Instruction]) -> list[Block]:
    targets = {instruction.target for instruction in instructions}
    blocks, ended = list[Block](), True
    for instruction in instructions:
        if ended or instruction.address in targets:
            blocks.append(Block([]))
        blocks[-1].instructions.append(instruction)
        ended = instruction.target is not None or instruction.opcode == "s_endpgm"

    at = {block.instructions[0].address: block for block in blocks}
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        last = block.instructions[-1]
        block.taken = None if last.target is None else at[last.target]
        block.following = None if last.opcode in ("s_branch", "s_endpgm") else following
        for successor in block.successors:
            successor.sources.append(block)
    return blocks


def reach(starts: Iterable[Block], step: Callable[[Block], list[Block]], within: set[Block]) -> set[Block]:
    found, waiting = set[Block](), list(starts)
    while waiting:
        if (block := waiting.pop()) in within and block not in found:
            found.add(block)
            waiting += step(block)
    return found


def matrix_count(blocks: Iterable[Block]) -> int:
    return sum(instruction.kind is Kind.MATRIX for block in blocks for instruction in block.instructions)


def find_main_loop(blocks: set[Block]) -> tuple[Block, set[Block]] | None:
    """Returns its first block and all of its blocks."""
    best, seen = None, set[Block]()
    for block in sorted(blocks, key=lambda block: block.instructions[0].address):
        if block in seen or not matrix_count([block]):
            continue
        cycle = reach(block.successors, lambda b: b.successors, blocks)
        cycle &= reach([block], lambda b: b.sources, blocks)
        seen |= cycle
        if matrix_count(cycle) > matrix_count(best or []):
            best = cycle
    if not best:
        return None
    entries = [block for block in best if not set(block.sources) <= best]
    head = min(entries, key=lambda block: block.instructions[0].address)
    inner = find_main_loop(best - {head})
    return inner if inner and matrix_count(inner[1]) == matrix_count(best) else (head, best)


def leave(block: Block, before: Known) -> list[tuple[Block, Known]]:
    """The blocks that a wave may go on to, with what it knows there."""
    known = dict(before)
    for instruction in block.instructions:
        execute(known, instruction)
    last = block.instructions[-1]
    taken, ways = branch_is_taken(known, last), list[tuple[Block, Known]]()
    for way, is_taken in ((block.following, False), (block.taken, True)):
        if way and taken in (None, is_taken):
            learnt = {"exec": ONES * (is_taken == last.opcode.endswith("nz"))}
            ways.append((way, known | learnt if last.opcode.startswith("s_cbranch_exec") else known))
    return ways


def known_on_arrival(start: Block, thread: int) -> dict[Block, Known]:
    """For each block that a wave can reach, what holds whichever way it comes."""
    states, waiting = {start: {"v0": thread, "exec": ONES}}, {start}
    while waiting:
        block = min(waiting, key=lambda block: block.instructions[0].address)
        waiting.remove(block)
        for way, known in leave(block, states[block]):
            common = dict(known.items() & states.get(way, known).items())
            if common != states.get(way):
                states[way] = common
                waiting.add(way)
    return states


def needed_on_arrival(loop: set[Block]) -> dict[Block, set[str]]:
    """The registers that can decide a later branch. Paths that differ only in others are searched once."""
    needed, waiting = {block: set[str]() for block in loop}, set(loop)
    while waiting:
        block = max(waiting, key=lambda block: block.instructions[0].address)
        waiting.remove(block)
        names = set[str]().union(*(needed.get(way, ()) for way in block.successors))
        names = functools.reduce(needed_before, reversed(block.instructions), names)
        if names != needed[block]:
            needed[block] = names
            waiting |= loop.intersection(block.sources)
    return needed


def block_merit(block: Block, chip: Chip) -> Merit:
    kinds = [instruction.kind for instruction in block.instructions]
    return (
        kinds.count(Kind.MATRIX),
        kinds.count(Kind.BARRIER),
        sum(instruction.is_wide_load for instruction in block.instructions),
        kinds.count(Kind.LDS_WRITE),
        -sum(instruction.alu_cycles(chip) for instruction in block.instructions),
        -len(kinds),
    )


def best_iteration(head: Block, states: dict[Block, Known], merits: dict[Block, Merit]) -> list[Instruction]:
    """An inner loop counts once. If its counter keeps the wave in it, a second search forgets the counter."""

    @functools.cache
    def from_block(block: Block, before: frozenset[tuple[str, int]]) -> Way | None:
        options = list[Way]()
        walking.add(block)
        for way, known in leave(block, dict(before)):
            if way is head:
                options.append(((0,) * len(merits[block]), []))
            elif way in merits and way not in walking:
                facts = (states[way] | {"exec": ONES} if way in inner else known).items()
                if rest := from_block(way, frozenset(fact for fact in facts if fact[0] in needed[way])):
                    options.append(rest)
        walking.remove(block)
        if not options:
            return None
        merit, instructions = max(options, key=lambda option: option[0])
        return tuple(map(operator.add, merit, merits[block])), block.instructions + instructions

    walking, needed, inner = set[Block](), needed_on_arrival(set(merits)), set[Block]()
    start = frozenset((states[head] | {"exec": ONES}).items())
    if not (iteration := from_block(head, start)) or iteration[0][0] < matrix_count(merits):
        body = set(merits) - {head}
        inner = {block for block in body if block in reach(block.successors, lambda b: b.successors, body)}
        from_block.cache_clear()
        iteration = from_block(head, start)
    return iteration[1] if iteration else []


def usual_iteration(start: Block, chip: Chip, thread: int) -> list[Instruction]:
    """The compiler may give waves with different roles each a copy of the loop."""
    states = known_on_arrival(start, thread)
    if not (found := find_main_loop(set(states))):
        return []
    head, loop = found
    return best_iteration(head, states, {block: block_merit(block, chip) for block in loop})


def usual_iterations(instructions: list[Instruction], chip: Chip, threads: int) -> list[list[Instruction]]:
    """One for each wave of a block. It is empty if no loop holds a matrix instruction."""
    start = split_blocks(instructions)[0]
    return [usual_iteration(start, chip, thread) for thread in range(0, threads, chip.wave_lanes)]
