"""What must work with every PyTorch from 2.0: eager calls and autograd. Run it under an old release too."""

import collections

import attnd
import attnd.torch
import pytest
import torch
from attnd import _counts, _releases
from attnd.flash_attn import flash_attn_func, flash_attn_with_kvcache
from support import assert_same_function, definition, int32, randn


def inputs():
    return randn((2, 7, 4, 16), (2, 9, 4, 16), (2, 9, 4, 16), dtype=torch.float32)


@pytest.mark.parametrize("function", [attnd.attention, flash_attn_func])
def test_results_and_gradients(function):
    assert_same_function(
        lambda *x: function(*x, causal=True), lambda *x: definition(*x, causal=True)[0], *inputs()
    )


def test_routing_serves_pytorchs_function_and_ends(monkeypatch):
    monkeypatch.setattr(_counts, "_declined", collections.Counter())
    mask, before = torch.rand(7, 9) < 0.8, sum(attnd.calls_served().values())

    def attend(*x):
        heads_first = (t.transpose(1, 2) for t in x)
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, mask).transpose(1, 2)

    with attnd.torch.routed():
        assert_same_function(attend, lambda *x: definition(*x, mask=mask)[0], *inputs())
        with pytest.warns(UserWarning, match="float64"):
            attend(*(x.double() for x in inputs()))
    attend(*inputs())
    assert sum(attnd.calls_served().values()) == before + 2


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert attnd.attention(*inputs()).dtype == torch.bfloat16


def test_a_cache_is_appended_to():
    q, k, v = inputs()
    caches = [torch.cat((x[:, :8], torch.zeros_like(x)), 1) for x in (k, v)]
    out = flash_attn_with_kvcache(q[:, :1], *caches, k[:, 8:], v[:, 8:], cache_seqlens=int32(8, 8))
    torch.testing.assert_close(out, definition(q[:, :1], k, v)[0])


def test_autograd_notices_a_result_written_over_what_it_saved():
    q, k, v = inputs()
    out = attnd.empty(q.shape, torch.float32)
    product = out * torch.ones_like(q, requires_grad=True)
    attnd.attention(q, k, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_tracing_names_the_release_that_it_needs(monkeypatch):
    monkeypatch.setattr(_releases, "HAS_CUSTOM_OPS", False)
    with pytest.raises(attnd.Error, match=r"needs PyTorch 2\.4 or later"):
        attnd.attention(*(x.to("meta") for x in inputs()))
