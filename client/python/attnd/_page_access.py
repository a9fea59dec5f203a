"""How the layers of one call of a model write to their pages and read them.

On a GPU, direct mode appends and attends. Gathering by PyTorch's kernels serves the CPU, and any layer that
wants its keys as a tensor."""

from __future__ import annotations

import functools
import threading
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import _abi, _direct, _pages
from ._counts import count_served
from ._op import Scalars, Tensors
from ._page_table import PageTable
from ._pages import ALIGNMENT, DTYPES, TOKENS, Layout, Pages, Part

_MOST_PLANS = 64


class Span:
    """The columns of a batch from `first` to `end`, as the model counts them. A row's pages hold no padding.

    A row writes from its own start on: what precedes that is padding, or is in its pages already."""

    def __init__(self, first: int, end: int, padding: Pages, starts: Pages, device: torch.device) -> None:
        self.first, self.end, self.padding, self.starts, self.device = first, end, padding, starts, device
        self.writes_all, self.writes_any = bool((starts == first).all()), bool((starts < end).any())

    @functools.cached_property
    def lengths(self) -> Tensor:
        """[2, B]: of each row, before it has written and after."""
        lengths = np.array((self.starts - self.padding, self.end - self.padding), np.int32)
        return _pages.to_device(lengths, self.device)

    @functools.cached_property
    def written(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each token that is written: its row, its place in the call, and its place in the row."""
        rows, places = np.nonzero(np.arange(self.first, self.end) >= self.starts[:, None])
        numbers = _pages.to_device(
            np.stack((rows, places, places + self.first - self.padding[rows])), self.device
        )
        return numbers[0], numbers[1], numbers[2]

    @functools.cached_property
    def offsets(self) -> Tensor:
        """Where each row's written tokens start, among them all."""
        return _pages.to_device(np.cumsum([0, *(self.end - self.starts)], dtype=np.int32), self.device)

    def pack(self, x: Tensor) -> Tensor:
        """The written tokens of [B, H, S, D], as [total, H, D]."""
        x = x.transpose(1, 2)
        return x.flatten(0, 1) if self.writes_all else x[self.written[:2]]

    def tokens_from(self, first: int) -> Tensor:
        """[B, columns]: the place in its row of each column. Padding is given the row's first token."""
        return _pages.to_device((np.arange(first, self.end) - self.padding[:, None]).clip(0), self.device)


@functools.cache
def _one_page(layout: Layout) -> _direct.Described:
    """As direct mode takes k and v, if the block table holds addresses."""
    described = {}
    for part in layout.parts:
        rank = 4 if part.name in ("k", "v") else 3
        shape = (1, TOKENS, layout.heads, part.dim)
        strides = (layout.bytes // DTYPES[part.dtype].itemsize, part.width, TOKENS * part.width, 1)
        described[part.name] = _abi.Tensor(
            dtype=_abi.DTYPES[part.dtype],
            rank=rank,
            shape=shape[:rank],
            strides=strides[:rank],
            offset=part.offset,
        )
    return _direct.Described(described)


@functools.cache
def _within_page(part: Part, heads: int, device: torch.device) -> Tensor:
    """[heads, 1, units]: the rows of memory that hold a page's first token."""
    units = part.row_bytes // part.unit
    starts = part.offset // part.unit - _pages.memory(device, part.unit).first
    return _pages.to_device(
        starts + np.arange(heads)[:, None, None] * TOKENS * units + np.arange(units), device
    )


@functools.lru_cache(64)
def _plans(*_thread_and_table: Any) -> dict[tuple[Any, ...], _direct.Plan]:
    """Layers are alike, and so are steps until the table grows. So most launches only fill in addresses."""
    return {}


def _row_addresses(x: Tensor) -> range:
    start, step = x.data_ptr(), x.stride(0) * x.itemsize
    return range(start, start + step * x.shape[0], step)


class PageAccess:
    """To one table during one span. A layer is named by its place in the table's group.

    An append may wait for its layer's attention, since one op for both costs the host less than two."""

    def __init__(self, table: PageTable, span: Span) -> None:
        self.span, self.layout, self._table = span, table.group.layout, table.on_device()
        self._owners, self._page = table.owners, _one_page(self.layout)
        self._plans = _plans(threading.get_ident(), self.layout, self._table.shape, span.device)
        self._waiting: tuple[int, Tensor, Tensor] | None = None
        self._dtype = DTYPES[self.layout.dtype]
        self._token_rows: dict[int | None, list[Tensor]] = {}

    def keeps(self, dtype: torch.dtype) -> bool:
        """Whether the pages hold such numbers without rounding them."""
        return self._dtype in (dtype, torch.float32)

    def append(self, layer: int, k: Tensor, v: Tensor, may_wait: bool = False) -> None:
        """Both are [B, H, S, D], as in all that follows."""
        if not self.span.writes_any:
            return
        dtype = k.dtype if self.layout.is_quantized else self._dtype
        if not k.dtype == v.dtype == dtype:
            k, v = k.to(dtype), v.to(dtype)
        self.flush()
        self._waiting = layer, k, v
        if not (may_wait and self.span.writes_all):
            self.flush()

    def flush(self) -> None:
        """Does the append that waits, if one does."""
        if self._waiting is None:
            return
        (layer, k, v), self._waiting, span = self._waiting, None, self.span
        if not k.is_cuda:
            self._scatter(layer, [span.pack(k), span.pack(v)])
        elif span.writes_all:
            self._launch("append", layer, {"k_new": k, "v_new": v}, {})
        else:
            tensors = {"k_new": span.pack(k), "v_new": span.pack(v), "cu_seqlens_q": span.offsets}
            tables = {"k_lengths": span.lengths[0], "block_table": self._table[layer]}
            _direct.launch("append", tensors | tables, {"max_seqlen_q": span.end - span.first}, self._page)

    @functools.cached_property
    def _index_addresses(self) -> tuple[range, range]:
        """Of the lengths before and after the append, and of each layer's part of the table."""
        return _row_addresses(self.span.lengths), _row_addresses(self._table)

    def _launch(self, kind: str, layer: int, tensors: Tensors, scalars: Scalars) -> None:
        moment, facts, addresses = "k_new" not in tensors, [*tensors, *scalars.items()], []
        for x in tensors.values():
            addresses.append(address := x.data_ptr())
            facts += x.dtype, x.shape, x.stride(), address % ALIGNMENT
        if plan := self._plans.get(key := tuple(facts)):
            lengths, tables = self._index_addresses
            plan.launch((*addresses, lengths[moment], tables[layer]))
            return
        by_token = {name: x.transpose(1, 2) for name, x in tensors.items() if name in ("q", "k_new", "v_new")}
        index_tables = {"k_lengths": self.span.lengths[int(moment)], "block_table": self._table[layer]}
        scalars = scalars | {"layout": "bshd"} | ({"trust_tables": True} if kind == "forward" else {})
        plan = _direct.launch(kind, tensors | by_token | index_tables, scalars, self._page)
        if plan.is_reusable:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[key] = plan

    def attend(self, layer: int, q: Tensor, sinks: Tensor | None, scalars: Scalars) -> Tensor | None:
        """The result is [B, S, H, D], or None if the op would not take `q`."""
        (rows, heads, queries, _), span, waiting = q.shape, self.span, self._waiting
        has_type = q.dtype in (self._dtype, torch.float32) or self.layout.is_quantized
        if not has_type or rows != len(span.padding) or queries > span.end - span.first:
            return None
        tensors = {"q": q, "out": q.new_empty((rows, queries, heads, self.layout.head_dims[1]))}
        if sinks is not None:
            tensors["sinks"] = sinks
        if (
            waiting
            and waiting[0] == layer
            and waiting[1].dtype == q.dtype
            and queries == span.end - span.first
        ):
            _, tensors["k_new"], tensors["v_new"] = waiting
            self._waiting = None
        else:
            self.flush()
        self._launch("forward", layer, tensors, scalars)
        count_served("forward")
        return tensors["out"]

    def _rows(self, first: int | None, layer: int, index: int) -> Tensor:
        """The rows of memory that hold a part of the columns from `first` on, or of the written tokens."""
        parts, device = self.layout.parts, self.span.device
        if first not in self._token_rows:
            rows: Any
            if first is None:
                rows, _, tokens = (x[:, None] for x in self.span.written)
            else:
                tokens = self.span.tokens_from(first)
                rows = torch.arange(len(tokens), device=device)[:, None]
            starts, slots = self._table[:, rows, tokens // TOKENS] * ALIGNMENT, tokens % TOKENS
            self._token_rows[first] = [
                ((starts + slots * part.row_bytes) // part.unit)[:, :, None, :, None] for part in parts
            ]
        return self._token_rows[first][index][layer] + _within_page(parts[index], self.layout.heads, device)

    def _scatter(self, layer: int, data: list[Tensor]) -> None:
        if self.layout.is_quantized:
            (k, k_scale), (v, v_scale) = (_pages.quantize(x, self._dtype) for x in data)
            data = [k.view(torch.uint8), v.view(torch.uint8), k_scale, v_scale]
        for index, (part, x) in enumerate(zip(self.layout.parts, data, strict=True)):
            whole_rows = x if part.width == part.dim else F.pad(x, (0, part.width - part.dim))
            _pages.memory(self.span.device, part.unit).write(self._rows(None, layer, index), whole_rows)

    def _gather_part(self, layer: int, index: int, first: int) -> Tensor:
        part, rows = self.layout.parts[index], self._rows(first, layer, index)
        x = _pages.memory(self.span.device, part.unit).read(rows)
        x = x.view(DTYPES[part.dtype]).view(*rows.shape[:3], part.width)
        return x if part.width == part.dim else x[..., : part.dim]

    def gather(self, layer: int, index: int, first: int, dtype: torch.dtype) -> Tensor:
        """The keys if `index` is 0, and the values if it is 1, of the columns from `first` on."""
        self.flush()
        x = self._gather_part(layer, index, first)
        if self.layout.is_quantized:
            x = x.float().mul_(self._gather_part(layer, index + 2, first))
        return x.to(dtype)
