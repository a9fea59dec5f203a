"""What the estimates assume of each chip. Cycles are those of one SIMD for one wave's instruction."""

import dataclasses
import re
from pathlib import Path

LDS_BYTES_A_CYCLE = 128
MATRIX_MACS_A_CYCLE = 128  # in 16-bit types, on both chips

TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_")
QUARTER_RATE = re.compile(r"v_(mul_lo_u32|mul_hi_[ui]32$|mad_[ui]64_[ui]32)")


@dataclasses.dataclass(frozen=True)
class Chip:
    name: str
    code_target: str
    registers: int  # of a SIMD, for each lane
    register_granule: int
    wave_lanes: int
    vector_cycles: int  # of a full-rate instruction; a packed or dual-issued pair counts as one
    simds_on_lds: int  # that share LDS_BYTES_A_CYCLE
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
_FAMILIES = {"CDNA2": (64, 4, 4, 4, 64 << 10, 8), "RDNA3": (32, 1, 2, 4, 128 << 10, 16)}
_FAMILIES |= dict.fromkeys(("RDNA2", "RDNA4"), _FAMILIES["RDNA3"])
_GRANULES = 64  # in a register file, in both families
_TABLE = (Path(__file__).resolve().parents[2] / "kernels/gpu/chips.def").read_text()
CHIPS = {
    name: Chip(name, target, int(registers), int(registers) // _GRANULES, *_FAMILIES[family])
    for name, _, family, target, *_, registers in (
        row.split(", ") for row in re.findall(r"\nCHIP\((.*)\)", _TABLE)
    )
}
