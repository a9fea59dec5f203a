"""The layers that share() puts into the cache that generate() has made, and their common batch.

They take only calls that share() has seen. For any other use, they are first replaced by ordinary layers
with the same contents."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicLayer

from ._error import InvalidError
from ._model_trial import Findings, LayerShape
from ._page_access import PageAccess, Span
from ._page_table import Group, PageTable
from ._paged_tensor import PagedTensor
from ._pages import Layout, Pages
from ._prefix_store import WINDOW_SLACK
from ._prompts import Prompts

# For this many queries, the kernels for 16 bits save more time than it takes to dequantize the keys for them.
_LEAST_TO_DEQUANTIZE = 2048


def _groups(layers: Sequence[Any], shapes: dict[int, LayerShape], dtype: str | None) -> list[Group]:
    alike: dict[tuple[Layout, int | None], list[int]] = {}
    for index, shape in shapes.items():
        stored = dtype or str(torch.promote_types(*shape.dtypes)).removeprefix("torch.")
        window = layers[index].sliding_window if layers[index].is_sliding else None
        alike.setdefault((Layout(stored, shape.heads, shape.head_dims), window), []).append(index)
    return [Group(tuple(indices), *kind) for kind, indices in alike.items()]


class Batch:
    """
    length    in columns, padding included
    span      of the call that is under way
    accesses  to each table, during that call
    """

    def __init__(self, cache: Any, findings: Findings, dtype: str | None, prompts: Prompts) -> None:
        """Takes the place of an empty cache's layers."""
        self.device, self.prompts, self.length = findings.device, prompts, 0
        self.span: Span | None = None
        self.accesses: list[PageAccess] = []
        self.attends_to_pages = False
        self._cache = weakref.ref(cache)
        layers = cache.layers
        layers += [DynamicLayer() for _ in range(len(layers), max(findings.layers) + 1)]  # type: ignore[no-untyped-call]
        groups = _groups(layers, findings.layers, dtype)
        self.tables = [PageTable(group, len(prompts.padding), self.device) for group in groups]
        for number, group in enumerate(groups):
            for place, index in enumerate(group.layers):
                layers[index] = PagedLayer(self, layers[index], findings.layers[index], number, place)

    @staticmethod
    def of(cache: Any) -> Batch | None:
        return next((layer.batch for layer in cache.layers if type(layer) is PagedLayer), None)

    def begin(self, first: int, end: int, starts: Pages) -> None:
        self.length, self.span = first, Span(first, end, self.prompts.padding, starts, self.device)
        for table in self.tables:
            table.cover(end - self.prompts.padding)
        self.accesses = [PageAccess(table, self.span) for table in self.tables]

    def flush(self) -> None:
        for access in self.accesses:
            access.flush()

    def finish(self, length: int) -> None:
        self.length, self.span, self.accesses = length, None, []

    def crop(self, length: int) -> bool:
        """False if some row would be left with no token."""
        padding = self.prompts.padding
        if length != self.length:
            if length <= padding.max():
                return False
            if not all(table.has_window_at(length - padding) for table in self.tables):
                raise InvalidError("crop: the sliding layers have left those tokens behind")
            self.prompts.truncate(length)
            for table in self.tables:
                table.truncate(length - padding, self.length - padding)
            self.length = length
        return True

    def select(self, rows: Pages) -> None:
        self.prompts.select(rows)
        for table in self.tables:
            table.select(rows, self.length - self.prompts.padding)

    def make_ordinary(self) -> None:
        """Replaces its layers in the cache with ordinary ones."""
        layers = getattr(self._cache(), "layers", [])
        for index, layer in enumerate(layers):
            if type(layer) is PagedLayer and layer.batch is self:
                layer.successor = layers[index] = layer.as_ordinary()


