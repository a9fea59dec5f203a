"""PyTorch's other ways to attention: its flash kernels, varlen_attn and flex_attention."""

import collections
import contextlib
import inspect
import math

import attnd
import pytest
import torch
import torch.nn.functional as F
from attnd import _autograd
from attnd.torch import calls_declined, routed
from support import assert_same_function, definition, int32, randn
from torch.nn import attention
from torch.testing import assert_close

varlen = pytest.importorskip("torch.nn.attention.varlen")
flex = pytest.importorskip("torch.nn.attention.flex_attention")
flex_attention, aten = flex.flex_attention, torch.ops.aten

pytestmark = pytest.mark.filterwarnings(
    "ignore:attnd leaves attention", "ignore:flex_attention called without"
)


@contextlib.contextmanager
def counted(forward=0, backward=0, declined=()):
    served, before = attnd.calls_served(), collections.Counter(calls_declined())
    yield
    now = attnd.calls_served()
    assert (now["forward"] - served["forward"], now["backward"] - served["backward"]) == (forward, backward)
    assert set(collections.Counter(calls_declined()) - before) == set(declined)


@contextlib.contextmanager
def activated():
    attention.activate_flash_attention_impl("attnd")
    try:
        with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
            yield
    finally:
        attention.restore_flash_attention_impl()


def heads_first(function):
    return lambda *tensors: function(*(x.transpose(1, 2) for x in tensors)).transpose(1, 2)


def test_attnd_is_listed_and_serves_only_while_active(device):
    assert "attnd" in attention.list_flash_attention_impls()
    assert attention.current_flash_attention_impl() is None
    inputs = randn((2, 9, 4, 16), (2, 9, 2, 16), (2, 9, 2, 16))
    causal = heads_first(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True))
    with counted(1, 1), activated():
        assert_same_function(causal, lambda *x: definition(*x, causal=True)[0], *inputs)
    with counted():
        causal(*inputs)


def test_the_kernel_for_the_cpu_keeps_its_conventions():
    q, dout, k, v = *torch.randn(2, 2, 2, 5, 8), *torch.randn(2, 2, 2, 7, 8)
    options = {"attn_mask": torch.randn(5, 7).index_fill(0, torch.tensor(2), -math.inf), "scale": 0.3}

    def passes(*inputs):
        results = aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, True, **options)
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return *results, *backward(dout, *inputs, *results, 0.0, True, **options)

    wanted, wide = passes(q, k, v), F.scaled_dot_product_attention(*[q.double()] * 3)
    with counted(1, 1, ["torch.float64"]), activated():
        assert_close(passes(q, k, v), wanted, check_stride=True)
        assert_close(F.scaled_dot_product_attention(*[q.double()] * 3), wide)


@pytest.mark.parametrize(("is_causal", "left", "right"), [(True, None, None), (False, 2, 1), (True, 0, 3)])
def test_the_flash_op_is_aligned_at_the_bottom_right(device, is_causal, left, right):
    """The first two queries see no key if it is causal."""
    inputs = randn((2, 9, 2, 16), (2, 7, 2, 16), (2, 7, 2, 16))
    options = {"causal": is_causal} | ({} if left is None else {"window_left": left, "window_right": right})

    def flash(*tensors):
        window = {"window_size_left": left, "window_size_right": right}
        return aten._flash_attention_forward(*tensors, None, None, 9, 7, 0.0, is_causal, False, **window)[:2]

    lse = definition(*(x.double() for x in inputs), **options)[1].float()
    wanted = flash(*inputs)[1] if device.type == "cuda" else lse.masked_fill(lse == -math.inf, math.inf)
    with counted(2, 1), activated():
        assert_close(flash(*inputs)[1], wanted, atol=5e-3, rtol=0)
        assert_same_function(lambda *x: flash(*x)[0], lambda *x: definition(*x, **options)[0], *inputs)


