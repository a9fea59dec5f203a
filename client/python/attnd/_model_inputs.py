"""The inputs of a decoder's call, where the tokens alone decide its keys and values."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ._model_state import UnsharableError

Numbers = NDArray[np.int64]

# What models have called their cache argument, newest first.
CACHE_ARGUMENTS = ("cache", "past_key_values")
# These have a result for each token, so no token can be left out.
_FOR_EACH_TOKEN = ("output_attentions", "output_hidden_states", "output_router_logits")
_OF_RESULTS = ("use_cache", "return_dict", "logits_to_keep", *_FOR_EACH_TOKEN)
_KNOWN = frozenset(("input_ids", "attention_mask", "position_ids", "cache_position", *CACHE_ARGUMENTS))


@dataclasses.dataclass(frozen=True)
class Form:
    """Which inputs a call has.

    position_axes  those of position_ids before the batch; None if there are no position_ids
    marks          inputs with a number for each token, such as its type. Only zeros are shared
    settings       inputs that are no tensors
    """

    cache_name: str
    position_axes: tuple[int, ...] | None
    has_cache_position: bool
    marks: tuple[str, ...] = ()
    settings: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def usual(cls, model: Any) -> Form:
        """That of generate() on text."""
        names = inspect.signature(model.forward).parameters
        cache_name = next((name for name in CACHE_ARGUMENTS if name in names), CACHE_ARGUMENTS[-1])
        return cls(cache_name, () if "position_ids" in names else None, "cache_position" in names)

    @classmethod
    def of(cls, named: dict[str, Any], cache_name: str) -> Form:
        tokens, positions, marks, settings = named.get("input_ids"), named.get("position_ids"), [], []
        if tokens is None or tokens.ndim != 2:
            raise UnsharableError("its prompt is not one row of tokens for each sequence")
        for name, x in sorted(named.items()):
            if x is None or name in _KNOWN or (name in _OF_RESULTS and not isinstance(x, Tensor)):
                continue
            if isinstance(x, bool | int | float | str):
                settings.append((name, x))
            elif isinstance(x, Tensor) and x.shape == tokens.shape and not x.is_floating_point():
                marks.append(name)
            elif not isinstance(x, dict) or any(part is not None for part in x.values()):
                raise UnsharableError(f"it is given {name}")
        axes = None if positions is None else tuple(positions.shape[:-2])
        return cls(cache_name, axes, named.get("cache_position") is not None, tuple(marks), tuple(settings))

    def inputs(self, tokens: Tensor, padding: Sequence[int], first: int, cache: Any) -> dict[str, Any]:
        """For a call on the columns of `tokens` from `first` on."""
        columns = torch.arange(tokens.shape[1], device=tokens.device)
        positions = columns - torch.tensor(padding, device=tokens.device)[:, None]
        named = {
            "input_ids": tokens[:, first:],
            self.cache_name: cache,
            "use_cache": True,
            "return_dict": True,
        }
        named |= {name: torch.zeros_like(tokens[:, first:]) for name in self.marks} | dict(self.settings)
        if any(padding):
            named["attention_mask"] = (positions >= 0).long()
        if self.position_axes is not None:
            named["position_ids"] = positions[:, first:].clamp(min=0).expand(*self.position_axes, -1, -1)
        if self.has_cache_position:
            named["cache_position"] = columns[first:]
        return named

    def without_first(self, named: dict[str, Any], count: int) -> dict[str, Any]:
        """The mask covers the cached tokens too, so it stays whole."""
        names = ("input_ids", "position_ids", "cache_position", *self.marks)
        return named | {x: named[x][..., count:].contiguous() for x in names if named.get(x) is not None}


def wants_every_token(model: Any, named: dict[str, Any]) -> bool:
    return any(named.get(name) or getattr(model.config, name, False) for name in _FOR_EACH_TOKEN)


def left_padding(mask: Any, rows: int, columns: int) -> Numbers:
    """How many columns of each row the mask hides."""
    if mask is None:
        return np.zeros(rows, np.int64)
    if not isinstance(mask, Tensor) or mask.shape != (rows, columns):
        raise UnsharableError("its attention_mask is not one number for each token")
    numbers = (mask.double() if mask.is_floating_point() else mask).cpu().numpy()
    padding: Numbers = (numbers == 0).sum(1, dtype=np.int64)
    if (padding == columns).any() or (numbers != (np.arange(columns) >= padding[:, None])).any():
        raise UnsharableError("its attention_mask hides more than padding on the left")
    return padding


def read_tokens(calls: Sequence[dict[str, Any]], form: Form, first: int, padding: Numbers) -> Numbers:
    """Those of consecutive calls, which start at column `first`. This waits for the device."""

    def joined(name: str) -> Numbers:
        return torch.cat([named[name] for named in calls], -1).cpu().numpy()

    tokens = joined("input_ids").astype(np.int64, copy=False)
    if form.position_axes is not None:
        usual, positions = first + np.arange(tokens.shape[1]) - padding[:, None], joined("position_ids")
        if positions.shape[-1] != usual.shape[-1] or ((positions != usual) & (usual >= 0)).any():
            raise UnsharableError("its position_ids do not count the tokens from 0")
    for name in form.marks:
        if joined(name).any():
            raise UnsharableError(f"its {name} are not all 0")
    return tokens
