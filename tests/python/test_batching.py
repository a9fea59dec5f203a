"""transformers' generate_batch on attnd gives the tokens of generate() with eager attention."""

import attnd
import attnd.transformers
import pytest
import torch
import transformers
from support import tiny_decoder

SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "experts_implementation": "batched_mm"}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "gemma2": SLIDING | {"attn_logit_softcapping": 1.0, "tie_word_embeddings": False},
    "gpt_oss": SLIDING | EXPERTS,
}
NEW_TOKENS = 6


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    if (request.param == "cuda") != torch.cuda.is_available():
        pytest.skip(
            "transformers takes graphs on any machine with a GPU" if request.param == "cpu" else "no GPU"
        )
    return request.param


def check(kind, place, **settings):
    """The long prompt is prefilled in chunks, beside the others' decode."""
    model, eager = (tiny_decoder(kind, name, **MODELS[kind]).to(place) for name in ("attnd", "eager"))
    for layers in zip(model.model.layers, eager.model.layers, strict=True):
        for layer in layers if kind == "gpt_oss" else ():
            layer.self_attn.sinks.data.copy_(torch.arange(4.0))
    prompts = [torch.randint(2, 99, (length,)).tolist() for length in (3, 37, 9)]
    greedy = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    wanted = [
        eager.generate(torch.tensor([prompt], device=place), **greedy)[0, -NEW_TOKENS:].tolist()
        for prompt in prompts
    ]
    size = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    before = attnd.calls_served()["forward"]
    results = model.generate_batch(
        prompts,
        generation_config=transformers.GenerationConfig(**greedy, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            num_blocks=64, max_batch_tokens=16, **{size: 8}, **settings
        ),
        progress_bar=False,
    )
    got = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    assert [got[tuple(prompt)] for prompt in prompts] == wanted
    assert attnd.calls_served()["forward"] > before
    assert model.config._attn_implementation == "attnd"


@pytest.fixture
def ops(monkeypatch):
    """For each op, whether it had a block table and whether a graph captured it."""
    seen, run = set(), attnd._autograd.run

    def watch(kind, tensors, scalars):
        seen.add(
            ("block_table" in tensors, tensors["q"].is_cuda and torch.cuda.is_current_stream_capturing())
        )
        run(kind, tensors, scalars)

    monkeypatch.setattr(attnd._autograd, "run", watch)
    return seen


@pytest.mark.parametrize("kind", MODELS)
def test_generate_batch(kind, place, ops):
    check(kind, place)
    assert ((False, True) in ops) == (place == "cuda")
    assert ((True, True) in ops) == (place == "cuda" and kind == "llama")


def test_decode_with_a_block_table(place, ops):
    check("llama", place, max_blocks_per_request=8, use_cuda_graph=False)
    assert ops == {(False, False), (True, False)}


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_batches_that_are_padded_as_for_graphs(kind, place, monkeypatch):
    from transformers.generation.continuous_batching.model_runner import ModelRunner

    monkeypatch.setattr(ModelRunner, "pad_inputs", property(lambda _: True, lambda *_: None), raising=False)
    check(kind, place, max_blocks_per_request=8, max_requests_per_batch=4)
