"""Everything in a model that may decide its keys and values: modules, attributes, tensors and code.

The same model gives the same description in every process. What cannot be read is not passed over, since two
models that differ in it would then share a cache. Prefixes on disk are found by the description, so a
change to its form would lose them."""

from __future__ import annotations

import functools
import hashlib
import inspect
import site
import sys
import sysconfig
import threading
import weakref
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType, UnionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.generation.utils import GenerationMixin
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, PreTrainedModel

_SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes, torch.dtype))
_INERT = (type(threading.Lock()), type(threading.RLock()), inspect.Signature, inspect.Parameter, UnionType)
_COMMON_BASES = frozenset((*PreTrainedModel.__mro__, *GenerationMixin.__mro__))
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())

# Attributes that no forward pass reads. They say where a model came from, or what has been done with it.
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"} | {
    "_auto_class",
    "_commit_hash",
    "_compiled_call",
    "_gradient_checkpointing_func",
    "_is_hf_initialized",
    "_last_compile_config",
    "_name_or_path",
    "_output_capturing_hooks_installed",
    "_previous_max_cache_length",
    "_require_grads_hook",
    "_require_grads_hooks",
    "_weight_conversions",
    "all_tied_weights_keys",
    "architectures",
    "base_model_name_or_path",
    "generation_config",
    "hf_device_map",
    "name_or_path",
    "transformers_version",
}


class UnsharableError(Exception):
    """Says why a model cannot share, in words that follow "because"."""


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return _read_code(value)[0]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


@functools.lru_cache(4096)
def _read_code(code: CodeType) -> tuple[bytes, tuple[str, ...]]:
    """Its digest, and the names of the globals and attributes that it uses."""
    inner = [name for x in code.co_consts if isinstance(x, CodeType) for name in _read_code(x)[1]]
    text = repr((code.co_code, code.co_names, [_constant(x) for x in code.co_consts]))
    return hashlib.sha256(text.encode()).digest(), (*code.co_names, *inner)


@functools.lru_cache(4096)
def _release(module_name: str | None) -> str | None:
    """Of the library that a module is part of. None stands for the program's own code."""
    name = (module_name or "__main__").partition(".")[0]
    package = sys.modules.get(name)
    is_installed = name != "__main__" and str(getattr(package, "__file__", None)).startswith(_LIBRARY_FOLDERS)
    if is_installed or name in ("attnd", "torch", "transformers") or name in sys.stdlib_module_names:
        return f"{name} {getattr(package, '__version__', None)}"
    return None


@functools.lru_cache(4096)
def _attribute_names(all_names: tuple[str, ...]) -> tuple[list[str], str]:
    """Those that matter in order, and as one word."""
    names = sorted(set(all_names) - _BOOKKEEPING)
    return names, " ".join(names)


def is_own_function(value: Any) -> bool:
    """The program's, and not a library's."""
    return isinstance(value, FunctionType) and not _release(value.__globals__.get("__name__"))


def closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            yield None


