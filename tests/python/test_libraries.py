"""What `import sageattention` and `import xformers` find under `python -m attnd run`."""

import importlib
import inspect
import math
import shutil
import sys
from pathlib import Path

import attnd
import attnd.torch
import pytest
import torch
from attnd import _library_call
from support import assert_same_function, definition, int32, randn
from torch.testing import assert_close

STAND_INS = Path(attnd.__file__).with_name("_stand_ins")


def stand_in(library, monkeypatch):
    monkeypatch.syspath_prepend(STAND_INS / f"for-{library}")
    monkeypatch.setattr(_library_call, "_noted", set())
    yield importlib.import_module(library)
    for name in [name for name in sys.modules if name.partition(".")[0] == library]:
        del sys.modules[name]


@pytest.fixture
def sage(monkeypatch):
    yield from stand_in("sageattention", monkeypatch)


@pytest.fixture
def ops(monkeypatch):
    for xformers in stand_in("xformers", monkeypatch):
        yield xformers.ops


@pytest.fixture(params=[torch.bfloat16, torch.float64])
def dtype(request):
    """attnd computes the one, and PyTorch the other."""
    before = attnd.calls_served()["forward"]
    yield request.param
    assert (attnd.calls_served()["forward"] > before) == (request.param != torch.float64)


@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("term", ["mask", "bias"])
def test_sageattn(sage, device, dtype, layout, term):
    inputs = randn((2, 7, 4, 16), (2, 9, 2, 16), (2, 9, 2, 16), dtype=dtype)
    mask = torch.arange(9) != 3 if term == "mask" else torch.randn(2, 1, 7, 9)
    options, axis = {"causal": True, "align": "top-left", "scale": 0.3, term: mask}, 1 + (layout == "HND")

    def attend(*tensors):
        q, k, v = (x.transpose(1, axis) for x in tensors)
        out, lse = sage.sageattn(q, k, v, layout, True, 0.3, True, attn_mask=mask, smooth_k=False)
        assert out.is_contiguous()
        assert_close(lse, definition(*(x.double() for x in tensors), **options)[1].float(), atol=5e-3, rtol=0)
        return out.transpose(1, axis)

    assert_same_function(attend, lambda *x: definition(*x, **options)[0], *inputs)


def test_sageattn_varlen(sage, device, dtype):
    def attend(q, k, v):
        return sage.sageattn_varlen(q, k, v, torch.tensor([0, 2, 7]), int32(0, 4, 9), 5, 5, True)

    def expected(q, k, v):
        parts = zip(q[None].split((2, 5), 1), k[None].split((4, 5), 1), v[None].split((4, 5), 1), strict=True)
        return torch.cat([definition(*x, causal=True, align="top-left")[0][0] for x in parts])

    assert_same_function(attend, expected, *randn((7, 2, 16), (9, 2, 16), (9, 2, 16), dtype=dtype))


def test_sage_ignores_no_argument_in_silence(sage):
    q, k, v = torch.randn(3, 1, 5, 2, 8)
    wanted = definition(q, k, v, causal=True, scale=0.3)[0]
    assert "attn_mask" in inspect.signature(sage.sageattn).parameters
    assert_close(sage.sageattn(q, k, v, "NHD", is_causal=True, scale=0.3, dropout_p=0.0), wanted)
    assert not torch.allclose(sage.sageattn(q, k, v, "NHD", True, 0.3, dropout_p=0.5), wanted)
    with pytest.warns(UserWarning, match="has no effect") as said:
        assert_close(sage.sageattn_qk_int8_pv_fp16_triton(q, k, v, "NHD", "cuda", True, None, 0.3), wanted)
        for name in ("fp16_cuda", "fp8_cuda", "fp8_cuda_sm90"):
            function = getattr(sage, f"sageattn_qk_int8_pv_{name}")
            assert_close(function(q, k, v, "NHD", True, "per_warp", 0.3), wanted)
    assert [str(each.message).split(":")[0] for each in said] == ["quantization_backend", "qk_quant_gran"]
    with pytest.raises(TypeError, match="window_size: attnd's sageattention has no such argument"):
        sage.sageattn(q, k, v, window_size=(2, 0))
    with pytest.raises(attnd.InvalidError, match="tensor_layout: is 'NDH'"):
        sage.sageattn(q, k, v, "NDH")


def band(queries, keys, first, left=math.inf, right=math.inf):
    lead = torch.arange(keys) - torch.arange(queries)[:, None] - first
    return (lead >= -left) & (lead <= right)


