"""This folder has the few names of ComfyUI's that attnd uses. tests/comfyui tries the real one."""

import importlib.util

XFORMERS_IS_AVAILABLE = importlib.util.find_spec("xformers") is not None
