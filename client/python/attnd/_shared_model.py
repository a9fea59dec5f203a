"""What share() knows of a model: whether it can share, and the root under which its prefixes are kept."""

from __future__ import annotations

import hashlib
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import _direct
from ._model_hooks import HookWatch
from ._model_inputs import Form
from ._model_state import ModelState, UnsharableError
from ._model_trial import Findings, rotary_at, try_model
from ._prefixes import Prefixes
from ._tensor_digest import TensorDigest

_MOST_TRIALS = 16
_MOST_NAME_BYTES = 63
CHANGING_HOOK = "one of its forward hooks may change what it computes"


class Identity(NamedTuple):
    """A model as it is now. `dtype` is the one to store, if not that of its keys."""

    prefixes: Prefixes
    findings: Findings
    dtype: str | None
    hooks: HookWatch


def _name(model: Any) -> str:
    name = (model.name_or_path or type(model).__name__).encode(errors="replace")
    return str(name[-_MOST_NAME_BYTES:].decode(errors="ignore"))


def _is_spread_over_processes(model: Any) -> bool:
    """Ranks that found prefixes of different lengths would not agree on the size of what they exchange."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    is_sharded = any(hasattr(x, "device_mesh") or not x.numel() for x in model.parameters())
    return is_sharded or bool(getattr(model, "_tp_size", None))


def _rotary_modules_at(model: Any, findings: Findings, last_position: int) -> dict[int, Any]:
    modules = {model.get_submodule(name): calls for name, calls in findings.rotary_calls.items()}
    return {id(x): (type(x), rotary_at(x, calls, last_position)) for x, calls in modules.items()}


class SharedModel:
    """It has no reference to the model."""

    def __init__(self, dtype: str | None) -> None:
        self.dtype = dtype
        self.changing_hooks: frozenset[int] | None = None
        self._lock = threading.RLock()
        self._tensors = TensorDigest()
        self._trials: dict[Any, Findings] = {}
        self._refusals: dict[Any, str] = {}
        self._said: set[str] = set()

    def say_once(self, model: Any, reason: object) -> None:
        if str(reason) not in self._said:
            self._said.add(str(reason))
            warnings.warn(f"attnd: {type(model).__name__} reuses no prefix, because {reason}", stacklevel=2)

    def _try(self, model: Any, run: Callable[..., Any], form: Form, key: Any, state: ModelState) -> Findings:
        """A refusal may be due to a hook, and so lasts only as long as the hooks do."""
        watch = HookWatch(state.hook_tables)
        hooks = watch.hook_ids
        if hooks == self.changing_hooks or watch.may_write():
            raise UnsharableError(CHANGING_HOOK)
        if (key, hooks) in self._refusals:
            raise UnsharableError(self._refusals[key, hooks])
        if key not in self._trials:
            if len(self._trials) + len(self._refusals) >= _MOST_TRIALS:
                self._trials, self._refusals = {}, {}
            try:
                self._trials[key] = try_model(model, run, form, state.is_training)
            except UnsharableError as error:
                self._refusals[key, hooks] = str(error)
                raise
        return self._trials[key]

    def identify(self, model: Any, run: Callable[..., Any], form: Form, last_position: int) -> Identity:
        """For calls of that form, up to that position. It waits for the device."""
        if model.config.is_encoder_decoder:
            raise UnsharableError("its keys depend on an encoder's states")
        if _is_spread_over_processes(model):
            raise UnsharableError("it is spread over several processes")
        device = model.device.type
        if device == "cuda" and (reason := _direct.why_unusable(model.device.index)):
            raise UnsharableError(f"attnd cannot use its card: {reason}")
        is_cast = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
        cast = str(torch.get_autocast_dtype(device)).removeprefix("torch.") if is_cast else None
        with self._lock:
            state = ModelState(model)
            key = state.structure, form, model.device, cast
            # A model may finish setting itself up in its first call.
            may_change = key not in self._trials
            findings = self._try(model, run, form, key, state)
            if findings.rotary_calls or may_change:
                state = ModelState(model, _rotary_modules_at(model, findings, last_position))
            facts = state.structure, self._tensors.of(state.tensors), form, device, cast
        prefixes = Prefixes(
            hashlib.sha256(repr(facts).encode()).digest(), _name(model), findings.padding_matters
        )
        return Identity(prefixes, findings, self.dtype or cast, HookWatch(state.hook_tables))
