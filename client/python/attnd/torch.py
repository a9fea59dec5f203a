"""PyTorch's scaled_dot_product_attention computed by attnd, and a way to route PyTorch's own calls to it."""

from __future__ import annotations

import collections
import contextlib
import importlib
import math
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from . import _autograd, _shortcut
from ._error import InvalidError
from ._op import Scalars

__all__ = ["calls_declined", "routed", "scaled_dot_product_attention"]

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_TRACED_TYPES = (FakeTensor, FunctionalTensor)
_MOST_HEAD_DIM = 512


def _is_causal_bias(mask: Tensor | None) -> bool:
    """Goes by name, since importing torch.nn.attention.bias takes seconds."""
    return type(mask).__name__ == "CausalBias"


def _kv_heads(heads: int, key: Tensor, value: Tensor, enable_gqa: bool) -> int:
    for name, tensor in (("key", key), ("value", value)):
        own = tensor.shape[-3]
        if own not in (1, heads) and not (enable_gqa and own and heads % own == 0):
            remedy = "a divisor of it" if enable_gqa else "the same, unless enable_gqa is set"
            raise InvalidError(f"{name}: has {own} heads but query has {heads}; it must be {remedy}")
    return key.shape[-3] if value.shape[-3] in (1, key.shape[-3]) else heads


def _fold(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """Broadcasts to [*batch, heads, length, columns], and joins the batch's axes into one."""
    if tensor.shape[-3] not in (1, heads):
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], dim=-3)
    rest = (heads, *tensor.shape[-2:])
    return tensor.expand(*batch, *rest).reshape(math.prod(batch), *rest)


def _to_four_axes(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, tuple[int, ...]]:
    """The operands as attnd takes them, and the result's leading axes."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.ndim < 2:
            raise InvalidError(f"{name}: has {tensor.ndim} axes but needs at least 2")
    rank = max(query.ndim, key.ndim, value.ndim)
    query, key, value = (x[(None,) * (max(rank, 4) - x.ndim)] for x in (query, key, value))
    batch = tuple(torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3]))  # type: ignore[no-untyped-call]
    heads = max(key.shape[-3], value.shape[-3]) if query.shape[-3] == 1 else query.shape[-3]
    kv_heads = _kv_heads(heads, key, value, enable_gqa)
    if mask is not None and mask.ndim > 3 and len(batch) > 1:
        is_shared = math.prod(mask.shape[:-3]) == 1
        mask = mask.reshape(mask.shape[-3:]) if is_shared else _fold(mask, batch, mask.shape[-3])
    leading = (*batch, heads)[max(4 - rank, 0) :]
    return (
        _fold(query, batch, heads),
        _fold(key, batch, kv_heads),
        _fold(value, batch, kv_heads),
        mask,
        leading,
    )


def _are_regular(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    q, k, v = query.shape, key.shape, value.shape
    return (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and (enable_gqa or q[1] == k[1])
    )


def _scalars(align: str, is_causal: bool, scale: float | None, dropout_p: float) -> Scalars:
    scalars: Scalars = {"layout": "bhsd", "align": align, "causal": is_causal}
    if scale is not None:
        scalars["scale"] = scale
    if dropout_p:
        scalars["dropout"] = dropout_p
    return scalars


def _translate(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool, *arguments: Any
) -> Scalars | None:
    return _scalars(*arguments) if _are_regular(query, key, value, enable_gqa) else None


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch.nn.functional.scaled_dot_product_attention, for float16, bfloat16 and float32.

    A mask may be combined with `is_causal`. A row that sees no key gives zeros.
    """
    if dropout_p == 1:
        value, dropout_p = value * 0, 0.0
    align, leading, others = "top-left", None, {}
    if attn_mask is not None and _is_causal_bias(attn_mask):
        align = "bottom-right" if attn_mask.variant.name == "LOWER_RIGHT" else align  # type: ignore[attr-defined]
        attn_mask, is_causal = None, True
    if attn_mask is not None:
        others["mask" if attn_mask.dtype == torch.bool else "bias"] = attn_mask
    if dropout_p:
        others["rng_state"] = _autograd.new_rng_state(query)
    arguments = align, is_causal, scale, dropout_p
    if (out := _shortcut.attend(query, key, value, others, _translate, enable_gqa, *arguments)) is not None:
        return out

    if not _are_regular(query, key, value, enable_gqa):
        query, key, value, attn_mask, leading = _to_four_axes(query, key, value, attn_mask, enable_gqa)
        others |= {name: attn_mask for name in ("mask", "bias") if name in others}
    out, _ = _autograd.forward({"q": query, "k": key, "v": value} | others, _scalars(*arguments))
    return out if leading is None else out.reshape(*leading, *out.shape[-2:])


