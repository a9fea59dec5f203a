"""ComfyUI's set-up on ZLUDA: HIP 5.7, a CUDA library with streams of its own, and an old PyTorch."""

import ctypes
import shutil

import attnd
import attnd.torch
import pytest
import torch
from attnd import _direct, _imported
from rig import BUILD, Launches
from support import assert_near, definition
from test_standin import card, on_card  # noqa: F401

REAL_OPEN = _direct._open


@pytest.fixture(scope="module")
def cuda(tmp_path_factory):
    path = shutil.copy(
        BUILD / "tests/windows/zluda-wrapping.dll", tmp_path_factory.mktemp("zluda") / "nvcuda.dll"
    )
    library = ctypes.CDLL(str(path))
    library.mock_stream_of.restype = ctypes.c_void_p
    return library


@pytest.fixture
def zluda(card, cuda, daemon, monkeypatch):  # noqa: F811
    """The card, with PyTorch's current stream being ZLUDA's for `card.stream`."""
    attnd.connect(daemon.socket, direct=True)
    card.stream = ctypes.c_void_p()
    assert card.hip.hipStreamCreateWithPriority(ctypes.byref(card.stream), 1, 0) == 0
    wrapped = cuda.mock_stream_of(card.stream)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: wrapped)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "AMD Radeon RX 7900 XTX [ZLUDA]")
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda x, shape, dtype=None: card.empty(shape, dtype or x.dtype)
    )
    monkeypatch.setattr(_direct, "_open", REAL_OPEN)
    return card


def wait(zluda):
    assert Launches.of(zluda.hip).last_stream == zluda.stream.value
    assert zluda.hip.hipStreamSynchronize(zluda.stream) == 0


def test_this_is_the_release_that_zludas_installers_pin():
    assert torch.__version__.startswith("2.2.")


def test_both_passes_run_on_the_stream_behind_pytorchs(zluda):
    *inputs, dout = on_card(zluda, *[(1, 40, 2, 64)] * 4)
    out = attnd.attention(*(x.requires_grad_() for x in inputs), causal=True)
    got = [out, *torch.autograd.grad(out, inputs, dout)]
    wait(zluda)

    def by_definition(dtype):
        own = [x.detach().to(dtype).requires_grad_() for x in inputs]
        result = definition(*own, causal=True)[0]
        return [result, *torch.autograd.grad(result, own, dout.to(dtype))]

    for results in zip(got, by_definition(torch.float64), by_definition(dout.dtype), strict=True):
        assert_near(*(x.detach() for x in results))


def test_the_default_stream_is_not_wrapped(zluda, monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0)
    # Here PyTorch's own ops do not wait for the stream, so the result must need no rearranging.
    inputs = [x.transpose(1, 2) for x in on_card(zluda, *[(1, 2, 20, 64)] * 3)]
    with attnd.torch.routed():
        out = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs))
    assert Launches.of(zluda.hip).last_stream == 0
    zluda.wait()
    assert_near(out.transpose(1, 2), definition(*(x.double() for x in inputs))[0], definition(*inputs)[0])


def test_a_stream_that_zluda_does_not_know_is_refused(zluda, monkeypatch):
    other = ctypes.create_string_buffer(64)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: ctypes.addressof(other))
    with pytest.raises(attnd.InvalidError, match="stream: ZLUDA has no HIP stream"):
        attnd.attention(*on_card(zluda, *[(1, 20, 2, 64)] * 3))


def test_gpu_tensors_do_not_go_to_the_daemon(zluda):
    with pytest.raises(attnd.Error, match="on Windows, WSL2 or ZLUDA; use direct mode"):
        _imported.Card(None, 0)
