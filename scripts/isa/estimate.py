"""A kernel's cycles for one iteration of its main loop, and from those the matrix share of a pass."""

import collections
import dataclasses
import functools
from pathlib import Path

from .chip import Chip
from .listing import Instruction, Kernel, Kind, kernels_in
from .loop import usual_iterations
from .survey import Job, Launch, launches_of


@dataclasses.dataclass(frozen=True)
class Estimate:
    """Counts and cycles are the mean over a block's waves."""

    chip: Chip
    kernel: Kernel
    launch: Launch
    iterations: list[list[Instruction]]

    @property
    def waves(self) -> float:
        return self.chip.waves(self.kernel.vector_registers, self.launch.threads, self.launch.lds_bytes)

    @property
    def instructions(self) -> list[Instruction]:
        return [instruction for iteration in self.iterations for instruction in iteration]

    def count(self, kind: Kind) -> float:
        return sum(instruction.kind is kind for instruction in self.instructions) / len(self.iterations)

    def opcodes(self) -> dict[str, float]:
        counts = collections.Counter(instruction.opcode for instruction in self.instructions)
        return {opcode: count / len(self.iterations) for opcode, count in counts.most_common()}

    @property
    def matrix_cycles(self) -> float:
        return sum(i.alu_cycles(self.chip) for i in self.instructions if i.kind is Kind.MATRIX) / len(
            self.iterations
        )

    @property
    def alu_cycles(self) -> float:
        """Matrix and other vector instructions, with no overlap."""
        return sum(instruction.alu_cycles(self.chip) for instruction in self.instructions) / len(
            self.iterations
        )

    @property
    def lds_cycles(self) -> float:
        """Of all the SIMDs that share an LDS, conflicts included."""
        total = 0.0
        for instruction in self.instructions:
            cycles: float = instruction.lds_cycles(self.chip)
            if instruction.kind in (Kind.LDS_READ, Kind.LDS_WRITE):
                cycles *= self.launch.conflict_factor(
                    instruction.kind is Kind.LDS_WRITE, instruction.lds_parts[1]
                )
            total += cycles
        return total / len(self.iterations) * self.chip.simds_on_lds

    @property
    def busy_share(self) -> float:
        """The part of the loop's cycles that go to matrix instructions, necessary or not."""
        return self.matrix_cycles / max(self.alu_cycles, self.lds_cycles)


@dataclasses.dataclass(frozen=True)
class Pass:
    name: str
    job: Job
    estimates: list[Estimate]

    @property
    def matrix_share(self) -> float:
        """Products that are computed twice count against it."""
        necessary = (5 if self.name == "backward" else 2) * self.job.product_macs
        return necessary / sum(
            estimate.launch.matrix_macs / estimate.busy_share for estimate in self.estimates
        )


@functools.cache
def main_loop(path: Path, name: str, chip: Chip, threads: int) -> tuple[Kernel, list[list[Instruction]]]:
    kernel = next(kernel for kernel in kernels_in(path) if kernel.name == name)
    return kernel, usual_iterations(kernel.instructions(), chip, threads)


def estimate_launch(build: Path, chip: Chip, launch: Launch) -> Estimate:
    path = build / f"kernels/gpu/embed/{launch.module}.{chip.code_target}.hsaco"
    kernel, iterations = main_loop(path, launch.kernel, chip, launch.threads)
    if not iterations or not all(iterations):
        raise LookupError(f"{launch.module} on {chip.name}: found no main loop")
    return Estimate(chip, kernel, launch, iterations)


def passes_of(build: Path, chip: Chip, job: Job) -> list[Pass]:
    """The forward pass, which is one kernel, and then the backward pass if the job has one."""
    forward, *backward = (estimate_launch(build, chip, launch) for launch in launches_of(build, chip, job))
    return [Pass("forward", job, [forward])] + [Pass("backward", job, backward)] * job.backward
