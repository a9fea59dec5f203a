"""Every way of calling generate() on a shared model gives eager attention's tokens, from a prefix."""

import copy
import gc
import pickle
import threading

import attnd
import pytest
import torch
import transformers
from attnd import _pages
from attnd.transformers import share
from sharing import (
    SLIDING,
    assert_same,
    cache_of,
    computed,
    counting,
    generate,
    left_padded,
    question,
    tokens,
    twins,
)
from support import tiny_decoder

pytestmark = [
    pytest.mark.usefixtures("no_prefixes"),
    pytest.mark.filterwarnings("error:attnd", "ignore:`past_key_values` is deprecated"),
]


@pytest.fixture(scope="module", params=["llama", "gemma2"])
def pair(request, daemon):
    attnd.connect(daemon.socket, device="cpu")
    return twins(request.param, **SLIDING if request.param == "gemma2" else {})


def total(daemon, key):
    return sum(model[key] for model in daemon.status()["prefixes"])


def test_a_prompt_starts_from_the_longest_prefix(pair, way):
    assert computed(*pair, question(0)) == 140
    assert computed(*pair, question(1)) == 12
    assert computed(*pair, question(2, document=100)) == 43
    assert computed(*pair, question(3, document=300)) == 179
    assert computed(*pair, tokens(256)) == 1
    assert computed(*pair, tokens(63)) == 63
    assert computed(*pair, tokens(140, seed=5)) == 140


def test_a_hit_is_mapped_and_is_let_go(daemon, way):
    model, _ = twins()
    generate(model, question(0))
    gc.disable()
    try:
        result = generate(model, question(1))
        assert total(daemon, "used_tokens") == {"auto": 128, "copy": 0}[way]
        del result
        assert (total(daemon, "used_tokens"), total(daemon, "device_tokens")) == (0, 128)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 9},
        {"prompt_lookup_num_tokens": 5, "max_matching_ngram_size": 1, "max_new_tokens": 9},
    ],
    ids=["samples", "beams", "lookup"],
)
def test_ways_of_decoding(pair, way, options):
    """The answers cross into a new page."""
    drafts = options.get("prompt_lookup_num_tokens", 0)
    assert computed(*pair, question(0, 181), **options) >= 188
    assert computed(*pair, question(1, 181), **options) <= 60 + drafts


def test_beams_have_one_copy_of_their_prompt(daemon):
    result = generate(twins()[0], question(0), num_beams=4)
    assert total(daemon, "device_tokens") == 128
    (table,) = cache_of(result).layers[0].batch.tables
    assert [len(set(column)) for column in table.pages[:, :, 0].T] == [1, 1, 4]


def test_an_assistant_shares_too(pair, way):
    model, eager = pair
    assistant, _ = twins(num_hidden_layers=1)
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0.0)
    for seed, least, most in ((0, 188, 192), (1, 60, 64)):
        with counting() as counts:
            got = generate(model, question(seed, 181), assistant_model=assistant, max_new_tokens=8)
        assert_same(got, generate(eager, question(seed, 181), max_new_tokens=8))
        assert least <= max(counts) <= most


def test_padded_rows_share_with_rows_that_are_not(pair, way):
    assert computed(*pair, **left_padded(question(0), tokens(70, 7), tokens(5, 8))) == 140
    assert computed(*pair, question(1)) == 12
    assert computed(*pair, tokens(70, 7)) == 6
    # The rows have 128, 64, 128 and none of their tokens already.
    rows = left_padded(question(2, 200), question(3, 80), question(4), tokens(9, 9))
    assert computed(*pair, **rows) == 79
    assert computed(*pair, **rows, num_beams=2) == 23
    assert computed(*pair, **left_padded(question(5), tokens(130, 10))) == 130


def test_a_prompt_in_chunks(pair, way):
    assert computed(*pair, question(0, 400), prefill_chunk_size=150) == 150
    with counting() as counts:
        got = generate(pair[0], question(1, 400), prefill_chunk_size=150)
    assert_same(got, generate(pair[1], question(1, 400)))
    assert counts[:3] == [22, 44, 23]


def test_a_later_turn_finds_the_answer(pair, way):
    first = generate(pair[0], question(0, 181), max_new_tokens=6).sequences
    assert computed(*pair, torch.cat([first, tokens(10, 1)], 1)) == 12


@pytest.mark.parametrize("start", [lambda: None, transformers.DynamicCache], ids=["returned", "own"])
def test_turns_on_one_cache(pair, way, start):
    model, eager = pair
    cache, prompt = start(), question(0)
    for turn, new in enumerate((140, 71, 71)):
        with counting() as counts:
            got = generate(model, prompt, past_key_values=cache)
        assert_same(got, generate(eager, prompt))
        assert (max(counts), cache_of(got).get_seq_length()) == (new, prompt.shape[1] + 3)
        cache, prompt = cache_of(got), torch.cat([got.sequences, tokens(70, turn)], 1)
    with counting() as counts:
        generate(model, got.sequences, past_key_values=start())
    assert max(counts) == 292 - 256


