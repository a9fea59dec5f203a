"""The ComfyUI node and `python -m attnd run main.py`, on a stand-in for ComfyUI."""

import collections
import functools
import importlib
import math
import os
import sys
import types
from pathlib import Path

import attnd
import pytest
import torch
from attnd import _counts, _sdpa, _session
from support import assert_near, assert_same_function, randn

STAND_IN = str(Path(__file__).with_name("comfyui_stand_in"))


@pytest.fixture(autouse=True)
def comfy(monkeypatch):
    monkeypatch.syspath_prepend(STAND_IN)
    monkeypatch.setattr(_counts, "_declined", collections.Counter())
    for name in ("model_patcher", "ldm.modules.attention", "ldm.modules.diffusionmodules.model"):
        importlib.import_module(f"comfy.{name}")
    return sys.modules["comfy"]


@pytest.fixture
def node():
    from attnd._comfyui_node import NODE_CLASS_MAPPINGS

    node = NODE_CLASS_MAPPINGS["Attnd"]()
    return getattr(node, node.FUNCTION)


@pytest.fixture
def own(comfy):
    return comfy.ldm.modules.attention.optimized_attention


@pytest.fixture
def ours(comfy, node, own):
    """ComfyUI's attention as a model calls it after the node."""
    model = comfy.model_patcher.ModelPatcher(None)
    patched, vae = node(model=model)
    assert vae is None and model.model_options == {"transformer_options": {}}
    return functools.partial(own, **patched.model_options)


@pytest.fixture
def vae(comfy):
    block = comfy.ldm.modules.diffusionmodules.model.AttnBlock()
    return types.SimpleNamespace(
        patcher=comfy.model_patcher.ModelPatcher(torch.nn.ModuleDict({"mid": block}))
    )


def run_vae(vae, *tensors):
    return vae.patcher.load().mid(*tensors)


def served():
    counts = attnd.calls_served()
    return counts["forward"], counts["backward"]


def assert_served(function, expected, *inputs):
    forward, backward = served()
    assert_same_function(function, expected, *inputs)
    assert served() == (forward + 1, backward + 1)


@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"scale": 0.3, "enable_gqa": True, "low_precision_attention": False}]
)
def test_layouts_and_options(device, ours, own, skip_reshape, skip_output_reshape, options):
    kv_heads = 2 if options else 4
    tensors = randn((2, 4, 19, 40), (2, kv_heads, 23, 40), (2, kv_heads, 23, 40))
    if not skip_reshape:
        tensors = [x.transpose(1, 2).flatten(2) for x in tensors]
    named = {"heads": 4, "skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape, **options}
    assert_served(functools.partial(ours, **named), functools.partial(own, **named), *tensors)


# The batch is as large as the number of heads, so that a mask on the wrong axis is not refused.
@pytest.mark.parametrize("shape", [(9, 13), (1, 13), (3, 9, 13), (3, 1, 13), (1, 3, 9, 13), (3, 1, 1, 13)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.int64])
def test_masks(device, ours, own, shape, dtype):
    mask = (torch.randn(shape) * 2).to(dtype) if dtype != torch.bool else torch.rand(shape) < 0.6
    if dtype.is_floating_point:
        mask[..., 1], mask[..., 2] = -math.inf, torch.finfo(dtype).min
    mask[..., 0] = 1
    tensors = randn((3, 9, 96), (3, 13, 96), (3, 13, 96), dtype=torch.float16)
    assert_served(lambda *x: ours(*x, 3, mask), lambda *x: own(*x, 3, mask), *tensors)


def test_scores_beyond_float16_as_attn_precision_asks(device, ours, own):
    q, k, v = randn(*[(1, 16, 128)] * 3, dtype=torch.float16)
    q, k = q * 300, k * 300
    assert own(q, k, v, 2).isnan().any()
    exact, rough = own(q.double(), k.double(), v.double(), 2), own(q.float(), k.float(), v.float(), 2).half()
    assert_near(ours(q, k, v, 2, attn_precision=torch.float32), exact, rough)


def test_training_with_autocast_and_checkpoints(device, ours, own):
    def trained(attention, *tensors):
        with torch.autocast(device.type, torch.bfloat16):
            return torch.utils.checkpoint.checkpoint(attention, *tensors, 2, use_reentrant=False)

    forward, backward = served()
    tensors = randn(*[(2, 17, 64)] * 3, dtype=torch.float32)
    leaves = [x.requires_grad_() for x in tensors]
    dout = torch.randn(2, 17, 64, dtype=torch.bfloat16)
    got, rough = (torch.autograd.grad(trained(f, *leaves), leaves, dout) for f in (ours, own))
    exact = torch.autograd.grad(own(*(x.double() for x in leaves), 2), leaves, dout.double())
    for results in zip(got, exact, rough, strict=True):
        assert_near(*results, is_gradient=True)
    assert served() == (forward + 2, backward + 1)


def test_a_compiled_model_has_no_graph_break(device, ours):
    tensors = randn(*[(2, 17, 64)] * 3)
    compiled = torch.compile(lambda *x: ours(*x, 2), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*tensors), ours(*tensors, 2))


