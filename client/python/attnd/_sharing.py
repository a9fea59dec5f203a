"""share(): generate() with its keys and values in pages, from the longest prefix that the daemon has.

generate() itself is left as it is. Only its calls of the model are changed: the first loses the tokens that
the daemon has, and the cache that it brings gets paged layers."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache
from transformers.generation.utils import GenerationMixin

from . import _direct, _model_inputs, _pages, _prefix_store, _session
from ._error import InvalidError
from ._model_hooks import HookWatch
from ._model_inputs import CACHE_ARGUMENTS, Form
from ._model_state import UnsharableError
from ._model_trial import expect_plain_layers
from ._paged_cache import Batch
from ._prompts import Prompts
from ._shared_model import CHANGING_HOOK, SharedModel
from ._system import system

Run = Callable[..., Any]

_models: weakref.WeakKeyDictionary[Any, SharedModel] = weakref.WeakKeyDictionary()
_shares_every_model = False

# By thread, the innermost.
_generations: dict[int, Generation] = {}
system.register_at_fork(after_in_child=_generations.clear)


def is_fit(model: Any) -> bool:
    """A model that knows only eager attention would misread attnd's masks."""
    return bool(model._supports_sdpa or (model._supports_flash_attn and model._supports_attention_backend))


def _attend_directly(model: Any) -> None:
    """Only attnd's attention can read pages where they are, and only direct mode costs no wait."""
    if model.device.type == "cuda" and not _direct.why_unusable(model.device.index):
        _session.current().prefer_direct_mode()
        takes_any = is_fit(model) and model._supports_attention_backend and model.dtype != torch.float64
        if takes_any and model.config._attn_implementation == "sdpa":
            model.set_attn_implementation("attnd")


def _dtype_name(dtype: Any) -> str | None:
    name = None if dtype is None else str(dtype).removeprefix("torch.")
    if name is not None and name not in _pages.DTYPES:
        raise InvalidError(f"dtype: is {name}, but a cache can be {', '.join(_pages.DTYPES)}")
    return name


def share(model: torch.nn.Module, dtype: str | torch.dtype | None = None) -> None:
    """From now on the model's generate() keeps its keys and values in the daemon, and starts from the longest
    prefix that any of this user's processes has computed with the same model.

    `dtype` is how they are stored, if not as the model makes them: "int8" takes half the memory of bfloat16.
    A model that cannot share warns once, and generates as before.
    """
    name = _dtype_name(dtype)
    _prefix_store.wants_copies()
    decoders = [x for x in getattr(model, "modules", tuple)() if isinstance(x, GenerationMixin)]
    if not decoders:
        raise InvalidError(f"model: is a {type(model).__name__}, which has no generate() of transformers")
    for decoder in decoders:
        _models.setdefault(decoder, SharedModel(name)).dtype = name
    _prepare(decoders[0])


@torch.no_grad()
def _load_matrix_kernels(model: Any) -> None:
    """A hit computes a few tokens. A GPU's matrix library has many kernels for so few, and takes milliseconds
    to load each at its first use."""
    head = model.get_output_embeddings()
    layers = [x for x in model.modules() if type(x) is torch.nn.Linear and x is not head]
    plain = [x for x in layers if type(x.weight) is torch.nn.Parameter and x.weight.dtype == model.dtype]
    for layer in {(x.weight.shape, x.bias is None): x for x in plain}.values():
        rows = layer.weight.new_zeros((2 * _pages.TOKENS, layer.weight.shape[1]))
        for count in range(8, len(rows) + 1, 8):
            torch.nn.functional.linear(rows[:count], layer.weight, layer.bias)


def _prepare(model: Any) -> None:
    """Does now what would delay the first token. If the model cannot share, generate() will say so."""
    _attend_directly(model)
    with contextlib.suppress(UnsharableError), _session.spare_daemon():
        if model.device.type in ("cpu", "cuda"):
            _prefix_store.current(model.device)
        _models[model].identify(model, model, Form.usual(model), 0)
        if model.device.type == "cuda":
            _load_matrix_kernels(model)


def share_every_model() -> None:
    global _shares_every_model  # noqa: PLW0603
    _shares_every_model = True