@pytest.mark.parametrize("hip", [None, "7.2"])
def test_dropout_passes_its_state_to_the_backward_pass(device, monkeypatch, hip):
    if hip and device.type == "cuda":
        pytest.skip("PyTorch for CUDA would look for HIP")
    monkeypatch.setattr(torch.version, "hip", hip)
    torch.manual_seed(1)
    state = _autograd.new_rng_state(torch.empty(0))
    keep = attnd.dropout_mask(torch.empty(2, 2, 9, 9, dtype=torch.bool), dropout=0.3, rng_state=state)

    def flash(*tensors):
        torch.manual_seed(1)
        out, _, _, _, _, _, seed, offset, _ = aten._scaled_dot_product_flash_attention(*tensors, 0.3)
        assert (seed.shape, offset.shape) == (() if hip else (2,), ())
        return out

    with activated():
        assert_same_function(
            heads_first(flash),
            lambda *x: definition(*x, keep=keep, dropout=0.3)[0],
            *randn(*[(2, 9, 2, 16)] * 3),
        )


def packed(q, k, v, **options):
    return varlen.varlen_attn(q, k, v, int32(0, 2, 7), int32(0, 4, 9), 5, 5, **options)


def by_sequence(q, k, v, **options):
    parts = zip(q[None].split((2, 5), 1), k[None].split((4, 5), 1), v[None].split((4, 5), 1), strict=True)
    outs, lses = zip(*(definition(*x, **options) for x in parts), strict=True)
    return torch.cat(outs, 1)[0], torch.cat(lses, 2)[0].float()


@pytest.mark.parametrize("way", [routed, activated])
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (2, 1)])
def test_varlen_attn(device, way, window):
    inputs = randn((7, 2, 16), (9, 2, 16), (9, 2, 16))
    ours, theirs = {"window_left": window[0], "window_right": window[1]}, {"window_size": window}
    with counted(2, 1), way():
        assert_same_function(
            lambda *x: packed(*x, scale=0.3, **theirs),
            lambda *x: by_sequence(*x, scale=0.3, **ours)[0],
            *inputs,
        )
        _, lse = packed(*inputs, return_aux=varlen.AuxRequest(lse=True), **theirs)
    assert_close(lse, by_sequence(*(x.double() for x in inputs), **ours)[1], atol=5e-3, rtol=0)


@pytest.mark.parametrize("pads_lse", [False, True])
def test_varlen_attn_has_its_backward_pass_after_routing_ends(device, monkeypatch, pads_lse):
    monkeypatch.setattr("attnd._route_varlen._pads_lse", lambda: pads_lse)
    inputs = randn((7, 2, 16), (9, 2, 16), (9, 2, 16))
    with counted(1, 1):
        assert_same_function(routed()(packed), lambda *x: by_sequence(*x)[0], *inputs)


@pytest.mark.parametrize("way", [routed, activated])
def test_varlen_attn_reads_a_cache(way):
    if "block_table" not in inspect.signature(varlen.varlen_attn).parameters:
        pytest.skip("needs a later PyTorch")
    q, k, v, out = torch.randn(7, 4, 8), *torch.randn(2, 12, 2, 8), torch.empty(7, 4, 8)
    rows = [0, 1, 2, 3, 6, 7, 8, 9, 10]
    wanted, _ = by_sequence(q, k[rows], v[rows], causal=True)
    options = {"seqused_k": int32(4, 5), "window_size": (-1, 0), "enable_gqa": True}
    pages, table = [x.view(4, 3, 2, 8).flip(0) for x in (k, v)], int32(3, 2, 1, 0).view(2, 2)
    with counted(2), way():
        assert_close(varlen.varlen_attn(q, k, v, int32(0, 2, 7), int32(0, 6, 12), 5, 6, **options), wanted)
        varlen.varlen_attn_out(out, q, *pages, int32(0, 2, 7), None, 5, 6, block_table=table, **options)
    assert_close(out, wanted)


def test_compiled_varlen_attn():
    compiled = torch.compile(varlen.varlen_attn, fullgraph=True, backend="aot_eager")
    offsets = int32(0, 2, 7), int32(0, 4, 9)
    with counted(1, 1), routed():
        assert_same_function(
            lambda *x: compiled(*x, *offsets, 5, 5),
            lambda *x: by_sequence(*x)[0],
            *randn((7, 2, 16), (9, 2, 16), (9, 2, 16)),
        )


