"""FlexAttention's BlockMask as attnd's table of blocks. Its mask_mod is evaluated only on partial blocks."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.attention import flex_attention as flex

from ._error import InvalidError
from ._options import Options
from ._uncompiled import uncompiled

_HIDDEN, _FULL, _PARTIAL = 0, 1, 2
_BLOCK_MULTIPLE, _USUAL_BLOCK, _LARGEST_BLOCK = 64, 128, 512
# mask_mod makes temporary tensors of several times this many bytes.
_SCORES_AT_ONCE = 1 << 24


class _Blocks(NamedTuple):
    """What follows from a BlockMask's indices alone. Its mask_mod may read tensors that change."""

    table: Tensor
    sizes: tuple[int, int]
    # [N, 4]: the batch, head, row and column of each partial block.
    partial: Tensor
    # The state of each of the BlockMask's own blocks, if those have another size.
    own_states: Tensor | None


_known: weakref.WeakKeyDictionary[Any, tuple[Any, _Blocks]] = weakref.WeakKeyDictionary()


def _own_states(mask: Any) -> Tensor:
    """[B, H, rows, columns], where B and H may be 1."""
    columns = -(-mask.shape[-1] // mask.BLOCK_SIZE[1])
    states = mask.kv_indices.new_zeros((*mask.kv_indices.shape[:-1], columns + 1), dtype=torch.int32)
    for state, counts, indices in (
        (_FULL if mask.mask_mod is flex.noop_mask else _PARTIAL, mask.kv_num_blocks, mask.kv_indices),
        (_FULL, mask.full_kv_num_blocks, mask.full_kv_indices),
    ):
        if counts is not None:
            is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            states.scatter_(-1, torch.where(is_listed, indices.clamp(max=columns), columns).long(), state)
    return states[(None,) * (4 - states.ndim)][..., :columns]  # type: ignore[no-any-return]


def _any_in_blocks(flags: Tensor, mask: Any, sizes: tuple[int, int]) -> Tensor:
    """For each block of the given sizes, whether it overlaps one of the mask's own whose flag is set."""
    for axis, length, own, size in zip((2, 3), mask.shape[-2:], mask.BLOCK_SIZE, sizes, strict=True):
        starts = torch.arange(0, length, size, device=flags.device)
        first, last = starts // own, (starts + size - 1).clamp(max=length - 1) // own
        totals = flags.cumsum(axis)
        flags = flags.index_select(axis, first) | (
            totals.index_select(axis, last) > totals.index_select(axis, first)
        )
    return flags


def _evaluate(mask: Any, b: Tensor, h: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """[N, rows, columns], from b and h of [N], queries of [N, rows] and keys of [N, columns]."""
    over_keys = torch.vmap(mask.mask_mod, (None, None, None, 0))
    with TransformGetItemToIndex():
        return torch.vmap(torch.vmap(over_keys, (None, None, 0, None)))(b, h, queries, keys)  # type: ignore[no-any-return]


def _reads_index(mask: Any, argument: int) -> bool:
    """vmap gives a result that does not depend on the mapped argument as one value, expanded."""
    zeros = mask.kv_indices.new_zeros(2, dtype=torch.int64)
    axes = tuple(0 if index == argument else None for index in range(4))
    # Inside the context, zeros[0] would copy its index from the host, which a graph cannot capture.
    indices = [zeros if axis == 0 else zeros[0] for axis in axes]
    with TransformGetItemToIndex():
        result = torch.vmap(mask.mask_mod, axes)(*indices)
    return bool(result.stride(0))


def _find_blocks(mask: Any, batch: int, heads: int) -> _Blocks:
    """It waits for the device."""
    states = _own_states(mask)
    # FlexAttention gives mask_mod the true indices, even along an axis that its table broadcasts.
    wanted = [
        size if own == 1 < size and mask.mask_mod is not flex.noop_mask and _reads_index(mask, axis) else own
        for axis, (own, size) in enumerate(zip(states.shape[:2], (batch, heads), strict=True))
    ]
    states = own_states = states.expand(*wanted, -1, -1)
    rows, columns = (
        x if x % _BLOCK_MULTIPLE == 0 and x <= _LARGEST_BLOCK else _USUAL_BLOCK for x in mask.BLOCK_SIZE
    )
    is_resized = (rows, columns) != tuple(mask.BLOCK_SIZE)
    if is_resized:
        shows, hides = (_any_in_blocks(states != state, mask, (rows, columns)) for state in (_HIDDEN, _FULL))
        states = shows * torch.where(hides, _PARTIAL, _FULL)
    is_partial = states == _PARTIAL
    numbers = is_partial.flatten().cumsum(0).view(states.shape) + 1
    table = torch.where(is_partial, numbers, states).int()
    return _Blocks(table, (rows, columns), is_partial.nonzero(), own_states if is_resized else None)


def _blocks(mask: Any, batch: int, heads: int) -> _Blocks:
    lists = (mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices)
    versions = [(id(x), x.is_inference() or x._version) for x in lists if x is not None]
    key = batch, heads, mask.mask_mod, mask.shape, versions, torch.is_inference_mode_enabled()
    if mask not in _known or _known[mask][0] != key:
        _known[mask] = key, _find_blocks(mask, batch, heads)
    return _known[mask][1]


def _partial_blocks(mask: Any, blocks: _Blocks, places: Tensor) -> Tensor:
    b, h, *corners = places.unbind(1)
    # Indices past the end would be out of range for mask_mod's tensors.
    queries, keys = (
        (corner[:, None] * size + torch.arange(size, device=places.device)).clamp(max=length - 1)
        for corner, size, length in zip(corners, blocks.sizes, mask.shape[-2:], strict=True)
    )
    seen = _evaluate(mask, b, h, queries, keys).bool()
    if blocks.own_states is None:
        return seen
    rows, columns = queries[:, :, None] // mask.BLOCK_SIZE[0], keys[:, None] // mask.BLOCK_SIZE[1]
    states = blocks.own_states[b[:, None, None], h[:, None, None], rows, columns]
    return (states == _FULL) | ((states == _PARTIAL) & seen)


@uncompiled
def block_options(mask: Any, batch: int, heads: int) -> Options:
    blocks = _blocks(mask, batch, heads)
    options: Options = {"block_mask": blocks.table, "block_q": blocks.sizes[0], "block_k": blocks.sizes[1]}
    if len(blocks.partial):
        parts = blocks.partial.split(_SCORES_AT_ONCE // (blocks.sizes[0] * blocks.sizes[1]))  # type: ignore[no-untyped-call]
        options["partial_blocks"] = torch.cat([_partial_blocks(mask, blocks, part) for part in parts])
    return options


def whole_mask(mask: Any, batch: int, heads: int) -> Tensor:
    """A bool for each score. It never waits for the device, so a graph can capture it."""
    device, lengths = mask.kv_indices.device, mask.shape[-2:]
    rows, columns = (
        torch.arange(n, device=device) // size for n, size in zip(lengths, mask.BLOCK_SIZE, strict=True)
    )
    states = _own_states(mask).to(torch.int8)[:, :, rows[:, None], columns]
    if mask.mask_mod is flex.noop_mask:
        return states == _FULL
    batch, heads = (size if _reads_index(mask, axis) else 1 for axis, size in enumerate((batch, heads)))
    seen = flex.create_mask(mask.mask_mod, batch, heads, lengths[0], lengths[1], device)
    return (states == _FULL) | ((states == _PARTIAL) & seen.bool())


def options_for(mask: Any, q: Any, k: Any, layout: str | None) -> Options:
    if not isinstance(q, Tensor) or q.ndim != 4 or k.ndim != 4:
        raise InvalidError("block_mask: is a BlockMask, which needs PyTorch tensors of 4 axes")
    rows, heads = (2, 1) if layout == "bhsd" else (1, 2)
    lengths = q.shape[rows], k.shape[rows]
    if tuple(mask.shape[-2:]) != lengths:
        raise InvalidError(
            f"block_mask: was made for lengths of {tuple(mask.shape[-2:])} but they are {lengths}"
        )
    return block_options(mask, q.shape[0], q.shape[heads])
