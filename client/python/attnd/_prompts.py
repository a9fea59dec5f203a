"""The tokens whose keys and values a batch has, and how much of each row is in the daemon."""

from __future__ import annotations

from typing import Any

import numpy as np

from ._model_inputs import Form, read_tokens
from ._model_state import UnsharableError
from ._page_table import PageTable
from ._pages import TOKENS, Pages
from ._prefixes import Prefixes


class Prompts:
    """
    padding     how many columns precede each row's first token
    is_sharable false once the keys and values may depend on more than the tokens and the root
    end         the most columns that there have ever been
    """

    def __init__(self, prefixes: Prefixes, form: Form, padding: Pages) -> None:
        self.prefixes, self.form, self.padding = prefixes, form, padding
        self.is_sharable, self.end = True, 0
        self._tokens = np.zeros((len(padding), 0), np.int64)
        self._unread: list[dict[str, Any]] = []
        self._given = np.zeros(len(padding), np.int64)

    def can_go_on(self, prefixes: Prefixes, padding: Pages) -> bool:
        self._read()
        return self.is_sharable and prefixes == self.prefixes and np.array_equal(padding, self.padding)

    def add_unread(self, named: dict[str, Any], end: int) -> None:
        """A step's tokens stay on the device until they are needed."""
        self._unread.append(
            {name: named.get(name) for name in ("input_ids", "position_ids", *self.form.marks)}
        )
        self.end = max(self.end, end)

    def add(self, tokens: Pages) -> None:
        self._tokens = np.hstack((self._read(), tokens))
        self.end = max(self.end, self._tokens.shape[1])

    def _read(self) -> Pages:
        calls, self._unread = self._unread, []
        if calls and self.is_sharable:
            try:
                self.add(read_tokens(calls, self.form, self._tokens.shape[1], self.padding))
            except UnsharableError:
                self.is_sharable = False
        return self._tokens

    def truncate(self, length: int) -> None:
        self._tokens = self._read()[:, :length]
        self._given = np.minimum(self._given, (length - self.padding) // TOKENS * TOKENS)

    def select(self, rows: Pages) -> None:
        self._tokens = self._read()[rows]
        self.padding, self._given = self.padding[rows], self._given[rows]

    def _alike(self, tokens: Pages, least: Pages) -> list[tuple[list[int], Pages]]:
        """The rows whose whole pages have more than `least` tokens and are the same, with those tokens."""
        alike: dict[Any, tuple[list[int], Pages]] = {}
        counts = (tokens.shape[1] - self.padding) // TOKENS * TOKENS
        for row in np.flatnonzero(counts > least).tolist():
            padding = self.padding[row]
            whole = tokens[row, padding : padding + counts[row]]
            key = whole.tobytes(), self.prefixes.padding_matters and padding
            alike.setdefault(key, ([], whole))[0].append(row)
        return list(alike.values())

    def take(self, tables: list[PageTable], new_tokens: Pages, first_needed: int) -> tuple[int, Pages]:
        """Gives the rows what the daemon has of their tokens and these. The model must compute the columns
        from `first_needed` on.

        Returns the first column to compute, and for each row the first to write."""
        length = self._read().shape[1]
        lengths = (length - self.padding).clip(0)
        known, starts = self.padding + lengths, self.padding + lengths
        for (row, *others), tokens in self._alike(np.hstack((self._tokens, new_tokens)), lengths):
            padding, count = int(self.padding[row]), len(tokens) // TOKENS
            needed = min(first_needed - self.padding[other] for other in (row, *others))
            most = max(needed + TOKENS, 0) // TOKENS * TOKENS
            found = self.prefixes.take(tables, row, tokens, padding, int(lengths[row]), most)
            known[row] = starts[row] = padding + max(found, lengths[row])
            self._given[[row, *others]] = found
            # Beams and samples of one prompt have one copy of it, which the first writes.
            for table in tables:
                table.extend(row, count)
                for other in others:
                    table.put(other, 0, table.pages[row, :count], table.owners[row, :count])
            known[others] = self.padding[others] + np.maximum(found, lengths[others])
            starts[others] = self.padding[others] + len(tokens)
        first = max(length, min(int(known.min()), first_needed))
        return first, starts.clip(first)

    def has_more_to_give(self, length: int) -> bool:
        return self.is_sharable and bool((length - self.padding >= self._given + TOKENS).any())

    def give(self, tables: list[PageTable], length: int) -> None:
        """Gives the daemon the whole pages of the first `length` columns."""
        tokens = self._read()[:, :length]
        if self.is_sharable:
            for rows, whole in self._alike(tokens, self._given):
                self._given[rows] = self.prefixes.give(tables, rows[0], whole, int(self.padding[rows[0]]))
