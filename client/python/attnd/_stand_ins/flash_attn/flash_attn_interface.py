"""The module in which flash-attention defines its functions, and its passes without autograd, which libraries
for ring attention call."""

from __future__ import annotations

import math

import attnd
import torch
from attnd import _autograd, _flash
from attnd._op import Scalars, Tensors
from attnd.flash_attn import *  # noqa: F403
from torch import Tensor

_NAMES = {"lse": "softmax_lse", "k_first": "leftpad_k"}


@torch.no_grad()
def _forward(
    tensors: Tensors,
    scalars: Scalars,
    dropout_p: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
    lengths_name: str = "cu_seqlens_k",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gives out, softmax_lse, S_dmask and the rng_state that the backward pass takes."""
    if dropout_p:
        scalars["dropout"] = dropout_p
    if alibi_slopes is not None:
        tensors["alibi"] = alibi_slopes
    names = _NAMES | {"k_lengths": lengths_name}
    out, lse = _flash.in_own_words(names, _autograd.forward, tensors, scalars, True, casts=False)
    rng_state = tensors["rng_state"] if dropout_p else out.new_zeros(2, dtype=torch.int64)
    signs = _flash.dropout_signs(tensors, scalars if return_softmax else {})
    return out, _flash.softmax_lse(lse), signs, rng_state


@torch.no_grad()
def _backward(
    inputs: tuple[Tensor, ...],
    gradients: tuple[Tensor | None, ...],
    options: Scalars,
    dropout_p: float,
    rng_state: Tensor | None,
) -> Tensor:
    """Fills those of dq, dk and dv that are given, and gives each row's dout . out."""
    dout, q, k, v, out, lse = inputs
    if dropout_p:
        if rng_state is None:
            raise attnd.InvalidError("rng_state: is missing; give the one that the forward pass returned")
        options = options | {"dropout": dropout_p, "rng_state": rng_state}
    lse = lse.masked_fill(lse == math.inf, -math.inf)
    results = _flash.in_own_words(_NAMES, attnd.attention_backward, dout, q, k, v, out, lse, **options)
    for name, tensor in zip(("dq", "dk", "dv"), gradients, strict=True):
        if tensor is None:
            continue
        if tensor.shape != results[name].shape:
            raise attnd.InvalidError(
                f"{name}: is {list(tensor.shape)} but must be {list(results[name].shape)}"
            )
        tensor.copy_(results[name])
    return (dout.float() * out.float()).sum(-1).mT


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    scalars = _flash.scalars(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    return _forward({"q": q, "k": k, "v": v}, scalars, dropout_p, alibi_slopes, return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Packed results always start as zeros."""
    scalars = _flash.scalars(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    scalars |= _flash.longest(max_seqlen_q, max_seqlen_k)
    tensors = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q}
    if block_table is None and leftpad_k is None and seqused_k is None:
        return _forward(
            tensors | {"cu_seqlens_k": cu_seqlens_k}, scalars, dropout_p, alibi_slopes, return_softmax
        )

    _flash.as_cache(tensors, cu_seqlens_k, scalars["max_seqlen_k"], block_table, seqused_k)
    name = "cu_seqlens_k" if seqused_k is None else "seqused_k"
    if leftpad_k is not None:
        tensors["k_first"] = leftpad_k
    return _forward(tensors, scalars, dropout_p, alibi_slopes, return_softmax, name)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    scalars = _flash.scalars(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    options = scalars | {"alibi": alibi_slopes, "deterministic": deterministic}
    return _backward((dout, q, k, v, out, softmax_lse), (dq, dk, dv), options, dropout_p, rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    scalars = _flash.scalars(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    options = scalars | _flash.longest(max_seqlen_q, max_seqlen_k)
    options.update(
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, alibi=alibi_slopes, deterministic=deterministic
    )
    return _backward((dout, q, k, v, out, softmax_lse), (dq, dk, dv), options, dropout_p, rng_state)


def maybe_contiguous(x: Tensor | None) -> Tensor | None:
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