class _Use:
    """A cache's part in one generate(). An assistant's lasts through many of its own."""

    def __init__(self, model: Any, run: Run, cache: Any) -> None:
        self.model, self.run, self.shared, self.cache = model, run, _models[model], cache
        self.hooks = HookWatch(())
        self.prompt_end, self.is_computing = 0, False

    def _last_position(self, end: int, padding: Any) -> int:
        return end - 1 - int(padding.min())

    def _open(self, named: dict[str, Any], form: Form) -> tuple[Batch, _pages.Pages] | None:
        """Checks a call that may bring a prompt. Returns its tokens, unless the cache has others that
        cannot be shared."""
        batch, (rows, count) = Batch.of(self.cache), named["input_ids"].shape
        if batch is None:
            if type(self.cache) is not DynamicCache or self.cache.offloading:
                raise UnsharableError(f"its cache is a {type(self.cache).__name__} that attnd cannot replace")
            expect_plain_layers(self.cache)
            if any(layer.get_seq_length() for layer in self.cache.layers if hasattr(layer, "get_seq_length")):
                return None
        length = batch.length if batch else 0
        padding = _model_inputs.left_padding(named.get("attention_mask"), rows, length + count)
        tokens = _model_inputs.read_tokens([named], form, length, padding)
        identity = self.shared.identify(
            self.model, self.run, form, self._last_position(length + count, padding)
        )
        if batch is None:
            batch = Batch(
                self.cache, identity.findings, identity.dtype, Prompts(identity.prefixes, form, padding)
            )
        elif not batch.prompts.can_go_on(identity.prefixes, padding):
            return None
        self.hooks = identity.hooks
        config = self.model.config.get_text_config(decoder=True)
        batch.attends_to_pages = named["input_ids"].is_cuda and config._attn_implementation == "attnd"
        return batch, tokens

    def _compute(self, batch: Batch, named: dict[str, Any], first: int, starts: _pages.Pages) -> Any:
        length, end = batch.length, first + named["input_ids"].shape[1]
        try:
            self.is_computing = True
            batch.begin(first, end, starts)
            with self.hooks:
                result = self.run(**named)
            batch.flush()
            length = end
        finally:
            self.is_computing = False
            batch.finish(length)
        return result

    def _note_changing_hook(self) -> bool:
        if not self.hooks.saw_change:
            return False
        self.shared.changing_hooks = self.hooks.hook_ids
        self.shared.say_once(self.model, CHANGING_HOOK)
        return True

    def _prefill(self, batch: Batch, named: dict[str, Any], tokens: _pages.Pages, prompt_end: int) -> Any:
        prompts, length, tables = batch.prompts, batch.length, batch.tables
        end = length + tokens.shape[1]
        self.prompt_end = max(min(end, prompt_end), length)
        first_needed = min(self.prompt_end - 1, end - (named.get("logits_to_keep") or 1))
        if _model_inputs.wants_every_token(self.model, named):
            first_needed = length
        batch.tables, is_computed = [table.copy() for table in tables], False
        try:
            new_tokens = tokens[:, : self.prompt_end - length]
            first, starts = prompts.take(batch.tables, new_tokens, max(first_needed, length))
            result = self._compute(batch, prompts.form.without_first(named, first - length), first, starts)
            is_computed = not self._note_changing_hook()
        finally:
            if not is_computed:
                batch.tables, batch.length, prompts.is_sharable = tables, length, False
        if is_computed:
            prompts.add(tokens)
            return result
        batch.make_ordinary()
        return self.run(**named)

    def _step(self, batch: Batch, named: dict[str, Any], form: Form) -> Any:
        result = self._compute(batch, named, batch.length, np.full(len(batch.prompts.padding), batch.length))
        batch.prompts.add_unread(named, batch.length)
        if self._note_changing_hook() or form != batch.prompts.form:
            batch.prompts.is_sharable = False
        return result

    def call(self, named: dict[str, Any], cache_name: str, prompt_end: int, is_first: bool) -> Any:
        """generate() has waited for the call before, so its pages can be sealed with no further wait."""
        if self.prompt_end:
            self.give(self.prompt_end)
            self.prompt_end = 0
        batch = Batch.of(self.cache)
        if batch is None and not is_first:
            return self.run(**named)
        try:
            form = Form.of(named, cache_name)
            is_step = batch is not None and not is_first and batch.length + _pages.TOKENS > prompt_end
            opened = None if is_step else self._open(named, form)
        except UnsharableError as reason:
            self.shared.say_once(self.model, reason)
            is_step, opened = False, None
        if batch and is_step:
            return self._step(batch, named, form)
        if opened:
            return self._prefill(opened[0], named, opened[1], prompt_end)
        if batch:
            batch.make_ordinary()
        return self.run(**named)

    def give(self, length: int | None = None) -> None:
        """Unless the model has changed since it was identified."""
        batch = Batch.of(self.cache)
        if batch is None:
            return
        prompts, length = batch.prompts, min(length or batch.length, batch.length)
        if prompts.has_more_to_give(length):
            last_position = self._last_position(prompts.end, prompts.padding)
            try:
                now = self.shared.identify(self.model, self.run, prompts.form, last_position)
                prompts.is_sharable = (
                    now.prefixes == prompts.prefixes and now.hooks.hook_ids == self.hooks.hook_ids
                )
            except UnsharableError:
                prompts.is_sharable = False
            prompts.give(batch.tables, length)


