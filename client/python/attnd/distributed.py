"""Ring attention: one sequence spread over the ranks of a torch.distributed group.

Each rank keeps its queries while the keys and values go round the ring, and merges the result of each step.

With P ranks the sequence is cut into 2P chunks, and rank r holds chunks r and 2P - 1 - r. Under a causal mask
every rank then has the same work at every step. With `balanced=False`, rank r holds the r-th of P chunks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _autograd, _op, _results
from ._error import InvalidError
from ._op import Scalars, Tensors
from ._run import run

__all__ = ["gather", "ring_attention", "shard"]


class _Ring:
    def __init__(self, group: dist.ProcessGroup | None, balanced: bool) -> None:
        self.group = group or dist.group.WORLD
        self.rank, self.size, self.balanced = dist.get_rank(group), dist.get_world_size(group), balanced
        self.chunk_count = self.size * (2 if balanced else 1)

    def chunks(self, rank: int) -> list[int]:
        rank %= self.size
        return [rank, self.chunk_count - 1 - rank] if self.balanced else [rank]

    def start_shift(self, tensors: Sequence[Tensor], tag: int) -> _Shift:
        """Starts sending tensors to the next rank, and receiving ones of their shapes from the one before."""
        if self.size == 1:
            return _Shift(list(tensors), [])
        assert self.group is not None
        after, before = (dist.get_global_rank(self.group, (self.rank + way) % self.size) for way in (1, -1))
        received = [torch.empty_like(tensor) for tensor in tensors]
        transfers = []
        for index, (outgoing, incoming) in enumerate(zip(tensors, received, strict=True)):
            transfers.append(dist.P2POp(dist.isend, outgoing, after, self.group, tag + index))
            transfers.append(dist.P2POp(dist.irecv, incoming, before, self.group, tag + index))
        return _Shift(received, dist.batch_isend_irecv(transfers))

    def steps(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each rank's keys and values in turn. The next ones are sent while the caller computes."""
        k, v = k.contiguous(), v.contiguous()
        for step in range(self.size - 1):
            shift = self.start_shift((k, v), tag=0)
            yield self.rank - step, k, v
            k, v = shift.wait()
        yield self.rank + 1, k, v

    def pairs(self, owner: int, length: int, scalars: Scalars) -> Iterator[tuple[slice, slice, Scalars]]:
        """The rows of each chunk of our queries and of `owner`'s keys that see each other, and their op."""
        rows = length // len(self.chunks(owner))
        left = scalars.get("window_left", -1)
        right = 0 if scalars["causal"] else scalars.get("window_right", -1)
        for i, q_chunk in enumerate(self.chunks(self.rank)):
            for j, k_chunk in enumerate(self.chunks(owner)):
                lead = (k_chunk - q_chunk) * rows
                if not (0 <= right <= lead - rows or 0 <= left <= -lead - rows):
                    part = scalars | {"q_start": q_chunk * rows, "k_start": k_chunk * rows}
                    yield slice(i * rows, (i + 1) * rows), slice(j * rows, (j + 1) * rows), part


class _Shift:
    def __init__(self, received: list[Tensor], transfers: list[Any]) -> None:
        self._received, self._transfers = received, transfers

    def wait(self) -> list[Tensor]:
        for transfer in self._transfers:
            transfer.wait()
        return self._received


def _operands(tensors: Tensors, k: Tensor, v: Tensor, rows: slice, keys: slice, part: Scalars) -> Tensors:
    """Only the part in which a chunk attends to itself has the sinks, so that they count once."""
    operands = tensors | {"q": tensors["q"][:, rows], "k": k[:, keys], "v": v[:, keys]}
    if part["q_start"] != part["k_start"]:
        operands.pop("sinks", None)
    return operands


def _forward(ring: _Ring, tensors: Tensors, scalars: Scalars) -> tuple[Tensor, Tensor]:
    q = tensors["q"]
    out = q.new_empty((*q.shape[:3], tensors["v"].shape[3]), dtype=torch.float32)
    stats = _results.new_lse("q", q, scalars, 2)
    begun = set()
    for owner, k, v in ring.steps(tensors["k"], tensors["v"]):
        for rows, keys, part in ring.pairs(owner, q.shape[1], scalars):
            total = {"out": out[:, rows], "stats": stats[:, :, rows]}
            operands = _operands(tensors, k, v, rows, keys, part)
            if rows.start not in begun:
                begun.add(rows.start)
                run("forward", operands | total, part)
                continue
            b_out, b_stats = torch.empty_like(total["out"]), torch.empty_like(total["stats"])
            run("forward", operands | {"out": b_out, "stats": b_stats}, part)
            parts = {"a_out": total["out"], "a_stats": total["stats"], "b_out": b_out, "b_stats": b_stats}
            run("merge", parts | total, {})
    return out.to(q.dtype), stats


