"""A layer's keys or values for transformers, which stay in their pages unless a model looks at them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ._lazy_mask import LazyMask, is_as_described
from ._op import Scalars, Tensors
from ._page_access import PageAccess, Span
from ._pages import to_device


class PagedTensor(Tensor):
    """What `access.gather(layer, index, first, dtype)` would give."""

    place: tuple[PageAccess, int, int, int]
    built: Tensor | None = None

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def of(cls, access: PageAccess, layer: int, index: int, first: int, dtype: torch.dtype) -> Any:
        span, layout = access.span, access.layout
        shape = (len(span.padding), layout.heads, span.end - first, layout.head_dims[index])
        tensor: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=span.device)
        tensor.place = access, layer, index, first
        return tensor

    def build(self) -> Tensor:
        if self.built is None:
            access, layer, index, first = self.place
            self.built = access.gather(layer, index, first, self.dtype)
        return self.built

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"PagedTensor({tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, function: Any, _types: Any, arguments: Any = (), named: Any = None) -> Any:
        arguments, named = tree_map_only(cls, cls.build, (arguments, named or {}))
        return function(*arguments, **named)


def dense(x: Tensor) -> Tensor:
    return x.build() if isinstance(x, PagedTensor) else x


def _hides_only_padding(mask: LazyMask, span: Span, first: int) -> bool:
    """The first layer waits for the answer, just after the mask's maker has waited for the device."""
    if mask.padding is None:
        return True
    if vars(mask).get("checked_span") is not span:
        columns = torch.arange(first, span.end, device=span.device)
        if not mask.padding.flatten(1).equal(columns >= to_device(span.padding, span.device)[:, None]):
            return False
        vars(mask)["checked_span"] = span
    return True


def _window(mask: Tensor | None, is_causal: bool, queries: int, span: Span, first: int) -> Scalars | None:
    """Options that show the same keys of whole rows as the mask does of the columns from `first` on."""
    keys = span.end - first
    options: Scalars
    if mask is None:
        if is_causal and queries not in (1, keys):
            return None
        options = {"causal": True} if is_causal and queries > 1 else {}
    elif (
        type(mask) is LazyMask
        and mask.shape == (len(span.padding), 1, queries, keys)
        and is_as_described(mask)
        and mask.cu_seqlens is None
        and mask.options.keys() <= {"causal", "window_left"}
        and _hides_only_padding(mask, span, first)
    ):
        options = mask.options
    else:
        return None
    if first and options.get("window_left", keys) > keys - queries:
        return options | {"window_left": keys - 1} if queries == 1 else None
    return options


def attend(
    q: Tensor, k: Any, v: Any, mask: Tensor | None, is_causal: bool, tensors: Tensors, scalars: Scalars
) -> Tensor | None:
    """[B, S, H, D], or None if the keys and values must be gathered."""
    if not (type(k) is type(v) is PagedTensor and k.built is v.built is None and tensors.keys() <= {"sinks"}):
        return None
    access, layer, index, first = k.place
    if index != 0 or v.place != (access, layer, 1, first):
        return None
    options = _window(mask, is_causal, q.shape[2], access.span, first)
    return None if options is None else access.attend(layer, q, tensors.get("sinks"), scalars | options)