class Generation:
    """One call of generate(), with a prompt of `prompt_end` columns."""

    def __init__(self, model: Any, prompt_end: int, assisted: Generation | None) -> None:
        self.model, self.prompt_end, self.is_in_call = model, prompt_end, False
        self.uses: dict[int, _Use] = assisted.uses if assisted else {}
        self._has_own_state = False

    def call_model(self, run: Run, named: dict[str, Any]) -> Any:
        name = next((name for name in CACHE_ARGUMENTS if isinstance(named.get(name), Cache)), None)
        has_layers = name is not None and hasattr(named[name], "layers")
        if not (has_layers or self.uses or named.get("use_cache") is False):
            self._has_own_state = True
            _models[self.model].say_once(self.model, "it keeps its state in a way of its own")
        if name is None or not has_layers or self._has_own_state:
            return run(**named)
        is_first = id(named[name]) not in self.uses
        if is_first:
            self.uses[id(named[name])] = _Use(self.model, run, named[name])
        self.is_in_call = True
        try:
            return self.uses[id(named[name])].call(named, name, self.prompt_end, is_first)
        finally:
            self.is_in_call = False


def current() -> Generation | None:
    return None if torch.compiler.is_compiling() else _generations.get(threading.get_ident())


def is_in_paged_call() -> bool:
    generation = current()
    return generation is not None and any(use.is_computing for use in generation.uses.values())


def _prompt_length(arguments: tuple[Any, ...], named: dict[str, Any]) -> int:
    given = (*arguments[:1], named.get("inputs"), named.get("input_ids"))
    return next((x.shape[-1] for x in given if isinstance(x, Tensor)), 0)


@contextlib.contextmanager
def _generating(model: Any, prompt_end: int, is_assistant: bool) -> Iterator[None]:
    thread, outer = threading.get_ident(), current()
    assisted = outer if is_assistant else None
    generation = Generation(model, prompt_end, assisted)
    try:
        _generations[thread] = generation
        yield
    finally:
        if outer:
            _generations[thread] = outer
        else:
            _generations.pop(thread, None)
    if not assisted:
        for use in generation.uses.values():
            use.give()
            _pages.wait_for(use.model.device)


def with_sharing(generate: Run) -> Run:
    """For GenerationMixin.generate."""

    @functools.wraps(generate)
    def generate_with_sharing(model: Any, *arguments: Any, **named: Any) -> Any:
        if _shares_every_model and model not in _models:
            _models[model] = SharedModel(None)
        if model not in _models:
            return generate(model, *arguments, **named)
        if named.get("custom_generate") or model.config.is_encoder_decoder:
            reason = "it has a custom_generate" if named.get("custom_generate") else "it has an encoder"
            _models[model].say_once(model, reason)
            return generate(model, *arguments, **named)

        _attend_directly(model)
        is_assistant = getattr(named.get("generation_config"), "is_assistant", False)
        with _session.spare_daemon(), _generating(model, _prompt_length(arguments, named), is_assistant):
            return generate(model, *arguments, **named)

    return generate_with_sharing
