"""attnd.torch against PyTorch's own scaled_dot_product_attention."""

import attnd
import pytest
import torch
from attnd import _autograd
from attnd.torch import routed
from attnd.torch import scaled_dot_product_attention as ours
from support import assert_same_function, int32, randn
from torch.autograd import forward_ad
from torch.nn.functional import scaled_dot_product_attention as theirs
from torch.utils.checkpoint import checkpoint


def plainly(*arguments, **options):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return theirs(*arguments, **options)


def same(*inputs, **options):
    assert_same_function(lambda *x: ours(*x, **options), lambda *x: plainly(*x, **options), *inputs)


def served(kind="forward"):
    return attnd.calls_served()[kind]


def same32(*shapes, **options):
    """PyTorch's plain path computes 16-bit inputs in float32, so only float32 gives a fair bound."""
    same(*randn(*shapes, dtype=torch.float32), **options)


@pytest.mark.parametrize("lengths", [(33, 33), (7, 40), (40, 7), (1, 19)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_causal_is_top_left(device, lengths, is_causal):
    same32((2, 3, lengths[0], 24), (2, 3, lengths[1], 24), (2, 3, lengths[1], 40), is_causal=is_causal)


@pytest.mark.parametrize(
    ("q", "k", "v"),
    [
        ((), (), ()),
        ((3,), (3,), (3,)),
        ((2, 3, 4), (2, 3, 4), (2, 3, 4)),
        ((2, 1, 2, 3), (2, 1, 2, 3), (2, 1, 2, 3)),
        ((2, 4), (1, 4), (1, 4)),
        ((2, 4), (2, 1), (2, 1)),
        ((2, 1), (2, 4), (2, 4)),
        ((1, 4), (3, 1), (3, 4)),
        ((2, 3, 4), (), (4,)),
    ],
)
def test_leading_axes_broadcast(device, q, k, v):
    same32((*q, 5, 16), (*k, 9, 16), (*v, 9, 16), scale=0.3)


@pytest.mark.parametrize(("k_heads", "v_heads"), [(2, 2), (1, 1), (2, 4)])
def test_grouped_heads(device, k_heads, v_heads):
    if torch.__version__ < "2.5":
        pytest.skip("PyTorch has no enable_gqa")
    same32((2, 8, 5, 16), (2, k_heads, 9, 16), (2, v_heads, 9, 16), enable_gqa=True, is_causal=True)


@pytest.mark.parametrize("batch", [(2,), (2, 3)])
@pytest.mark.parametrize("leading", [(), (4,), (1, 1), "batch"])
def test_masks(device, batch, leading):
    shape = (*((*batch, 1) if leading == "batch" else leading), 5, 9)
    q, k, v, bias = randn(
        (*batch, 4, 5, 16), (*batch, 4, 9, 16), (*batch, 4, 9, 16), shape, dtype=torch.float32
    )
    mask = torch.rand(shape) < 0.6
    mask[..., 0] = True
    same(q, k, v, attn_mask=mask)
    same(q, k, v, bias)


def test_a_row_of_padding_has_finite_gradients(device):
    q, k, v = randn(*[(1, 2, 6, 16)] * 3, dtype=torch.float32)
    bias = torch.zeros(6, 6)
    bias[:2] = torch.finfo(torch.float32).min
    assert_same_function(lambda *x: ours(*x, bias), lambda *x: plainly(*x, bias.to(x[0].dtype)), q, k, v)


@pytest.mark.parametrize("shapes", [((0, 2, 3, 8),) * 3, ((1, 2, 0, 8), *[(1, 2, 3, 8)] * 2)])
def test_nothing_to_compute(device, shapes):
    same32(*shapes)


def test_no_keys_give_zeros(device):
    assert torch.equal(ours(*randn((1, 2, 3, 8), (1, 2, 0, 8), (1, 2, 0, 8))), torch.zeros(1, 2, 3, 8))


def test_the_result_has_the_querys_order_in_memory(device):
    q = torch.randn(2, 9, 4, 16).transpose(1, 2)
    assert ours(q, q, q).transpose(1, 2).is_contiguous()
    assert ours(q.contiguous(), q, q).is_contiguous()


def test_refusals_name_the_argument(device):
    q, k = randn((1, 4, 5, 16), (1, 2, 5, 16))
    with pytest.raises(ValueError, match=r"key: has 2 heads .* enable_gqa"):
        ours(q, k, k)
    with pytest.raises(ValueError, match="q: is float64"):
        ours(*[q.double()] * 3)
    with pytest.raises(ValueError, match=r"^mask: "):
        ours(q, q, q, torch.ones(5, 6, dtype=torch.bool))
    with pytest.raises(NotImplementedError, match="second derivative"):
        q.requires_grad_()
        torch.autograd.grad(ours(q, q, q).sum(), q, create_graph=True)[0].sum().backward()


def test_dropout_follows_the_seed(device):
    q, k = torch.zeros(2, 1, 4, 64, 64)
    v = torch.eye(64).expand(1, 4, 64, 64)

    def drop():
        return ours(q, k, v, dropout_p=0.25)

    torch.manual_seed(5)
    first, second = drop(), drop()
    torch.manual_seed(5)
    assert torch.equal(drop(), first)
    assert not torch.equal(first, second)
    assert abs((first == 0).float().mean() - 0.25) < 0.02
    assert first.max().item() == pytest.approx(1 / 64 / 0.75)
    assert not ours(q, k, v, dropout_p=1.0).any()


def test_a_checkpoint_recomputes_the_same_dropout(device):
    q = torch.randn(1, 2, 20, 16, requires_grad=True)

    def gradient(call):
        torch.manual_seed(1)
        return torch.autograd.grad(call(lambda x: ours(x, x, x, dropout_p=0.5), q).sum(), q)[0]

    plain = gradient(lambda function, x: function(x))
    torch.testing.assert_close(
        gradient(lambda function, x: checkpoint(function, x, use_reentrant=False)), plain
    )


def test_autocast(device):
    q, bias = randn((1, 2, 9, 16), (9, 9), dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        out = ours(q.requires_grad_(), q.half(), q, bias)
    low = q.detach().bfloat16()
    assert torch.equal(out, ours(low, q.half().bfloat16(), low, bias))
    assert torch.autograd.grad(out.sum(), q)[0].dtype == torch.float32


def test_a_negated_view_counts_with_its_sign(device):
    q, k, v = torch.randn(3, 1, 2, 6, 16)
    negated = torch.complex(v, v).conj().imag
    torch.testing.assert_close(ours(q, k, negated), plainly(q, k, -v))
    with pytest.raises(ValueError, match="b_out: is a negated view"):
        attnd.merge(v, v[..., 0].mT, negated, v[..., 0].mT)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gradients_through_torch_func_and_in_batches(device):
    q, k, v = torch.randn(3, 2, 2, 5, 16)

    def each_way(attention):
        def loss(*inputs):
            return attention(*inputs, is_causal=True).square().sum()

        x = q.clone().requires_grad_()
        return (
            torch.func.grad(loss, argnums=(0, 1, 2))(q, k, v),
            torch.vmap(torch.func.grad(loss))(q, k, v),
            torch.autograd.grad(attention(x, k, v), x, torch.stack([k, v]), is_grads_batched=True),
        )

    torch.testing.assert_close(each_way(ours), each_way(plainly), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:attnd leaves attention to PyTorch")
def test_a_tangent_is_never_taken_for_zero(device):
    q, k, v = torch.randn(3, 1, 2, 5, 16)

    def tangent(attention):
        return torch.func.jvp(lambda x: x + attention(x, k, v), (q,), (v,))[1]

    with pytest.raises(NotImplementedError, match="forward-mode"):
        tangent(ours)
    with pytest.raises(NotImplementedError, match="forward-mode"), forward_ad.dual_level():
        ours(forward_ad.make_dual(q, v), k, v)

    wanted = tangent(plainly)
    with routed():
        torch.testing.assert_close(tangent(plainly), wanted)


def test_meta_tensors():
    q = torch.empty(2, 3, 5, 8, device="meta")
    assert ours(q, q, q[..., :4]).shape == (2, 3, 5, 4)


def test_opcheck(device):
    q, k, v, bias = randn((2, 7, 4, 16), (2, 9, 2, 16), (2, 9, 2, 8), (7, 9), dtype=torch.float32)
    tensors = {"q": q, "k": k, "v": v, "bias": bias, "sinks": torch.randn(4)}
    tensors = {name: x.requires_grad_() for name, x in tensors.items()} | {"rng_state": torch.tensor([1, 2])}
    scalars = {"causal": True, "dropout": 0.25, "deterministic": True}
    forward = _autograd._flatten(_autograd._FORWARD, tensors, scalars)
    torch.library.opcheck(torch.ops.attnd.forward.default, tuple(forward))

    detached = [x.detach() if isinstance(x, torch.Tensor) else x for x in forward]
    out, _, stats = torch.ops.attnd.forward(*detached)
    torch.library.opcheck(
        torch.ops.attnd.backward.default, (True, torch.randn_like(out), out, stats, *detached)
    )

    k, v = k.detach(), v.detach()
    cache = {"k": k, "v": v, "k_new": k[:, :2] + 1, "v_new": v[:, :2] + 1, "k_lengths": int32(3, 5)}
    torch.library.opcheck(
        torch.ops.attnd.append.default, tuple(_autograd._flatten(_autograd._APPEND, cache, {}))
    )


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.large)])
def test_compile_has_no_graph_break(device, backend):
    def block(x):
        q, k, v = (x * 0.5).transpose(1, 3).unbind(2)
        first = ours(q, k, v, is_causal=True)
        with torch.autocast(device.type, torch.bfloat16):
            second = ours(q[0], k[0], v[0])
        third = attnd.attention(q, k, v, layout="bhsd", window_left=3)
        return first + third + attnd.flash_attn.flash_attn_func(q, k, v), second

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for length in (11, 20):
        x = torch.randn(2, length, 3, 4, 16, requires_grad=True)
        before = served(), served("backward")
        got = compiled(x)
        gradient = torch.autograd.grad(got[0].sum(), x)
        assert served() == before[0] + 4
        assert served("backward") >= before[1] + 3
        torch.testing.assert_close(got, block(x))
        torch.testing.assert_close(gradient, torch.autograd.grad(block(x)[0].sum(), x))
