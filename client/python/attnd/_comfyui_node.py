"""The attnd node for ComfyUI. `python -m attnd comfyui FOLDER` installs it, and with --remove removes it.

The work is done by the package attnd, so an upgrade of that needs no new copy of this file."""

from __future__ import annotations

import importlib
import importlib.util
import logging
import os
import sys
from typing import Any

# The package that installed this file, for a ComfyUI whose own Python has no attnd.
INSTALLED_BY = ""


def _import_adapter() -> Any:
    # A mere folder of that name, such as a checkout, has no origin.
    if not getattr(importlib.util.find_spec("attnd"), "origin", None) and os.path.isfile(INSTALLED_BY):
        # Its folder stays off sys.path, since the other packages there are another Python's.
        spec: Any = importlib.util.spec_from_file_location("attnd", INSTALLED_BY)
        package = sys.modules["attnd"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
    return importlib.import_module("attnd.comfyui")


try:
    _adapter = _import_adapter()
except Exception as error:
    _adapter = None
    logging.getLogger("attnd").warning(
        "The attnd node will pass its inputs on unchanged, since attnd cannot be loaded: %s. "
        'Install or upgrade attnd with "%s" -m pip, or delete %s',
        error,
        sys.executable,
        __file__,
    )


class Attnd:
    DESCRIPTION = "Computes the attention of a diffusion model, a VAE or both with attnd."
    CATEGORY = "model/patch"
    RETURN_TYPES = ("MODEL", "VAE")
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {}, "optional": {"model": ("MODEL",), "vae": ("VAE",)}}

    def patch(self, model: Any = None, vae: Any = None) -> tuple[Any, Any]:
        if _adapter is None:
            return model, vae
        return (
            None if model is None else _adapter.patch_model(model),
            None if vae is None else _adapter.patch_vae(vae),
        )


NODE_CLASS_MAPPINGS = {"Attnd": Attnd}
NODE_DISPLAY_NAME_MAPPINGS = {"Attnd": "attnd"}
