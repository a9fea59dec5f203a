"""The layout of a page, and pages as PyTorch reaches them.

A page is named by its address divided by ALIGNMENT, as in a block table of direct mode. So one table can mix
the daemon's pages with this process's own."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import _abi

TOKENS, ALIGNMENT = _abi.PAGE_TOKENS, _abi.PAGE_ALIGNMENT
DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "int8": torch.int8,
    "float8_e4m3fn": torch.float8_e4m3fn,
    "float8_e4m3fnuz": torch.float8_e4m3fnuz,
}
_ADDRESS_BITS = 48
_ROW_MULTIPLE = 8

Pages = NDArray[np.int64]


class Part(NamedTuple):
    """[heads, TOKENS, width] of `dtype`, of which `dim` columns are used, at `offset` bytes into a page."""

    name: str
    dtype: str
    dim: int
    width: int
    offset: int

    @property
    def row_bytes(self) -> int:
        return self.width * DTYPES[self.dtype].itemsize

    @property
    def unit(self) -> int:
        """The most bytes that every row's address and size are multiples of."""
        return math.gcd(self.row_bytes, ALIGNMENT)


@dataclasses.dataclass(frozen=True)
class Layout:
    """It is the daemon's, which is asked only to confirm it, since a cache must work without one."""

    dtype: str
    heads: int
    head_dims: tuple[int, int]

    @functools.cached_property
    def is_quantized(self) -> bool:
        return DTYPES[self.dtype].itemsize == 1

    @functools.cached_property
    def parts(self) -> list[Part]:
        sizes = zip("kv", self.head_dims, strict=True)
        rows = [(name, self.dtype, dim, dim + -dim % _ROW_MULTIPLE) for name, dim in sizes]
        rows += [(name, "float32", 1, 1) for name in ("k_scale", "v_scale") if self.is_quantized]
        parts, offset = [], 0
        for row in rows:
            parts.append(Part(*row, offset))
            offset += self.heads * TOKENS * parts[-1].row_bytes
        return parts

    @functools.cached_property
    def bytes(self) -> int:
        return self.heads * TOKENS * sum(part.row_bytes for part in self.parts)


def wait_for(device: torch.device) -> None:
    """Until this thread's stream has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def to_device(numbers: NDArray[Any], device: torch.device) -> Tensor:
    """The runtime has taken a copy of unpinned memory when it returns, and has not waited for the stream."""
    return torch.from_numpy(numbers).to(device, non_blocking=True)


def numbered(address: int, layout: Layout, count: int, layers: int) -> Pages:
    """[count, layers] of pages that lie end to end."""
    starts = address + layout.bytes * np.arange(count * layers, dtype=np.int64)
    return starts.reshape(count, layers) // ALIGNMENT


class OwnPages:
    """Pages in PyTorch's memory, which has them back when this is collected."""

    def __init__(self, layout: Layout, count: int, layers: int, device: torch.device) -> None:
        size = count * layers * layout.bytes
        memory = torch.zeros(size + ALIGNMENT, dtype=torch.uint8, device=device)
        self.memory = memory[-memory.data_ptr() % ALIGNMENT :][:size].view(count, -1)
        self.pages = numbered(self.memory.data_ptr(), layout, count, layers)


class Memory:
    """All of a device's addresses, as rows of `unit` bytes. Nothing checks a row's number."""

    def __init__(self, device: torch.device, unit: int) -> None:
        # A tensor cannot start at address 0.
        self.first = ALIGNMENT // unit
        self._word = torch.int64 if unit >= 8 else torch.int32
        storage = torch._C._construct_storage_from_data_pointer(ALIGNMENT, device, 1 << _ADDRESS_BITS)
        with torch.inference_mode(False):
            words = torch.empty(0, dtype=self._word, device=device).set_(storage)
            self._rows = words.view(-1, unit // self._word.itemsize)

    def read(self, rows: Tensor) -> Tensor:
        """`rows` are addresses divided by the unit, less `first`."""
        return self._rows.index_select(0, rows.view(-1))

    def write(self, rows: Tensor, data: Tensor) -> None:
        if data.storage_offset() or not data.is_contiguous():
            data = data.clone(memory_format=torch.contiguous_format)
        self._rows.index_copy_(0, rows.view(-1), data.view(-1).view(self._word).view(rows.numel(), -1))


memory = functools.cache(Memory)


def _rows_of(pages: Pages, layout: Layout, device: torch.device) -> Tensor:
    firsts = to_device(pages.reshape(-1, 1) - memory(device, ALIGNMENT).first, device)
    return firsts + torch.arange(layout.bytes // ALIGNMENT, device=device)


def read(pages: Pages, layout: Layout, device: torch.device) -> Tensor:
    """Their bytes, end to end."""
    return memory(device, ALIGNMENT).read(_rows_of(pages, layout, device)).view(-1).view(torch.uint8)


def blocks_at_once(layout: Layout, layers: int) -> int:
    """How many pages of each layer to move in one transfer, which bounds the memory that it takes."""
    return max(1, (32 << 20) // (layers * layout.bytes))


def copy(to: Pages, source: Pages, layout: Layout, device: torch.device) -> None:
    """Both are [count, layers]."""
    count = blocks_at_once(layout, to.shape[1])
    for first in range(0, len(to), count):
        data = read(source[first : first + count], layout, device)
        memory(device, ALIGNMENT).write(_rows_of(to[first : first + count], layout, device), data)


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Codes, and a scale for each row, as an append makes them."""
    most = (torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)).max
    x = x.float()
    scales = x.abs().amax(-1, keepdim=True) / most
    scales.masked_fill_(scales.isinf(), math.nan)
    codes = (x / scales).nan_to_num_(0.0).clamp_(-most, most)
    return (codes if dtype.is_floating_point else codes.round_()).to(dtype), scales
