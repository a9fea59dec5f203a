"""Routes PyTorch's attention to attnd by replacing its kernel in the dispatcher.

The Python function stays PyTorch's own, so function modes, subclasses and patches see each call before attnd
does. A call that anything further down wants to see is left to PyTorch."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch._guards import CompileContext
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from . import _as_pytorch, _autograd, _decline
from ._as_pytorch import Settings
from ._error import Error

_OP = torch.ops.aten.scaled_dot_product_attention.default
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_TRACED_TYPES = (FakeTensor, FunctionalTensor)
_TAKEN_TYPES = frozenset((*_autograd.PLAIN_TYPES, *_TRACED_TYPES, type(None)))
_TRANSFORMS = torch._C._functorch.TransformType

# Compiled code is cached on disk under a graph that names PyTorch's op. This sets attnd's code apart.
_CACHE_TAG = "+attnd"


def _cache_tag() -> str | None:
    """It is the thread's own in some releases. None before PyTorch had one."""
    return getattr(getattr(torch.compiler, "config", None), "cache_key_tag", None)


def _set_cache_tag(is_routed: bool) -> None:
    if (tag := _cache_tag()) is not None:
        torch.compiler.config.cache_key_tag = tag.removesuffix(_CACHE_TAG) + _CACHE_TAG * is_routed


def _reason_to_decline_trace(query: Tensor) -> str | None:
    """Only torch.compile's graphs stay in a process that has attnd."""
    is_exporting = getattr(torch.compiler, "is_exporting", bool)
    if CompileContext.current_compile_id() is None or is_exporting():
        return "export or tracing"
    if torch._C._are_functorch_transforms_active():
        return "torch.func under torch.compile"
    if type(query) is FakeTensor and not torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
        # Dynamo is working out shapes, and no cache has been looked up yet.
        _set_cache_tag(True)
    tag = _cache_tag()
    is_cached = getattr(torch._functorch.config, "enable_autograd_cache", False)
    is_shared = is_cached if tag is None else not tag.endswith(_CACHE_TAG)
    return "a compiler cache that is shared with other programs" if is_shared else None


def _reason_to_decline_modes(query: Tensor) -> str | None:
    """A mode such as a checkpoint policy looks for PyTorch's ops. The FLOP counter knows attnd's."""
    is_traced = isinstance(query, _TRACED_TYPES)
    for mode in _get_current_dispatch_mode_stack():
        if hasattr(mode, "_mode_key"):
            is_traced = True
        elif _autograd.flop_formulas(mode) is None:
            return f"the dispatch mode {type(mode).__name__}"
    return _reason_to_decline_trace(query) if is_traced else None


def _innermost(tensor: Tensor) -> Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def _reason_to_decline_gradient(tensors: tuple[Any, ...], settings: Settings) -> str | None:
    if _autograd.is_in_forward_mode():
        return "forward-mode derivatives"
    if torch._C._are_functorch_transforms_active():
        *outer, inner = (x.key() for x in torch._C._functorch.get_interpreter_stack())
        if inner != _TRANSFORMS.Grad or any(x != _TRANSFORMS.Vmap for x in outer):
            return "a transform of torch.func other than a first gradient"
        if any(x is not None and _innermost(x).requires_grad for x in tensors):
            return "torch.func on tensors that autograd records too"
        if _as_pytorch.chooses_math(tensors, settings):
            return "torch.func with PyTorch's math back end"
    if torch._C._get_flash_sdp_enabled() or torch._C._get_mem_efficient_sdp_enabled():
        return None
    if torch._C._get_cudnn_sdp_enabled() or torch.compiler.is_compiling():
        return None
    return "gradients under SDPBackend.MATH" if _as_pytorch.needs_gradient(tensors) else None


def _reason_to_decline(tensors: tuple[Any, ...], settings: Settings) -> str | None:
    query = tensors[0]
    if reason := _decline.for_kind(tensors, _TAKEN_TYPES):
        return reason
    is_watched = torch._C._len_torch_dispatch_stack() or isinstance(query, _TRACED_TYPES)
    if is_watched and (reason := _reason_to_decline_modes(query)):
        return reason
    reason = _decline.for_size(tensors) or _reason_to_decline_gradient(tensors, settings)
    return reason or _decline.for_device(query)


def _kernel(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *rest: Any, **named: Any
) -> Any:
    tensors, settings = (query, key, value, attn_mask), Settings(*rest, **named)
    reason = _reason_to_decline(tensors, settings)
    if reason is None:
        try:
            return _as_pytorch.attend(tensors, settings)
        except Error as error:
            reason = _decline.for_error(error)
    _decline.note(reason)
    return _OP._op_dk(_COMPOSITE, *tensors, *rest, **named)


def _set_decomposition(kernel: Any) -> None:
    if kernel is None:
        _OP.py_kernels.pop(_COMPOSITE, None)
    else:
        _OP.py_kernels[_COMPOSITE] = kernel
    _OP._dispatch_cache.clear()


def install(undo: contextlib.ExitStack) -> None:
    # The fused path of nn.MultiheadAttention has an attention of its own.
    mha = torch.backends.mha
    undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
    mha.set_fastpath_enabled(False)

    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    undo.callback(library._destroy)
    # BackendSelect is for inference mode. With a kernel for a device, export would not decompose the op.
    for key in ("BackendSelect", "AutogradCPU", "AutogradCUDA"):
        library.impl("scaled_dot_product_attention", _kernel, key)

    # In inference mode a compiler reaches none of those, and decomposes the op.
    undo.callback(_set_decomposition, _OP.py_kernels.get(_COMPOSITE))
    _set_decomposition(_kernel)
    undo.callback(_set_cache_tag, False)
    _set_cache_tag(True)
