"""attnd.attention and its companions, on tensors and on arrays."""

import gc
import os

import attnd
import numpy as np
import pytest
import torch
from attnd import _client, _host
from support import assert_near, assert_same_function, definition, int32, randn

SHAPES = (2, 19, 4, 32), (2, 45, 2, 32), (2, 45, 2, 24)


def close(got, expected):
    torch.testing.assert_close(
        torch.as_tensor(got), torch.as_tensor(expected), atol=2e-5, rtol=1e-4, check_dtype=False
    )


def arrays(*shapes):
    return [x.numpy() for x in randn(*shapes, dtype=torch.float32)]


def defined(*inputs, **options):
    return definition(*(torch.from_numpy(x.astype(np.float64)) for x in inputs), **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_every_option_at_once(device, dtype):
    options = {"window_left": 30, "window_right": 0, "softcap": 5.0, "scale": 0.2, "q_start": 20}
    options |= {"mask": torch.rand(19, 45) < 0.8, "alibi": torch.rand(2, 4) / 8}
    random = {"dropout": 0.2, "seed": 2**64 - 3, "seed_offset": 9}
    keep = attnd.dropout_mask(torch.empty(2, 4, 19, 45, dtype=torch.bool), q_start=20, **random)
    assert_same_function(
        lambda q, k, v, bias, sinks: attnd.attention(q, k, v, bias=bias, sinks=sinks, **options, **random),
        lambda q, k, v, bias, sinks: definition(
            q, k, v, bias=bias, sinks=sinks, keep=keep, dropout=0.2, **options
        )[0],
        *randn(*SHAPES, (4, 1, 45), dtype=dtype),
        torch.randn(4),
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"causal": True, "align": "top-left"},
        {"window_left": 0},
        {"scale": 0.0},
        {"q_start": 0},
    ],
)
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_options_whose_value_may_be_zero(device, options, layout):
    inputs = randn(*SHAPES, dtype=torch.float32)
    options = options | {"window_right": 2}
    expected, expected_lse = definition(*(x.double() for x in inputs), **options)
    turn = (lambda x: x.transpose(1, 2)) if layout == "bhsd" else (lambda x: x)
    out, lse = attnd.attention(*map(turn, inputs), layout=layout, return_lse=True, **options)
    close(turn(out), expected)
    close(lse, expected_lse)


def test_packed_rows_outside_every_sequence_are_zero(device):
    offsets = int32(0, 5, 5, 17)

    def expected(x):
        parts = [definition(*[x[None, a:b]] * 3, causal=True)[0][0] for a, b in ((0, 5), (5, 17))]
        return torch.cat([*parts, x[17:] * 0])

    assert_same_function(
        lambda x: attnd.attention(x, x, x, cu_seqlens_q=offsets, cu_seqlens_k=offsets, causal=True),
        expected,
        *randn((20, 2, 16)),
    )


def test_out_may_be_float32(device):
    inputs = randn(*SHAPES)
    out = torch.empty(2, 19, 4, 24)
    assert attnd.attention(*inputs, out=out) is out
    assert_near(out.bfloat16(), definition(*(x.double() for x in inputs))[0], definition(*inputs)[0])
    assert not torch.equal(out, out.bfloat16().float())


def test_merge(device):
    q, k, v = randn(*SHAPES, dtype=torch.float32)
    first = attnd.attention(q, k[:, :30], v[:, :30], causal=True, q_start=26, return_lse=True)
    second = attnd.attention(q, k[:, 30:], v[:, 30:], causal=True, q_start=26, k_start=30, return_lse=True)
    for got, expected in zip(attnd.merge(*first, *second), definition(q, k, v, causal=True), strict=True):
        close(got, expected)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x,
        np.asfortranarray,
        lambda x: x[:, ::-1],
        lambda x: x[..., ::2],
        lambda x: np.broadcast_to(x[:1], x.shape),
        lambda x: np.frombuffer(b"?" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    ],
)
def test_arrays_of_any_strides(arrange):
    inputs = [arrange(x) for x in arrays(*SHAPES)]
    out = attnd.attention(*inputs, causal=True)
    assert isinstance(out, np.ndarray)
    close(out, defined(*inputs, causal=True)[0])


def test_a_strided_out_keeps_what_lies_between():
    inputs, room = arrays(*SHAPES), np.full((2, 19, 4, 48), 7, np.float32)
    attnd.attention(*inputs, out=room[..., ::2])
    close(room[..., ::2], defined(*inputs)[0])
    assert (room[..., 1::2] == 7).all()


