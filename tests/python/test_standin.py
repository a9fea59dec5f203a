"""Direct mode with no GPU: AMD's kernels in the stand-in for HIP, on tensors that pose as a GPU's."""

import ctypes
import math
import os
import shutil
import sys
from pathlib import Path

import attnd
import pytest
import torch
from attnd import _abi, _array, _direct, _op
from attnd.flash_attn import flash_attn_func
from attnd.torch import scaled_dot_product_attention
from support import assert_near, definition, randn

pytestmark = pytest.mark.skipif("ATTND_STANDIN" not in os.environ, reason="built without AMD's kernels")


class Card:
    """The stand-in's memory, which the host can address."""

    def __init__(self):
        path = os.environ["ATTND_STANDIN"]
        self.hip, self.workspaces = ctypes.CDLL(path), set()
        self.direct = _abi.make(
            _abi.direct().attnd_direct_open, _abi.DirectOptions(hip_library=path.encode())
        )

    def allocate(self, size):
        address = ctypes.c_void_p()
        assert self.hip.hipMalloc(ctypes.byref(address), ctypes.c_size_t(size)) == 0
        return address.value

    def empty(self, shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        return torch.frombuffer((ctypes.c_char * size).from_address(self.allocate(size)), dtype=dtype).view(
            shape
        )

    def empty_like(self, model):
        strides = torch.zeros_like(model).stride()
        return self.empty(model.shape, model.dtype).as_strided(model.shape, strides)

    def take_workspace(self, size, _stream):
        self.workspaces.add(address := self.allocate(size))
        return address

    def wait(self):
        assert self.hip.hipStreamSynchronize(None) == 0


@pytest.fixture
def card(monkeypatch):
    card = Card()
    for owner, name, value in [
        (torch.Tensor, "is_cuda", True),
        (torch.Tensor, "get_device", lambda _: 0),
        (torch, "empty_like", card.empty_like),
        (torch._C, "_cuda_getDevice", lambda: 0),
        (torch._C, "_cuda_getCurrentRawStream", lambda _: 0),
        (torch._C, "_cuda_cudaCachingAllocator_raw_alloc", card.take_workspace),
        (torch._C, "_cuda_cudaCachingAllocator_raw_delete", card.workspaces.remove),
        (_array, "new", lambda like, shape, dtype, zeroed: card.empty(shape, getattr(torch, dtype))),
        (_direct, "_open", lambda _: card.direct),
        (_direct.thread, "plans", {}),
    ]:
        monkeypatch.setattr(owner, name, value, raising=False)
    yield card
    assert not card.workspaces


def on_card(card, *shapes):
    return [card.empty(x.shape, x.dtype).copy_(x) for x in randn(*shapes)]


def check(card, got, inputs, **options):
    card.wait()
    assert_near(
        got, definition(*(x.double() for x in inputs), **options)[0], definition(*inputs, **options)[0]
    )


def through_sdpa(*inputs, causal):
    transposed = (x.transpose(1, 2) for x in inputs)
    return scaled_dot_product_attention(*transposed, is_causal=causal, enable_gqa=True).transpose(1, 2)


def with_lse(*inputs, causal):
    return attnd.attention(*inputs, causal=causal, return_lse=True)[0]


@pytest.mark.parametrize("function", [attnd.attention, flash_attn_func, through_sdpa, with_lse])
def test_a_plan_is_made_once_and_follows_the_tensors(card, daemon, function, monkeypatch):
    encoded, encode, before = [], _op.encode, daemon.requests()
    monkeypatch.setattr(_op, "encode", lambda *arguments: encoded.append(arguments) or encode(*arguments))
    for causal in (False, True, False, True):
        inputs = on_card(card, (1, 20, 2, 64), *[(1, 20, 1, 64)] * 2)
        check(card, function(*inputs, causal=causal), inputs, causal=causal)
    assert len(encoded) == 2
    assert daemon.requests() == before


def test_a_plan_does_not_keep_the_value_of_a_tensor(card):
    inputs, scale = on_card(card, *[(1, 20, 1, 64)] * 3), torch.tensor(0.1)
    for value in (0.1, 0.3):
        check(card, attnd.attention(*inputs, scale=scale.fill_(value)), inputs, scale=value)


def test_a_workspace_is_borrowed_and_returned(card):
    inputs = on_card(card, (1, 1, 2, 64), *[(1, 2048, 1, 64)] * 2)
    check(card, attnd.attention(*inputs), inputs)
    assert all(plan._workspace_bytes for plan in _direct.thread.plans.values())


def test_direct_mode_refuses_by_name(card):
    q, k = on_card(card, (1, 4, 2, 64), (1, 4, 2, 32))
    with pytest.raises(ValueError, match="k: head dim is 32"):
        attnd.attention(q, k, q)
    with pytest.raises(attnd.Error, match="deadline_us: needs the daemon"):
        attnd.attention(q, q, q, deadline_us=5)
    with pytest.raises(TypeError, match="mask: is a list"):
        attnd.attention(q, q, q, mask=[True])


ROUTED_TWICE = """
    import ctypes, os, warnings
    import attnd, attnd.torch, torch

    if os.environ["ATTND_DIRECT"] == "1":
        torch.version.hip, torch.Tensor.is_cuda, torch.Tensor.get_device = "6.3", True, lambda _: 0
    ctypes.CDLL(os.environ["HIP"])
    q = torch.randn(1, 2, 20, 64)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, q, q)
    with warnings.catch_warnings(record=True) as caught, attnd.torch.routed():
        warnings.simplefilter("always")
        for _ in range(2):
            assert torch.equal(torch.nn.functional.scaled_dot_product_attention(q, q, q), wanted)
    print(*(warning.message for warning in caught), sep="\\n")
    attnd.attention(q, q, q)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in reads Linux's environment")
@pytest.mark.parametrize("direct", ["1", "0"])
def test_a_card_that_fails_its_self_test_is_left_to_pytorch(python, alone, tmp_path, direct):
    # A private daemon is given the loaded library only if it has HIP's own name.
    folder = Path(os.environ["ATTND_STANDIN"]).parent
    hip = shutil.copy(os.environ["ATTND_STANDIN"], tmp_path / "libamdhip64.so")
    for module in folder.glob("forward_bf16_64.*.so"):
        (tmp_path / module.name).symlink_to(module)
    settings = {"HIP": str(hip), "ATTND_DIRECT": direct, "ATTND_DEVICE": "hip", "STANDIN_SKIP": "1"}
    result = python(ROUTED_TWICE, env=alone | settings, status=1)
    failure = f"hip:0 ({os.environ['STANDIN_ARCH']}, HIP 6.3) fails its self-test"
    [warning] = result.stdout.splitlines()
    assert warning.startswith("attnd leaves attention to PyTorch") and failure in warning
    assert failure in result.stderr.splitlines()[-1]
