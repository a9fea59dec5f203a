"""One layer's ops on vLLM's tensors. It needs nothing of vLLM itself.

A layer's cache is [pages, KV heads, page size, row], with any strides. A row is a key and then a value. If
each has a scale of its own, those two are the row's last eight bytes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _direct
from .._counts import count_served
from .._error import InvalidError
from .._op import Scalars, Tensors
from .._run import run
from .batch import MOST_TABLE_ENTRIES, Batch, Part

_SCALES_BYTES = 8
_ROW_ALIGNMENT = 16  # of the kernels' widest copies


def scaled_row_bytes(dim: int, dim_v: int) -> int:
    """Of a cache whose keys and values have their own scales."""
    size = dim + dim_v + _SCALES_BYTES
    return size + -size % _ROW_ALIGNMENT


class _Plan(_direct.Plan):
    """Of an op whose tensors are views, which cost more to make than the op does to launch."""

    def __init__(self, kind: str, sources: Tensors, views: Tensors, scalars: Scalars) -> None:
        tensors = sources | views
        super().__init__(kind, tensors, scalars)
        self.offsets = [tensors[name].data_ptr() - x.data_ptr() for name, x in sources.items()]


def _launch(
    kind: str, sources: Tensors, facts: tuple[Any, ...], describe: Callable[[], tuple[Tensors, Scalars]]
) -> None:
    """`describe` gives views in place of some sources, and the scalars. It may depend only on `facts`, and
    on the sources' names, types, shapes and strides."""
    if not sources["k"].is_cuda:
        views, scalars = describe()
        run(kind, sources | views, scalars)
        return
    key, addresses, previous = [facts, *sources, sources["k"].get_device()], [], None
    for x in sources.values():
        if x is previous:
            key.append(None)
        else:
            address, previous = x.data_ptr(), x
            key += x.dtype, x.shape, x.stride(), address % _direct.ALIGNMENT
        addresses.append(address)
    plan: Any = _direct.thread.plans.get(whole_key := tuple(key))
    if plan is None:
        plan = _direct.thread.remember(whole_key, _Plan(kind, sources, *describe()))
    plan.launch(list(map(operator.add, addresses, plan.offsets)))
    count_served(kind)


# They are kept for good, since graphs read them.
_all_pages: dict[tuple[int, torch.device], Tensor] = {}


def _every_page(cache: Tensor) -> Tensor:
    """0, 1, 2 and so on. One that is made during a capture has no values until that graph runs."""
    pages = _all_pages.get(key := (cache.shape[0], cache.device))
    if pages is None:
        pages = torch.arange(key[0], dtype=torch.int32, device=cache.device)
        if not torch.cuda.is_current_stream_capturing():
            _all_pages[key] = pages
    return pages


