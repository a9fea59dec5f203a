"""Global memory and the LDS, and the cycles that the LDS takes for a wave's addresses."""

import collections
import functools

from .value import DATA, Value

BANKS = 32  # of 4 bytes


class Memory:
    """Whatever has not been written holds a tensor's numbers."""

    def __init__(self) -> None:
        self.words = dict[int, Value]()
        self.bytes_read = collections.Counter[int]()  # by the upper half of the address

    def place(self, address: int, content: bytes) -> None:
        for start in range(0, len(content), 4):
            self.words[address + start] = int.from_bytes(content[start : start + 4], "little")

    def load(self, address: int, size: int = 4) -> Value:
        word = self.words.get(address & -4, DATA)
        return word >> address % 4 * 8 & (1 << size * 8) - 1 if isinstance(word, int) else word

    def store(self, address: int, value: Value, size: int = 4) -> None:
        if value is DATA:
            self.words.pop(address & -4, None)
            return
        if size < 4 and isinstance(value, int):
            old, shift, ones = self.load(address & -4), address % 4 * 8, (1 << size * 8) - 1
            value = (old if isinstance(old, int) else 0) & ~(ones << shift) | (value & ones) << shift
        self.words[address & -4] = value


def phase_of(lane: int, size: int, is_write: bool) -> int:
    """A phase is 128 bytes' worth of neighbouring lanes, except in a 16-byte read. That pairs lanes 0-3 with
    20-23, 4-7 with 16-19, 8-11 with 28-31 and 12-15 with 24-27, and likewise from 32 on."""
    if size == 16 and not is_write:
        return lane // 32 * 4 + (lane // 4 % 4 ^ lane // 16 % 2)
    return lane // (BANKS // (1 if size <= 4 else 2 if size == 8 else 4))


@functools.cache
def lds_cycles(addresses: tuple[int | None, ...], size: int, is_write: bool) -> tuple[int, int]:
    """With conflicts and without. A phase takes a cycle for each different word of its busiest bank. An
    inactive lane's address is None."""
    phases = collections.defaultdict[int, set[int]](set)
    for lane, address in enumerate(addresses):
        if address is not None:
            phases[phase_of(lane, size, is_write)].update(range(address // 4, (address + size + 3) // 4))
    busiest = (max(collections.Counter(word % BANKS for word in words).values()) for words in phases.values())
    return sum(busiest), len(phases)
