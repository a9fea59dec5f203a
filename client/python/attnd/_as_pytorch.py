"""attnd's attention with what a program can tell of the back end that PyTorch would have chosen: the result's
order in memory, and for the math back end second derivatives and a result that may be written to."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from . import _autograd, _sdpa
from ._run import run

_MATH, _EFFICIENT = SDPBackend.MATH.value, SDPBackend.EFFICIENT_ATTENTION.value
_CPU_PUTS_ROWS_FIRST = torch.__version__ < "2.5"
_CHOOSE = torch.ops.aten._fused_sdp_choice.default
_CPU, _CUDA = torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA


@dataclasses.dataclass
class Settings:
    """The arguments that follow the mask."""

    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False


def _backend(tensors: tuple[Any, ...], settings: Settings) -> int | None:
    """None if the program allows only back ends that cannot take the call."""
    grouped = {"enable_gqa": True} if settings.enable_gqa else {}
    # Fake tensors would get the answer for the meta device.
    key = _CPU if tensors[0].is_cpu else _CUDA
    scoring = settings.dropout_p, settings.is_causal
    try:
        return int(_CHOOSE._op_dk(key, *tensors, *scoring, scale=settings.scale, **grouped))
    except RuntimeError:
        return None


def needs_gradient(tensors: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def chooses_math(tensors: tuple[Any, ...], settings: Settings) -> bool:
    return bool(_backend(tensors, settings) == _MATH)


def _formula(tensors: tuple[Any, ...], settings: Settings, keep: Tensor | None) -> Tensor:
    query, key, value, mask = tensors
    q, k, v = query.float(), key.float(), value.float()
    if settings.enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], dim=-3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if settings.scale is None else settings.scale)
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    if settings.is_causal:
        scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu(1)
    sees_nothing = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    if keep is not None:
        weights = weights * keep / (1 - settings.dropout_p if settings.dropout_p < 1 else 1)
    return (weights @ v).to(query.dtype)  # type: ignore[no-any-return]


def _kept_scores(dout: Tensor, keys: int, dropout_p: float, rng_state: Tensor) -> Tensor:
    keep = dout.new_zeros((*dout.shape[:-1], keys), dtype=torch.bool)
    if dropout_p < 1:
        tensors = {"keep": keep.view(-1, *keep[None].shape[-3:]), "rng_state": rng_state}
        run("dropout_mask", tensors, {"dropout": dropout_p, "align": "top-left"})
    return keep


class _TwiceDifferentiable(torch.autograd.Function):
    """Copies attnd's result. A backward pass that builds a graph goes through the formula, and not attnd."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, settings: Settings, rng_state: Tensor | None, *tensors: Any) -> Tensor:
        ctx.save_for_backward(rng_state, *tensors)
        ctx.settings = settings
        return out.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return dout, *[None] * 6
        rng_state, *saved = ctx.saved_tensors
        # One tensor may be several of the arguments, and each needs its own share of the gradient.
        tensors: tuple[Any, ...] = tuple(None if x is None else x.view_as(x) for x in saved)
        keep = None
        if rng_state is not None:
            keep = _kept_scores(dout, tensors[1].shape[-2], ctx.settings.dropout_p, rng_state)
        needs = ctx.needs_input_grad[3:]
        wanted = [x for x, is_needed in zip(tensors, needs, strict=True) if is_needed]
        with torch.autocast(dout.device.type, enabled=False):
            out = _formula(tensors, ctx.settings, keep)
        gradients = iter(torch.autograd.grad(out, wanted, dout, create_graph=True))
        return None, None, None, *(next(gradients) if is_needed else None for is_needed in needs)


def attend(tensors: tuple[Any, ...], settings: Settings) -> Tensor:
    """`tensors` are the query, key, value and mask."""
    query, key, value, mask = tensors
    backend = _backend(tensors, settings)
    rng_state = _autograd.new_rng_state(query) if settings.dropout_p else None
    scoring = settings.dropout_p, settings.is_causal, settings.scale, settings.enable_gqa
    out = _sdpa.attend(query, key, value, mask, *scoring, rng_state)
    if out.ndim == 4 and (
        backend == _EFFICIENT or (_CPU_PUTS_ROWS_FIRST and backend != _MATH and out.is_cpu)
    ):
        return out.transpose(1, 2).contiguous().transpose(1, 2)
    if backend != _MATH:
        return out
    if out.requires_grad and not torch.compiler.is_compiling() and type(out) is Tensor:
        return _TwiceDifferentiable.apply(out, settings, rng_state, *tensors)  # type: ignore[no-any-return]
    return out.contiguous()
