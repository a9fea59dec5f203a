"""share() with attention on the pages themselves, in direct mode: on a card, and in the stand-in for HIP."""

import contextlib
import os
from ctypes import c_size_t, c_void_p, memmove
from unittest import mock

import attnd
import numpy as np
import pytest
import torch
from attnd import _abi, _direct, _paged_cache, _prefix_store
from attnd._page_access import PageAccess, Span
from attnd._pages import OwnPages
from attnd._prefix_store import Store
from attnd._queues import Queue
from attnd._tensor_digest import TensorDigest
from sharing import SLIDING, cache_of, computed, counting, generate, left_padded, question, tokens, twins
from support import Daemon, assert_near, definition
from test_standin import card  # noqa: F401

pytestmark = [pytest.mark.usefixtures("no_prefixes"), pytest.mark.filterwarnings("error:attnd")]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
needs_standin = pytest.mark.skipif("ATTND_STANDIN" not in os.environ, reason="built without AMD's kernels")

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "experts_implementation": "eager"}


@contextlib.contextmanager
def standin_daemon(monkeypatch):
    monkeypatch.setenv("ATTND_SELF_TEST", "short")
    with Daemon("--device=hip", f"--hip-library={os.environ['ATTND_STANDIN']}") as daemon:
        attnd.connect(daemon.socket, direct=True)
        yield
        _prefix_store.forget()


def extents(plan, addresses):
    """The ranges of memory that an op's tensors lie in, with those that overlap joined."""
    sizes = {code: getattr(torch, name).itemsize for name, code in _abi.DTYPES.items()}
    joined = []
    for start, x in sorted(zip(addresses, plan._tensors, strict=True), key=lambda pair: pair[0]):
        end = start + sizes[x.dtype] * (1 + sum((x.shape[i] - 1) * x.strides[i] for i in range(x.rank)))
        if joined and start < joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], end)
        else:
            joined.append([start, end])
    return joined


def pose_as_on_card(card, monkeypatch):  # noqa: F811
    """The stand-in checks each access. Pages are in its memory, and other tensors are pinned for a launch."""
    launch, checksum, own_pages = _direct.Plan.launch, _direct.checksum, OwnPages.__init__

    def launch_and_wait(plan, addresses):
        ranges = [(c_void_p(start), c_size_t(end - start)) for start, end in extents(plan, addresses)]
        pinned = [start for start, size in ranges if card.hip.hipHostRegister(start, size, 0) == 0]
        launch(plan, addresses)
        card.wait()
        for start in pinned:
            card.hip.hipHostUnregister(start)

    def checksum_of_copies(ranges, sums):
        copies, results = (
            card.empty(ranges.shape, ranges.dtype).copy_(ranges),
            card.empty(sums.shape, sums.dtype),
        )
        for row, (address, size) in zip(copies, ranges.tolist(), strict=True):
            row[0] = memmove(card.allocate(size), address, size)
        checksum(copies, results)
        card.wait()
        for address in copies[:, 0].tolist():
            card.hip.hipFree(c_void_p(address))
        sums.copy_(results)

    def own_pages_on_card(*arguments):
        with mock.patch("torch.zeros", lambda size, dtype, device: card.empty((size,), dtype).zero_()):
            own_pages(*arguments)

    monkeypatch.setattr(_direct.Plan, "launch", launch_and_wait)
    monkeypatch.setattr(_direct, "checksum", checksum_of_copies)
    monkeypatch.setattr(OwnPages, "__init__", own_pages_on_card)
    monkeypatch.setattr(Store, "_queue_on_device", lambda store: Queue(store.client, b"hip:0"))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


@pytest.fixture(params=[pytest.param("card", marks=needs_gpu), pytest.param("stand-in", marks=needs_standin)])
def make_twins(request, monkeypatch):
    def make(kind, **settings):
        pair = twins(kind, **SMALL | settings)
        return [model.cuda() for model in pair] if request.param == "card" else pair

    if request.param == "card":
        yield make
        return
    with standin_daemon(monkeypatch):
        pose_as_on_card(request.getfixturevalue("card"), monkeypatch)
        yield make


@pytest.fixture
def gathers(monkeypatch):
    calls, gather = [], PageAccess.gather
    monkeypatch.setattr(PageAccess, "gather", lambda *arguments: calls.append(1) or gather(*arguments))
    return calls


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("gemma2", {"attn_logit_softcapping": 2.0}), ("gpt_oss", EXPERTS)],
    ids=["cap", "sinks"],
)
def test_layers_attend_to_the_pages_where_they_are(make_twins, gathers, kind, settings):
    """Each kind of layer comes twice, and the second launches the first's plans."""
    pair = make_twins(kind, num_hidden_layers=4, **SLIDING | settings)
    assert computed(*pair, question(0, 119)) == 126
    assert computed(*pair, question(1, 119)) == 62
    assert computed(*pair, **left_padded(question(2), tokens(30, 9)), num_beams=2, max_new_tokens=2) == 76
    assert not gathers
    assert _prefix_store.current(pair[0].device).maps