def _low_words(numbers: Tensor) -> Tensor:
    return numbers.view(torch.int32)[:: numbers.itemsize // 4]


class Layer(NamedTuple):
    """Layers that are equal share their plans."""

    scale: float
    window: int | None = None  # how many keys a query sees on one side, with its own
    softcap: float | None = None
    codes: torch.dtype | None = None  # the type of an 8-bit cache, which vLLM keeps as bytes
    has_row_scales: bool = False

    def _cache_sources(self, cache: Tensor, scales: tuple[Tensor, ...]) -> Tensors:
        if self.codes is None:
            return {"k": cache, "v": cache}
        k_scale, v_scale = (cache, cache) if self.has_row_scales else scales
        return {"k": cache, "v": cache, "k_scale": k_scale, "v_scale": v_scale}

    def _cache_views(self, cache: Tensor, dim: int, dim_v: int) -> Tensors:
        width = scaled_row_bytes(dim, dim_v) if self.has_row_scales else dim + dim_v
        if cache.ndim != 4 or cache.shape[3] != width:
            raise InvalidError(
                f"kv_cache: is {list(cache.shape)} but must be [pages, KV heads, page size, {width}]"
            )
        rows = cache.transpose(1, 2).view(self.codes or cache.dtype)
        views = {"k": rows[..., :dim], "v": rows[..., dim : dim + dim_v]}
        if self.has_row_scales:
            floats = rows.view(torch.float32)
            views |= {"k_scale": floats[..., -2], "v_scale": floats[..., -1]}
        return views

    def _scalars(self, part: Part, causal: bool, most_keys: int) -> Scalars:
        scalars: Scalars = {"scale": self.scale, "causal": causal, "trust_tables": True}
        scalars |= {"max_seqlen_q": part.most_queries, "max_seqlen_k": most_keys}
        if self.softcap:
            scalars["softcap"] = self.softcap
        if self.window:
            scalars["window_left"] = self.window - 1
        if self.window and not causal:
            scalars["window_right"] = self.window - 1
        return scalars

    def append(self, k: Tensor, v: Tensor, cache: Tensor, slots: Tensor, scales: tuple[Tensor, ...]) -> None:
        """Writes token `i` of [tokens, KV heads, dim] to row `slots[i]` of all the pages, unless that is -1.

        To the op each token is a sequence. Its block table lists every page, so its slot is its length, and
        direct mode leaves out a row whose length is negative. Where such a table would be too large, two more
        kernels work out each token's page and row."""
        count = min(k.shape[0], slots.shape[0])
        if not k.is_cuda:  # The daemon would refuse such a row.
            written = (slots[:count] >= 0).nonzero()[:, 0]
            k, v, slots, count = k[written], v[written], slots[written], len(written)
        if count == 0 or cache.numel() == 0:
            return
        lists_all = k.is_cuda and count * cache.shape[0] <= MOST_TABLE_ENTRIES
        if lists_all:
            lengths, pages = slots, _every_page(cache)
        else:
            lengths, pages = _low_words(slots) % cache.shape[2], _low_words(slots) // cache.shape[2]

        def describe() -> tuple[Tensors, Scalars]:
            views = self._cache_views(cache, k.shape[2], v.shape[2])
            views |= {"k_new": k[:count, None], "v_new": v[:count, None]}
            table = pages.expand(count, -1) if lists_all else pages[:count, None]
            return views | {"k_lengths": _low_words(lengths)[:count], "block_table": table}, {}

        sources = self._cache_sources(cache, scales)
        sources |= {"k_new": k, "v_new": v, "k_lengths": lengths, "block_table": pages}
        _launch("append", sources, (self, lists_all), describe)

    def attend(
        self,
        q: Tensor,
        out: Tensor,
        cache: Tensor,
        scales: tuple[Tensor, ...],
        batch: Batch,
        by_head: Tensors,
    ) -> None:
        """`q` and `out` are [tokens, heads, dim], and `by_head` has `alibi` and `sinks`, if any."""

        def describe() -> tuple[Tensors, Scalars]:
            views = self._cache_views(cache, q.shape[2], out.shape[2])
            views |= {"q": q[: part.end], "out": out[: part.end]}
            return views, self._scalars(part, batch.causal, part.most_keys)

        sources = self._cache_sources(cache, scales) | {"q": q, "out": out} | by_head
        for part in batch.parts:
            sources["cu_seqlens_q"], sources["k_lengths"], sources["block_table"] = part[:3]
            _launch("forward", sources, (self, batch.causal, part[3:]), describe)

    def attend_uncached(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, batch: Batch, by_head: Tensors
    ) -> None:
        """As an encoder does: each request's tokens see each other, in both directions."""

        def describe() -> tuple[Tensors, Scalars]:
            views = {name: x[: part.end] for name, x in tokens.items()}
            return views, self._scalars(part, False, part.most_queries)

        tokens = {"q": q, "k": k, "v": v, "out": out}
        for part in batch.parts:
            offsets = {"cu_seqlens_q": part.offsets, "cu_seqlens_k": part.offsets}
            _launch("forward", tokens | offsets | by_head, (self, part.end, part.most_queries), describe)
