"""The package in which xformers defines its attention."""

from types import SimpleNamespace

import torch
from attnd._xformers import memory_efficient_attention, memory_efficient_attention_forward

from . import attn_bias as attn_bias
from .attn_bias import AttentionBias, BlockDiagonalMask, LowerTriangularMask

__all__ = [
    "AttentionBias",
    "AttentionOp",
    "AttentionOpBase",
    "BlockDiagonalMask",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCkOp",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
]


class AttentionOpBase:
    """Stands for each of xformers' kernels, which programs name in the argument `op`."""

    SUPPORTED_DTYPES = frozenset((torch.float16, torch.bfloat16, torch.float32))


AttentionOp = tuple[type[AttentionOpBase] | None, type[AttentionOpBase] | None]
ck = cutlass = flash = SimpleNamespace(FwOp=AttentionOpBase, BwOp=AttentionOpBase)
MemoryEfficientAttentionCkOp = MemoryEfficientAttentionCutlassOp = (AttentionOpBase, AttentionOpBase)
MemoryEfficientAttentionCutlassFwdFlashBwOp = MemoryEfficientAttentionCutlassOp
MemoryEfficientAttentionFlashAttentionOp = MemoryEfficientAttentionCutlassOp