def _backward(
    ring: _Ring, tensors: Tensors, scalars: Scalars, out: Tensor, stats: Tensor, dout: Tensor
) -> Tensors:
    """The sums for dk and dv follow their keys round the ring, and a last step returns them to the owner."""
    names = [name for name in ("q", "k", "v", "sinks") if name in tensors]
    sums = {name: tensors[name].new_zeros(tensors[name].shape, dtype=torch.float32) for name in names}
    shift = _Shift([sums["k"], sums["v"]], [])
    for owner, k, v in ring.steps(tensors["k"], tensors["v"]):
        contributions = []
        for rows, keys, part in ring.pairs(owner, k.shape[1], scalars):
            results = {"out": out[:, rows], "stats": stats[:, :, rows], "dout": dout[:, rows]}
            gradients = _autograd.run_backward(
                False, _operands(tensors, k, v, rows, keys, part) | results, part
            )
            sums["q"][:, rows] += gradients["dq"]
            if "dsinks" in gradients:
                sums["sinks"] += gradients["dsinks"]
            contributions.append((keys, gradients["dk"], gradients["dv"]))
        dk, dv = shift.wait()
        for keys, dk_part, dv_part in contributions:
            dk[:, keys] += dk_part
            dv[:, keys] += dv_part
        shift = ring.start_shift((dk, dv), tag=2)
    sums["k"], sums["v"] = shift.wait()
    return {name: total.to(tensors[name].dtype) for name, total in sums.items()}


_INPUTS = ("q", "k", "v", "sinks", "alibi", "rng_state")


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: _Ring, scalars: Scalars, *inputs: Tensor | None) -> Tensor:
        out, stats = _forward(ring, _op.given(_INPUTS, inputs), scalars)
        ctx.ring, ctx.scalars = ring, scalars
        ctx.save_for_backward(out, stats, *inputs)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        out, stats, *inputs = ctx.saved_tensors
        gradients = _backward(ctx.ring, _op.given(_INPUTS, inputs), ctx.scalars, out, stats, dout)
        return None, None, *(gradients.get(name) for name in _INPUTS)


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    balanced: bool = True,
    causal: bool = False,
    scale: float | None = None,
    window_left: int | None = None,
    window_right: int | None = None,
    softcap: float | None = None,
    alibi: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float | None = None,
    seed: int | None = None,
) -> Tensor:
    """This rank's part of `attnd.attention` over the whole sequence, with gradients.

    q, k and v are this rank's parts, [B, length, heads, head dim], as `shard` cuts them. Every rank of the
    group calls it with the same shapes and options. The gradient of `sinks` covers this rank's queries.
    """
    ring = _Ring(group, balanced)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.ndim != 4 or tensor.shape[1] != q.shape[1]:
            raise InvalidError(
                f"{name}: is {list(tensor.shape)} but must be [B, q's length, heads, head dim]"
            )
    if q.shape[1] == 0 or (balanced and q.shape[1] % 2):
        raise InvalidError(
            f"q: has {q.shape[1]} rows, but a part needs some, and an even number to be balanced"
        )
    if alibi is not None and alibi.requires_grad:
        raise InvalidError("alibi: attnd has no gradient for the slopes; detach them")
    tensors, scalars = _op.split(
        {"q": q, "k": k, "v": v, "sinks": sinks, "alibi": alibi},
        {"causal": causal, "scale": scale, "softcap": softcap, "dropout": dropout, "seed": seed}
        | {"window_left": window_left, "window_right": window_right},
    )
    _autograd.autocast(tensors)
    if dropout:
        _autograd.draw_rng_state(tensors, scalars)
    out: Tensor = _RingAttention.apply(ring, scalars, *(tensors.get(name) for name in _INPUTS))
    return out


def shard(
    whole: Tensor, dim: int = 1, *, group: dist.ProcessGroup | None = None, balanced: bool = True
) -> Tensor:
    """This rank's part of a tensor that covers the whole sequence along `dim`, such as its tokens."""
    ring = _Ring(group, balanced)
    if whole.shape[dim] % ring.chunk_count:
        raise InvalidError(
            f"whole: its length, {whole.shape[dim]}, is no multiple of {ring.chunk_count}; pad it"
        )
    chunks = whole.tensor_split(ring.chunk_count, dim)
    return torch.cat([chunks[chunk] for chunk in ring.chunks(ring.rank)], dim)


def gather(
    part: Tensor, dim: int = 1, *, group: dist.ProcessGroup | None = None, balanced: bool = True
) -> Tensor:
    """Undoes `shard`, on every rank. It has no gradient."""
    ring = _Ring(group, balanced)
    parts = [part.new_empty(part.shape) for _ in range(ring.size)]
    dist.all_gather(parts, part.detach().contiguous(), group)
    chunks: dict[int, Tensor] = {}
    for rank, held in enumerate(parts):
        chunks.update(
            zip(ring.chunks(rank), held.tensor_split(ring.chunk_count // ring.size, dim), strict=True)
        )
    return torch.cat([chunks[chunk] for chunk in range(ring.chunk_count)], dim)
