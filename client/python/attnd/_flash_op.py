"""The passes of PyTorch's flash-attention ops, as kernels of its dispatcher, which run below autograd.

A call is a dict of an op's arguments, under the names that aten::_flash_attention_forward has for them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _autograd, _decline, _flash, _results
from ._error import Error
from ._op import Scalars, Tensors
from ._run import run

Call = dict[str, Any]

# An argument that a later release adds leaves the call to PyTorch, unless it has its default.
_KNOWN = frozenset((
    "alibi_slopes", "attn_mask", "backend", "block_table", "cu_seq_k", "cu_seq_q", "cum_seq_k", "cum_seq_q",
    "dropout_p", "enable_gqa", "grad_out", "is_causal", "key", "logsumexp", "lse", "max_k", "max_q",
    "num_splits", "out", "philox_offset", "philox_seed", "query", "return_debug_mask", "return_lse",
    "rng_state", "scale", "seqused_k", "unused", "value", "window_size", "window_size_left",
    "window_size_right",
))  # fmt: skip


def kernel_for(op: Any, attend: Callable[[Call], Any], pytorchs: Callable[..., Any]) -> Callable[..., Any]:
    """Both the result and `pytorchs` take the dispatcher's key set first."""
    names = [argument.name for argument in op._schema.arguments]
    defaults = {x.name: x.default_value for x in op._schema.arguments if x.has_default_value()}
    unknown = [name for name in names if name not in _KNOWN]

    def kernel(keys: Any, *arguments: Any, **named: Any) -> Any:
        call = defaults | dict(zip(names, arguments, strict=False)) | named
        tensors = call["query"], call["key"], call["value"], None
        given = (
            name for name in unknown if isinstance(call[name], Tensor) or call[name] != defaults.get(name)
        )
        reason = next((f"the argument {name}" for name in given), None) or _decline.for_type(tensors[0])
        reason = reason or _decline.for_size(tensors) or _decline.for_device(tensors[0])
        if reason is None:
            try:
                return attend(call)
            except Error as error:
                # PyTorch's backward pass would not draw the dropout mask of attnd's forward pass.
                if call.get("dropout_p"):
                    raise
                reason = _decline.for_error(error)
        _decline.note(reason)
        return pytorchs(keys, *arguments, **named)

    return kernel


def _options(call: Call) -> tuple[Tensors, Scalars]:
    left, right = (call.get(f"window_size_{side}") for side in ("left", "right"))
    window = -1 if left is None else left, -1 if right is None else right
    scalars = _flash.scalars(call.get("scale"), call["is_causal"], window, 0)
    scalars |= {name: call[name] for name in ("layout", "align") if name in call}
    if call.get("dropout_p"):
        scalars["dropout"] = call["dropout_p"]
    tensors = {"q": call["query"], "k": call["key"], "v": call["value"]}
    tensors |= {
        "alibi": call.get("alibi_slopes"),
        "bias": call.get("attn_mask"),
        "rng_state": call.get("seed"),
    }
    used, table = call.get("seqused_k"), call.get("block_table")
    if call["query"].ndim == 4:
        tensors |= {"k_lengths": used, "block_table": table}
    else:
        tensors["cu_seqlens_q"] = call["cum_seq_q"]
        scalars |= {"max_seqlen_q": call["max_q"], "max_seqlen_k": call["max_k"]}
        if used is None and table is None:
            tensors["cu_seqlens_k"] = call["cum_seq_k"]
        else:
            _flash.as_cache(tensors, call["cum_seq_k"], call["max_k"], table, used)
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}, scalars


def forward(call: Call, lse_of_no_keys: float = math.inf) -> tuple[Tensor, Tensor]:
    """out and lse. Dropout needs a "seed", which is attnd's rng_state."""
    tensors, scalars = _options(call)
    out = call["out"] if "out" in call else _results.new_out(tensors)
    lse = _results.new_lse("query", tensors["q"], scalars)
    run("forward", tensors | {"out": out, "lse": lse}, scalars)
    return out, lse.nan_to_num_(math.nan, math.inf, lse_of_no_keys)


def backward(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    tensors, scalars = _options(call)
    lse = call["logsumexp"].nan_to_num(math.nan, -math.inf, -math.inf)
    tensors |= {"out": call["out"], "lse": lse, "dout": call["grad_out"]}
    gradients = _autograd.run_backward(False, tensors, scalars)
    return gradients["dq"], gradients["dk"], gradients["dv"]


def no_rng_state(like: Tensor) -> Tensor:
    return like.new_zeros(2, dtype=torch.int64).view(torch.uint64)
