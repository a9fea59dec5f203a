"""attnd.transformers.caching() gives the logits of a whole pass, or refuses and leaves the caches alone."""

import threading

import attnd
import pytest
import torch
import transformers
from attnd.transformers import caching
from support import tiny_decoder

TOKENS = torch.randint(3, 99, (2, 20), generator=torch.Generator().manual_seed(0))
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "experts_implementation": "eager"}
TAKEN = {
    "llama": {},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 0.5},
    "gpt_oss": {"sliding_window": 5, **EXPERTS},
    "phimoe": {"sliding_window": 6, "num_local_experts": 2},
    "llama4_text": {"attention_chunk_size": 8, "floor_scale": 4, "no_rope_layers": [1, 0], **EXPERTS}
    | {"intermediate_size_mlp": 32},
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def new_caches(count, kv_heads=2):
    return [attnd.KVCache(2, kv_heads, 16, torch.float32) for _ in range(count)]


def lengths(caches):
    return [cache.length(layer) for cache in caches for layer in range(cache.layers)]


def feed(model, caches, positions, **named):
    positions = torch.atleast_2d(torch.as_tensor(positions)).expand(len(caches), -1)
    with caching(caches):
        return model(TOKENS.gather(1, positions), position_ids=positions, use_cache=False, **named).logits


def in_chunks(model, caches):
    return torch.cat([feed(model, caches, chunk) for chunk in torch.arange(20).split([9, 1, 1, 6, 3])], 1)


def whole(kind, **settings):
    return tiny_decoder(kind, "eager", **settings)(TOKENS).logits


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", TAKEN)
def test_chunks_of_any_length_give_the_logits_of_the_whole(kind):
    assert_close(in_chunks(tiny_decoder(kind, **TAKEN[kind]), new_caches(2)), whole(kind, **TAKEN[kind]))


@pytest.mark.parametrize("positions", [[[4], [15]], [[2, 3, 4], [11, 12, 13]]])
def test_caches_of_different_lengths_share_a_batch(positions):
    model, caches = tiny_decoder("gemma2", **TAKEN["gemma2"]), new_caches(2)
    in_chunks(model, caches)
    for cache, row in zip(caches, positions, strict=True):
        cache.truncate(row[0])
    wanted = whole("gemma2", **TAKEN["gemma2"])[[[0], [1]], positions]
    assert_close(feed(model, caches, positions), wanted)


def test_a_model_that_ignores_position_ids_needs_caches_of_one_length():
    settings = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 32, "init_std": 0.2}
    model, caches = tiny_decoder("bart", **settings), new_caches(2, kv_heads=4)
    assert_close(in_chunks(model, caches), whole("bart", **settings))
    caches[0].truncate(4)
    caches[1].truncate(9)
    with pytest.raises(attnd.InvalidError, match="must be equally long"):
        feed(model, caches, [[4], [9]])
    assert lengths(caches) == [4, 4, 9, 9]


@pytest.mark.parametrize(
    "part", ["model", *(pytest.param(x, marks=pytest.mark.large) for x in ("forward", "layers"))]
)
def test_a_compiled_model(part):
    torch.compiler.reset()
    model, graphs = tiny_decoder("mistral", sliding_window=6), []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph.forward}
    if part == "model":
        model = torch.compile(model, **options)
    elif part == "forward":
        model.forward = torch.compile(model.forward, **options)
    else:
        for layer in model.model.layers:
            layer.compile(**options)
    caches = new_caches(2)
    got = torch.cat([feed(model, caches, chunk) for chunk in torch.arange(20).split([9, 11])], 1)
    assert graphs
    assert_close(got, whole("mistral", sliding_window=6))


def with_token_shift():
    model = tiny_decoder("llama")
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, x: x + 0.01 * x.cumsum(1))
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tiny_decoder("lfm2", layer_types=["full_attention", "conv"]), "state other than|wants"),
        (lambda: tiny_decoder("diffllama"), "attends twice"),
        (lambda: tiny_decoder("doge"), "a mask of its own"),
        (lambda: tiny_decoder("llama", "sdpa"), "did not attend through attnd"),
        (lambda: tiny_decoder("llama", is_causal=False), "not causal"),
        (lambda: tiny_decoder("bert"), "not causal|cached no keys"),
        (with_token_shift, "outside attention"),
    ],
)
def test_a_model_that_needs_more_than_keys_and_values_is_refused(make, reason):
    caches = new_caches(2)
    with pytest.raises(attnd.InvalidError, match=reason):
        feed(make(), caches, [0])
    assert not any(lengths(caches))


@pytest.mark.parametrize(
    ("named", "reason"),
    [
        ({}, "position_ids: are missing"),
        ({"position_ids": torch.tensor([[3, 4]])}, "start at 3, but the cache holds 4"),
        ({"position_ids": torch.tensor([[4, 0]])}, "must rise by one"),
        ({"position_ids": torch.tensor([[4, 5]] * 3)}, "2 caches for a batch of 3"),
        ({"attention_mask": torch.tensor([[0, 1]] * 2)}, "cannot hide tokens"),
        ({"past_key_values": transformers.DynamicCache()}, "a cache of its own"),
    ],
)
def test_tokens_must_follow_the_cached_ones(named, reason):
    model, caches = tiny_decoder("llama"), new_caches(2)
    feed(model, caches, range(4))
    with caching(caches), pytest.raises(attnd.InvalidError, match=reason):
        model(TOKENS[:, 4:6], **named)
    got = feed(model, caches, [4, 5], attention_mask=torch.ones(2, 2))
    assert_close(got, whole("llama")[:, 4:6])


@pytest.mark.parametrize("use_cache", [True, False])
def test_generate_is_refused(use_cache):
    with caching(new_caches(2)), pytest.raises(attnd.InvalidError, match="use_cache"):
        tiny_decoder("llama").generate(TOKENS, max_new_tokens=2, do_sample=False, use_cache=use_cache)


def test_a_call_that_fails_in_a_later_layer_is_taken_back():
    model, caches = tiny_decoder("llama"), new_caches(2)
    feed(model, caches, range(4))
    model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        feed(model, caches, [4])
    assert lengths(caches) == [4] * 4


def test_another_thread_uses_the_model_as_usual():
    model, caches, results = tiny_decoder("llama"), new_caches(2), []
    thread = threading.Thread(target=lambda: results.append(model(TOKENS).logits))
    with caching(caches):
        thread.start()
        thread.join()
    assert_close(results[0], whole("llama"))
    assert not any(lengths(caches))
