"""One step's requests, cut into parts that are each an op. It is made once for a group of layers.

An op's tiles and splits suit its longest request. vLLM puts decodes first and then sorts by length, so two
cuts give the decodes, the short chunks and the long ones each their own."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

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


def _part(common: Any, first: int, last: int, end: int, most_queries: int, most_keys: int) -> Part:
    return Part(
        common.query_start_loc[first : last + 1],
        common.seq_lens[first:last],
        common.block_table_tensor[first:last],
        end,
        int(most_queries),
        int(most_keys + -most_keys % _KEYS_ROUNDING),
    )


def whole(common: Any) -> Batch:
    """One part, which holds for any requests within the bounds of vLLM's CommonAttentionMetadata."""
    bounds = common.num_actual_tokens, common.max_query_len, common.max_seq_len
    return Batch([_part(common, 0, common.num_reqs, *bounds)], common.causal)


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
    keys = _key_bounds(common)
    parts = [
        _part(common, first, last, int(offsets[last]), longest_so_far[last - 1], keys[first:last].max())
        for first, last in itertools.pairwise(cuts)
    ]
    return Batch(parts, common.causal)