@pytest.mark.parametrize("shape", [(2, 512, 5, 7), (1, 384, 2, 3, 5), (2, 64, 33)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_vae(device, node, vae, shape, dtype):
    _, patched = node(vae=vae)
    tensors = randn(shape, shape, shape, dtype=dtype)
    assert_served(functools.partial(run_vae, patched), functools.partial(run_vae, vae), *tensors)
    assert run_vae(patched, *tensors).is_contiguous()


def test_a_vae_may_meet_the_node_again(node, vae, caplog):
    tensors = randn(*[(1, 32, 4, 4)] * 3)
    _, first = node(vae=vae)
    expected = run_vae(first, *tensors)
    for again in (node(vae=vae)[1], node(vae=first)[1]):
        forward, _ = served()
        assert torch.equal(run_vae(again, *tensors), expected) and served()[0] == forward + 1
    assert not caplog.messages


def assert_left_to_comfyui(caplog, reason, function, expected, *arguments):
    before = served()
    for _ in range(2):
        assert torch.equal(function(*arguments), expected(*arguments))
    [message] = caplog.messages
    assert message.startswith("attnd leaves attention to ComfyUI for") and reason in message
    assert served() == before


def test_what_attnd_cannot_take_is_left_to_comfyui(device, ours, own, node, vae, caplog):
    assert_left_to_comfyui(caplog, "float64", ours, own, *randn(*[(1, 5, 16)] * 3, dtype=torch.float64), 2)
    caplog.clear()
    functions = (functools.partial(run_vae, x) for x in (node(vae=vae)[1], vae))
    assert_left_to_comfyui(caplog, "a head dim above", *functions, *randn(*[(1, 1024, 3, 3)] * 3))


def test_a_device_that_fails_its_self_test_is_left_to_comfyui(ours, own, caplog, monkeypatch):
    monkeypatch.setattr(_session.current(), "_self_test_failure", "hip:0 fails its self-test")
    assert_left_to_comfyui(caplog, "fails its self-test", ours, own, *randn(*[(1, 5, 16)] * 3), 2)


def test_an_op_that_is_refused_is_left_to_comfyui(ours, own, caplog, monkeypatch):
    def refuse(*_):
        raise attnd.Error("k: one tile of this op would hold the GPU", "unsupported")

    monkeypatch.setattr(_sdpa, "attend", refuse)
    assert_left_to_comfyui(caplog, "would hold the GPU", ours, own, *randn(*[(1, 5, 16)] * 3), 2)


def test_the_node_says_what_it_does_not_reach(comfy, node, ours, own, caplog):
    plain = types.SimpleNamespace(patcher=comfy.model_patcher.ModelPatcher(torch.nn.Identity()))
    model, vae = node(comfy.model_patcher.ModelPatcher(None), plain)
    [sample], tensors = model.wrappers, randn(*[(1, 5, 16)] * 3)
    assert torch.equal(sample(ours, *tensors, heads=2), ours(*tensors, 2))
    assert vae is plain and len(caplog.messages) == 1 and "a VAE with no block" in caplog.messages[0]
    sample(own, *tensors, heads=2)
    assert "a model that bypasses the node" in caplog.messages[1]


MAIN = """
    import sys
    assert "torch" not in sys.modules and "attnd._comfyui_attention" not in sys.modules
    import comfy.model_management
    import torch
    from comfy.ldm.modules.attention import *
    from comfy.ldm.modules.diffusionmodules.model import AttnBlock

    assert not comfy.model_management.XFORMERS_IS_AVAILABLE
    q, k, v = x = torch.randn(3, 1, 9, 32)
    mask = torch.randn(9, 9)
    torch.testing.assert_close(optimized_attention(*x, 2), attention_sub_quad(*x, 2))
    torch.testing.assert_close(optimized_attention_masked(*x, 2, mask), attention_sub_quad(*x, 2, mask))
    torch.testing.assert_close(AttnBlock()(*x), attention_sub_quad(*x.mT, 1).mT)
    assert torch.equal(optimized_attention(*x.double(), 2), attention_sub_quad(*x.double(), 2))
    workflows_own = {"optimized_attention_override": lambda *_, **__: q}
    assert optimized_attention(*x, 2, transformer_options=workflows_own) is q
"""


def test_run_needs_no_flag(python, daemon):
    path = os.pathsep.join(filter(None, (STAND_IN, os.environ.get("PYTHONPATH"))))
    env = os.environ | {"ATTND_SOCKET": daemon.socket, "ATTND_DEVICE": "cpu", "PYTHONPATH": path}
    *_, warning, counts = python(MAIN, before=("-m", "attnd", "run"), env=env).stderr.splitlines()
    assert warning == "attnd leaves attention to ComfyUI for torch.float64"
    assert counts == "attnd: served 3 calls (3 forward, 0 backward); left 1 to PyTorch for torch.float64"
