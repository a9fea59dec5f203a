"""Times a layer of the vLLM backend on vLLM's layout, beside the same numbers in dense tensors of 16 bits.

Both sides append the new rows and then attend. The dense side attends with no tables, to a chunk apart."""

import functools
from types import SimpleNamespace

import torch
from torch import Tensor

import attnd

from .._run import run
from .._vllm import batch
from .._vllm.layer import Layer, scaled_row_bytes
from .caches import PEER
from .calls import DTYPES, INPUT_BYTES, MOST_SETS, agree, step_of
from .cases import Case
from .timing import ATTND, Row, microseconds

PAGE_ROWS = 16
MODEL_LENGTH = 32768  # vLLM captures a graph of decodes for the longest sequence that its model takes


def _metadata(case: Case, counts: list[int], device: torch.device) -> SimpleNamespace:
    """As vLLM's CommonAttentionMetadata. Each sequence has `case.keys`, in pages that lie in no order."""
    offsets = torch.tensor([0, *counts]).cumsum(0).int()
    lengths = torch.full([len(counts)], case.keys, dtype=torch.int32)
    pages = torch.randperm(len(counts) * case.keys // PAGE_ROWS).int().view(len(counts), -1)
    table = torch.nn.functional.pad(pages, (0, (MODEL_LENGTH - case.keys) // PAGE_ROWS))
    return SimpleNamespace(
        query_start_loc=offsets.to(device),
        query_start_loc_cpu=offsets,
        seq_lens=lengths.to(device),
        seq_lens_cpu_upper_bound=lengths,
        block_table_tensor=table.to(device),
        slots=(pages[:, :, None] * PAGE_ROWS + torch.arange(PAGE_ROWS)).flatten(1).to(device),
        num_reqs=len(counts),
        num_actual_tokens=sum(counts),
        max_query_len=max(counts),
        max_seq_len=case.keys if case.chunk else MODEL_LENGTH,
        causal=True,
    )


class _Sides:
    """Each takes a layer's tensors, from `new_layer`."""

    def __init__(self, case: Case, dtype: torch.dtype, device: torch.device) -> None:
        self.case, self.draw = case, functools.partial(torch.randn, device=device, dtype=dtype)
        self.counts = [case.queries] * case.batch + [case.chunk] * bool(case.chunk)
        common, codes = _metadata(case, self.counts, device), getattr(torch, str(case.cache))
        self.layer = Layer(
            case.dim**-0.5, None, None, codes if codes.itemsize == 1 else None, codes == torch.int8
        )
        self.batch, self.all_slots = batch.cut(common, case.queries), common.slots
        self.slots = torch.cat([row[-count:] for row, count in zip(common.slots, self.counts, strict=True)])
        self.earlier = (common.seq_lens - common.query_start_loc.diff()).int()
        self.scales = (torch.ones((), device=device),) * 2
        heads = [case.heads, case.kv_heads, case.kv_heads]
        self.qkv = torch.split(self._numbers(sum(self.counts), sum(heads), case.dim), heads, 1)

    def _numbers(self, *shape: int) -> Tensor:
        """Such as e4m3 holds exactly."""
        numbers = self.draw(shape)
        return numbers.copy_(numbers.to(torch.float8_e4m3fn))

    def new_layer(self) -> list[Tensor]:
        """The paged cache in vLLM's default order of axes, and the dense keys and values."""
        case, layer = self.case, self.layer
        k, v = (self._numbers(len(self.counts), case.kv_heads, case.keys, case.dim) for _ in range(2))
        width = scaled_row_bytes(case.dim, case.dim) if layer.has_row_scales else 2 * case.dim
        shape = (self.all_slots.numel() // PAGE_ROWS, PAGE_ROWS, case.kv_heads, width)
        cache = k.new_empty(shape, dtype=layer.codes).transpose(1, 2)
        tokens = [x.transpose(1, 2).flatten(0, 1) for x in (k, v)]
        layer.append(tokens[0], tokens[1], cache, self.all_slots.flatten(), self.scales)
        return [cache, k, v]

    def paged(self, cache: Tensor, _k: Tensor, _v: Tensor) -> Tensor:
        q, k_new, v_new = self.qkv
        out = q.new_empty(q.shape)
        self.layer.append(k_new, v_new, cache, self.slots, self.scales)
        self.layer.attend(q, out, cache, self.scales, self.batch, {})
        return out

    def dense(self, _cache: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, count = self.qkv[0].new_empty(self.qkv[0].shape), self.case.batch
        decodes = count * self.case.queries
        ops = [(slice(count), slice(decodes), count), (slice(count, None), slice(decodes, None), 1)]
        for sequences, tokens, size in ops[: 1 + bool(self.case.chunk)]:
            q, k_new, v_new, own = (
                torch.unflatten(x[tokens], 0, (size, -1)).transpose(1, 2) for x in (*self.qkv, out)
            )
            cache, new = {"k": k[sequences], "v": v[sequences]}, {"k_new": k_new, "v_new": v_new}
            run("append", cache | new | {"k_lengths": self.earlier[sequences]}, {"layout": "bhsd"})
            run("forward", cache | {"q": q, "out": own}, {"layout": "bhsd", "causal": True})
        return out


def measure(case: Case, row: Row, device: torch.device) -> None:
    try:
        sides = _Sides(case, DTYPES[row.dtype], device)
        layers = [sides.new_layer()]
        layers += [sides.new_layer() for _ in range(min(MOST_SETS, INPUT_BYTES // layers[0][0].nbytes) - 1)]
        if not agree((sides.paged(*layers[0]),), (sides.dense(*layers[0]),)):
            row.errors[ATTND] = "its results differ from those of the dense tensors"
        steps = {ATTND: step_of(sides.paged, layers, None), PEER: step_of(sides.dense, layers, None)}
    except attnd.Error as error:
        row.note_error(ATTND, error)
        return
    row.us = {side: us / len(layers) for side, us in microseconds(steps, device).items()}
