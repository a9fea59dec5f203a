"""Gives one of ComfyUI's models or VAEs attnd as its attention, through ComfyUI's own patches.

A node that an earlier release installed calls these two functions."""

from __future__ import annotations

import copy
import functools
import importlib
from collections.abc import Callable
from typing import Any

from ._comfyui_attention import VAE_FUNCTIONS, model_attention, note, vae_attention
from ._counts import calls_declined, calls_served

__all__ = ["patch_model", "patch_vae"]


def _calls() -> int:
    return calls_served()["forward"] + sum(calls_declined().values())


def _sample(executor: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Some models do not hand their attention the options that hold the override."""
    before = _calls()
    result = executor(*arguments, **named)
    if _calls() == before:
        note("a model that bypasses the node; `python -m attnd run main.py` reaches more of them")
    return result


def patch_model(model: Any) -> Any:
    """A clone of a ComfyUI MODEL whose attention is attnd's."""
    patched = model.clone()
    # set_model_optimized_attention() would hide ComfyUI's own function, which takes what attnd leaves.
    patched.model_options["transformer_options"]["optimized_attention_override"] = model_attention
    patched.add_wrapper_with_key("outer_sample", "attnd", _sample)
    return patched


def _vae_functions(patcher: Any) -> dict[str, Any]:
    """The attention of each block that has ComfyUI's or attnd's, by the attribute's path."""
    module = importlib.import_module("comfy.ldm.modules.diffusionmodules.model")
    known = [vae_attention, *(getattr(module, name) for name in VAE_FUNCTIONS)]
    # The patcher is asked, since the block itself may hold the patch of another clone.
    found = {
        f"{path}.{name}": patcher.get_model_object(f"{path}.{name}")
        for path, block in patcher.model.named_modules()
        for name, value in vars(block).items()
        if path and callable(value)
    }
    return {key: function for key, function in found.items() if getattr(function, "func", function) in known}


def patch_vae(vae: Any) -> Any:
    """A copy of a ComfyUI VAE whose attention is attnd's. They share their weights."""
    functions = _vae_functions(vae.patcher) if hasattr(vae, "patcher") else {}
    if not functions:
        note("a VAE with no block that the node can patch")
        return vae
    patched = copy.copy(vae)
    patched.patcher = vae.patcher.clone()
    for key, function in functions.items():
        if not isinstance(function, functools.partial):
            patched.patcher.add_object_patch(key, functools.partial(vae_attention, function))
    return patched
