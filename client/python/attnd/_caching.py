"""A transformers decoder with its keys and values in the daemon.

The model is given a cache object, so it takes the path that it would with a cache of its own. That object
keeps nothing, and takes only keys and values that go on to attention. A model that asks it for anything else
has state that the daemon would lose, and is refused. So is one whose tokens affect each other outside
attention."""

from __future__ import annotations

import contextlib
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache
from transformers.utils import ModelOutput

from ._cache import KVCache, cached_attention
from ._error import Error, InvalidError
from ._op import Scalars, Tensors

# What models have called their cache argument, newest first.
_CACHE_ARGUMENTS = ("cache", "past_key_values")

# Both are by thread. PyTorch 2.4 cannot compile a threading.local.
open_caches: dict[int, Sequence[KVCache]] = {}
_calls: dict[int, _Call] = {}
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
    for table in (open_caches, _calls):
        for thread in table.keys() - {threading.get_ident()}:
            del table[thread]


os.register_at_fork(after_in_child=_forget_other_threads)


def _refusal(reason: str) -> InvalidError:
    return InvalidError(f"caching: {reason}")


class _OtherStateError(InvalidError, AttributeError):
    """As an AttributeError, it lets libraries ask with hasattr() whether the cache is a tensor."""


class _Call:
    """One call of a model."""

    def __init__(self, caches: Sequence[KVCache]) -> None:
        """With no caches, it is the call of `_check_model`."""
        self.caches, self.lengths = caches, [cache.length() for cache in caches] or [0]
        self.attention_inputs: list[Tensor] = []
        self.is_ragged = min(self.lengths) != max(self.lengths)
        self.begin(max(self.lengths))

    def begin(self, told_length: int) -> None:
        # The model is told one length for the whole batch.
        self.told_length, self.asked_length = told_length, False
        self.new_rows: dict[int, tuple[Tensor, Tensor]] = {}
        self.unattended_layer: int | None = None

    def undo(self) -> None:
        for cache, length in zip(self.caches, self.lengths, strict=False):
            with contextlib.suppress(Error):
                cache.truncate(length)

    def added(self, layer: int) -> int:
        return self.new_rows[layer][0].shape[-2] if layer in self.new_rows else 0

    def expect_attended(self) -> None:
        if self.unattended_layer is not None:
            raise _refusal(
                f"layer {self.unattended_layer} cached keys but did not attend through attnd; "
                'load the model with attn_implementation="attnd"'
            )

    def update(self, layer: int, key: Tensor, value: Tensor) -> None:
        self.expect_attended()
        if layer in self.new_rows:
            raise _refusal(f"layer {layer} caches keys twice, and a KVCache holds one set for each layer")
        self.new_rows[layer], self.unattended_layer = (key, value), layer


def _current_call() -> _Call:
    call = _calls.get(threading.get_ident())
    if call is None:
        raise _refusal("call the whole model, as model(...), while caching() is open")
    return call


class _ModelCache(Cache):
    """What the model sees. `update` gives back only the new rows, and `attend` appends them."""

    is_compileable: Any = False
    is_sliding: Any = (False,)
    is_linear: Any = (False,)
    is_dummy: Any = (False,)

    def __init__(self) -> None:
        pass

    def __repr__(self) -> str:
        return "<a cache in attnd>"

    def __bool__(self) -> bool:
        return True

    @torch.compiler.disable
    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        _current_call().update(layer_idx, key_states, value_states)
        return key_states, value_states

    @torch.compiler.disable
    def get_seq_length(self, layer_idx: int = 0) -> int:
        call = _current_call()
        call.asked_length = True
        return call.told_length + call.added(layer_idx)

    @torch.compiler.disable
    def get_query_offset(self, layer_idx: int = 0) -> int:
        return max(_current_call().lengths)

    @torch.compiler.disable
    def get_mask_sizes(self, query_length: Any, layer_idx: int = 0) -> tuple[int, int]:
        """Older releases pass the queries' indices."""
        added = len(query_length) if isinstance(query_length, Tensor) else query_length
        return max(_current_call().lengths) + added, 0

    @property
    def layers(self) -> Any:  # type: ignore[override]
        """Every inherited method goes through this."""
        raise _refusal(
            "the model keeps state other than attention's keys and values, as a recurrent layer does"
        )

    def __getattr__(self, name: str) -> Any:
        raise _OtherStateError(f"caching: the model wants {name} of its cache, and a KVCache has none")

    def __setattr__(self, name: str, value: Any) -> None:
        raise _refusal(f"the model keeps {name} in its cache, and a KVCache cannot")


