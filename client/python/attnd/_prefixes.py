"""Takes a row's prefix from the daemon, and gives the daemon what a row has computed.

The daemon holds only whole pages. A row's other tokens are in this process's own pages, so an answer is
computed without the daemon, and no failure here can lose one."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from . import _pages, _prefix_store, _session
from ._error import Error
from ._page_table import PageTable
from ._pages import TOKENS, Pages
from ._prefix_store import MappingError, Sequence, Store

_FULL = ("quota", "no_memory")
_noted: set[str] = set()


def _note(error: Error) -> None:
    if error.status not in _noted:
        _noted.add(error.status)
        logging.getLogger("attnd").warning("attnd: generate() goes on without sharing some keys: %s", error)


def _attempt(action: Callable[[Store], int], tables: list[PageTable]) -> int:
    """0 if it fails. After a change of daemon or of the way to its pages, it is tried again."""
    for attempts_left in (2, 1, 0):
        store = None
        try:
            store = _prefix_store.current(tables[0].device)
            return action(store)
        except Error as error:
            is_gone = store is not None and error.status in _session.GONE
            if is_gone:
                _prefix_store.forget()
            if not (attempts_left and (is_gone or isinstance(error, MappingError))):
                _note(error)
                break
    return 0


def _map(sequence: Sequence, table: PageTable, row: int, count: int) -> None:
    """With `count` pages, which get what the row has computed so far; or else with those that it has."""
    computed = slice(sequence.count, min(count, table.counts[row]))
    if table.pages[row, computed].all():
        try:
            sequence.map(count)
        except Error as error:
            if error.status not in _FULL or isinstance(error, MappingError):
                raise
            _note(error)
        else:
            _pages.copy(
                sequence.pages[computed], table.pages[row, computed], table.group.layout, table.device
            )
            return
    sequence.map(sequence.count)


def _fetch(sequence: Sequence, table: PageTable, first: int) -> tuple[int, Pages, Any]:
    """Copies of the pages from `first` on."""
    pages, own = np.zeros((max(sequence.count - first, 0), len(table.group.layers)), np.int64), None
    kept = max(first, sequence.first_kept(sequence.count))
    if kept < sequence.count:
        own = table.new_pages(sequence.count - kept)
        sequence.read(kept, own)
        pages[kept - first :] = own.pages
    return first, pages, own


def _seal_in_place(sequence: Sequence, table: PageTable, tokens: Pages) -> None:
    sequence.pages[: sequence.first_kept(len(sequence.pages))] = 0
    table.refresh(sequence, sequence.pages)
    sequence.seal(tokens)
    sequence.map(sequence.count)
    table.refresh(sequence, sequence.pages)
    sequence.release_replaced()


def _is_reserved(owner: Any, count: int) -> bool:
    return isinstance(owner, Sequence) and owner.count < len(owner.pages) == count


@dataclasses.dataclass(frozen=True)
class Prefixes:
    """Those of one model. `root` is a digest of all that decides its keys and values."""

    root: bytes
    name: str
    padding_matters: bool

    def _match(self, store: Store, tables: list[PageTable], tokens: Pages, padding: int) -> list[Sequence]:
        """A sequence for each group, all of one length."""
        salt = padding if self.padding_matters else 0
        digests = [hashlib.sha256(self.root + repr((x.group, salt)).encode()).digest() for x in tables]
        found: dict[int, Sequence] = {}
        while others := [
            i for i in range(len(tables)) if i not in found or found[i].count * TOKENS != len(tokens)
        ]:
            index = others[0]
            found[index] = Sequence(store, tables[index].group, digests[index], self.name, tokens)
            tokens = tokens[: found[index].count * TOKENS]
        return [found[index] for index in range(len(tables))]

    def take(
        self, tables: list[PageTable], row: int, tokens: Pages, padding: int, length: int, most: int
    ) -> int:
        """Returns how many of `tokens`, up to `most`, the row now has from the daemon. It had `length`.

        If pages are mapped, it also gets the daemon's for the rest of them, to write to."""

        def action(store: Store) -> int:
            sequences = self._match(store, tables, tokens[:most], padding)
            parts = []
            for sequence, table in zip(sequences, tables, strict=True):
                if store.maps:
                    _map(sequence, table, row, len(tokens) // TOKENS)
                    parts.append((0, sequence.pages, sequence))
                else:
                    parts.append(_fetch(sequence, table, length // TOKENS))
            # Nothing can fail from here on, so all groups have the prefix or none has.
            for table, part in zip(tables, parts, strict=True):
                table.put(row, *part)
            return sequences[0].count * TOKENS

        return _attempt(action, tables)

    def give(self, tables: list[PageTable], row: int, tokens: Pages, padding: int) -> int:
        """Returns how many of `tokens`, which the row has computed, the daemon now has."""
        count = len(tokens) // TOKENS
        owners = [table.owners[row, count - 1] for table in tables]

        def action(store: Store) -> int:
            if all(_is_reserved(owner, count) and owner.store is store for owner in owners):
                _pages.wait_for(store.device)
                for owner, table in zip(owners, tables, strict=True):
                    _seal_in_place(owner, table, tokens)
                return len(tokens)
            sequences = self._match(store, tables, tokens, padding)
            computed = [table.pages[row, sequences[0].count : count] for table in tables]
            if not all(pages.all() for pages in computed):
                return 0
            for sequence, table, pages in zip(sequences, tables, computed, strict=True):
                if not len(pages):
                    continue
                if store.maps:
                    sequence.map(count)
                    _pages.copy(sequence.pages[sequence.count :], pages, table.group.layout, store.device)
                    _pages.wait_for(store.device)
                else:
                    sequence.write(pages)
                sequence.seal(tokens)
            return len(tokens)

        return _attempt(action, tables)