def flex_case(dtype=torch.float32):
    def mask_mod(b, h, i, j):
        return (j <= i + 9 * h) & (i - j < 150)

    device = torch.get_default_device()
    inputs = randn((2, 200, 4, 16), (2, 260, 2, 16), (2, 260, 2, 16), dtype=dtype)
    mask = flex.create_block_mask(mask_mod, None, 4, 200, 260, device)
    return inputs, mask, flex.create_mask(mask_mod, None, 4, 200, 260, device)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_flex_attention(device, is_compiled):
    """Both names exist before routed() opens."""
    function = torch.compile(flex_attention) if is_compiled else flex_attention
    inputs, mask, dense = flex_case()
    options = {"block_mask": mask, "scale": 0.3, "enable_gqa": True}
    with counted(2, 1), routed():
        assert_same_function(
            heads_first(lambda *x: function(*x, **options)),
            lambda *x: definition(*x, mask=dense, scale=0.3)[0],
            *inputs,
        )
        _, extra = function(
            *(x.transpose(1, 2) for x in inputs), **options, return_aux=flex.AuxRequest(lse=True)
        )
    assert_close(extra.lse, definition(*inputs, mask=dense, scale=0.3)[1].float(), atol=1e-4, rtol=1e-4)


def test_compiled_flex_attention_follows_routing():
    inputs, mask, _ = flex_case()
    inputs = [x.transpose(1, 2) for x in inputs]

    def model(*tensors, **options):
        return flex_attention(*tensors, block_mask=mask, enable_gqa=True, **options) + 1

    def doubled(score, b, h, i, j):
        return score * 2

    compiled = torch.compile(model, backend="eager")
    whole = torch.compile(lambda q, k, v: model(q, k, v) * 1, backend="eager", fullgraph=True)
    wanted = compiled(*inputs)
    with routed():
        with counted(1):
            assert_close(compiled(*inputs), wanted)
        with counted(declined=["flex_attention where torch.compile allows no graph break"]):
            assert_close(whole(*inputs), wanted)
        with counted(1, declined=["flex_attention with a score_mod"]):
            assert_close(compiled(*inputs, score_mod=doubled), model(*inputs, scale=0.5))
        with counted(declined=["torch.float64"]):
            assert_close(model(*(x.double() for x in inputs)).float(), wanted)
    with counted():
        assert_close(compiled(*inputs), wanted)


def test_the_whole_mask_of_a_block_mask():
    _, mask, dense = flex_case()
    assert torch.equal(attnd._fork.load("_flex").whole_mask(mask, 2, 4), dense)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_graph_captures_flex_attention():
    with torch.device("cuda"):
        inputs, mask, _ = flex_case()
    inputs, graph = [x.transpose(1, 2) for x in inputs], torch.cuda.CUDAGraph()
    with counted(2), routed():
        wanted = flex_attention(*inputs, block_mask=mask, enable_gqa=True)
        with torch.cuda.graph(graph):
            out = flex_attention(*inputs, block_mask=mask, enable_gqa=True)
    graph.replay()
    assert_close(out, wanted, atol=1e-4, rtol=1e-4)


def test_an_op_that_the_device_refuses_stays_with_pytorch(monkeypatch):
    def refuse(*_):
        raise attnd.Error("the op would take longer than Windows allows", "unsupported")

    q = torch.randn(1, 2, 5, 8)
    wanted = F.scaled_dot_product_attention(q, q, q)
    monkeypatch.setattr(_autograd, "run", refuse)
    with counted(declined=["an op that the device refuses"]), routed():
        assert_close(F.scaled_dot_product_attention(q, q, q), wanted)
        out, _ = attnd._fork.load("_library_call").attend({"q": q, "k": q, "v": q}, {"layout": "bhsd"})
    assert_close(out, wanted)


def test_modules_that_are_imported_later_are_routed(python):
    source = """
        import sys, torch
        assert "attnd" in torch.nn.attention.list_flash_attention_impls()
        assert not {"torch._dynamo", "torch.nn.attention.varlen"} & set(sys.modules)
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention
        from torch.nn.attention.varlen import varlen_attn
        x, offsets = torch.randn(1, 4, 4, 8), torch.tensor([0, 4], dtype=torch.int32)
        flex_attention(x, x, x, block_mask=create_block_mask(lambda b, h, i, j: j <= i, 1, 1, 4, 4, "cpu"))
        varlen_attn(x[0], x[0], x[0], offsets, offsets, 4, 4)
    """
    assert python(source, before=["-m", "attnd", "run"]).stderr.endswith(
        "served 2 calls (2 forward, 0 backward)\n"
    )