def continue_by_hand(model, cache, sequences):
    return model(sequences[:, cache.get_seq_length() :], past_key_values=cache).logits[:, -1]


@pytest.mark.parametrize("use", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_returned_cache_is_like_any_other(pair, use):
    model, eager = pair
    got, wanted = (generate(x, question(0)) for x in pair)
    cache = use(cache_of(got))
    logits = continue_by_hand(model, cache, got.sequences)
    torch.testing.assert_close(
        logits, continue_by_hand(eager, cache_of(wanted), got.sequences), atol=1e-3, rtol=0
    )
    for ours, theirs in zip(cache.layers, cache_of(wanted).layers, strict=True):
        torch.testing.assert_close(ours.values, theirs.values, atol=1e-3, rtol=0)


def test_a_cache_that_is_cropped_into_a_shared_page_leaves_it_alone(way):
    model, eager = twins()
    cache = cache_of(generate(model, question(0)))
    cache.crop(-43)
    other = torch.cat([tokens(100), tokens(10, 3)], 1)
    assert_same(generate(model, other, past_key_values=cache), generate(eager, other))
    assert computed(model, eager, question(1)) == 12


def test_a_cache_that_was_filled_by_hand_is_left_alone():
    model, eager = twins()
    generate(model, question(0))
    caches = [x(tokens(70, 4)).past_key_values for x in (model, eager)]
    got, wanted = (
        generate(x, question(1), past_key_values=y) for x, y in zip((model, eager), caches, strict=True)
    )
    assert_same(got, wanted)
    assert computed(model, eager, question(1)) == 12


def test_threads_stream_from_one_model(pair, way):
    model, eager = pair
    streamed, barrier = {}, threading.Barrier(3, timeout=60)

    class Streamer(list):
        def put(self, tokens):
            self.extend(tokens.flatten().tolist())
            barrier.wait()

        def end(self):
            pass

    def answer(seed):
        generate(model, question(seed), streamer=streamed.setdefault(seed, Streamer()))

    threads = [threading.Thread(target=answer, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert streamed == {seed: generate(eager, question(seed)).sequences[0].tolist() for seed in range(3)}
    assert computed(model, eager, question(3)) == 12


def test_results_for_each_token_cover_the_whole_prompt():
    model, eager = twins("gemma2", "eager", **SLIDING)
    generate(model, question(0))
    got, wanted = (
        generate(x, question(1), output_attentions=True, output_hidden_states=True) for x in (model, eager)
    )
    torch.testing.assert_close(got.attentions, wanted.attentions, atol=1e-4, rtol=0)
    torch.testing.assert_close(got.hidden_states, wanted.hidden_states, atol=1e-3, rtol=0)
    assert computed(model, eager, question(2)) == 12


def test_inference_mode_and_no_cache(pair):
    with torch.inference_mode():
        assert computed(*pair, question(0)) == 140
    assert computed(*pair, question(1)) == 12
    assert computed(*pair, question(1), use_cache=False) == 143


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("int8", 0.05), (torch.float8_e4m3fn, 0.2), ("float16", 0.005)]
)
def test_a_narrower_cache(daemon, way, dtype, tolerance):
    model, eager = twins(dtype=dtype, head_dim=12)
    wanted = generate(eager, question(1), max_new_tokens=1).logits[0]
    for new in (140, 12):
        with counting() as counts:
            got = generate(model, question(1), max_new_tokens=1).logits[0]
        assert counts == [new]
        assert 0 < (got - wanted).norm() < tolerance * wanted.norm()
    sizes = [x["block_bytes"] for x in daemon.status()["prefixes"] if x["device_tokens"]]
    assert sizes == [2 * 2 * 64 * (64 if dtype == "float16" else 40)]


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_rows_are_quantized_as_an_append_does_it(dtype):
    new = torch.randn(1, 6, 2, 16) * torch.tensor([0, 1e-3, 1, 1e3, 1, torch.inf])[:, None, None]
    k, v, scales = (
        torch.zeros_like(new, dtype=dtype),
        torch.zeros_like(new, dtype=dtype),
        torch.zeros(2, 1, 6, 2),
    )
    lengths = torch.zeros(1, dtype=torch.int32)
    attnd.attention(new, k, v, k_new=new, v_new=new, k_lengths=lengths, k_scale=scales[0], v_scale=scales[1])
    codes, ours = _pages.quantize(new, dtype)
    torch.testing.assert_close((codes.float(), ours[..., 0]), (k.float(), scales[0]), equal_nan=True)


def test_wrong_arguments_are_refused_by_name(monkeypatch):
    model = tiny_decoder("llama")
    with pytest.raises(attnd.InvalidError, match="dtype: is int4"):
        share(model, "int4")
    with pytest.raises(attnd.InvalidError, match="model: is a LlamaModel"):
        share(model.model)
    monkeypatch.setenv("ATTND_SHARE", "yes")
    with pytest.raises(attnd.InvalidError, match="ATTND_SHARE: is 'yes'"):
        share(model)
