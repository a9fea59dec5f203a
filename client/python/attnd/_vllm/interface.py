"""What the backend needs of vLLM's interface, which changes with most releases."""

from __future__ import annotations

import importlib
import inspect
import logging
from collections.abc import Iterator
from typing import Any

from .._error import Error
from . import NAME, TESTED_RELEASES

_MODULE = "vllm.v1.attention.backend"

# The members that the backend uses or overrides. One that vLLM had renamed would be overridden in vain.
_MEMBERS = {
    "AttentionBackend": "forward_includes_kv_cache_update supported_dtypes supported_kv_cache_dtypes "
    "supports_attn_type supports_head_size supports_head_size_v supports_non_causal "
    "supports_per_head_quant_scales supports_sink supports_sliding_window",
    "AttentionCGSupport": "UNIFORM_BATCH",
    "AttentionMetadataBuilder": "_cudagraph_support get_varlen_cudagraph_max_query_len "
    "supports_draft_decode_metadata_update update_draft_decode_metadata",
    "AttentionType": "DECODER ENCODER ENCODER_DECODER ENCODER_ONLY",
    "CommonAttentionMetadata": "block_table_tensor causal max_query_len max_seq_len num_actual_tokens "
    "num_reqs query_start_loc query_start_loc_cpu seq_lens seq_lens_cpu_upper_bound",
}

# The functions whose arguments matter, and all of those.
_PARAMETERS = {
    "AttentionBackend.customize_spec": "spec",
    "AttentionBackend.supports_combination": "head_size dtype kv_cache_dtype block_size use_mla has_sink "
    "use_sparse use_mm_prefix device_capability",
    "AttentionImpl.__init__": "self num_heads head_size scale num_kv_heads alibi_slopes sliding_window "
    "kv_cache_dtype logits_soft_cap attn_type kv_sharing_target_layer_name",
    "AttentionImpl.forward": "self layer query key value kv_cache attn_metadata output output_scale "
    "output_block_scale",
    "AttentionImpl.process_weights_after_loading": "self act_dtype",
    "AttentionMetadataBuilder.__init__": "self kv_cache_spec layer_names vllm_config device",
    "AttentionMetadataBuilder.build": "self common_prefix_len common_attn_metadata fast_build",
    "max_decode_query_len": "vllm_config",
}

# The methods that each class leaves to a backend.
_ABSTRACT = {
    "AttentionBackend": "get_builder_cls get_impl_cls get_name",
    "AttentionImpl": "__init__ forward",
    "AttentionMetadataBuilder": "__init__ build",
}

_ABSENT = object()


def _find(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = getattr(module, name, _ABSENT)
    return module


def _differences(module: Any) -> Iterator[str]:
    members = [f"{owner}.{name}" for owner, names in _MEMBERS.items() for name in names.split()]
    for path in (*members, *_PARAMETERS):
        if (found := _find(module, path)) is _ABSENT:
            yield f"it has no {path}"
        elif path in _PARAMETERS:
            parameters = list(inspect.signature(found).parameters)
            if parameters != _PARAMETERS[path].split():
                yield f"{path} takes ({', '.join(parameters)})"
    for owner, names in _ABSTRACT.items():
        for name in sorted(getattr(_find(module, owner), "__abstractmethods__", ())):
            if name not in names.split():
                yield f"a backend must define {owner}.{name}"


def load() -> Any:
    """vLLM's module of base classes. A refusal is no ImportError, whose message vLLM for ROCm would drop."""
    version, tested = importlib.import_module("vllm").__version__, " or ".join(TESTED_RELEASES)
    try:
        module = importlib.import_module(_MODULE)
        differences = list(_differences(module))
    except ImportError as error:
        differences = [str(error)]
    if differences:
        raise Error(
            f"attnd cannot be the attention backend of vLLM {version}, whose interface differs: "
            f"{'; '.join(differences)}. Install vLLM {tested}, or leave out --attention-backend {NAME}",
            "unsupported",
        )
    if ".".join(version.split(".")[:2]) not in TESTED_RELEASES:
        logging.getLogger("attnd").warning(
            "attnd: vLLM %s has not been tested, though its interface looks like that of %s", version, tested
        )
    return module
