"""SageAttention 2.2's functions. The results are exact, so its choices of approximation have no effect."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import _flash, _library_call
from ._error import InvalidError
from ._op import Scalars, Tensors

__all__ = [
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]

_LAYOUTS = {"HND": "bhsd", "NHD": "bshd"}
_APPROXIMATIONS = ("pv_accum_dtype", "qk_quant_gran", "quantization_backend", "smooth_k", "smooth_v")


def _scalars(is_causal: bool, sm_scale: float | None, others: dict[str, Any]) -> Scalars:
    """Programs put `sageattn` in the place of PyTorch's function, so that one's keywords come too."""
    scalars: Scalars = {"causal": is_causal, "align": "top-left"}
    if sm_scale is not None:
        scalars["scale"] = sm_scale
    for name, value in others.items():
        if value is None or value is False or name == "enable_gqa":
            continue
        if name in _APPROXIMATIONS:
            _library_call.note_no_effect(name)
        elif name == "dropout_p":
            scalars.update({"dropout": value} if value else {})
        elif name != "scale":
            raise TypeError(f"{name}: attnd's sageattention has no such argument")
        elif scalars.setdefault("scale", value) != value:
            raise InvalidError(f"scale: is {value} but sm_scale is {sm_scale}")
    return scalars


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **others: Any,
) -> Any:
    if tensor_layout not in _LAYOUTS:
        raise InvalidError(f"tensor_layout: is {tensor_layout!r} but must be 'HND' or 'NHD'")
    tensors: Tensors = {"q": q, "k": k, "v": v}
    if attn_mask is not None:
        tensors["mask" if attn_mask.dtype == torch.bool else "bias"] = attn_mask
    scalars = {**_scalars(is_causal, sm_scale, others), "layout": _LAYOUTS[tensor_layout]}
    out, lse = _library_call.attend(tensors, scalars, return_lse)
    return (out, lse) if return_lse else out


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool | None = None,
    **others: Any,
) -> Tensor:
    tensors = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q.int(), "cu_seqlens_k": cu_seqlens_k.int()}
    scalars = _scalars(is_causal, sm_scale, {**others, "smooth_k": smooth_k})
    return _library_call.attend(tensors, {**scalars, **_flash.longest(max_seqlen_q, max_seqlen_k)})[0]


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str | None = None,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool | None = None,
    return_lse: bool = False,
    **others: Any,
) -> Any:
    others.update(quantization_backend=quantization_backend, smooth_k=smooth_k)
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask=attn_mask, **others)


def sageattn_qk_int8_pv_fp16_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str | None = None,
    sm_scale: float | None = None,
    pv_accum_dtype: str | None = None,
    smooth_k: bool | None = None,
    smooth_v: bool | None = None,
    return_lse: bool = False,
    **others: Any,
) -> Any:
    others.update(qk_quant_gran=qk_quant_gran, pv_accum_dtype=pv_accum_dtype)
    others.update(smooth_k=smooth_k, smooth_v=smooth_v)
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **others)


sageattn_qk_int8_pv_fp8_cuda = sageattn_qk_int8_pv_fp16_cuda


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str | None = None,
    sm_scale: float | None = None,
    pv_accum_dtype: str | None = None,
    smooth_k: bool | None = None,
    return_lse: bool = False,
    **others: Any,
) -> Any:
    others.update(qk_quant_gran=qk_quant_gran, pv_accum_dtype=pv_accum_dtype, smooth_k=smooth_k)
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **others)


def take_over(installed: ModuleType) -> None:
    """Puts these functions into the package that is installed, and leaves it the rest."""
    for module in (installed, getattr(installed, "core", installed)):
        vars(module).update({name: globals()[name] for name in __all__})
