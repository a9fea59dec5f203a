"""Cycles from the instructions that waves execute, and from those a job's matrix share."""

import collections
import dataclasses
import functools

from .chip import Chip
from .job import Job, Plan
from .listing import Instruction, Kind
from .trace import Executed, Launch, Trace, block_traces


@dataclasses.dataclass(frozen=True)
class Tally:
    """Of some waves' instructions, added up."""

    chip: Chip
    traces: list[Trace]
    charges_conflicts: bool

    @functools.cached_property
    def counts(self) -> collections.Counter[Executed]:
        return collections.Counter(executed for trace in self.traces for executed in trace)

    @property
    def instructions(self) -> list[tuple[Instruction, int]]:
        return [(executed.instruction, count) for executed, count in self.counts.items()]

    def count(self, kind: Kind) -> int:
        return sum(count for instruction, count in self.instructions if instruction.kind is kind)

    def opcodes(self) -> collections.Counter[str]:
        counts = collections.Counter[str]()
        for instruction, count in self.instructions:
            counts[instruction.opcode] += count
        return counts

    @property
    def matrix_macs(self) -> int:
        return sum(instruction.matrix_macs(self.chip) * count for instruction, count in self.instructions)

    @property
    def alu_cycles(self) -> int:
        """Matrix and other vector instructions, with no overlap."""
        return sum(instruction.alu_cycles(self.chip) * count for instruction, count in self.instructions)

    @property
    def least_lds_cycles(self) -> int:
        """Of all the SIMDs that share an LDS."""
        return sum(each.least_lds_cycles * n for each, n in self.counts.items()) * self.chip.simds_on_lds

    @property
    def lds_cycles(self) -> int:
        """The same with bank conflicts."""
        return sum(each.lds_cycles * n for each, n in self.counts.items()) * self.chip.simds_on_lds

    @property
    def conflict_factor(self) -> float:
        return self.lds_cycles / self.least_lds_cycles

    @property
    def cycles(self) -> int:
        return max(self.alu_cycles, self.lds_cycles if self.charges_conflicts else self.least_lds_cycles)


def second_quarter(trace: Trace) -> Trace:
    """By its matrix instructions. That is whole steps of the main loop, away from its start and end."""
    products = [place for place, executed in enumerate(trace) if executed.instruction.kind is Kind.MATRIX]
    return trace[products[len(products) // 4] : products[len(products) // 2]] if products else []


@dataclasses.dataclass(frozen=True)
class Run:
    launch: Launch
    whole: Tally
    loop: Tally

    @property
    def weight(self) -> float:
        """How many of the launch's waves each followed one stands for."""
        return self.launch.blocks * self.launch.waves / len(self.whole.traces)

    @property
    def waves(self) -> float:
        """That a SIMD holds."""
        launch = self.launch
        return self.whole.chip.waves(launch.kernel.vector_registers, launch.threads, launch.lds_bytes)


@dataclasses.dataclass(frozen=True)
class Estimate:
    """Products that are computed twice, on padding or on hidden scores count against a share."""

    chip: Chip
    job: Job
    runs: list[Run]
    kv_reads: float  # how many times the waves that were followed read K and V

    def share_of(self, cycles: float) -> float:
        return self.job.necessary_macs / self.chip.matrix_macs / cycles

    @property
    def loop_share(self) -> float:
        return self.share_of(sum(4 * run.loop.cycles * run.weight for run in self.runs))

    @property
    def whole_share(self) -> float:
        return self.share_of(sum(run.whole.cycles * run.weight for run in self.runs))


def blocks_to_follow(job: Job, launch: Launch) -> list[int]:
    """Their mean is that of all. In a causal job, the work falls evenly from the first block to the last."""
    if job.queries == 1:
        return list(range(launch.blocks))
    return [0, launch.blocks - 1] if "causal" in job.options else [0]


def estimate(chip: Chip, job: Job, plan: Plan, quick: bool = False) -> Estimate:
    """A `quick` one follows only the first wave of each half of a block. Where every wave sees every key,
    those two have the most to do, so its shares are no higher."""
    runs = []
    for launch in plan.launches:
        waves = range(0, launch.waves, launch.waves // 2 if quick else 1)
        blocks = blocks_to_follow(job, launch)
        traces = [trace for block in blocks for trace in block_traces(launch, block, waves, plan.memory)]
        loops = [second_quarter(trace) for trace in traces]
        runs.append(Run(launch, *(Tally(chip, each, plan.charges_conflicts) for each in (traces, loops))))
    kv_bytes = sum(plan.memory.bytes_read[address >> 32] for address in plan.kv_addresses)
    return Estimate(chip, job, runs, kv_bytes / job.kv_bytes)
