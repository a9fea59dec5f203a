"""A mask for transformers that is kept as attnd's options, and built only if a model looks at its values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ._op import Scalars

_PARTS = ("anchor", "padding", "cu_seqlens", "built")


class LazyMask(Tensor):
    """The bool tensor [B, 1, Sq, Sk] that these describe together:

    anchor       an empty tensor on the mask's device; torch.compile needs at least one within a subclass
    options      those of attnd.attention for causality, windows and positions, and the longest document
    padding      None, or bool [B, 1, 1, Sk]
    cu_seqlens   None, or where each document starts among the B * Sq tokens
    """

    anchor: Tensor
    options: Scalars
    padding: Tensor | None
    cu_seqlens: Tensor | None
    built: Tensor | None

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(
        cls: Any,
        shape: Any,
        options: Scalars,
        anchor: Tensor,
        padding: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        built: Tensor | None = None,
    ) -> Any:
        mask: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bool, device=anchor.device)
        mask.options, mask.anchor = options, anchor
        mask.padding, mask.cu_seqlens, mask.built = padding, cu_seqlens, built
        return mask

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def is_window(self) -> bool:
        """Whether it is aligned to the bottom right, and hides keys only by their distance."""
        is_placed = "align" in self.options or "q_start" in self.options
        return self.padding is None and self.cu_seqlens is None and not is_placed

    def build(self) -> Tensor:
        if self.built is None:
            self.built = self._build()
        return self.built

    def _build(self) -> Tensor:
        batch, _, queries, keys = self.shape
        options = self.options
        first = options.get("q_start", 0 if "align" in options else keys - queries)
        seen = torch.ones(self.shape, dtype=torch.bool, device=self.device)
        if "causal" in options or "window_right" in options:
            seen = seen.tril(first + options.get("window_right", 0))
        if "window_left" in options:
            seen = seen.triu(first - options["window_left"])
        if self.padding is not None:
            seen = seen & self.padding
        if self.cu_seqlens is not None:
            tokens = torch.arange(batch * keys, device=self.device).view(batch, 1, 1, keys)
            documents = torch.bucketize(tokens, self.cu_seqlens, right=True)
            seen = seen & (documents == documents.mT)
        return seen

    def numpy(self, *, force: bool = False) -> Any:
        return self.build().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self.build().tolist()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"LazyMask({tuple(self.shape)}, {self.options})"

    @classmethod
    def __torch_dispatch__(cls, function: Any, _types: Any, arguments: Any = (), named: Any = None) -> Any:
        if function in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            (mask,) = arguments
            if mask.built is None:
                return cls(mask.shape, mask.options, mask.anchor, mask.padding, mask.cu_seqlens)
        arguments, named = tree_map_only(cls, cls.build, (arguments, named or {}))
        return function(*arguments, **named)

    # These two let it be an argument of a compiled function.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        parts = [name for name in _PARTS if getattr(self, name) is not None]
        return parts, tuple(self.options.items())

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], options: Any, shape: Any, _strides: Any) -> LazyMask:
        return LazyMask(shape, dict(options), **parts)


def is_as_described(mask: LazyMask) -> bool:
    """False if the model may have written to it. torch.compile could not trace this as a method."""
    return mask.built is None or not (torch.compiler.is_compiling() or mask.is_inference() or mask._version)