@torch.compiler.disable
def is_open() -> bool:
    return threading.get_ident() in open_caches


def _check_inputs(call: _Call, named: dict[str, Any]) -> None:
    for name in _CACHE_ARGUMENTS:
        if not isinstance(named.pop(name, None), _ModelCache | None):
            raise _refusal(
                "the model was given a cache of its own, as generate() does with use_cache; "
                "call it with the new tokens alone"
            )
    mask = named.pop("attention_mask", None)
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2 and mask.all()):
        raise _refusal("attention_mask: cannot hide tokens; give each row a cache of its own length instead")

    positions = named.get("position_ids")
    if positions is None:
        if any(call.lengths):
            raise _refusal("position_ids: are missing; they show that the tokens follow the cached ones")
        return
    # Of several sets of positions, the first is the text's.
    positions = torch.atleast_2d(positions[0] if positions.ndim == 3 else positions).cpu()
    if len(positions) not in (1, len(call.caches)):
        raise _refusal(f"there are {len(call.caches)} caches for a batch of {len(positions)}")
    if (positions.diff() != 1).any():
        raise _refusal("position_ids: must rise by one in each row")
    for first, length in zip(positions[:, 0].expand(len(call.caches)).tolist(), call.lengths, strict=True):
        if first < length:
            raise _refusal(
                f"position_ids: start at {first}, but the cache holds {length} tokens already; "
                "pass only new tokens, which generate() without use_cache does not"
            )


@torch.compiler.disable
def _without_cache(result: Any) -> Any:
    if isinstance(result, ModelOutput):
        return type(result)(**{name: x for name, x in result.items() if not isinstance(x, _ModelCache)})
    if isinstance(result, tuple):
        return tuple(x for x in result if not isinstance(x, _ModelCache))
    return result


@torch.compiler.disable(recursive=False)
def _run(call: _Call, run: Callable[..., Any], named: dict[str, Any]) -> Any:
    thread = threading.get_ident()
    _calls[thread] = call
    try:
        result = run(**named)
    finally:
        del _calls[thread]
    call.expect_attended()
    if 0 not in call.new_rows:
        raise _refusal("the model's first layer cached no keys; it must be a decoder with attention there")
    return result


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return not (a - b).abs().max() > 4 * torch.finfo(a.dtype).eps * a.abs().max()


