"""What the estimates assume of each chip. Cycles are those of one SIMD for one wave's instruction."""

import dataclasses
import re
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Chip:
    name: str
    code_target: str
    registers: int  # of a SIMD, for each lane
    register_granule: int
    wave_lanes: int
    matrix_macs: int  # in a cycle, at best, in fp16
    matrix_cycles: int  # the least that a matrix instruction takes
    vector_cycles: int  # of a full-rate instruction; a packed or dual-issued pair counts as one
    simds_on_lds: int  # that share the LDS's 128 bytes a cycle
    simds: int  # that share lds_bytes, and over which a block's waves are spread
    lds_bytes: int
    max_waves: int  # on a SIMD

    def waves(self, registers: int, threads: int, lds_bytes: int) -> float:
        """How many waves a SIMD holds, on average. Only whole blocks are resident."""
        granules = -(-max(registers, 1) // self.register_granule)
        slots = min(self.max_waves, self.registers // self.register_granule // granules) * self.simds
        block_waves = -(-threads // self.wave_lanes)
        blocks = min(slots // block_waves, self.lds_bytes // max(lds_bytes, 1))
        return blocks * block_waves / self.simds


# Chip's fields from wave_lanes on.
_CODE_TARGETS = {
    "gfx90a": (64, 128, 32, 4, 4, 4, 64 << 10, 8),
    "gfx942": (64, 256, 16, 4, 4, 4, 64 << 10, 8),
    "gfx950": (64, 512, 16, 4, 4, 4, 160 << 10, 8),
    "gfx1030": (32, 64, 1, 1, 2, 4, 128 << 10, 16),
    "gfx1100": (32, 128, 32, 1, 2, 4, 128 << 10, 16),
    "gfx1200": (32, 256, 16, 1, 2, 4, 128 << 10, 16),
}
_GRANULES = 64  # in a register file
_TABLE = (Path(__file__).resolve().parents[2] / "kernels/gpu/chips.def").read_text()
CHIPS = {
    name: Chip(name, target, int(registers), int(registers) // _GRANULES, *_CODE_TARGETS[target])
    for name, _, _, target, *_, registers in (
        row.split(", ") for row in re.findall(r"\nCHIP\((.*)\)", _TABLE)
    )
}
