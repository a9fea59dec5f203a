"""Has ComfyUI choose its attention as on the AMD chip that $POSE_AS names. It still computes on the CPU."""

import contextlib
import os
import types
from unittest import mock

if chip := os.environ.get("POSE_AS"):
    import torch

    answers = {
        "cuda.current_device": 0,
        "cuda.device_count": 1,
        "cuda.get_device_name": chip,
        "cuda.get_device_properties": types.SimpleNamespace(gcnArchName=chip),
        "cuda.mem_get_info": (2**33, 2**33),
        "cuda.memory_stats": {"reserved_bytes.all.current": 0},
        "backends.cuda.is_flash_attention_available": True,
        "backends.cuda.SDPAParams": None,
        "backends.cuda.can_use_flash_attention": True,
        "empty": None,
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.version, hip="6.4", cuda=None))
        for name, answer in answers.items():
            stack.enter_context(mock.patch(f"torch.{name}", return_value=answer))
        from comfy import model_management

    model_management.cpu_state = model_management.CPUState.CPU
    model_management.vram_state = model_management.VRAMState.DISABLED
    model_management.is_amd = lambda: True
