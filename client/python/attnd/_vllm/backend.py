"""The three classes by which vLLM knows a backend. vLLM itself refuses, by name, what none of them claims."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.platforms import current_platform

from .._error import Error
from . import NAME, batch, interface
from .batch import Batch
from .layer import Layer, scaled_row_bytes

base = interface.load()

_MOST_HEAD_DIM = 576
_FLOAT_CACHES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_ROW_SCALED_CACHES = ("int8_per_token_head", "fp8_per_token_head")
_FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_per_token_head")
_CACHES = list(dict.fromkeys(("auto", *_FLOAT_CACHES, *_FP8_CACHES, *_ROW_SCALED_CACHES)))


def _refusal(what: str) -> Error:
    return Error(f"attnd does not implement {what}; leave out --attention-backend {NAME}", "unsupported")


def _codes(cache_dtype: str) -> torch.dtype | None:
    if cache_dtype not in _CACHES:
        raise _refusal(f"the KV cache type {cache_dtype}")
    if cache_dtype == "int8_per_token_head":
        return torch.int8
    return current_platform.fp8_dtype() if cache_dtype in _FP8_CACHES else None


class AttndMetadataBuilder(base.AttentionMetadataBuilder):  # type: ignore[misc, name-defined]
    # A mixed batch is cut where its requests' lengths say, which a graph could not follow.
    _cudagraph_support = base.AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.reorder_batch_threshold: int = base.max_decode_query_len(vllm_config)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> int:
        return int(base.max_decode_query_len(vllm_config))

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        if isinstance(common_attn_metadata.causal, Tensor):
            raise _refusal("a batch in which only some requests are causal")
        return batch.cut(common_attn_metadata, self.reorder_batch_threshold)

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        """The kernels read vLLM's own tables, so there is nothing to bring up to date."""


class AttndImpl(base.AttentionImpl):  # type: ignore[misc, name-defined]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = base.AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        for name, value in others.items():
            if value is not None:
                raise _refusal(f"this model's attention option {name}")
        # vLLM reads these.
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads, self.kv_cache_dtype, self.sinks = num_kv_heads or num_heads, kv_cache_dtype, sinks

        has_row_scales = kv_cache_dtype in _ROW_SCALED_CACHES
        self._layer = Layer(
            self.scale, sliding_window, logits_soft_cap, _codes(kv_cache_dtype), has_row_scales
        )
        self._is_encoder = attn_type in (base.AttentionType.ENCODER, base.AttentionType.ENCODER_ONLY)
        self._alibi_slopes = alibi_slopes
        self._by_head: dict[str, Tensor] | None = None

    def _read_by_head(self, device: torch.device) -> dict[str, Tensor]:
        """The op takes these in float32, and a model keeps its sinks in its own type."""
        given = {"alibi": self._alibi_slopes, "sinks": self.sinks}
        return {
            name: torch.as_tensor(values).detach().to(device, torch.float32, copy=True)
            for name, values in given.items()
            if values is not None
        }

    @torch.inference_mode()
    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Weights may be loaded again after graphs were captured, so the copies stay where they are."""
        for name, copy in (self._by_head or {}).items():
            copy.copy_(self._read_by_head(copy.device)[name])

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self._is_encoder:
            self._layer.append(key, value, kv_cache, slot_mapping, self._scales(layer))

    def _scales(self, layer: Any) -> tuple[Tensor, ...]:
        """A module is slow to find its buffers, so they are looked for only if they are needed."""
        return (layer._k_scale, layer._v_scale) if self._layer.codes else ()

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise _refusal("a quantized output")
        if self._by_head is None:  # vLLM runs a model before it captures it.
            self._by_head = self._read_by_head(query.device)
        if attn_metadata is None:  # vLLM is measuring the model's memory.
            return output.zero_()
        if self._is_encoder:
            self._layer.attend_uncached(query, key, value, output, attn_metadata, self._by_head)
        else:
            self._layer.attend(query, output, kv_cache, self._scales(layer), attn_metadata, self._by_head)
        return output


_SUPPORTED: Any = classmethod(lambda _cls: True)


class AttndBackend(base.AttentionBackend):  # type: ignore[misc, name-defined]
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = _CACHES
    # vLLM then skips the update for a layer that reads another's cache, and a drafter may call it alone.
    forward_includes_kv_cache_update = False

    supports_sink = supports_sliding_window = supports_non_causal = _SUPPORTED
    supports_per_head_quant_scales = _SUPPORTED

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[AttndImpl]:
        return AttndImpl

    @staticmethod
    def get_builder_cls() -> type[AttndMetadataBuilder]:
        return AttndMetadataBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _MOST_HEAD_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v <= _MOST_HEAD_DIM

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        kinds = base.AttentionType
        return attn_type in (kinds.DECODER, kinds.ENCODER, kinds.ENCODER_ONLY, kinds.ENCODER_DECODER)

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any, **__: Any
    ) -> str | None:
        if dtype not in (torch.float32, _FLOAT_CACHES.get(kv_cache_dtype or "auto", dtype)):
            return f"a {kv_cache_dtype} KV cache under a model in {dtype} is not supported"
        return None

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        """vLLM leaves it to a backend where a row's scales lie."""
        if spec.state_content_bytes is not None or not spec.kv_quant_mode.is_per_token_head:
            return spec
        return dataclasses.replace(
            spec, state_content_bytes=scaled_row_bytes(spec.head_size, spec.head_size_v)
        )
