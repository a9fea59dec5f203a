"""A job, and the launches that attnd plans for it."""

import dataclasses
import json
import subprocess
from pathlib import Path

from .chip import Chip
from .listing import kernels_in
from .memory import Memory
from .trace import Launch

TYPE_BYTES = {"fp16": 2, "bf16": 2, "fp32": 4}
OPTIONS = ("mask", "bias", "dropout", "softcap", "alibi")
PASSES = ("forward", "decode", "queries", "keys")


@dataclasses.dataclass(frozen=True)
class Job:
    """Of one KV head. The default lengths are whole tiles, and at least four steps, in every variant."""

    dtype: str
    dim: int
    options: tuple[str, ...] = ()  # of OPTIONS, "causal" and "backward"
    heads: int = 1
    queries: int = 256
    keys: int = 256

    def __str__(self) -> str:
        return " ".join([self.dtype, str(self.dim), *self.options, *["decode"] * (self.queries == 1)])

    @property
    def dim_v(self) -> int:
        """As in latent attention, which the classes 192 and 576 are for."""
        return {192: 128, 576: 512}.get(self.dim, self.dim)

    @property
    def necessary_macs(self) -> int:
        """Two products forward, and five backward."""
        scores = self.queries * (self.keys + 1) // 2 if "causal" in self.options else self.queries * self.keys
        dims = 3 * self.dim + 2 * self.dim_v if "backward" in self.options else self.dim + self.dim_v
        return self.heads * scores * dims

    @property
    def kv_bytes(self) -> int:
        return self.keys * (self.dim + self.dim_v) * TYPE_BYTES[self.dtype]


def causal_job(dtype: str, dim: int) -> Job:
    return Job(dtype, dim, ("causal",), queries=1024, keys=1024)


def decode_job(dtype: str, dim: int) -> Job:
    return Job(dtype, dim, heads=16, queries=1)


@dataclasses.dataclass(frozen=True)
class Plan:
    launches: list[Launch]  # of the kernels that have matrix products
    memory: Memory
    kv_addresses: tuple[int, ...] = ()
    charges_conflicts: bool = True


def plan_of(build: Path, chip: Chip, job: Job) -> Plan:
    shape = (job.heads, 1, job.queries, job.keys, job.dim, job.dim_v)
    command = [str(build / "tests/print_launches"), chip.name, job.dtype, *map(str, shape), *job.options]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    tensors, *records = map(json.loads, lines)
    plan = Plan([], Memory(), (tensors["k"], tensors["v"]))
    for record in records:
        if "address" in record:
            plan.memory.place(record["address"], bytes.fromhex(record["bytes"]))
        elif record["module"].startswith(PASSES):
            (kernel,) = kernels_in(build / f"kernels/gpu/embed/{record['module']}.{chip.code_target}.hsaco")
            sizes = record["blocks"], record["threads"], record["lds_bytes"]
            plan.launches.append(Launch(kernel, *sizes, arguments=bytes.fromhex(record["arguments"])))
    return plan
