"""What only a GPU has: streams, graphs and imported memory."""

import itertools
import threading

import attnd
import pytest
import torch
from attnd.flash_attn import flash_attn_func, flash_attn_with_kvcache
from attnd.torch import scaled_dot_product_attention
from support import assert_near, assert_same_function, definition, randn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(autouse=True)
def on_gpu():
    with torch.device("cuda"):
        yield


def capture(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    # PyTorch seeds the graph on the capturing stream, which a replay that seeds it anew does not wait for.
    torch.cuda.synchronize()
    return graph, result


@pytest.mark.parametrize("direct", [True, False])
def test_prefill(daemon, direct):
    attnd.connect(daemon.socket, direct=direct)
    before = daemon.requests()
    inputs = randn((2, 1000, 8, 128), (2, 1000, 2, 128), (2, 1000, 2, 128))
    assert_same_function(
        lambda *x: attnd.attention(*x, causal=True), lambda *x: definition(*x, causal=True)[0], *inputs
    )
    assert daemon.requests() - before == (0 if direct else 2)


def test_direct_mode_is_the_default_and_needs_no_daemon(python, alone):
    source = """
        import attnd, torch
        q = torch.ones(1, 9, 2, 128, device="cuda", dtype=torch.bfloat16)
        assert torch.equal(attnd.attention(q, q, q), q)
    """
    assert "private" not in python(source, env=alone).stderr


@pytest.mark.parametrize("direct", [True, False])
def test_a_call_is_ordered_with_the_current_stream(daemon, direct):
    attnd.connect(daemon.socket, direct=direct)
    (q,) = randn((1, 64, 2, 128))
    v = torch.zeros_like(q)
    attnd.attention(q, q, v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        v.fill_(1)
        assert attnd.attention(q, q, v).min() > 0.9


def test_a_repeated_call_follows_its_tensors_and_options():
    room = torch.randn(3, 70 * 2 * 128 + 8, dtype=torch.bfloat16)
    for start, causal, scale in itertools.product((0, 0, 1, 8), (False, True), (None, 0.2)):
        q, k, v = (row[start : start + 70 * 2 * 128].view(1, 70, 2, 128) for row in room.normal_().clone())
        exact, rough = (
            definition(q.to(dtype), k.to(dtype), v.to(dtype), causal=causal, scale=scale)[0]
            for dtype in (torch.float64, q.dtype)
        )
        transposed = (x.transpose(1, 2) for x in (q, k, v))
        for got in (
            attnd.attention(q, k, v, causal=causal, scale=scale),
            flash_attn_func(q, k, v, 0.0, scale, causal),
            scaled_dot_product_attention(*transposed, is_causal=causal, scale=scale).transpose(1, 2),
        ):
            assert_near(got, exact, rough)


def test_threads_launch_side_by_side():
    inputs = randn(*[(1, 64, 2, 128)] * 4)
    expected, got = [attnd.attention(x, x, x) for x in inputs], {}

    def work(index):
        got[index] = [attnd.attention(*[inputs[index]] * 3) for _ in range(200)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for index in range(4):
        assert (torch.stack(got[index]) == expected[index]).all()


def test_a_graph_replays_a_decode_step_as_the_cache_grows():
    q, k, v, *caches = randn((2, 1, 8, 128), *[(2, 1, 2, 128)] * 2, *[(2, 3000, 2, 128)] * 2)
    lengths = torch.tensor([5, 2000], dtype=torch.int32)
    copies = [cache.clone() for cache in caches]
    graph, out = capture(lambda: flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths))
    for _ in range(3):
        for x in (q, k, v):
            x.normal_()
        graph.replay()
        assert torch.equal(out, flash_attn_with_kvcache(q, *copies, k, v, cache_seqlens=lengths))
        lengths += 1
    assert torch.equal(caches[0], copies[0])


def test_a_graph_replays_training_with_new_dropout():
    (q,) = randn((1, 256, 2, 128))

    def step():
        x = q.detach().requires_grad_()
        return torch.autograd.grad(attnd.attention(x, x, x, dropout=0.5, deterministic=True).sum(), x)[0]

    step()
    graph, gradient = capture(step)
    torch.manual_seed(3)
    graph.replay()
    first = gradient.clone()
    graph.replay()
    assert not torch.equal(gradient, first)
    torch.manual_seed(3)
    assert torch.equal(step(), first)


def test_tensors_on_two_devices_are_refused():
    (q,) = randn((1, 9, 2, 128))
    with pytest.raises(ValueError, match="mask: is on cpu but q is on cuda:0"):
        attnd.attention(q, q, q, mask=torch.ones(9, 9, dtype=torch.bool, device="cpu"))


def test_the_daemon_follows_memory_that_is_freed_and_allocated_again(daemon):
    attnd.connect(daemon.socket)
    for value in range(1, 5):
        v = torch.full((1, 1024, 64, 128), value, dtype=torch.bfloat16)
        assert (attnd.attention(v[:, :1], v, v) == value).all()
        del v
        torch.cuda.empty_cache()


def test_the_daemons_cache_takes_gpu_tensors(daemon):
    attnd.connect(daemon.socket, device=daemon.status()["devices"][1]["name"])
    q, k, v = randn((1, 70, 8, 128), (1, 70, 2, 128), (1, 70, 2, 128))
    with attnd.KVCache(1, 2, 128, torch.bfloat16) as cache:
        got = cache.attend(0, q, k, v, causal=True)
    torch.testing.assert_close(got, attnd.attention(q, k, v, causal=True), atol=2e-2, rtol=2e-2)
