"""The Python side of direct mode, on host tensors that pose as a GPU's. The daemon runs what is launched."""

import ctypes
import types

import attnd
import attnd.transformers
import pytest
import torch
from attnd import _abi, _direct, _session, _shortcut
from attnd.torch import scaled_dot_product_attention
from support import assert_same_function, definition, randn, tiny_decoder


@pytest.fixture
def launched(monkeypatch, connected):
    """Copies of the launched ops' q, k and mask or bias."""
    launched, client = [], _session.current().connection().client

    def launch(_direct, op, _stream, _workspace, _bytes, failure):
        fields = _abi.Op.from_address(op)
        tensors = {name: getattr(fields, name) for name in ("q", "k", "mask", "bias")}
        launched.append({name: _abi.Tensor.from_buffer_copy(x.contents) for name, x in tensors.items() if x})
        addresses = (ctypes.c_void_p(x) for x in (client.handle, op, None, failure))
        return client.library.attnd_run(*addresses)

    library = types.SimpleNamespace(attnd_direct_launch=launch, attnd_direct_plan=lambda *_: 0)
    for owner, name, value in [
        (torch.Tensor, "is_cuda", True),
        (torch.Tensor, "get_device", lambda _: 0),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch._C, "_cuda_getCurrentRawStream", lambda _: 0),
        (_abi, "direct", lambda: library),
        (_direct, "_open", lambda _: 0),
        (_direct, "ALIGNMENT", 1),
        (_shortcut, "ALIGNMENT", 1),
        (_direct.thread, "plans", {}),
    ]:
        monkeypatch.setattr(owner, name, value, raising=False)
    return launched


def by_definition(q, k, v, **options):
    return definition(*(x.transpose(1, 2) for x in (q, k, v)), **options)[0].transpose(1, 2)


@pytest.mark.parametrize("kind", ["mask", "bias"])
@pytest.mark.parametrize("shape", [(2, 1, 1, 9), (1, 4, 5, 9), (5, 9)])
@pytest.mark.parametrize("batch", [(2,), (3, 2)])
def test_a_mask_or_bias_is_neither_expanded_nor_copied(launched, kind, shape, batch):
    if len(batch) > 1 and shape[0] == 2:
        shape = (*batch, *shape[1:])
    q, k, bias = randn((*batch, 4, 5, 16), (*batch, 4, 9, 16), shape)
    given = bias if kind == "bias" else bias > -1
    scaled_dot_product_attention(q.requires_grad_(), k, k, given).backward(q)
    assert [op[kind].data for op in launched] == [given.data_ptr()] * 2


def test_training_repeats_its_plans_on_new_tensors(launched):
    for _ in range(3):
        mask = torch.rand(2, 1, 1, 9) < 0.7
        assert_same_function(
            lambda *x, mask=mask: scaled_dot_product_attention(*x, mask, is_causal=True, enable_gqa=True),
            lambda *x, mask=mask: by_definition(*x, mask=mask, causal=True, align="top-left"),
            *randn((2, 4, 7, 16), (2, 2, 9, 16), (2, 2, 9, 16), dtype=torch.float32),
        )
    assert (len(launched), len(_direct.thread.plans)) == (6, 2)


def test_the_backward_pass_follows_tensors_that_a_hook_has_moved(launched):
    def attend(*inputs):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
            return scaled_dot_product_attention(*inputs)

    inputs = [x.transpose(1, 2) for x in randn(*[(2, 7, 4, 16)] * 3, dtype=torch.float32)]
    for function in (scaled_dot_product_attention, attend):
        assert_same_function(function, by_definition, *inputs)


def test_dropout_has_one_mask_in_both_passes(launched):
    q, v = torch.zeros(1, 1, 16, 16), torch.eye(16)[None, None].requires_grad_()
    outs = [scaled_dot_product_attention(q, q, v, dropout_p=0.5) for _ in range(2)]
    assert not torch.equal(*outs)
    for out in outs:
        torch.testing.assert_close(torch.autograd.grad(out, v, v.detach())[0], out.mT)


def test_decode_steps_share_one_plan(launched):
    tokens = torch.randint(3, 99, (2, 9))
    options = {"attention_mask": (torch.arange(9) >= torch.tensor([[0], [4]])).long(), "max_new_tokens": 9}
    got = tiny_decoder("llama").generate(tokens, **options)
    assert torch.equal(got, tiny_decoder("llama", "eager").generate(tokens, **options))
    assert [op["k"].shape[2] for op in launched[::2]] == list(range(9, 18))
    assert len(_direct.thread.plans) == 2


@pytest.mark.parametrize(("value", "portable"), [("", False), ("auto", False), ("portable", True)])
def test_the_environment_chooses_the_kernels(monkeypatch, value, portable):
    monkeypatch.setenv("ATTND_KERNELS", value)
    monkeypatch.setattr(_abi, "make", lambda _, options: options.portable)
    assert _direct._open.__wrapped__(0) is portable


def test_unknown_kernels_are_refused(monkeypatch):
    monkeypatch.setenv("ATTND_KERNELS", "hopper")
    with pytest.raises(attnd.InvalidError, match="ATTND_KERNELS: is 'hopper' but must be auto or portable"):
        _direct._open.__wrapped__(0)
