"""Finds out what a mask function of transformers means, by calling it on symbols in place of indices.

The symbols know the arithmetic of causal masks, windows and packed documents. Anything else raises an
exception in the function, and the caller then builds the mask."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _UnknownError(Exception):
    """The function does something that the symbols do not know."""


class _Symbol:
    """Python's defaults for these would give an answer that does not depend on the indices."""

    def _refuse(self, *_: Any) -> Any:
        raise _UnknownError

    __bool__ = __eq__ = __ne__ = __hash__ = _refuse


_BATCH, _HEAD = _Symbol(), _Symbol()


@dataclasses.dataclass(eq=False)
class Visibility(_Symbol):
    """A query sees the keys of its own document whose lead, the key's index less its own, is in a range."""

    least_lead: float = -math.inf
    most_lead: float = math.inf
    # [batch, length] each. A token's document is its entry in the first, and the range is of differences
    # between entries of the others.
    documents: Tensor | None = None
    positions: tuple[Tensor, ...] = ()

    device = None

    def to(self, _device: None) -> Visibility:
        return self

    def __and__(self, other: Visibility) -> Visibility:
        if self.documents is not None and other.documents is not None:
            raise _UnknownError
        return Visibility(
            max(self.least_lead, other.least_lead),
            min(self.most_lead, other.most_lead),
            other.documents if self.documents is None else self.documents,
            self.positions + tuple(x for x in other.positions if all(x is not y for y in self.positions)),
        )


class _Comparable(_Symbol):
    def _at_most(self, other: Any, margin: int) -> Visibility:
        """Where self + margin <= other."""
        raise _UnknownError

    def _at_least(self, other: Any, margin: int) -> Visibility:
        """Where self - margin >= other."""
        raise _UnknownError

    def __le__(self, other: Any) -> Visibility:
        return self._at_most(other, 0)

    def __lt__(self, other: Any) -> Visibility:
        return self._at_most(other, 1)

    def __ge__(self, other: Any) -> Visibility:
        return self._at_least(other, 0)

    def __gt__(self, other: Any) -> Visibility:
        return self._at_least(other, 1)


def _integer(value: Any) -> int:
    if isinstance(value, Tensor):
        raise _UnknownError
    return operator.index(value)


@dataclasses.dataclass(eq=False)
class _Difference(_Comparable):
    """sign * lead + shift."""

    sign: int
    shift: int
    positions: tuple[Tensor, ...]

    def _between(self, least: float, most: float) -> Visibility:
        least, most = least - self.shift, most - self.shift
        least, most = (least, most) if self.sign > 0 else (-most, -least)
        return Visibility(least, most, None, self.positions)

    def _at_most(self, other: Any, margin: int) -> Visibility:
        return self._between(-math.inf, _integer(other) - margin)

    def _at_least(self, other: Any, margin: int) -> Visibility:
        return self._between(_integer(other) + margin, math.inf)

    def __abs__(self) -> _Distance:
        return _Distance(self)


@dataclasses.dataclass(eq=False)
class _Distance(_Comparable):
    difference: _Difference

    def _at_most(self, other: Any, margin: int) -> Visibility:
        most = _integer(other) - margin
        return self.difference._between(-most, most)


@dataclasses.dataclass(eq=False)
class _Index(_Comparable):
    """The index of the query or of the key, or its entry in a table of [batch, length], plus a shift."""

    is_key: bool
    table: Tensor | None = None
    shift: int = 0

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, arguments: Any, _named: Any = None) -> _Index:
        table, (batch, index) = arguments
        is_lookup = function is Tensor.__getitem__ and batch is _BATCH and table.ndim == 2
        if not is_lookup or table.is_floating_point() or index.table is not None or index.shift:
            raise _UnknownError
        return cls(index.is_key, table)

    def new_ones(self, size: tuple[()], dtype: torch.dtype) -> Visibility:
        if size != () or dtype != torch.bool:
            raise _UnknownError
        return Visibility()

    def __add__(self, other: Any) -> _Index:
        return _Index(self.is_key, self.table, self.shift + _integer(other))

    def __sub__(self, other: Any) -> Any:
        if not isinstance(other, _Index):
            return self + -_integer(other)
        if other.is_key == self.is_key or other.table is not self.table:
            raise _UnknownError
        positions = () if self.table is None else (self.table,)
        return _Difference(1 if self.is_key else -1, self.shift - other.shift, positions)

    def _at_most(self, other: Any, margin: int) -> Visibility:
        if not isinstance(other, _Index):
            raise _UnknownError
        return (self - other)._at_most(0, margin)  # type: ignore[no-any-return]

    def _at_least(self, other: Any, margin: int) -> Visibility:
        if isinstance(other, _Index):
            return other._at_most(self, margin)
        # No index or position is negative.
        if self.shift - margin < _integer(other):
            raise _UnknownError
        return Visibility(positions=() if self.table is None else (self.table,))

    def __eq__(self, other: Any) -> Any:
        if self.table is None or (self - other).shift or not isinstance(other, _Index):
            raise _UnknownError
        return Visibility(documents=self.table)

    __hash__ = _Symbol.__hash__


def interpret(mask_function: Callable[..., Any]) -> Visibility | None:
    """What the function lets a query see, or None if `Visibility` cannot say it."""
    try:
        result = mask_function(_BATCH, _HEAD, _Index(is_key=False), _Index(is_key=True))
    except Exception:
        return None
    return result if isinstance(result, Visibility) else None
