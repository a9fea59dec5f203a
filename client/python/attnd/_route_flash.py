"""What torch.nn.attention.activate_flash_attention_impl("attnd") does: it replaces ATen's flash kernels."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _autograd, _flash_op
from ._error import Error
from ._flash_op import Call


def _forward(call: Call) -> tuple[Tensor, ...]:
    """Then come the dropout state, which is two scalars on ROCm, and an empty debug mask."""
    if call["return_debug_mask"]:
        raise NotImplementedError("return_debug_mask: attnd makes no attention weights")
    query = call["query"]
    seed = _autograd.new_rng_state(query) if call["dropout_p"] else None
    out, lse = _flash_op.forward(call | {"seed": seed})
    state = query.new_empty(2, dtype=torch.int64) if seed is None else seed
    if torch.version.hip:
        return out, lse, state[0].clone(), state[1].clone(), query.new_empty(0)
    return out, lse, state.view(torch.uint64), query.new_empty((), dtype=torch.uint64), query.new_empty(0)


def _backward(call: Call) -> tuple[Tensor, ...]:
    if call["dropout_p"]:
        first, second = call["rng_state"], call["unused"]
        seed = first.view(torch.int64) if first.ndim else torch.stack((first, second))
        call["seed"] = seed.to(call["query"].device)
    return _flash_op.backward(call)


def _forward_in_place(call: Call) -> Tensor:
    return _forward(call)[1]


def _dense_forward(call: Call) -> tuple[Any, ...]:
    out, lse, *rest = _forward(call | {"layout": "bhsd"})
    return out, lse, None, None, call["query"].shape[2], call["key"].shape[2], *rest


def _dense_backward(call: Call) -> tuple[Tensor, ...]:
    state = {"rng_state": call["philox_seed"], "unused": call["philox_offset"]}
    return _backward(call | state | {"layout": "bhsd"})


def _on_cpu(call: Call) -> Call:
    """Unlike the GPU's, the CPU's kernel is causal from the top left."""
    if call["dropout_p"]:
        raise NotImplementedError("dropout_p: PyTorch's flash attention on the CPU has no dropout")
    return call | {"layout": "bhsd", "align": "top-left"}


def _rows_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _cpu_forward(call: Call) -> tuple[Tensor, ...]:
    out, lse = _flash_op.forward(_on_cpu(call), lse_of_no_keys=0)
    return out, _rows_first(lse)


def _cpu_backward(call: Call) -> tuple[Tensor, ...]:
    return tuple(map(_rows_first, _flash_op.backward(_on_cpu(call))))


_KERNELS: dict[str, Callable[[Call], Any]] = {
    "_flash_attention_forward": _forward,
    "_flash_attention_forward_no_dropout_inplace": _forward_in_place,
    "_flash_attention_backward": _backward,
    "_scaled_dot_product_flash_attention": _dense_forward,
    "_scaled_dot_product_flash_attention_backward": _dense_backward,
    "_scaled_dot_product_flash_attention_for_cpu": _cpu_forward,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _cpu_backward,
}


def _refuse(name: str, *_: Any, **__: Any) -> None:
    raise Error(
        f"{name}: attnd cannot take this call, and PyTorch has no kernel on its device", "unsupported"
    )


def _pytorchs(op: Any, name: str, key: str) -> Callable[..., Any]:
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        return torch.library.get_kernel(op, key).call_boxed
    return functools.partial(_refuse, name)


class Activation:
    """The handle that PyTorch keeps for as long as attnd is active."""

    def __init__(self) -> None:
        library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        self.remove = library._destroy
        for name, attend in _KERNELS.items():
            if not hasattr(torch.ops.aten, name):
                continue
            op = getattr(torch.ops.aten, name).default
            for key in ("CPU",) if "for_cpu" in name else ("CPU", "CUDA"):
                kernel = _flash_op.kernel_for(op, attend, _pytorchs(op, name, key))
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                    library.impl(name, kernel, key, with_keyset=True)