def test_backward_on_arrays():
    leaves = [x.requires_grad_() for x in randn(*SHAPES, (19, 45), (4,), dtype=torch.float32)]
    expected = definition(*leaves[:3], bias=leaves[3], sinks=leaves[4])[0]
    dout = torch.randn_like(expected)
    q, k, v, bias, sinks = (x.detach().numpy() for x in leaves)
    out, lse = attnd.attention(q, k, v, bias=bias, sinks=sinks, return_lse=True)
    got = attnd.attention_backward(dout.numpy(), q, k, v, out, lse, bias=bias, sinks=sinks)
    assert list(got) == ["dq", "dk", "dv", "dbias", "dsinks"]
    for gradient, wanted in zip(got.values(), torch.autograd.grad(expected, leaves, dout), strict=True):
        close(gradient, wanted)
    with pytest.raises(ValueError, match="seed: is missing"):
        attnd.attention_backward(out, q, k, v, out, lse, dropout=0.5)


def test_dropout_on_arrays_is_new_unless_seeded():
    inputs = arrays(*SHAPES)
    assert not np.array_equal(*(attnd.attention(*inputs, dropout=0.5) for _ in range(2)))
    assert np.array_equal(*(attnd.attention(*inputs, dropout=0.5, seed=0) for _ in range(2)))


@pytest.mark.parametrize("dtype", [np.float32, torch.float32])
def test_shared_memory_is_not_copied(dtype, monkeypatch):
    qkv, out = attnd.empty((2, 19, 3, 4, 16), dtype), attnd.empty((2, 19, 4, 16), dtype)
    assert (qkv.dtype, isinstance(qkv, torch.Tensor)) == (dtype, dtype is torch.float32)
    torch.as_tensor(qkv).normal_()
    inputs = [qkv[:, :, index] for index in range(3)]
    monkeypatch.setattr(_host, "_copy", lambda *_: pytest.fail("copied"))
    attnd.attention(*inputs, out=out)
    close(out, definition(*map(torch.as_tensor, inputs))[0])


def test_shared_memory_lasts_as_long_as_a_view(daemon):
    def descriptors():
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    before = descriptors()
    view = attnd.empty((4, 1, 3, 1, 8), torch.float32)[2].fill_(3)
    attnd.connect(daemon.socket, device="cpu")
    assert descriptors() > before
    close(attnd.attention(view, view, view), view)
    del view
    attnd.connect(daemon.socket, device="cpu")
    assert descriptors() == before
    assert attnd.empty((0, 3), torch.bfloat16).shape == (0, 3)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"q": [1.0]}, TypeError, "q: is a list"),
        ({"v": None}, TypeError, "None"),
        ({"mask": True}, TypeError, "mask: is a bool"),
        ({"casual": True}, TypeError, "casual: there is no such option"),
        ({"scale": "1"}, TypeError, "scale: cannot be a str"),
        ({"q": np.zeros(SHAPES[0])}, ValueError, "q: is float64"),
        ({"q": np.zeros(SHAPES[0], ">f4")}, ValueError, "q: is >f4"),
        ({"q": np.zeros((1,) * 9, "f4")}, ValueError, "q: has 9 axes"),
        ({"q": np.zeros(32, "f4")}, ValueError, "q: "),
        ({"q": np.zeros(SHAPES[0], "f4, i1")["f0"]}, ValueError, "q: its strides"),
        ({"k": np.zeros((2, 45, 2, 16), "f4")}, ValueError, "k: head dim is 16 but q's is 32"),
        ({"out": np.broadcast_to(np.float32(0), (2, 19, 4, 24))}, ValueError, "out: .* read-only"),
        ({"layout": "sbhd"}, ValueError, "layout: is 'sbhd'"),
        ({"window_left": 2**64}, ValueError, "window_left: .* out of range"),
        ({"dropout": 1.0}, ValueError, "dropout: "),
        ({"deadline_us": 1}, attnd.Error, "deadline"),
    ],
)
def test_bad_input_is_named(change, kind, message):
    arguments = dict(zip("qkv", arrays(*SHAPES), strict=True))
    with pytest.raises(kind, match=message):
        attnd.attention(**arguments | change)
    close(attnd.attention(**arguments), defined(*arguments.values())[0])


