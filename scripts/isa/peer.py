"""A textbook forward pass in Triton, compiled without a card, for the report to show beside attnd's."""

import dataclasses
import struct
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from .chip import Chip
from .job import Job, Plan
from .listing import kernels_in
from .memory import Memory
from .trace import Launch

VERSION = triton.__version__


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int
    step: int
    waves: int


# By a wave's lanes. The report shows the best.
TILINGS = {
    64: [Tiling(128, 64, 4), Tiling(256, 64, 8)],
    32: [Tiling(128, 32, 8), Tiling(128, 64, 8)],
}


@triton.jit
def attention(
    q, k, v, out, per_score, keys, scale,
    DIM: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, OPTION: tl.constexpr,
):  # fmt: skip
    """`per_score` is the mask or the bias. Lengths are whole tiles, and one head is all that there is."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    dims = tl.arange(0, DIM)
    in_step = tl.arange(0, STEP)
    log2e = 1.4426950408889634

    queries = tl.load(q + rows[:, None] * DIM + dims[None, :])
    queries = (queries * scale).to(queries.dtype)
    running_max = tl.full((ROWS,), -1e30, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((ROWS, DIM), tl.float32)
    k_tile = k + dims[:, None] + in_step[None, :] * DIM
    v_tile = v + in_step[:, None] * DIM + dims[None, :]
    score_tile = per_score + rows[:, None] * keys + in_step[None, :]

    for first in range(0, keys, STEP):
        # Applied after the product, either of these has Triton compute each weight twice.
        scores = tl.zeros((ROWS, STEP), tl.float32)
        if OPTION == "mask":
            scores = tl.where(tl.load(score_tile + first) != 0, 0.0, float("-inf"))
        if OPTION == "bias":
            scores = tl.load(score_tile + first).to(tl.float32)
        scores = tl.dot(queries, tl.load(k_tile + first * DIM), scores)

        raised_max = tl.maximum(running_max, tl.max(scores, axis=1) * log2e)
        weights = tl.exp2(scores * log2e - raised_max[:, None])
        shrink = tl.exp2(running_max - raised_max)
        total = total * shrink + tl.sum(weights, axis=1)
        acc = tl.dot(weights.to(queries.dtype), tl.load(v_tile + first * DIM), acc * shrink[:, None])
        running_max = raised_max

    tl.store(out + rows[:, None] * DIM + dims[None, :], (acc / total[:, None]).to(queries.dtype))


def plan_with(folder: Path, chip: Chip, job: Job, tiling: Tiling) -> Plan:
    option = "".join(job.options)
    pointers = dict.fromkeys(("q", "k", "v", "out"), f"*{job.dtype}")
    pointers["per_score"] = "*i8" if option == "mask" else f"*{job.dtype}"
    constants = {"DIM": job.dim, "ROWS": tiling.rows, "STEP": tiling.step, "OPTION": option}
    signature = pointers | {"keys": "i32", "scale": "fp32"} | dict.fromkeys(constants, "constexpr")

    # What Triton's launcher would find out about aligned tensors of under 2 GiB.
    facts = {(n,): [["tt.divisibility", 16], ["tt.pointer_range", 32]] for n in range(len(pointers))}
    facts[(len(pointers),)] = [["tt.divisibility", 16]]
    compiled = triton.compile(
        ASTSource(attention, signature, constants, facts),
        target=GPUTarget("hip", chip.name, chip.wave_lanes),
        options={"num_warps": tiling.waves, "num_stages": 1, "waves_per_eu": 2, "enable_fp_fusion": True},
    )

    path = folder / f"triton_{job.dtype}_{job.dim}_{tiling.rows}x{tiling.step}.{compiled.hash}.hsaco"
    path.write_bytes(compiled.asm["hsaco"])
    addresses = [number + 1 << 32 for number in range(len(pointers))]
    arguments = struct.pack("<5Qif2Q", *addresses, job.keys, 0.125, 0, 0)  # Triton adds two pointers
    sizes = job.queries // tiling.rows, tiling.waves * chip.wave_lanes, compiled.metadata.shared

    # Its layouts may suit the chip's real banks better than the ones that are assumed here.
    return Plan([Launch(kernels_in(path)[0], *sizes, arguments)], Memory(), charges_conflicts=False)


def plans_of(folder: Path, chip: Chip, job: Job) -> list[Plan]:
    """Their code objects go in `folder`. Triton does not compile products for RDNA2."""
    if chip.code_target == "gfx1030":
        return []
    return [plan_with(folder, chip, job, tiling) for tiling in TILINGS[chip.wave_lanes]]
