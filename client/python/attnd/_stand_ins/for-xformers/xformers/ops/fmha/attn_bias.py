"""xformers' classes for masks that need no tensor. attnd._xformers has the meaning of each."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from attnd import InvalidError
from attnd._library_call import as_bias
from attnd._xformers import window_of
from torch import Tensor


def _expect_at_least(least: int, **values: int) -> None:
    for name, value in values.items():
        if value < least:
            raise InvalidError(f"{name}: is {value} but must be at least {least}")


def _concatenate(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten(0, 1) for x in tensors])[None]


class AttentionBias:
    """A program's own subclass is attended through its `materialize`."""

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu"
    ) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no materialize()")


class _Window(AttentionBias):
    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu"
    ) -> Tensor:
        return as_bias(shape[-2], shape[-1], window_of(self), dtype, device).expand(shape).contiguous()

    def to(self, device: Any) -> Any:
        return self


class LowerTriangularMask(_Window):
    def __init__(self, device: Any = None) -> None:
        """It has no tensor, so it serves every device."""

    def add_bias(self, bias: Tensor) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu"
    ) -> Tensor:
        return super().materialize(shape, dtype, device) + self._bias

    def to(self, device: Any) -> Any:
        return type(self)(self._bias.to(device))


class LowerTriangularFromBottomRightMask(_Window):
    def make_local_attention(self, window_size: int) -> LowerTriangularFromBottomRightLocalAttentionMask:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclasses.dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    _window_size: int

    def __post_init__(self) -> None:
        _expect_at_least(1, window_size=self._window_size)


@dataclasses.dataclass
class LocalAttentionFromBottomRightMask(_Window):
    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        _expect_at_least(0, window_left=self.window_left, window_right=self.window_right)


@dataclasses.dataclass
class _SeqLenInfo:
    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    @classmethod
    def from_seqlens(cls, seqlens: Iterable[int], *, device: Any = None) -> _SeqLenInfo:
        lengths = [int(length) for length in seqlens]
        starts = [0, *itertools.accumulate(lengths)]
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        return cls(torch.tensor(starts, dtype=torch.int32, device=device), max(lengths), min(lengths), starts)

    def to(self, device: Any) -> _SeqLenInfo:
        return dataclasses.replace(self, seqstart=self.seqstart.to(device))

    def intervals(self) -> Iterator[tuple[int, int]]:
        return itertools.pairwise(self.seqstart_py)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Undoes `_concatenate`."""
        if x.shape[:2] != (1, self.seqstart_py[-1]):
            raise InvalidError(f"tensor: is {list(x.shape)} but must be [1, {self.seqstart_py[-1]}, ...]")
        sizes = batch_sizes or [1] * (len(self.seqstart_py) - 1)
        cuts = [self.seqstart_py[first] for first in itertools.accumulate(sizes[:-1])]
        parts = x[0].tensor_split(cuts)
        return [torch.unflatten(part, 0, (n, len(part) // n)) for part, n in zip(parts, sizes, strict=True)]


@dataclasses.dataclass
class BlockDiagonalMask(AttentionBias):
    """Packed sequences, each of which attends only to its own keys."""

    q_seqinfo: _SeqLenInfo
    k_seqinfo: _SeqLenInfo
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> BlockDiagonalMask:
        queries = _SeqLenInfo.from_seqlens(q_seqlen, device=device)
        if kv_seqlen is not None and len(kv_seqlen) != len(q_seqlen):
            raise InvalidError(f"kv_seqlen: has {len(kv_seqlen)} lengths but q_seqlen has {len(q_seqlen)}")
        return cls(queries, queries if kv_seqlen is None else queries.from_seqlens(kv_seqlen, device=device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[BlockDiagonalMask, Tensor]:
        return cls._for_tensors(tensors, tensors), _concatenate(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls,
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple[BlockDiagonalMask, Tensor, Tensor, Tensor | None]:
        values = None if tensors_v is None else _concatenate(tensors_v)
        mask = cls._for_tensors(tensors_q, tensors_k)
        return mask, _concatenate(tensors_q), _concatenate(tensors_k), values

    @classmethod
    def _for_tensors(cls, queries: Sequence[Tensor], keys: Sequence[Tensor]) -> BlockDiagonalMask:
        lengths = ([x.shape[1] for x in tensors for _ in range(len(x))] for tensors in (queries, keys))
        mask = cls.from_seqlens(*lengths, device=queries[0].device)
        mask._batch_sizes = [len(x) for x in queries]
        return mask

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu"
    ) -> Tensor:
        totals = self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1]
        bias = torch.full(totals, -math.inf, dtype=dtype, device=device)
        for rows, keys in zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True):
            block = bias[slice(*rows), slice(*keys)]
            block.copy_(as_bias(block.shape[0], block.shape[1], window_of(self), dtype, device))
        return bias.expand(shape)

    def to(self, device: Any) -> Any:
        return dataclasses.replace(
            self, q_seqinfo=self.q_seqinfo.to(device), k_seqinfo=self.k_seqinfo.to(device)
        )

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    split = split_queries

    def _as(self, kind: type[BlockDiagonalMask], **more: int) -> BlockDiagonalMask:
        return kind(self.q_seqinfo, self.k_seqinfo, self._batch_sizes, **more)

    def make_causal(self) -> BlockDiagonalMask:
        return self._as(BlockDiagonalCausalMask)

    def make_causal_from_bottomright(self) -> BlockDiagonalMask:
        return self._as(BlockDiagonalCausalFromBottomRightMask)

    def make_local_attention(self, window_size: int) -> BlockDiagonalMask:
        return self._as(BlockDiagonalCausalLocalAttentionMask, _window_size=window_size)

    def make_local_attention_from_bottomright(self, window_size: int) -> BlockDiagonalMask:
        return self._as(BlockDiagonalCausalLocalAttentionFromBottomRightMask, _window_size=window_size)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    pass


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    pass


@dataclasses.dataclass
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    _window_size: int = 0

    def __post_init__(self) -> None:
        _expect_at_least(1, window_size=self._window_size)


@dataclasses.dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0

    def __post_init__(self) -> None:
        _expect_at_least(1, window_size=self._window_size)