class ModelState:
    """
    structure    a digest of all but the contents of tensors
    tensors      each one once
    hook_tables  the dicts of forward hooks and pre-hooks that are not empty

    `replacements` has what to describe in place of some modules, by their ids.
    """

    def __init__(self, model: nn.Module, replacements: Mapping[int, Any] | None = None) -> None:
        self.tensors: list[Tensor] = []
        everywhere = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)
        self.hook_tables: list[dict[int, Any]] = [table for table in everywhere if table]
        self.is_training = False
        self._replacements = replacements or {}
        self._words: list[Any] = []
        self._seen: dict[int, tuple[int, Any]] = {}
        self._names: set[str] = set()
        try:
            self._add(model)
            self._add_pytorch_functions()
        except (RecursionError, TypeError, AttributeError) as error:
            raise UnsharableError(f"what it holds cannot be read: {error!r}") from error
        self.structure = hashlib.sha256(repr(self._words).encode(errors="backslashreplace")).digest()

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in _SCALARS:
            self._words.append(value)
        elif kind is tuple or (kind is dict and not value):
            self._add_all(value)
        elif seen := self._seen.get(id(value)):
            self._words.append([seen[0]])
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add_new(value)

    def _add_all(self, values: Any) -> None:
        words = self._words
        words.append((len(values),))
        for value in values:
            kind = type(value)
            if kind in _SCALARS:
                words.append(value)
            elif kind is dict and not value:
                # What _add() would write, without the call. A module has many of these.
                words.append((0,))
            else:
                self._add(value)

    def _add_new(self, value: Any) -> None:
        if isinstance(value, dict):
            self._add_all([x for pair in value.items() for x in pair])
        elif isinstance(value, nn.Module):
            self._add_module(value)
        elif isinstance(value, Tensor):
            self._add_tensor(value)
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, list):
            self._add_all(value)
        elif isinstance(value, set | frozenset):
            self._add_all(sorted(value, key=repr))
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, MethodType | staticmethod | classmethod):
            self._add((value.__func__, getattr(value, "__self__", None)))
        elif isinstance(value, property):
            self._add(value.fget)
        elif isinstance(value, ModuleType):
            self._add(value.__name__)
        elif isinstance(value, torch.device):
            self._add(value.type)
        elif isinstance(value, weakref.ref):
            self._add(value())
        elif not isinstance(value, _INERT):
            self._add_object(value)

    def _add_attributes(self, attributes: Mapping[str, Any]) -> None:
        names, label = _attribute_names(tuple(attributes))
        self._add_all([label, *map(attributes.__getitem__, names)])

    def _add_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        if module._compiled_call_impl or hasattr(attributes.get("forward"), "_torchdynamo_orig_callable"):
            raise UnsharableError("it is compiled")
        self.hook_tables += filter(None, (module._forward_hooks, module._forward_pre_hooks))
        self.is_training |= module.training
        if id(module) in self._replacements:
            self._add(self._replacements[id(module)])
            return
        self._add(type(module))
        self._add_attributes(attributes)
        if isinstance(module, PreTrainedModel):
            self._add(ALL_ATTENTION_FUNCTIONS.get(module.config._attn_implementation))

    def _add_tensor(self, x: Tensor) -> None:
        self._words.append((x.dtype, *x.shape))
        if not _BOOKKEEPING.issuperset(attributes := vars(x)):
            self._add_attributes(attributes)
        if flatten := getattr(x, "__tensor_flatten__", None):
            names, rest = flatten()
            self._add((type(x), *(getattr(x, name) for name in names), rest))
        elif x.is_meta or x.is_quantized or x.layout != torch.strided:
            raise UnsharableError("some of its weights are offloaded or packed, and cannot be read")
        elif x.numel():
            self.tensors.append(x)

    def _add_class(self, kind: type) -> None:
        for base in kind.__mro__:
            release = _release(base.__module__)
            self._words.append((base.__qualname__, release))
            if base in _COMMON_BASES or (release and not issubclass(kind, nn.Module)):
                continue
            for name, member in vars(base).items():
                is_code = callable(member) or isinstance(member, classmethod | property)
                if name != "__init__" if is_code else not (release or name.startswith(("__", "_abc_"))):
                    self._add((name, member))

    def _add_function(self, function: FunctionType) -> None:
        """A library is told by its release, its numbers and the code that may be patched in it. Its other
        globals are not read, since they hold such things as a name for each process."""
        (digest, names), scope = _read_code(function.__code__), function.__globals__
        release = _release(scope.get("__name__"))
        self._words.append((digest, release))
        self._names.update(names)
        self._add((function.__defaults__, function.__kwdefaults__, *closure(function)))
        for name in names:
            if name not in scope:
                continue
            value = scope[name]
            if isinstance(value, ModuleType):
                if not _release(value.__name__):
                    self._add(tuple(vars(value).get(member) for member in names))
            elif not release or isinstance(value, int | float | Tensor):
                self._add(value)
            elif isinstance(value, FunctionType) and _is_in_another_library_module(value, scope):
                self._words.append(_read_code(value.__code__)[0])
            elif callable(value) and not isinstance(value, type):
                self._add(value)

    def _add_pytorch_functions(self) -> None:
        """Those that the code may call, since a program can replace them."""
        for scope in map(vars, (torch, nn.functional, Tensor)):
            for name in sorted(self._names & scope.keys()):
                value = scope[name]
                is_own = is_own_function(value) or not _release(type(value).__module__)
                if is_own or isinstance(value, functools.partial):
                    self._add(value)
                elif inspect.isroutine(value):
                    module = getattr(value, "__globals__", {}).get("__name__")
                    self._words.append((getattr(value, "__qualname__", None), module))

    def _add_object(self, value: Any) -> None:
        """By what pickle would store."""
        try:
            parts = value.__reduce_ex__(4)
        except Exception as error:
            raise UnsharableError(f"it holds a {type(value).__name__}, which cannot be read") from error
        self._add(type(value))
        for part in [parts] if isinstance(parts, str) else parts[1:]:
            if isinstance(part, dict) and all(type(name) is str for name in part):
                self._add_attributes(part)
            else:
                self._add(list(part) if isinstance(part, Iterator) else part)
        self._add(getattr(value, "__wrapped__", None) if callable(value) else None)


def _is_in_another_library_module(function: FunctionType, scope: dict[str, Any]) -> bool:
    return function.__globals__ is not scope and bool(_release(function.__globals__.get("__name__")))
