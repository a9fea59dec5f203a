"""One step's requests, cut into parts that are each an op. It is made once for a group of layers.

An op's tiles and splits suit its longest request. vLLM puts decodes first and then sorts by length, so two
cuts give the decodes, the short chunks and the long ones each their own."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

MOST_TABLE_ENTRIES = 1 << 24  # of an op's block table
# A chunk up to this long fills too few tiles to occupy a card, unless its keys are split.
_SHORT_QUERIES = 64
# The bound on the keys is rounded up to this, so that one plan serves many steps.
_KEYS_ROUNDING = 256


class Part(NamedTuple):
    """Consecutive requests. Its tables are views of vLLM's, which a captured graph reads afresh."""

    offsets: Tensor  # among the tokens of the whole batch
    lengths: Tensor  # with this step's tokens
    pages: Tensor
    end: int  # of its tokens
    most_queries: int
    most_keys: int


@dataclasses.dataclass
class Batch:
    """vLLM's wrappers of a backend copy a dataclass's fields, and add attributes of their own."""

    parts: list[Part]
    causal: bool


def _parts(common: Any, first: int, last: int, end: int, most_queries: int, most_keys: int) -> list[Part]:
    """One, unless the model's context is so long that the block table would be too large for an op."""
    table = common.block_table_tensor
    step = max(MOST_TABLE_ENTRIES // max(table.shape[-1], 1), 1)
    bounds = end, int(most_queries), int(most_keys + -most_keys % _KEYS_ROUNDING)
    return [
        Part(common.query_start_loc[a : b + 1], common.seq_lens[a:b], table[a:b], *bounds)
        for a, b in itertools.pairwise((*range(first, last, step), last))
    ]


def whole(common: Any) -> Batch:
    """It holds for any requests within the bounds of vLLM's CommonAttentionMetadata, as a graph's must."""
    bounds = common.num_actual_tokens, common.max_query_len, common.max_seq_len
    return Batch(_parts(common, 0, common.num_reqs, *bounds), common.causal)


def _key_bounds(common: Any) -> Any:
    """For each request. Some of vLLM's wrappers lengthen the keys, and raise only the bound of them all."""
    bounds = common.seq_lens_cpu_upper_bound
    if bounds is not None and (bounds := bounds.numpy()[: common.num_reqs]).max() == common.max_seq_len:
        return bounds
    return np.full(common.num_reqs, common.max_seq_len)


def cut(common: Any, decode_queries: int) -> Batch:
    """A decode has up to `decode_queries` tokens. With drafts, the host may know only the decodes' total."""
    if common.max_query_len <= decode_queries:
        return whole(common)
    count = common.num_reqs
    offsets = common.query_start_loc_cpu.numpy()[: count + 1]
    longest_so_far = np.maximum.accumulate(np.diff(offsets)).clip(decode_queries)
    limits = decode_queries, max(decode_queries, _SHORT_QUERIES)
    cuts = sorted({0, *longest_so_far.searchsorted(limits, "right").tolist(), count})
    if len(cuts) == 2:
        return whole(common)
    keys, parts = _key_bounds(common), []
    for first, last in itertools.pairwise(cuts):
        bounds = int(offsets[last]), longest_so_far[last - 1], keys[first:last].max()
        parts += _parts(common, first, last, *bounds)
    return Batch(parts, common.causal)
