"""Importing this lets Hugging Face's models be loaded with attn_implementation="attnd"."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GenerationMixin
from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface, PreTrainedModel

from . import _autograd, _batching, _caching, _model_cache, _paged_tensor, _sharing, _shortcut
from ._caching import caching
from ._error import InvalidError
from ._lazy_mask import LazyMask, is_as_described
from ._model_masks import make_cached_mask, make_mask
from ._op import Scalars, Tensors
from ._paged_tensor import PagedTensor
from ._sharing import share
from ._uncompiled import uncompiled

__all__ = ["attention_forward", "caching", "share"]

# Arguments of some models that change the result, and that attnd has no option for.
_REFUSED = ("head_mask", "block_indices", "sinks")


def _translate(query: Tensor, key: Tensor, _value: Tensor, *scalars: tuple[str, Any]) -> Scalars | None:
    return dict(scalars) if query.shape[0] == key.shape[0] else None


def _fits(mask: LazyMask, query: Tensor, key: Tensor, has_bias: bool) -> bool:
    """Whether the mask's options can stand for it in this layer. A bias is not indexed by document."""
    return (
        mask.shape == (key.shape[0], 1, query.shape[2], key.shape[2])
        and is_as_described(mask)
        and (mask.cu_seqlens is None or (not has_bias and query.shape[0] == key.shape[0]))
    )


def _add_mask(tensors: Tensors, mask: Tensor, keys: int) -> None:
    if isinstance(mask, LazyMask):
        mask = mask.view(mask.shape)
    if mask.ndim != 4:
        raise InvalidError(f"attention_mask: has {mask.ndim} axes; attnd needs a model that makes 4")
    if mask.shape[3] > keys:
        mask = mask[..., :keys]
    if mask.dtype == torch.bool:
        tensors["mask"] = mask
    else:
        tensors["bias"] = tensors["bias"] + mask if "bias" in tensors else mask


def _attend_packed(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors, scalars: Scalars) -> Tensor:
    rows = {name: x.transpose(1, 2).flatten(0, 1) for name, x in (("q", q), ("k", k), ("v", v))}
    out, _ = _autograd.forward({**rows, **tensors}, {**scalars, "layout": "bshd"})
    return out.contiguous().view(q.shape[0], q.shape[2], *out.shape[1:])


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, tensors: Tensors, scalars: Scalars
) -> Tensor:
    if mask is None:
        # There is no mask where a top-left causal one will do, or where every query sees every key.
        if is_causal and q.shape[2] > 1:
            scalars["causal"], scalars["align"] = True, "top-left"
    elif type(mask) is LazyMask and _fits(mask, q, k, "bias" in tensors):
        scalars.update(mask.options)
        if mask.cu_seqlens is not None:
            tensors["cu_seqlens_q"] = tensors["cu_seqlens_k"] = mask.cu_seqlens
            return _attend_packed(q, k, v, tensors, scalars)
        if mask.padding is not None:
            tensors["mask"] = mask.padding
    else:
        _add_mask(tensors, mask, k.shape[2])
    if "bias" in tensors and tensors["bias"].dtype != q.dtype:
        tensors["bias"] = tensors["bias"].float()

    out = None
    if not torch.compiler.is_compiling():
        out = _shortcut.attend(q, k, v, tensors, _translate, *scalars.items())
    if out is None:
        if q.shape[0] != k.shape[0]:
            batch = max(q.shape[0], k.shape[0])
            q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))
        out, _ = _autograd.forward({"q": q, "k": k, "v": v, **tensors}, scalars)
    return out.transpose(1, 2).contiguous()


@uncompiled
def _attend_cached(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, tensors: Tensors, scalars: Scalars
) -> Tensor:
    if not _model_cache.takes_attention():
        return _attend(q, k, v, mask, is_causal, tensors, scalars)
    if not is_causal:
        raise InvalidError(
            "caching: the model's attention is not causal, so new tokens would change old keys"
        )
    if mask is None:
        scalars["causal"] = True
    elif isinstance(mask, LazyMask) and is_as_described(mask) and mask.is_window():
        scalars.update(mask.options)
    elif mask.dtype == torch.bool:
        tensors["mask"] = mask.view(mask.shape)
    else:
        raise InvalidError("caching: the model makes a mask of its own, which may depend on the cached keys")
    if "bias" in tensors:
        tensors["bias"] = tensors["bias"].float()
    return _model_cache.attend(q, k, v, tensors, scalars).transpose(1, 2).contiguous()


def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """What AttentionInterface calls: [B, H, S, D] in, and [B, S, H, D] out. Windows come in the mask."""
    for name in _REFUSED:
        if others.get(name) is not None:
            raise InvalidError(f'{name}: needs attn_implementation="eager"')
    if others.get("output_attentions"):
        warnings.warn('attnd makes no attention weights; use attn_implementation="eager"', stacklevel=2)

    tensors: Tensors = {}
    scalars: Scalars = {"layout": "bhsd"}
    if scaling is not None:
        scalars["scale"] = scaling
    if softcap is not None:
        scalars["softcap"] = softcap
    if dropout:
        scalars["dropout"], tensors["rng_state"] = dropout, _autograd.new_rng_state(query)
    if s_aux is not None:
        tensors["sinks"] = s_aux.float()
    if position_bias is not None:
        tensors["bias"] = position_bias
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if "read_index" in others:
        return _batching.attend(module, query, key, value, attention_mask, tensors, scalars, others), None
    if _caching.open_caches and _caching.is_open():
        return _attend_cached(query, key, value, attention_mask, is_causal, tensors, scalars), None
    if type(key) is PagedTensor or type(value) is PagedTensor:
        out = _paged_tensor.attend(query, key, value, attention_mask, is_causal, tensors, scalars)
        if out is not None:
            return out, None
        key, value = _paged_tensor.dense(key), _paged_tensor.dense(value)
    return _attend(query, key, value, attention_mask, is_causal, tensors, scalars), None


def _make_mask(*arguments: Any, **request: Any) -> Tensor | None:
    if _sharing.is_in_paged_call() or (_caching.open_caches and _caching.is_open()):
        return make_cached_mask(*arguments, **request)
    return make_mask(*arguments, **request)


def _call_model(self: Any, *arguments: Any, **named: Any) -> Any:
    run = super(PreTrainedModel, self).__call__
    if "read_index" in named:
        _batching.spare_mask(self, named)
    if _caching.open_caches and _caching.is_open():
        return _caching.call_model(self, run, arguments, named)
    generation = _sharing.current()
    if generation and generation.model is self and not (generation.is_in_call or arguments):
        return generation.call_model(run, named)
    return run(*arguments, **named)


_choose_implementation = PreTrainedModel.get_correct_attn_implementation


def _refuse_unfit_model(self: Any, *arguments: Any, **named: Any) -> str:
    """transformers gives a registered implementation to any model. One that knows only eager attention would
    add a boolean mask to its scores, or go without a causal one."""
    chosen = _choose_implementation(self, *arguments, **named)
    if chosen == "attnd" and not _sharing.is_fit(self):
        raise InvalidError(
            f'attn_implementation: {type(self).__name__} needs an attention of its own; load it with "eager"'
        )
    return chosen


_batching.install()
AttentionInterface.register("attnd", attention_forward)
AttentionMaskInterface.register("attnd", _make_mask)
GenerationMixin.generate = _sharing.with_sharing(GenerationMixin.generate)  # type: ignore[method-assign]
PreTrainedModel.__call__ = _call_model  # type: ignore[method-assign]
PreTrainedModel.get_correct_attn_implementation = _refuse_unfit_model  # type: ignore[method-assign]