def test_a_cache_agrees_with_attention_over_the_whole():
    q, k, v = arrays((1, 90, 4, 32), (1, 90, 2, 32), (1, 90, 2, 24))
    with attnd.KVCache(3, 2, 32, np.float32, head_dim_v=24) as cache:
        cache.append(1, k[:, :10], v[:, :10])
        steps = [slice(10, 80), *(slice(i, i + 1) for i in range(80, 90))]
        got = [cache.attend(1, q[:, step], k[:, step], v[:, step], causal=True) for step in steps]
        assert [cache.length(layer) for layer in range(3)] == [0, 90, 0]
    close(np.concatenate(got, axis=1), defined(q, k, v, causal=True)[0][:, 10:])
    with pytest.raises(ValueError, match="closed"):
        cache.length()


def test_caches_fork_truncate_publish_and_batch():
    q, k, v = arrays((2, 1, 4, 16), (1, 70, 2, 16), (1, 70, 2, 16))
    cache = attnd.KVCache(1, 2, 16, "float32")
    cache.append(0, k, v)
    cache.publish("prefix")
    short, opened = cache.fork(), attnd.KVCache.open("prefix")
    short.truncate(9)
    cache.close()
    assert (opened.layers, opened.kv_heads, opened.head_dim_v, opened.dtype) == (1, 2, 16, "float32")
    out, lse = attnd.cached_attention([short, opened], 0, q, return_lse=True)
    for row, length in enumerate((9, 70)):
        expected = defined(q[row, None], k[:, :length], v[:, :length])
        close(out[row], expected[0][0])
        close(lse[row], expected[1][0])
    with pytest.raises(attnd.Error) as refusal:
        attnd.KVCache.open("prefix")
    assert refusal.value.status == "not_found"
    with pytest.raises(ValueError, match="q: requires a gradient"):
        opened.attend(0, torch.zeros(1, 1, 4, 16, requires_grad=True))


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.parametrize("is_packed", [False, True])
def test_only_the_appended_rows_of_a_copied_cache_come_back(monkeypatch, layout, is_paged, is_packed):
    """Meanwhile someone else writes a row of their own."""
    options = {"k_lengths": np.array([3, 0], np.int32), "layout": layout}
    new = np.arange(1, 1 + 2 * 2 * 3 * 8, dtype=np.float32).reshape(2, 2, 3, 8)
    rows = new.reshape(4, 3, 8) if is_packed else new.swapaxes(1, 2) if layout == "bhsd" else new
    cache = np.zeros((2, 4, 4, 3, 8) if is_paged else (2, 2, 8, 3, 8), np.float32)
    wanted = cache.copy()
    if is_packed:
        options["cu_seqlens_q"] = np.array([0, 2, 4], np.int32)
    if is_paged:
        options["block_table"] = np.array([[2, 0], [3, 1]], np.int32)
        wanted[:, 2, 3], wanted[:, 0, 0], wanted[:, 3, :2] = new[0, 0], new[0, 1], new[1]
    else:
        wanted[:, 0, 3:5], wanted[:, 1, :2] = new
    wanted[:, 1, 3] = -1

    run = _client.Client.run
    monkeypatch.setattr(_client.Client, "run", lambda *arguments: run(*arguments) or cache[:, 1, 3].fill(-1))
    k, v = cache.swapaxes(2, 3) if layout == "bhsd" else cache
    attnd.attention(rows, k, v, k_new=rows, v_new=rows, **options)
    assert np.array_equal(cache, wanted)


def test_autograd_notices_a_result_written_over_what_it_saved(device):
    q, out = torch.randn(2, 1, 3, 2, 8).unbind()
    out = out.clone()
    loss = (torch.ones(1, requires_grad=True) * out).sum()
    attnd.attention(q, q, q, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_options_that_would_be_misread_are_refused(device):
    q = torch.randn(1, 3, 2, 8)
    with pytest.raises(TypeError, match="scale: requires a gradient"):
        attnd.attention(q, q, q, scale=torch.tensor(0.5, requires_grad=True))
    with pytest.raises(TypeError, match="causal: cannot be a str"):
        attnd.attention(q, q, q, causal="False")


def test_under_autocast_a_cache_sets_the_type(device):
    q, cache = torch.randn(1, 1, 2, 8), torch.randn(1, 5, 2, 8).bfloat16()
    with torch.autocast(device.type, dtype=torch.float16):
        out = attnd.attention(q, cache, cache, k_lengths=int32(4))
    assert torch.equal(out, attnd.attention(q.bfloat16(), cache, cache, k_lengths=int32(4)))


def test_latent_attention_with_values_that_are_a_view_of_the_keys(device):
    assert_same_function(
        lambda q, k: attnd.attention(q, k, k[..., :512], causal=True),
        lambda q, k: definition(q, k, k[..., :512], causal=True)[0],
        *randn((2, 3, 8, 576), (2, 70, 1, 576)),
    )