def test_each_bias_class(ops, device, dtype):
    masks, bias = ops.fmha.attn_bias, torch.randn(1, 2, 7, 11).to(dtype)
    blocks = masks.BlockDiagonalMask.from_seqlens([3, 4], [5, 6], device=device)

    class Own(masks.LowerTriangularMask):
        def materialize(self, shape, dtype, device):
            return super().materialize(shape, dtype, device).flip(-1)

    def in_blocks(*window):
        return torch.block_diag(band(3, 5, *window), band(4, 6, *window))

    inputs = randn((1, 7, 2, 16), (1, 11, 2, 16), (1, 11, 2, 8), dtype=dtype)
    for given, seen in (
        (ops.LowerTriangularMask(), band(7, 11, 0, right=0)),
        (ops.LowerTriangularMask().add_bias(bias), band(7, 11, 0, right=0).log().to(dtype) + bias),
        (masks.LowerTriangularFromBottomRightMask(), band(7, 11, 4, right=0)),
        (masks.LowerTriangularFromBottomRightMask().make_local_attention(3), band(7, 11, 4, 2, 0)),
        (masks.LocalAttentionFromBottomRightMask(1, 2), band(7, 11, 4, 1, 2)),
        (blocks, in_blocks(0)),
        (blocks.make_causal(), in_blocks(0, math.inf, 0)),
        (blocks.make_causal_from_bottomright(), in_blocks(2, math.inf, 0)),
        (blocks.make_local_attention(2), in_blocks(0, 1, 0)),
        (blocks.make_local_attention_from_bottomright(2), in_blocks(2, 1, 0)),
        (Own(), band(7, 11, 0, right=0).flip(-1)),
    ):
        dense = (seen.log() if seen.dtype == torch.bool else seen).to(dtype).expand(1, 2, 7, 11)
        assert_close(given.to(device).materialize(dense.shape, dtype, device), dense)
        assert_same_function(
            lambda *x, given=given: ops.memory_efficient_attention(*x, given, scale=0.3),
            lambda *x, dense=dense: definition(*x, bias=dense, scale=0.3)[0],
            *inputs,
        )
    with pytest.raises(attnd.InvalidError, match=r"needs a batch and length of \(1, 7\), but q has \(1, 6\)"):
        ops.memory_efficient_attention(inputs[0][:, 1:], *inputs[1:], blocks)


def test_three_and_five_axes(ops, device):
    q, k, v, bias = randn((2, 5, 2, 3, 8), (2, 6, 2, 1, 8), (2, 6, 2, 1, 8), (2, 2, 3, 5, 6))

    def grouped(q, k, v, bias):
        return ops.memory_efficient_attention(q, *(x.expand(2, 6, 2, 3, 8) for x in (k, v)), bias)

    def expected(q, k, v, bias):
        return definition(*(x.flatten(2, 3) for x in (q, k, v)), bias=bias.flatten(1, 2))[0].view_as(q)

    assert_same_function(grouped, expected, q, k, v, bias)
    q, k, v, bias = (x.float() for x in (q, k, v, bias))
    wanted = expected(q, k, v, bias)
    assert_close(grouped(q, k, v, bias), wanted)
    assert_close(
        ops.memory_efficient_attention(*(x[:, :, 0, 0] for x in (q, k, v)), bias[:, 0, 0]), wanted[:, :, 0, 0]
    )


def test_the_other_arguments_of_xformers(ops):
    q, k, v = (x.requires_grad_() for x in randn(*[(2, 5, 2, 8)] * 3))
    with pytest.warns(UserWarning, match="op: has no effect"):
        out = ops.memory_efficient_attention_forward(
            q, k, v, op=ops.fmha.flash.FwOp, output_dtype=torch.float32
        )
    assert out.dtype == torch.float32 and not out.requires_grad and not torch.equal(out, out.bfloat16())
    assert_close(out, definition(q.float(), k.float(), v.float())[0], atol=2e-2, rtol=0)
    assert (ops.memory_efficient_attention(q, k, v, p=0.5) - out).abs().max() > 0.1
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.memory_efficient_attention(out, out, out).dtype == torch.float32
        assert ops.memory_efficient_attention(out, out, v).dtype == torch.bfloat16


def test_what_comes_with_xformers(ops):
    tensors = [torch.randn(2, 3, 1, 8), torch.randn(1, 4, 1, 8)]
    mask, packed = ops.fmha.BlockDiagonalMask.from_tensor_list(tensors)
    out = ops.memory_efficient_attention(packed, packed, packed, mask)
    assert_close(mask.split(out), [definition(x, x, x)[0] for x in tensors])

    x, rows = torch.randn(3, 2, 4), torch.tensor([2, 0])
    assert_close(ops.index_select_cat([x[:, 0], x[:, 1]], [rows, rows]), x[rows].transpose(0, 1).flatten())
    assert_close(ops.scaled_index_add(x.clone(), rows, x[rows], x[1, 0], 2.0)[2], x[2] * (1 + 2 * x[1, 0]))
    layer = ops.SwiGLU(4, 6, 5)
    gate, values = layer.w12(x).chunk(2, -1)
    assert_close(layer(x), layer.w3(gate * gate.sigmoid() * values))


