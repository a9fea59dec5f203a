"""As much of vLLM's interface as the backend meets. tests/vllm runs the backend in vLLM itself."""

import abc
import dataclasses
import enum
import types

import torch


class AttentionBackendEnum(enum.Enum):
    OTHER = "other.Backend"

    @classmethod
    def register(cls, name, value):
        member = object.__new__(cls)
        member._name_, member._value_ = name, value
        cls._member_map_[name] = member
        return member


AttentionCGSupport = enum.Enum("AttentionCGSupport", "NEVER UNIFORM_BATCH")
AttentionType = enum.Enum("AttentionType", "DECODER ENCODER ENCODER_ONLY ENCODER_DECODER")


def max_decode_query_len(vllm_config):
    return 1 + vllm_config.drafts


@dataclasses.dataclass(slots=True)
class CommonAttentionMetadata:
    query_start_loc: torch.Tensor
    query_start_loc_cpu: torch.Tensor
    seq_lens: torch.Tensor
    seq_lens_cpu_upper_bound: torch.Tensor | None
    block_table_tensor: torch.Tensor
    slot_mapping: torch.Tensor
    num_reqs: int
    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    causal: bool | torch.Tensor = True


class AttentionBackend(abc.ABC):
    forward_includes_kv_cache_update = supported_dtypes = supported_kv_cache_dtypes = None
    supports_attn_type = supports_head_size = supports_head_size_v = supports_non_causal = None
    supports_per_head_quant_scales = supports_sink = supports_sliding_window = None

    @staticmethod
    @abc.abstractmethod
    def get_name(): ...

    @classmethod
    def customize_spec(cls, spec):
        return spec

    @classmethod
    def supports_combination(
        cls,
        head_size,
        dtype,
        kv_cache_dtype,
        block_size,
        use_mla,
        has_sink,
        use_sparse,
        use_mm_prefix,
        device_capability,
    ):
        return None


class AttentionMetadataBuilder:
    _cudagraph_support = get_varlen_cudagraph_max_query_len = None
    supports_draft_decode_metadata_update = update_draft_decode_metadata = None

    def __init__(self, kv_cache_spec, layer_names, vllm_config, device): ...

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False): ...


class AttentionImpl:
    def __init__(
        self,
        num_heads,
        head_size,
        scale,
        num_kv_heads,
        alibi_slopes,
        sliding_window,
        kv_cache_dtype,
        logits_soft_cap,
        attn_type,
        kv_sharing_target_layer_name,
    ): ...

    def forward(
        self, layer, query, key, value, kv_cache, attn_metadata, output, output_scale, output_block_scale
    ): ...

    def process_weights_after_loading(self, act_dtype): ...


__version__ = "0.36.0"
current_platform = types.SimpleNamespace(fp8_dtype=lambda: torch.float8_e4m3fn)

# This one module answers to all of these names.
NAMES = "vllm", "vllm.platforms", "vllm.v1.attention.backend", "vllm.v1.attention.backends.registry"