def test_copied_pages_are_attended_to_likewise(make_twins, gathers, monkeypatch):
    monkeypatch.setenv("ATTND_SHARE", "copy")
    pair = make_twins("llama")
    assert [computed(*pair, question(seed, 64), max_new_tokens=2) for seed in (0, 1)] == [71, 7]
    assert not gathers


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("diffllama", {"num_key_value_heads": 2}), ("llama4_text", {"attention_chunk_size": 48, **EXPERTS})],
    ids=["looks at its values", "a mask of chunks"],
)
def test_other_layers_get_their_keys_gathered(make_twins, gathers, kind, settings):
    pair = make_twins(kind, intermediate_size_mlp=32, **settings)
    assert [computed(*pair, question(seed, 64), max_new_tokens=2) for seed in (0, 1)] == [71, 7]
    assert gathers


@pytest.mark.parametrize("is_long", [False, True])
def test_an_8_bit_cache_is_read_as_it_is_but_for_long_prompts(make_twins, gathers, monkeypatch, is_long):
    if is_long:
        monkeypatch.setattr(_paged_cache, "_LEAST_TO_DEQUANTIZE", 71)
    model, eager = make_twins("llama", dtype="int8")
    wanted = generate(eager, question(0, 64), max_new_tokens=1).logits[0]
    for new in (71, 7):
        gathers.clear()
        with counting() as counts:
            got = generate(model, question(0, 64), max_new_tokens=1).logits[0]
        assert counts[-1] == new
        assert 0 < (got - wanted).norm() < 0.05 * wanted.norm()
        assert bool(gathers) == (is_long and new == 71)


def test_a_change_to_any_byte_of_a_weight_is_seen(make_twins):
    """Tensors of several ranges, of an odd size at an odd address, transposed, and with gaps."""
    device, digest = make_twins("llama")[0].device, TensorDigest()
    large, odd, square, gaps = (
        torch.ones(size, dtype=torch.int8, device=device) for size in (2**20 + 8, 78, 64, 64)
    )
    tensors = [large, odd[1:], square.view(8, 8).T, gaps[::2]]
    seen = {digest.of(tensors)}
    for x, index in zip([large] * 3 + tensors, [0, 2**20 - 1, 2**20, -1, -1, (7, 7), -1], strict=True):
        x.data[index] += 1
        seen.add(digest.of(tensors))
    square[1] = 5
    seen.add(digest.of(tensors))
    tensors[2].t_()
    seen.add(digest.of(tensors))
    assert len(seen) == 10
    assert digest.of(tensors) == TensorDigest().of([x.clone() for x in tensors])


@needs_standin
def test_a_model_on_another_device_than_the_daemons_gets_copies(monkeypatch):
    with standin_daemon(monkeypatch):
        pair = twins(implementation="sdpa")
        assert [computed(*pair, question(seed)) for seed in (0, 1)] == [140, 12]
        assert not _prefix_store.current(pair[0].device).maps


@needs_gpu
def test_a_model_with_sdpa_is_given_attnd_and_mapped_pages(daemon, gathers):
    attnd.connect(daemon.socket)
    pair = [model.cuda() for model in twins("llama", "sdpa")]
    assert computed(*pair, question(0)) == 140
    result = generate(pair[0], question(1))
    assert cache_of(result).layers[0].batch.tables[0].owners[0, 0].store.maps
    assert [x["used_tokens"] for x in daemon.status()["prefixes"] if x["device"] != "cpu"] == [128]
    assert not gathers


@needs_gpu
def test_a_step_on_shared_pages_is_captured():
    model = twins(head_dim=64)[0].to("cuda", torch.bfloat16)
    generate(model, question(0))
    cache = cache_of(generate(model, question(1)))
    (table,), length = cache.layers[0].batch.tables, cache.get_seq_length()
    span = Span(length, length + 1, np.zeros(1, np.int64), np.full(1, length), table.device)
    access, lengths = PageAccess(table, span), span.lengths
    q, k, v = (torch.randn(1, heads, 1, 64, device="cuda", dtype=torch.bfloat16) for heads in (4, 2, 2))

    def step():
        access.append(0, k, v, may_wait=True)
        return access.attend(0, q, None, {})

    step()
    keys, values = (access.gather(0, index, 0, q.dtype)[:, :, :length] for index in (0, 1))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    for _ in range(3):
        for x in (q, k, v):
            x.normal_()
        graph.replay()
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        inputs = [x.transpose(1, 2).cpu() for x in (q, keys, values)]
        assert_near(out.cpu(), definition(*(x.double() for x in inputs))[0], definition(*inputs)[0])
        lengths.add_(1)
