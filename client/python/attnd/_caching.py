"""Calls of a transformers decoder with its keys and values in the daemon, and their checks."""

from __future__ import annotations

import contextlib
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.utils.generic import ModelOutput

from ._cache import KVCache
from ._error import InvalidError
from ._model_cache import Call, ModelCache, calls, refusal
from ._model_inputs import CACHE_ARGUMENTS
from ._system import system
from ._uncompiled import uncompiled, uncompiled_frame

# By thread. PyTorch 2.4 cannot compile a threading.local.
open_caches: dict[int, Sequence[KVCache]] = {}
_checked_models: weakref.WeakSet[Any] = weakref.WeakSet()


@contextlib.contextmanager
def caching(caches: Sequence[KVCache]) -> Iterator[None]:
    """While this is open, a decoder that this thread calls keeps its keys and values in the daemon.

    There is a cache for each row of the batch. Call the model with the new tokens and their `position_ids`.
    A call that fails leaves the caches as they were.
    """
    thread = threading.get_ident()
    if thread in open_caches:
        raise InvalidError("caching: is open already in this thread")
    if not caches:
        raise InvalidError("caches: there must be at least one")
    open_caches[thread] = caches
    try:
        yield
    finally:
        del open_caches[thread]


def _forget_other_threads() -> None:
    for table in (open_caches, calls):
        for thread in table.keys() - {threading.get_ident()}:
            del table[thread]


system.register_at_fork(after_in_child=_forget_other_threads)


@uncompiled
def is_open() -> bool:
    return threading.get_ident() in open_caches


def _check_inputs(call: Call, named: dict[str, Any]) -> None:
    for name in CACHE_ARGUMENTS:
        if not isinstance(named.pop(name, None), ModelCache | None):
            raise refusal(
                "the model was given a cache of its own, as generate() does with use_cache; "
                "call it with the new tokens alone"
            )
    mask = named.pop("attention_mask", None)
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2 and mask.all()):
        raise refusal("attention_mask: cannot hide tokens; give each row a cache of its own length instead")

    positions = named.get("position_ids")
    if positions is None:
        if any(call.lengths):
            raise refusal("position_ids: are missing; they show that the tokens follow the cached ones")
        return
    # Of several sets of positions, the first is the text's.
    positions = (positions[0] if positions.ndim == 3 else positions).reshape(-1, positions.shape[-1]).cpu()
    if len(positions) not in (1, len(call.caches)):
        raise refusal(f"there are {len(call.caches)} caches for a batch of {len(positions)}")
    if (positions.diff() != 1).any():
        raise refusal("position_ids: must rise by one in each row")
    for first, length in zip(positions[:, 0].expand(len(call.caches)).tolist(), call.lengths, strict=True):
        if first < length:
            raise refusal(
                f"position_ids: start at {first}, but the cache holds {length} tokens already; "
                "pass only new tokens, which generate() without use_cache does not"
            )


@uncompiled
def _without_cache(result: Any) -> Any:
    if isinstance(result, ModelOutput):
        return type(result)(**{name: x for name, x in result.items() if not isinstance(x, ModelCache)})
    if isinstance(result, tuple):
        return tuple(x for x in result if not isinstance(x, ModelCache))
    return result


@uncompiled_frame
def _run(call: Call, run: Callable[..., Any], named: dict[str, Any]) -> Any:
    thread = threading.get_ident()
    calls[thread] = call
    try:
        result = run(**named)
    finally:
        del calls[thread]
    call.expect_attended()
    if 0 not in call.new_rows:
        raise refusal("the model's first layer cached no keys; it must be a decoder with attention there")
    return result


def _differ(a: Tensor, b: Tensor, noise: float = 0.0) -> bool:
    """By more than `noise` and rounding, which varies between the rows of a matrix product."""
    rounding = max(4 * torch.finfo(a.dtype).eps, 1e-4) * a.abs().max()
    return bool((a - b).abs().max() > rounding + noise)


def _check_model(model: Any, run: Callable[..., Any], named: dict[str, Any], device: torch.device) -> None:
    """With each token attending only to itself, the last one must not depend on those before it. The third
    row repeats the first, and shows how random the model is, as with dropout."""
    call = Call(())
    tokens = torch.tensor([[1, 2, 3], [4, 5, 3], [1, 2, 3]], device=device)
    positions = torch.arange(3, device=device)[None]
    try:
        result = _run(call, run, named | {"input_ids": tokens, "position_ids": positions})[0]
    except (InvalidError, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:
        raise refusal(f"{type(model).__name__} fails on a cache of keys and values: {error!r}") from error
    for last in (*(x[:, :, -1] for x in call.attention_inputs), result[:, -1]):
        if _differ(last[0], last[1], noise=8 * float((last[0] - last[2]).abs().max())):
            raise refusal(
                "the model's tokens affect each other outside attention, and a KVCache keeps only that"
            )
    _checked_models.add(model)


@uncompiled
def _prepare(
    model: Any, run: Callable[..., Any], arguments: Sequence[Any], named: dict[str, Any]
) -> tuple[Call, dict[str, Any]]:
    parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
    positional = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
    if len(arguments) > len(positional):
        raise refusal(f"{type(model).__name__} does not name its arguments; pass them by keyword")
    named = dict(zip(positional, arguments, strict=False), **named)
    known = [name for name in CACHE_ARGUMENTS if any(x.name == name for x in parameters)]
    # A subclass may pass on arguments that it does not name. Either name reaches a model of a later release.
    with_cache = {known[0] if known else CACHE_ARGUMENTS[-1]: ModelCache(), "use_cache": True}
    call = Call(open_caches[threading.get_ident()])
    _check_inputs(call, named)
    if model not in _checked_models:
        device = next((x.device for x in named.values() if isinstance(x, Tensor)), model.device)
        with torch.no_grad():
            _check_model(model, run, with_cache, device)
    return call, named | with_cache


@uncompiled
def _check_ragged(call: Call, run: Callable[..., Any], named: dict[str, Any], result: Any) -> None:
    """No length is right for every row, so the result must not depend on the one that the model is told."""
    if call.is_ragged and call.asked_length:
        call.undo()
        call.begin(min(call.lengths))
        other = _run(call, run, named)
        if _differ(_scores(result), _scores(other)):
            raise refusal("the model places tokens by its cache's length, so the caches must be equally long")


def _scores(result: Any) -> Tensor:
    """The logits or hidden states, which a loss may precede."""
    return result[0] if result[0].ndim else result[1]  # type: ignore[no-any-return]


@uncompiled_frame
def call_model(model: Any, run: Callable[..., Any], arguments: Sequence[Any], named: dict[str, Any]) -> Any:
    """`run(*arguments, **named)` calls the model. Models within it are called as they are."""
    if threading.get_ident() in calls:
        return run(*arguments, **named)
    call, inputs = _prepare(model, run, arguments, named)
    try:
        result = _run(call, run, inputs)
        _check_ragged(call, run, inputs, result)
    except BaseException:
        call.undo()
        raise
    return _without_cache(result) if named.get("use_cache") is False else result
