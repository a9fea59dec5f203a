"""What differs between releases of PyTorch. Before 2.4, attnd has eager calls and autograd only."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ._error import Error

HAS_CUSTOM_OPS = hasattr(torch.library, "register_autograd")

_torch: Any = torch


def expect_custom_ops(what: str) -> None:
    if not HAS_CUSTOM_OPS:
        raise Error(f"{what} needs PyTorch 2.4 or later, and this is {torch.__version__}", "unsupported")


def _old_is_autocast_enabled(device: str) -> bool:
    return bool(_torch.is_autocast_cpu_enabled() if device == "cpu" else _torch.is_autocast_enabled())


def _old_get_autocast_dtype(device: str) -> Any:
    return _torch.get_autocast_cpu_dtype() if device == "cpu" else _torch.get_autocast_gpu_dtype()


def _old_any_requires_grad(*tensors: torch.Tensor) -> bool:
    return any(tensor.requires_grad for tensor in tensors)


# A compiler knows these by their identity, so they are not wrapped.
is_compiling: Callable[[], bool] = (_torch.compiler if HAS_CUSTOM_OPS else _torch._utils).is_compiling
is_autocast_enabled: Callable[[str], bool] = (
    _torch.is_autocast_enabled if HAS_CUSTOM_OPS else _old_is_autocast_enabled
)
get_autocast_dtype: Callable[[str], torch.dtype] = (
    _torch.get_autocast_dtype if HAS_CUSTOM_OPS else _old_get_autocast_dtype
)
any_requires_grad: Callable[..., bool] = getattr(_torch._C, "_any_requires_grad", _old_any_requires_grad)
is_jit_tracing: Callable[[], Any] = _torch._C._is_tracing if HAS_CUSTOM_OPS else _torch._C._get_tracing_state
