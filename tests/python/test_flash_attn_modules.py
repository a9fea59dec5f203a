"""What `import flash_attn` finds under `python -m attnd run`, beyond the functions of attnd.flash_attn."""

import importlib
import sys
from pathlib import Path

import attnd
import pytest
import torch
from support import definition, int32
from torch.testing import assert_close


@pytest.fixture
def flash_attn(monkeypatch):
    monkeypatch.syspath_prepend(Path(attnd.__file__).with_name("_stand_ins"))
    for name in ("bert_padding", "layers.rotary"):
        importlib.import_module("flash_attn." + name)
    yield sys.modules["flash_attn"]
    for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
        del sys.modules[name]


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_passes_match_autograd(flash_attn, device, is_packed):
    passes, kind = vars(flash_attn.flash_attn_interface), "flash_attn_varlen" if is_packed else "flash_attn"
    batch = () if is_packed else (2,)
    q, dout, k, v = *torch.randn(2, *batch, 7, 2, 8), *torch.randn(2, *batch, 5, 2, 8)
    lengths = (int32(0, 4, 7), int32(0, 2, 5), 4, 3) if is_packed else ()
    inputs = [x.clone().requires_grad_() for x in (q, k, v)]
    torch.manual_seed(1)
    wanted = passes[f"{kind}_func"](*inputs, *lengths, 0.2, 0.3, True, (3, -1))
    options = *lengths, 0.2, 0.3, True, 3, -1, 0.0, None, False
    torch.manual_seed(1)
    out, lse, _, rng_state = passes[f"_{kind}_forward"](q, k, v, *options)
    dq, dk = torch.empty_like(q), torch.empty_like(k)
    passes[f"_wrapped_{kind}_backward"](dout, q, k, v, out, lse, dq, dk, None, *options, rng_state)
    assert_close((out, dq, dk), (wanted, *torch.autograd.grad(wanted, inputs[:2], dout)))
    with pytest.raises(attnd.InvalidError, match="rng_state: is missing"):
        passes[f"_{kind}_backward"](dout, q, k, v, out, lse, dq, dk, None, *options)


def test_the_packed_pass_skips_unused_keys(flash_attn, device):
    q, k, v = torch.randn(3, 12, 2, 8)
    options = {"leftpad_k": int32(1, 0), "seqused_k": int32(6, 4)}
    forward = flash_attn.flash_attn_interface._flash_attn_varlen_forward
    out, *_ = forward(q[:5], k, v, int32(0, 2, 5), int32(0, 7, 12), 3, 7, 0.0, None, True, **options)
    for rows, keys in ((slice(0, 2), slice(1, 6)), (slice(2, 5), slice(7, 11))):
        assert_close(out[None, rows], definition(q[None, rows], k[None, keys], v[None, keys], causal=True)[0])


def test_concatenated_sequences(flash_attn):
    tokens, lengths = torch.arange(12).view(2, 6, 1), torch.tensor([[2, 3, 0, 0, 0, 0], [4, 0, 0, 0, 0, 0]])
    rows, indices, offsets, longest = flash_attn.bert_padding.unpad_input_for_concatenated_sequences(
        tokens, lengths
    )
    assert rows.flatten().tolist() == indices.tolist() == [0, 1, 2, 3, 4, 6, 7, 8, 9]
    assert_close(offsets, int32(0, 2, 5, 9))
    assert longest == 4


def turned(x, angles, lengths=1.0, interleaved=False):
    """x is [batch, length, heads, 8], and each pair is multiplied by a complex number."""
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    pairs = torch.complex(a, b) * (lengths * torch.exp(1j * angles))[:, None]
    return torch.view_as_real(pairs).flatten(-2) if interleaved else torch.cat((pairs.real, pairs.imag), -1)


ANGLES = torch.arange(6.0)[:, None] * 100 ** -(torch.arange(4) / 4)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rotary_functions_agree(flash_attn, interleaved):
    rotary, x, tables = flash_attn.layers.rotary, torch.randn(2, 6, 2, 8), (ANGLES.cos(), ANGLES.sin())
    wanted = turned(x, ANGLES, interleaved=interleaved)
    assert_close(rotary.apply_rotary_emb_torch(x, *tables, interleaved), wanted)
    assert_close(rotary.apply_rotary_emb_func(x[:, 2:], *tables, interleaved, False, 2), wanted[:, 2:])
    rotary.apply_rotary(wanted, *tables, interleaved=interleaved, inplace=True, conjugate=True)
    assert_close(wanted, x)


@pytest.mark.parametrize("form", ["qkv", "grouped", "kv"])
@pytest.mark.parametrize("is_leaf", [False, True])
def test_the_rotary_module_scales_and_works_in_place(flash_attn, form, is_leaf):
    module, leaf = flash_attn.layers.rotary.RotaryEmbedding(8, 100, scale_base=4), torch.randn(2, 6, 3, 2, 8)
    lengths = ((torch.arange(0, 8, 2) + 3.2) / 11.2) ** ((torch.arange(6.0)[:, None] - 3) / 4)
    source, dout = leaf.clone().requires_grad_(), torch.randn_like(leaf)
    q, k, v = source.unbind(2)
    wanted = torch.stack((turned(q, ANGLES, lengths), turned(k, ANGLES, 1 / lengths), v), 2)
    qkv = leaf.requires_grad_() if is_leaf else leaf.requires_grad_().clone()
    if form == "kv":
        q, kv = module(qkv[:, :, 0], qkv[:, :, 1:])
        got = torch.cat((q[:, :, None], kv), 2)
    else:
        got = module(qkv) if form == "qkv" else module(qkv.flatten(2, 3), num_heads_q=2).view_as(qkv)
    assert_close((got, qkv), (wanted, wanted))
    assert_close(torch.autograd.grad(got, leaf, dout), torch.autograd.grad(wanted, source, dout))


@pytest.mark.parametrize("way", ["method", "buffer", "tables"])
def test_a_subclass_can_stretch_the_rotary_module(flash_attn, way):
    class Stretched(flash_attn.layers.rotary.RotaryEmbedding):
        def _compute_inv_freq(self, device=None):
            return super()._compute_inv_freq(device) / (2 if way == "method" else 1)

        def _update_cos_sin_cache(self, seqlen, device=None, dtype=None):
            if way != "tables":
                super()._update_cos_sin_cache(seqlen, device, dtype)
            elif self._cos_cached is None or seqlen > self._seq_len_cached:
                angles = torch.arange(seqlen)[:, None] * self.inv_freq / 2
                self._cos_cached, self._sin_cached = angles.cos(), angles.sin()

    module, qkv = Stretched(8, 100), torch.randn(1, 6, 3, 2, 8)
    if way == "buffer":
        module.inv_freq /= 2
    assert_close(module(qkv.clone())[:, :, 1], turned(qkv[:, :, 1], ANGLES / 2))
    assert not module.state_dict()