_original = torch._C._nn.scaled_dot_product_attention
_declined: collections.Counter[str] = collections.Counter()


def calls_declined() -> dict[str, int]:
    """How many calls `routed` has left to PyTorch, by reason."""
    return dict(_declined)


def _may_want_second_derivative(*tensors: Tensor) -> bool:
    """A program that wants one must ask PyTorch for its plain implementation alone."""
    if torch.compiler.is_compiling() or torch._C._get_flash_sdp_enabled():
        return False
    is_plain = not (torch._C._get_mem_efficient_sdp_enabled() or torch._C._get_cudnn_sdp_enabled())
    return is_plain and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _reason_to_decline(query: Tensor, key: Tensor, value: Tensor) -> str | None:
    if type(query) not in _autograd.PLAIN_TYPES + _TRACED_TYPES or query.is_nested:
        return "nested tensors or a tensor subclass"
    if _autograd.is_in_forward_mode():
        return "forward-mode derivatives"
    if _may_want_second_derivative(query, key, value):
        return "gradients under SDPBackend.MATH"
    if query.dtype not in _DTYPES:
        return str(query.dtype)
    if not (query.is_cuda or query.is_cpu):
        return f"tensors on {query.device.type}"
    if query.numel() == 0 or value.numel() == 0:
        return "empty tensors"
    if query.size(-1) > _MOST_HEAD_DIM or value.size(-1) > _MOST_HEAD_DIM:
        return f"a head dim above {_MOST_HEAD_DIM}"
    return None


def _from_python(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *rest: Any, **named: Any
) -> Tensor:
    if _Route.users and not _reason_to_decline(query, key, value):
        return scaled_dot_product_attention(query, key, value, attn_mask, *rest, **named)
    # A causal bias knows PyTorch's function by the name that this one has taken.
    if _is_causal_bias(attn_mask):
        attn_mask = attn_mask._materialize(query.device)
    return _original(query, key, value, attn_mask, *rest, **named)


# Programs read PyTorch's docstring to learn its arguments, and TorchScript cannot compile our function.
_from_python.__doc__ = _original.__doc__
if hasattr(torch.jit, "script"):
    importlib.import_module("torch.jit._builtins")._register_builtin(
        _from_python, "aten::scaled_dot_product_attention"
    )


def _from_dispatcher(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> Any:
    # A compiler would cache our op under a graph that names PyTorch's, for processes that have no attnd.
    is_traced = isinstance(query, _TRACED_TYPES)
    reason = (
        "a traced call that bypasses torch.nn.functional"
        if is_traced
        else _reason_to_decline(query, key, value)
    )
    if reason is None:
        return scaled_dot_product_attention(query, key, value, *rest, **named)
    if reason not in _declined:
        warnings.warn(f"attnd leaves attention to PyTorch for {reason}", stacklevel=2)
    _declined[reason] += 1
    return torch.ops.aten.scaled_dot_product_attention.default.decompose(query, key, value, *rest, **named)


class _Route:
    """Replaces the function in torch.nn.functional, where torch.compile sees it too, and the kernel behind
    it, for callers that took the function earlier and for C++."""

    users = 0
    lock = threading.Lock()
    undo = contextlib.ExitStack()

    @classmethod
    def install(cls) -> None:
        functional, mha = torch.nn.functional, torch.backends.mha
        cls.undo.callback(
            setattr, functional, "scaled_dot_product_attention", functional.scaled_dot_product_attention
        )
        functional.scaled_dot_product_attention = _from_python

        # The fused path of nn.MultiheadAttention has an attention of its own.
        cls.undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)

        library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        cls.undo.callback(library._destroy)
        for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
            library.impl("scaled_dot_product_attention", _from_dispatcher, key)


@contextlib.contextmanager
def routed() -> Iterator[None]:
    """While this is open, PyTorch's scaled_dot_product_attention goes to attnd, in every thread.

    What attnd cannot take, such as float64, stays with PyTorch, with one warning for each reason.
    """
    with _Route.lock:
        if _Route.users == 0:
            _Route.install()
        _Route.users += 1
    try:
        yield
    finally:
        with _Route.lock:
            _Route.users -= 1
            if _Route.users == 0:
                _Route.undo.close()