def _check_model(model: Any, run: Callable[..., Any], named: dict[str, Any], device: torch.device) -> None:
    """With each token attending only to itself, the last one must not depend on those before it. The third
    row repeats the first, and shows whether the model is random, as with dropout."""
    call = _Call(())
    tokens = torch.tensor([[1, 2, 3], [4, 5, 3], [1, 2, 3]], device=device)
    positions = torch.arange(3, device=device)[None]
    try:
        result = _run(call, run, named | {"input_ids": tokens, "position_ids": positions})[0]
    except (InvalidError, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:
        raise _refusal(f"{type(model).__name__} fails on a cache of keys and values: {error!r}") from error
    for last in (*(x[:, :, -1] for x in call.attention_inputs), result[:, -1]):
        if _are_equal(last[0], last[2]) and not _are_equal(last[0], last[1]):
            raise _refusal(
                "the model's tokens affect each other outside attention, and a KVCache keeps only that"
            )
    _checked_models.add(model)


@torch.compiler.disable
def _prepare(
    model: Any, run: Callable[..., Any], arguments: Sequence[Any], named: dict[str, Any]
) -> tuple[_Call, dict[str, Any]]:
    parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
    positional = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
    if len(arguments) > len(positional):
        raise _refusal(f"{type(model).__name__} does not name its arguments; pass them by keyword")
    named = dict(zip(positional, arguments, strict=False), **named)
    known = [name for name in _CACHE_ARGUMENTS if any(x.name == name for x in parameters)]
    # A subclass may pass on arguments that it does not name. Either name reaches a model of a later release.
    with_cache = {known[0] if known else _CACHE_ARGUMENTS[-1]: _ModelCache(), "use_cache": True}
    call = _Call(open_caches[threading.get_ident()])
    _check_inputs(call, named)
    if model not in _checked_models:
        device = next((x.device for x in named.values() if isinstance(x, Tensor)), model.device)
        with torch.no_grad():
            _check_model(model, run, with_cache, device)
    return call, named | with_cache


@torch.compiler.disable
def _check_ragged(call: _Call, run: Callable[..., Any], named: dict[str, Any], result: Any) -> None:
    """No length is right for every row, so the result must not depend on the one that the model is told."""
    if call.is_ragged and call.asked_length:
        call.undo()
        call.begin(min(call.lengths))
        other = _run(call, run, named)
        if not _are_equal(_scores(result), _scores(other)):
            raise _refusal(
                "the model places tokens by its cache's length, so the caches must be equally long"
            )


def _scores(result: Any) -> Tensor:
    """The logits or hidden states, which a loss may precede."""
    return result[0] if result[0].ndim else result[1]  # type: ignore[no-any-return]


@torch.compiler.disable(recursive=False)
def call_model(model: Any, run: Callable[..., Any], arguments: Sequence[Any], named: dict[str, Any]) -> Any:
    """`run(*arguments, **named)` calls the model. Models within it are called as they are."""
    if threading.get_ident() in _calls:
        return run(*arguments, **named)
    call, inputs = _prepare(model, run, arguments, named)
    try:
        result = _run(call, run, inputs)
        _check_ragged(call, run, inputs, result)
    except BaseException:
        call.undo()
        raise
    return _without_cache(result) if named.get("use_cache") is False else result


def _check_by_position(call: _Call, tensors: Tensors, keys: int) -> None:
    """One that the model worked out from the new rows alone is too short."""
    for name in ("mask", "bias"):
        if name in tensors and call.is_ragged:
            raise _refusal(f"the model's {name} is one for the batch, so the caches must be equally long")
        if name in tensors and tensors[name].shape[-1] != keys:
            raise _refusal(f"the model's {name} covers {tensors[name].shape[-1]} keys of {keys}")


def takes_attention() -> bool:
    """False before the decoder has begun, as in an image encoder, whose attention keeps no state."""
    return bool(_current_call().new_rows)


def attend(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors, scalars: Scalars) -> Tensor:
    """Appends k and v to the layer that the model has just cached them for, and attends to that layer."""
    call = _current_call()
    layer, call.unattended_layer = call.unattended_layer, None
    is_new = layer is not None
    if layer is None:
        # Some layers use the keys of an earlier one.
        layer = next((index for index, rows in call.new_rows.items() if rows[0] is k and rows[1] is v), None)
    if layer is None:
        raise _refusal("a layer attends twice, or to keys that it does not cache")
    if not call.caches:
        call.attention_inputs += q, k, v
        return v[:, :, -q.shape[2] :].repeat_interleave(q.shape[1] // v.shape[1], dim=1).to(q.dtype)
    if k.shape[0] != len(call.caches):
        raise _refusal(f"there are {len(call.caches)} caches for a batch of {k.shape[0]}")
    if k.shape[2] != call.added(layer):
        raise _refusal(f"layer {layer} caches {call.added(layer)} keys but attends to {k.shape[2]}")
    _check_by_position(call, tensors, max(call.lengths) + k.shape[2])
    new = (k, v) if is_new else (None, None)
    return cached_attention(call.caches, layer, q, *new, **tensors, **scalars)  # type: ignore[no-any-return]
