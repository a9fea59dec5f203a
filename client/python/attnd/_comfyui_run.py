"""What `python -m attnd run` changes in ComfyUI's modules, each before the others import names from it."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any


def _hide_xformers(module: Any) -> None:
    """It would be attnd's stand-in, and ComfyUI must choose an attention that works where attnd does not."""
    module.XFORMERS_IS_AVAILABLE = False


def _take_models(module: Any) -> None:
    from ._comfyui_attention import model_attention

    # ComfyUI's wrapper lets a workflow's own override come first. Old releases have none.
    wrap, own = getattr(module, "wrap_attn", lambda function: function), module.optimized_attention

    def attention_attnd(*arguments: Any, **named: Any) -> Any:
        return model_attention(own, *arguments, **named)

    module.optimized_attention = module.optimized_attention_masked = wrap(attention_attnd)
    logging.getLogger("attnd").info("Using attnd for attention, and ComfyUI's own for what attnd cannot take")


def _take_vaes(module: Any) -> None:
    from ._comfyui_attention import VAE_FUNCTIONS, vae_attention

    for name in VAE_FUNCTIONS:
        setattr(module, name, functools.partial(vae_attention, getattr(module, name)))


CHANGES: dict[str, Callable[[Any], None]] = {
    "comfy.model_management": _hide_xformers,
    "comfy.ldm.modules.attention": _take_models,
    "comfy.ldm.modules.diffusionmodules.model": _take_vaes,
}


def change(name: str) -> None:
    CHANGES[name](sys.modules[name])
