"""The cache object that a transformers decoder is given under `caching()`, and the attention behind it.

With it, the model takes the path that it would with a cache of its own. It keeps nothing, and takes only
keys and values that go on to attention. A model that asks it for anything else has state that the daemon
would lose, and is refused."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache

from ._cache import KVCache, cached_attention
from ._error import Error, InvalidError
from ._op import Scalars, Tensors
from ._uncompiled import uncompiled

# The call that each thread is in.
calls: dict[int, Call] = {}


def refusal(reason: str) -> InvalidError:
    return InvalidError(f"caching: {reason}")


class _OtherStateError(InvalidError, AttributeError):
    """As an AttributeError, it lets libraries ask with hasattr() whether the cache is a tensor."""


class Call:
    """One call of a model."""

    def __init__(self, caches: Sequence[KVCache]) -> None:
        """With no caches, it is the trial that checks a model."""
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
            raise refusal(
                f"layer {self.unattended_layer} cached keys but did not attend through attnd; "
                'load the model with attn_implementation="attnd"'
            )

    def update(self, layer: int, key: Tensor, value: Tensor) -> None:
        self.expect_attended()
        if layer in self.new_rows:
            raise refusal(f"layer {layer} caches keys twice, and a KVCache holds one set for each layer")
        self.new_rows[layer], self.unattended_layer = (key, value), layer


def _current_call() -> Call:
    call = calls.get(threading.get_ident())
    if call is None:
        raise refusal("call the whole model, as model(...), while caching() is open")
    return call


class ModelCache(Cache):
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

    @uncompiled
    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        _current_call().update(layer_idx, key_states, value_states)
        return key_states, value_states

    @uncompiled
    def get_seq_length(self, layer_idx: int = 0) -> int:
        call = _current_call()
        call.asked_length = True
        return call.told_length + call.added(layer_idx)

    @uncompiled
    def get_query_offset(self, layer_idx: int = 0) -> int:
        return max(_current_call().lengths)

    @uncompiled
    def get_mask_sizes(self, query_length: Any, layer_idx: int = 0) -> tuple[int, int]:
        """Older releases pass the queries' indices."""
        added = len(query_length) if isinstance(query_length, Tensor) else query_length
        return max(_current_call().lengths) + added, 0

    @property
    def layers(self) -> Any:  # type: ignore[override]
        """Every inherited method goes through this."""
        raise refusal(
            "the model keeps state other than attention's keys and values, as a recurrent layer does"
        )

    def __getattr__(self, name: str) -> Any:
        raise _OtherStateError(f"caching: the model wants {name} of its cache, and a KVCache has none")

    def __setattr__(self, name: str, value: Any) -> None:
        raise refusal(f"the model keeps {name} in its cache, and a KVCache cannot")


def _check_by_position(call: Call, tensors: Tensors, keys: int) -> None:
    """One that the model worked out from the new rows alone is too short."""
    for name in ("mask", "bias"):
        if name in tensors and call.is_ragged:
            raise refusal(f"the model's {name} is one for the batch, so the caches must be equally long")
        if name in tensors and tensors[name].shape[-1] != keys:
            raise refusal(f"the model's {name} covers {tensors[name].shape[-1]} keys of {keys}")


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
        raise refusal("a layer attends twice, or to keys that it does not cache")
    if not call.caches:
        call.attention_inputs += q, k, v
        return v[:, :, -q.shape[2] :].repeat_interleave(q.shape[1] // v.shape[1], dim=1).to(q.dtype)
    if k.shape[0] != len(call.caches):
        raise refusal(f"there are {len(call.caches)} caches for a batch of {k.shape[0]}")
    if k.shape[2] != call.added(layer):
        raise refusal(f"layer {layer} caches {call.added(layer)} keys but attends to {k.shape[2]}")
    _check_by_position(call, tensors, max(call.lengths) + k.shape[2])
    new_k, new_v = (k, v) if is_new else (None, None)
    options: Any = tensors | scalars
    return cached_attention(call.caches, layer, q, new_k, new_v, **options)  # type: ignore[no-any-return]