def test_the_stand_ins_compile_whole(sage, ops):
    def function(x):
        return ops.memory_efficient_attention(x, x, sage.sageattn(x, x, x), ops.LowerTriangularMask())

    x = torch.randn(1, 4, 4, 8)
    assert_close(torch.compile(function, fullgraph=True, backend="eager")(x), function(x))


def test_the_backends_of_diffusers(python):
    if not importlib.util.find_spec("diffusers"):
        pytest.skip("needs diffusers")
    source = """
        import attnd, torch
        from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
        from diffusers.models.attention_processor import Attention, XFormersAttnProcessor

        def check(function, wanted):
            before = attnd.calls_served()["forward"]
            torch.testing.assert_close(function(), wanted.float())
            assert attnd.calls_served()["forward"] == before + 1

        q, k, v = torch.randn(3, 2, 9, 4, 8)
        mask = torch.arange(9) < torch.tensor([[6], [9]])
        names = [x for x in AttentionBackendName if x == "sage" or x.startswith("_sage_qk")]
        assert len(names) == 5
        names += ["sage_varlen", "xformers"]
        cases = [(name, k, v, {"is_causal": True, "scale": 0.2}) for name in names]
        cases += [(name, k, v, {"attn_mask": mask}) for name in ("sage_varlen", "xformers")]
        cases += [("xformers", k[:, :, :2], v[:, :, :2], {"enable_gqa": True})]
        for name, k, v, options in cases:
            wanted = dispatch_attention_fn(q.double(), k.double(), v.double(), **options, backend="native")
            check(lambda: dispatch_attention_fn(q, k, v, **options, backend=name), wanted)

        layer, x, bias = Attention(8, heads=2, dim_head=4), q[:, :, 0], torch.randn(2, 1, 9)
        wanted = layer.double()(x.double(), attention_mask=bias.double())
        layer.float().set_processor(XFormersAttnProcessor())
        check(lambda: layer(x, attention_mask=bias), wanted)
    """
    python(source, before=["-m", "attnd", "run"])


def test_libraries_that_are_installed_keep_the_rest(python, tmp_path):
    files = {
        "sageattention/__init__.py": "from .core import sageattn",
        "sageattention/core.py": "sageattn = None",
        "sageattention/quant.py": "",
        "xformers/__init__.py": "",
        "xformers/checkpoint.py": "",
        "xformers/ops/__init__.py": "from .fmha import *",
        "xformers/ops/fmha/__init__.py": "import importlib.util\n"
        "if importlib.util.find_spec('flash_attn'): import flash_attn.flash_attn_interface.flash_attn_gpu\n"
        "def memory_efficient_attention(*_, **__): return 'its own'",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    shutil.copy(STAND_INS / "for-xformers/xformers/ops/fmha/attn_bias.py", tmp_path / "xformers/ops/fmha")
    source = """
        import flash_attn, sageattention.quant, sys, torch, xformers.checkpoint
        from xformers.ops import memory_efficient_attention
        from xformers.ops.fmha.attn_bias import LowerTriangularMask
        assert sys.modules["flash_attn"] is flash_attn
        x = torch.randn(3, 1, 5, 2, 8)
        wanted = flash_attn.flash_attn_func(*x, causal=True)
        torch.testing.assert_close(sageattention.core.sageattn(*x, "NHD", True), wanted)
        torch.testing.assert_close(memory_efficient_attention(*x, LowerTriangularMask()), wanted)
        assert memory_efficient_attention(*x.double()) == "its own"
        assert memory_efficient_attention(*x, object()) == "its own"
    """
    said = python(source, before=["-m", "attnd", "run"]).stderr
    assert "leaves attention to xformers for torch.float64" in said and "served 3 calls" in said


def test_each_library_can_be_left_alone(python):
    source = """
        from importlib.util import find_spec
        print([x for x in ("flash_attn", "sageattention", "xformers") if "_stand_ins" in str(find_spec(x))])
    """
    assert python(source, before=["-m", "attnd", "run", "--no-xformers"]).stdout == (
        "['flash_attn', 'sageattention']\n"
    )
    assert python(source, before=["-m", "attnd", "run", "--no-sageattention"]).stdout == (
        "['flash_attn', 'xformers']\n"
    )