class PagedLayer(CacheLayerMixin):  # type: ignore[no-untyped-call]
    """What is done to a whole cache is done to each layer in turn, and the first does it to the batch."""

    is_croppable = True
    is_initialized = True

    def __init__(self, batch: Batch, empty: Any, shape: LayerShape, number: int, place: int) -> None:
        """It replaces the layer `empty`, and has that place in the table of that number."""
        self.batch, self._empty, self._shape, self._number, self._place = batch, empty, shape, number, place
        self.is_sliding, self.device, self.dtype = empty.is_sliding, batch.device, shape.dtypes[0]
        self.record_past = getattr(empty, "record_past", False)
        if self.is_sliding:
            self.sliding_window = empty.sliding_window
        self.successor: Any = None
        self._is_first = number == place == 0
        self._appended: Span | None = None

    def _first_read(self, length: int) -> int:
        return max(length - self.sliding_window + 1, 0) if self.is_sliding else 0

    def _gather(self, index: int, length: int, first: int) -> Tensor:
        batch = self.batch
        batch.flush()
        span = Span(length, length, batch.prompts.padding, batch.prompts.padding, batch.device)
        access = PageAccess(batch.tables[self._number], span)
        return access.gather(self._place, index, first, self._shape.dtypes[index])

    def as_ordinary(self) -> Any:
        layer, length = copy.copy(self._empty), self.batch.length
        if self.is_sliding:
            layer.record_past = self.record_past
        if length:
            first = self._first_read(length - WINDOW_SLACK if self.record_past else length)
            layer.update(self._gather(0, length, first), self._gather(1, length, first))
        if self.is_sliding:
            layer.cumulative_length = length
        return layer

    def _make_ordinary(self) -> Any:
        self.batch.make_ordinary()
        if self.successor is None:
            self.successor = self.as_ordinary()
        return self.successor

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return copy.copy, (self.as_ordinary(),)

    def lazy_initialization(self, *_: Any) -> None:
        pass

    def update(self, key_states: Tensor, value_states: Tensor, *rest: Any, **named: Any) -> Any:
        batch, span = self.batch, self.batch.span
        if span is None:
            return self._make_ordinary().update(key_states, value_states, *rest, **named)
        if self._appended is span or key_states.shape[2] != span.end - span.first:
            raise InvalidError("share: the model caches other keys than one for each token")
        self._appended, access, first = span, batch.accesses[self._number], self._first_read(span.first)
        access.append(self._place, key_states, value_states, batch.attends_to_pages and span.first > 0)
        if not span.first and access.keeps(key_states.dtype) and access.keeps(value_states.dtype):
            # These are all that there are.
            if batch.attends_to_pages:
                return key_states, value_states
            return key_states.contiguous(), value_states.contiguous()
        dequantizes = access.layout.is_quantized and span.end - span.first >= _LEAST_TO_DEQUANTIZE
        get: Any = PagedTensor.of if batch.attends_to_pages and not dequantizes else PageAccess.gather
        return (
            get(access, self._place, 0, first, key_states.dtype),
            get(access, self._place, 1, first, value_states.dtype),
        )

    def get_seq_length(self) -> int:
        span = self.batch.span
        return span.end if span is not None and span is self._appended else self.batch.length

    def get_mask_sizes(self, query_length: Any) -> tuple[int, int]:
        """Older releases pass the queries' indices."""
        added = len(query_length) if isinstance(query_length, Tensor) else query_length
        length = self.get_seq_length()
        first = self._first_read(length)
        return length - first + added, first

    def get_max_length(self) -> int:
        return self.sliding_window if self.is_sliding else -1

    # Its name in older releases.
    get_max_cache_shape = get_max_length

    def _contents(self, index: int) -> Tensor | None:
        length = self.get_seq_length()
        return self._gather(index, length, self._first_read(length)) if length else None

    def _outside_call(self, index: int) -> Any:
        """Whoever has the tensors may write to them."""
        if self.batch.span is not None:
            return self._contents(index)
        layer = self._make_ordinary()
        return (layer.keys, layer.values)[index]

    @property
    def keys(self) -> Any:
        return self._outside_call(0)

    @keys.setter
    def keys(self, keys: Any) -> None:
        self._make_ordinary().keys = keys

    @property
    def values(self) -> Any:
        return self._outside_call(1)

    @values.setter
    def values(self, values: Any) -> None:
        self._make_ordinary().values = values

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True

    def reset(self) -> None:
        self.batch.length = 0
        self._make_ordinary()

    def crop(self, tokens_to_remove: int) -> None:
        """In older releases, a positive number is the length to keep."""
        count, length = int(tokens_to_remove), self.batch.length
        if self._is_first and not self.batch.crop(min(count, length) if count > 0 else length + count):
            self._make_ordinary().crop(tokens_to_remove)

    def batch_select_indices(self, indices: Any) -> None:
        if self._is_first:
            rows = torch.arange(len(self.batch.prompts.padding), device="cpu")
            self.batch.select(rows[indices.cpu() if isinstance(indices, Tensor) else indices].numpy())

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._is_first:
            self.batch.select(np.arange(len(self.batch.prompts.padding)).repeat(repeats))
