"""transformers' continuous batching on attnd. It treats attnd as it does flash attention: no masks, packed
requests, graphs, and for a step of decode a block table.

In transformers 5.17 the attention function updates the cache. In 5.27 the model has done that."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _autograd, _session
from ._error import InvalidError
from ._op import Scalars, Tensors
from ._uncompiled import uncompiled

_PACKAGE = "transformers.generation.continuous_batching"


def _is_ours(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) == "attnd"


def _sliding_window(module: Any, step: dict[str, Any]) -> int | None:
    """A model that has its window only in its masks has it in the configuration, as the cache does."""
    config = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None)
    is_sliding = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return step.get("sliding_window") or (getattr(config, "sliding_window", None) if is_sliding else None)


def _leaves_cache_to_attention(step: dict[str, Any]) -> bool:
    return hasattr(step.get("cache"), "layer_index_to_group_indices")


def _update_cache(layer: int, k: Tensor, v: Tensor, step: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Leaves the keys, the values and `step` as a model of a later release does."""
    cache = step["cache"]
    step.update({f"max_length_{x}": step[f"max_seqlen_{x}"] for x in "qk" if f"max_seqlen_{x}" in step})
    if isinstance(step["cu_seq_lens_k"], dict):
        kind = "full_attention" if cache.sliding_windows[layer] == 1 else "sliding_attention"
        step.update(cu_seq_lens_k=step["cu_seq_lens_k"][kind], max_length_k=step["max_length_k"][kind])
    if step.get("block_table") is None:
        k, v = cache.update(k, v, layer, step["read_index"], step["write_index"])
        return k.transpose(0, 1)[None], v.transpose(0, 1)[None]
    group, place = cache.layer_index_to_group_indices[layer]
    k_cache, v_cache = (
        x[place].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache)
    )
    step.update(k_cache=k_cache, v_cache=v_cache, block_table=step["block_table"][group])
    return k, v


@uncompiled
def attend(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    tensors: Tensors,
    scalars: Scalars,
    step: dict[str, Any],
) -> Tensor:
    """[1, H, tokens, D] in, and [1, tokens, H, D] out. Tokens that pad a graph's batch come out as zeros."""
    if _leaves_cache_to_attention(step):
        k, v = _update_cache(module.layer_idx, k, v, step)
    if "bias" in tensors or (mask is not None and mask.numel()) or isinstance(step["cu_seq_lens_k"], dict):
        raise InvalidError(
            f"generate_batch: {type(module).__name__} has a bias, a mask or keys of its own; use generate()"
        )
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    cu_seqlens_q, cu_seqlens_k, table = step["cu_seq_lens_q"], step["cu_seq_lens_k"], step.get("block_table")
    tensors |= {"q": q, "cu_seqlens_q": cu_seqlens_q}
    scalars |= {"layout": "bshd", "causal": True, "max_seqlen_q": step["max_length_q"]}
    if window := _sliding_window(module, step):
        scalars["window_left"] = window - 1
    if table is None:
        tensors |= {"k": k, "v": v, "cu_seqlens_k": cu_seqlens_k}
        scalars["max_seqlen_k"] = step["max_length_k"]
    else:
        tensors |= {"k": step["k_cache"], "v": step["v_cache"], "k_new": k, "v_new": v, "block_table": table}
        tensors["k_lengths"] = (cu_seqlens_k - cu_seqlens_q).diff()
        scalars["max_seqlen_k"] = table.shape[1] * step["k_cache"].shape[1]
    return _autograd.forward(tensors, scalars)[0].contiguous()[None]


def spare_mask(model: Any, step: dict[str, Any]) -> None:
    """In transformers 5.17 a model would make a mask for the step, unless it is given one."""
    if _leaves_cache_to_attention(step) and _is_ours(model.config):
        step["attention_mask"] = step["input_ids"].new_empty((1, 1, 0, 0), dtype=torch.bool)


def _switch_attention(own: Callable[..., None], manager: Any, model: Any, *more: Any, **named: Any) -> None:
    if not _is_ours(model.config):
        own(manager, model, *more, **named)
    elif model.device.type == "cuda":
        # A graph cannot capture a call to the daemon.
        _session.current().prefer_direct_mode()


def _is_flash(own: Callable[..., bool], config: Any = None, *more: Any, **named: Any) -> bool:
    return _is_ours(config) or own(config, *more, **named)


def _check_block_table(own: Callable[..., None], config: Any, settings: Any, is_requested: bool) -> None:
    """On the CPU, each op with a block table copies the whole cache to the daemon."""
    if not _is_ours(config):
        own(config, settings, is_requested)
        return
    kinds = getattr(config, "layer_types", None) or ()
    slides = not kinds and getattr(config, "sliding_window", None) is not None
    is_plain = not slides and set(kinds) <= {"full_attention"} and not getattr(config, "kv_lora_rank", None)
    if not (is_plain and (is_requested or torch.cuda.is_available())):
        settings.max_blocks_per_request = 0


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    if own := getattr(owner, name, None):
        setattr(owner, name, functools.wraps(own)(lambda *given, **named: wrapper(own, *given, **named)))


def install() -> None:
    """transformers' GenerationMixin has imported the modules. A release without them refuses attnd."""
    api, settings, cache = (
        sys.modules.get(f"{_PACKAGE}.{name}") for name in ("continuous_api", "initialization", "cache")
    )
    _wrap(getattr(api, "ContinuousBatchingManager", None), "switch_to_cb_friendly_attn", _switch_attention)
    for module in (settings, cache):
        _wrap(module, "is_flash_attention_requested", _is_flash)
    for name in ("ensure_block_table_is_available", "ensure_decode_fast_path_is_available"):
        _wrap(settings, name, _check_block_table)
