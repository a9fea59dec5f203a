"""The pages of a batch, for a group of layers that are alike. Whatever a table names stays allocated."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import _pages
from ._pages import ALIGNMENT, TOKENS, Layout, OwnPages, Pages


@dataclasses.dataclass(frozen=True)
class Group:
    """`window` is how many tokens before the end its layers read, if not all."""

    layers: tuple[int, ...]
    layout: Layout
    window: int | None


class PageTable:
    """
    pages   [rows, columns, layers]; 0 past a row's end, and where a window has left pages behind
    owners  [rows, columns]: the objects that keep them allocated
    counts  how many columns each row has

    Rows share only full pages, and the daemon holds only full pages. So each row can write to its last.
    """

    def __init__(self, group: Group, rows: int, device: torch.device) -> None:
        self.group, self.device = group, device
        self.pages = np.zeros((rows, 0, len(group.layers)), np.int64)
        self.owners = np.empty((rows, 0), object)
        self.counts = np.zeros(rows, np.int64)
        self._on_device: Tensor | None = None

    def copy(self) -> PageTable:
        twin = copy.copy(self)
        twin.pages, twin.owners, twin.counts = self.pages.copy(), self.owners.copy(), self.counts.copy()
        return twin

    def put(self, row: int, first: int, pages: Pages, owners: Any) -> None:
        end = first + len(pages)
        if (more := end - self.pages.shape[1]) > 0:
            self.pages = np.pad(self.pages, ((0, 0), (0, more), (0, 0)))
            self.owners = np.hstack((self.owners, np.empty((len(self.owners), more), object)))
        self.pages[row, first:end], self.owners[row, first:end] = pages, owners
        self.counts[row] = max(self.counts[row], end)
        self._on_device = None

    def refresh(self, owner: Any, pages: Pages) -> None:
        """Says where the pages of that owner, which start at column 0, are now."""
        rows, columns = np.nonzero(self.owners == owner)
        self.pages[rows, columns], self._on_device = pages[columns], None

    def new_pages(self, count: int) -> OwnPages:
        return OwnPages(self.group.layout, count, len(self.group.layers), self.device)

    def extend(self, row: int, count: int) -> None:
        """Gives a row pages of this process's own, until it has `count`."""
        first = int(self.counts[row])
        if count > first:
            own = self.new_pages(count - first)
            self.put(row, first, own.pages, own)

    def cover(self, lengths: Pages) -> None:
        counts = -(-lengths // TOKENS)
        for row in np.flatnonzero(counts > self.counts).tolist():
            self.extend(row, int(counts[row]))

    def has_window_at(self, lengths: Pages) -> bool:
        """Whether the pages are there that the layers would read at those lengths."""
        columns, window = np.arange(self.pages.shape[1]), self.group.window
        is_read = (columns * TOKENS < lengths[:, None]) & (
            not window or (columns + 1) * TOKENS > lengths[:, None] - window
        )
        return bool(self.pages[:, :, 0][is_read].all())

    def truncate(self, lengths: Pages, old_lengths: Pages) -> None:
        self.counts = -(-lengths // TOKENS)
        is_past = np.arange(self.pages.shape[1]) >= self.counts[:, None]
        if self.pages[is_past].any():
            self.pages[is_past], self.owners[is_past], self._on_device = 0, None, None
        self._copy_last_pages((lengths % TOKENS != 0) & (lengths // TOKENS < old_lengths // TOKENS))

    def select(self, rows: Pages, lengths: Pages) -> None:
        """`lengths` are those of the new rows."""
        self.pages, self.owners, self.counts = self.pages[rows], self.owners[rows], self.counts[rows]
        self._on_device = None
        self.truncate(lengths, lengths)
        is_repeat = np.ones(len(rows), bool)
        is_repeat[np.unique(rows, return_index=True)[1]] = False
        self._copy_last_pages(is_repeat & (lengths % TOKENS != 0))

    def _copy_last_pages(self, is_chosen: Any) -> None:
        rows = np.flatnonzero(is_chosen)
        if len(rows):
            columns, copies = self.counts[rows] - 1, [self.new_pages(1) for _ in rows]
            pages = np.concatenate([own.pages for own in copies])
            _pages.copy(pages, self.pages[rows, columns], self.group.layout, self.device)
            self.pages[rows, columns], self.owners[rows, columns], self._on_device = pages, copies, None

    def on_device(self) -> Tensor:
        """[layers, rows, columns], with each row's last page in place of those that it lacks. Every layer's
        part is aligned alike, so that one plan serves them all."""
        if self._on_device is None:
            rows, width, layers = len(self.counts), int(self.counts.max()), len(self.group.layers)
            pages, last = self.pages[:, :width], self.pages[np.arange(rows), self.counts - 1]
            padded = np.zeros((layers, rows, width + -width % (ALIGNMENT // 8)), np.int64)
            padded[:, :, :width] = np.where(pages, pages, last[:, None]).transpose(2, 0, 1)
            self._on_device = _pages.to_device(padded, self.device)[:, :, :width]
        return self._on_device
