"""A few short calls of a model, which show whether a prefix's keys and values can stand for the prefix."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ._model_inputs import Form
from ._model_state import UnsharableError

# Each row differs from the first in one way. The first half is the prefix.
_TOKENS = (
    (11, 12, 13, 14, 15, 16, 17, 18),
    (21, 22, 23, 24, 15, 16, 17, 18),  # another prefix, which is given the first row's keys and values
    (11, 12, 13, 14, 25, 26, 27, 28),  # another suffix
    (19, 19, 11, 12, 13, 14, 15, 16),  # padded
)
_PREFIX, _PADDING = 4, 2
_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, getattr(cache_utils, "DummyLayer", None))
_MOST_HEAD_DIM = 576
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@dataclasses.dataclass(frozen=True)
class LayerShape:
    heads: int
    head_dims: tuple[int, int]
    dtypes: tuple[torch.dtype, torch.dtype]


@dataclasses.dataclass
class Findings:
    """
    layers           those that cache anything, by their index
    padding_matters  whether keys and values may depend on how much padding precedes them
    rotary_calls     by name, the calls of each module whose result for a position depends on the greatest one
    """

    layers: dict[int, LayerShape]
    device: torch.device
    padding_matters: bool
    rotary_calls: dict[str, list[dict[str, Any]]]


def expect_plain_layers(cache: Any) -> None:
    for layer in cache.layers:
        if type(layer) not in _PLAIN_LAYERS:
            raise UnsharableError(f"its {type(layer).__name__} keeps more than keys and values")


class _TrialCache(DynamicCache):
    def __init__(self, model: Any) -> None:
        super().__init__(config=model.config.get_text_config(decoder=True))
        self.given: dict[int, tuple[Tensor, Tensor]] = {}
        self._originals: list[tuple[Tensor, Tensor]] = []
        self.was_asked_length = False

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *rest: Any, **named: Any
    ) -> Any:
        if layer_idx in self.given:
            raise UnsharableError(f"its layer {layer_idx} caches keys twice")
        self.given[layer_idx] = key_states, value_states
        self._originals += [(x, x.clone()) for x in (key_states, value_states)]
        keys, values = key_states.clone(), value_states.clone()
        if len(keys) == len(_TOKENS):
            for x in (keys, values):
                x[1, :, :_PREFIX] = x[0, :, :_PREFIX]
        return super().update(keys, values, layer_idx, *rest, **named)

    def saw_later_write(self) -> bool:
        """A paged layer may read what it was given only when the model attends."""
        return not all(x.allclose(original, 0, 0, equal_nan=True) for x, original in self._originals)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self.was_asked_length = True
        return self.get_query_offset(layer_idx)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return super().get_seq_length(layer_idx)


class _WindowCache(DynamicCache):
    """It poses as holding a window less one token, for two rows that differ only in their oldest value."""

    def __init__(self, model: Any, window: int) -> None:
        super().__init__(config=model.config.get_text_config(decoder=True))
        self.window = window
        self.last_given: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        self.last_given += key_states[:, :, -1], value_states[:, :, -1]
        keys, values = (F.pad(x[[0, 0]], (0, 0, self.window - 1, 0)) for x in (key_states, value_states))
        if getattr(self.layers[layer_idx], "sliding_window", None) == self.window:
            values[1, :, 0] = 1e4
        return keys, values

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.window - 1

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self.window + 1, 0


def _differ(a: Tensor, b: Tensor, rounding: float) -> bool:
    return not (a.float() - b.float()).norm() <= rounding * a.float().norm()


def _differ_for_most_tokens(a: Tensor, b: Tensor, rounding: float) -> bool:
    """Between calls of different shapes, rounding may send one token to another expert."""
    tokens = a.shape[1]
    return 2 * sum(_differ(a[:, i], b[:, i], 2 * rounding) for i in range(tokens)) > tokens


def _layer_shape(index: int, keys: Tensor, values: Tensor) -> LayerShape:
    if (
        keys.ndim != 4
        or keys.shape[:3] != values.shape[:3]
        or keys.shape[::2] != (len(_TOKENS), len(_TOKENS[0]))
    ):
        raise UnsharableError(f"its layer {index} does not cache one key and one value for each token")
    for x in (keys, values):
        if x.dtype not in _DTYPES or not 0 < x.shape[3] <= _MOST_HEAD_DIM:
            raise UnsharableError(f"its layer {index} caches {x.dtype} with a head dim of {x.shape[3]}")
    return LayerShape(keys.shape[1], (keys.shape[3], values.shape[3]), (keys.dtype, values.dtype))


@contextlib.contextmanager
def _recording_rotary_calls(model: Any) -> Iterator[dict[str, list[dict[str, Any]]]]:
    """Those of each module that takes positions and has no parameters."""
    calls, thread = defaultdict(list), threading.get_ident()

    def recorder(name: str, signature: inspect.Signature) -> Callable[..., None]:
        def record(_module: Any, arguments: Any, named: Any) -> None:
            if threading.get_ident() == thread:
                given = dict(zip(signature.parameters, arguments, strict=False), **named)
                calls[name].append(tree_map_only(Tensor, _on_host_in_float32, given))

        return record

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if next(module.parameters(), None) is None:
                signature = inspect.signature(module.forward)
                if "position_ids" in signature.parameters:
                    hook = recorder(name, signature)
                    hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield calls


def _on_host_in_float32(x: Tensor) -> Tensor:
    return x.to("cpu", torch.float32 if x.is_floating_point() else None, copy=True)


def rotary_at(module: Any, calls: list[dict[str, Any]], last_position: int) -> list[Tensor]:
    """The module's results for the first few positions and its buffers, in a call that reaches that position.
    A copy is called, since the module may remember the longest call."""
    config = getattr(module, "config", None)
    twin, results = copy.deepcopy(module, {id(config): config}).cpu(), []
    with torch.device("cpu"):
        for arguments in calls:
            positions = arguments["position_ids"].clone()
            positions[..., -1, -1] = last_position
            result = twin.forward(**arguments | {"position_ids": positions})
            results += [x[0] for x in tree_leaves(result)]
    return results + [x.clone() for _, x in twin.named_buffers(remove_duplicate=False)]


def _longest(model: Any) -> int:
    return getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None) or 1 << 16


def _depends_on_length(model: Any, name: str, calls: list[dict[str, Any]]) -> bool:
    module = model.get_submodule(name)
    try:
        short, long = (rotary_at(module, calls, last) for last in (len(_TOKENS[0]), 2 * _longest(model)))
    except (IndexError, TypeError, AttributeError):
        # It is a table, which ends before that position, or it was given no positions.
        return False
    return not all(map(torch.equal, short, long))


@contextlib.contextmanager
def _expecting_no_dropout(device: torch.device) -> Iterator[None]:
    def states() -> list[Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, cards)]

    cards = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(cards):
        before = states()
        try:
            yield
        finally:
            if not all(map(torch.equal, before, states())):
                raise UnsharableError("it is in training mode, in which it draws random numbers")


def _check_windows(model: Any, run: Callable[..., Any], form: Form, cache: Any, rounding: float) -> None:
    """If the mask had none, a token would see less after a cached prefix than within a whole prompt."""
    for window in {layer.sliding_window for layer in cache.layers if getattr(layer, "is_sliding", False)}:
        if window < _longest(model):
            tokens, posing = (
                torch.full((2, window + 1), _TOKENS[0][0], device=model.device),
                _WindowCache(model, window),
            )
            logits = run(**form.inputs(tokens, (0, 0), window - 1, posing)).logits[:, -1]
            if any(_differ(x[0], x[1], rounding) for x in (*posing.last_given, logits)):
                raise UnsharableError("its cache has a sliding window that its attention does not")


def _try(model: Any, run: Callable[..., Any], form: Form) -> Findings:
    whole, rest = _TrialCache(model), _TrialCache(model)
    expect_plain_layers(whole)
    tokens = torch.tensor(_TOKENS, device=model.device) % model.get_input_embeddings().num_embeddings
    with _recording_rotary_calls(model) as rotary_calls:
        logits = run(**form.inputs(tokens, (0, 0, 0, _PADDING), 0, whole)).logits[:, -1]
    layers = {index: _layer_shape(index, *pair) for index, pair in sorted(whole.given.items())}
    cached = [x for pair in whole.given.values() for x in pair]
    if not cached:
        raise UnsharableError("it caches no keys")
    if whole.saw_later_write():
        raise UnsharableError("it writes to its keys or values after it has cached them")
    device, *others = {x.device for x in cached}
    if others or device.type not in ("cpu", "cuda"):
        raise UnsharableError("its layers are not all on the CPU, or on one AMD or NVIDIA card")

    # A card may round float32 to ten bits in a product.
    rounding = max(4 * max(torch.finfo(x.dtype).eps for x in cached), 1e-4 if device.type == "cpu" else 4e-3)
    if any(_differ(x[0, :, :_PREFIX], x[2, :, :_PREFIX], rounding) for x in cached):
        raise UnsharableError("its keys depend on the tokens that follow them")
    for pair in [*(x[:2, :, _PREFIX:] for x in cached), logits]:
        if _differ(pair[0], pair[1], rounding):
            raise UnsharableError("its tokens affect each other by more than keys and values")

    for index, (keys, values) in whole.given.items():
        DynamicCache.update(rest, keys[:1, :, :_PREFIX], values[:1, :, :_PREFIX], index)
    run(**form.inputs(tokens[:1], (0,), _PREFIX, rest))
    # Rounding grows from layer to layer, and the first two show what positions and masks do.
    early = list(zip(cached, (x for pair in rest.given.values() for x in pair), strict=True))[:4]
    if any(_differ_for_most_tokens(x[0, :, _PREFIX:], later[0], rounding) for x, later in early):
        raise UnsharableError("it cannot go on from a cache with several tokens at once")

    _check_windows(model, run, form, whole, rounding)

    padding_matters = (
        whole.was_asked_length
        or form.has_cache_position
        or any(_differ_for_most_tokens(x[0, :, :-_PADDING], x[3, :, _PADDING:], rounding) for x, _ in early)
    )
    varying = {name: calls for name, calls in rotary_calls.items() if _depends_on_length(model, name, calls)}
    return Findings(layers, device, padding_matters, varying)


@torch.no_grad()
def try_model(model: Any, run: Callable[..., Any], form: Form, is_training: bool) -> Findings:
    """`run` calls the model, with inputs of that form."""
    try:
        with _expecting_no_dropout(model.device) if is_training else contextlib.nullcontext():
            return _try(model, run, form)
    except (UnsharableError, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:
        raise UnsharableError(f"it fails on a cache of keys and values, with {error!r}") from error
