"""Checksums of tensors, taken on their own devices. They show even a write through `.data`."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from . import _direct
from ._pages import to_device

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_SUMMED_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# A tensor of up to this many elements stands for itself.
_SMALL = 16384
_RANGE_BYTES = 1 << 20


def bytes_of(x: Tensor) -> Tensor:
    """A tensor of one element is contiguous whatever its stride, which `view` would refuse."""
    return x.detach().contiguous().as_strided((x.numel(),), (1,)).view(torch.uint8)


def _sums(x: Tensor) -> list[Tensor]:
    """Of the bits of each row and of each column. Those wrap around, and so would miss an even number of
    changed signs, which the sums of the values show."""
    if x.numel() <= _SMALL:
        return [x]
    if x.ndim != 2 or min(x.shape) < 64:
        x = x.view(-1, math.gcd(x.numel(), 4096))
    words = x.view(_WORDS[math.gcd(8, x.shape[1] * x.itemsize, int(x.storage_offset()) * x.itemsize)])
    return [words.sum(1), words.sum(0), *([x.sum(0)] if x.dtype in _SUMMED_FLOATS else [])]


def _by_pytorch(x: Tensor) -> bytes:
    return b"".join(bytes_of(part).cpu().numpy().tobytes() for part in _sums(x.contiguous()))


def _extent(x: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if x.is_contiguous():
        return x.nbytes
    return x.itemsize * (1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)))


def _by_direct_mode(tensors: Sequence[Tensor]) -> list[Hashable]:
    """One launch for all the tensors of a GPU, where PyTorch would take three for each."""
    device = tensors[0].device
    starts, sizes = np.array([(x.data_ptr(), _extent(x)) for x in tensors], np.int64).T
    counts = -(-sizes // _RANGE_BYTES)
    ends = counts.cumsum()
    offsets = (np.arange(ends[-1]) - (ends - counts).repeat(counts)) * _RANGE_BYTES
    lengths = np.minimum(sizes.repeat(counts) - offsets, _RANGE_BYTES)
    ranges = to_device(np.stack((starts.repeat(counts) + offsets, lengths), 1), device)
    sums = ranges.new_empty(len(offsets))
    _direct.checksum(ranges, sums)
    found, bounds = sums.cpu().numpy().tobytes(), itertools.pairwise([0, *(ends * sums.itemsize).tolist()])
    return [(x.shape, x.stride(), found[a:b]) for x, (a, b) in zip(tensors, bounds, strict=True)]


@torch.no_grad()
def checksums(tensors: Sequence[Tensor]) -> dict[int, Hashable]:
    """By the tensors' ids, in no order. None of them may be empty."""
    found: dict[int, Hashable] = {}
    by_gpu = defaultdict(list)
    for x in tensors:
        if x.is_cuda:
            by_gpu[x.get_device()].append(x)
        else:
            found[id(x)] = _by_pytorch(x)
    for together in by_gpu.values():
        found.update(zip(map(id, together), _by_direct_mode(together), strict=True))
    return found
