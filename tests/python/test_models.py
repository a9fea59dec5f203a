"""Whole models against eager attention. The pretrained ones are downloaded from Hugging Face."""

import contextlib
import copy
import runpy

import attnd
import attnd.transformers
import pytest
import torch
import transformers
from support import ROOT

GPT2 = "distilbert/distilgpt2"
TEXTS = ["The capital of France is", "Once upon a time, in a small village by the sea, there lived", "Hi"]


@contextlib.contextmanager
def reaching(daemon, at_least):
    """The daemon itself must have counted the calls."""
    before = daemon.requests()
    yield
    assert daemon.requests() - before >= at_least


def load(kind, name, **options):
    return kind.from_pretrained(name, attn_implementation="attnd", dtype=torch.float32, **options).eval()


def as_eager(model):
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    return eager


def batch(name, side, texts=TEXTS):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(texts, return_tensors="pt", padding=True)


@pytest.mark.parametrize(
    "name", [GPT2, pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.large)]
)
def test_greedy_tokens_of_a_left_padded_batch(daemon, name):
    model, inputs = load(transformers.AutoModelForCausalLM, name), batch(name, "left")
    eager = as_eager(model)
    for cache in ("dynamic", "static"):
        options = {
            "do_sample": False,
            "min_new_tokens": 12,
            "max_new_tokens": 12,
            "cache_implementation": cache,
        }
        with reaching(daemon, 12 * model.config.num_hidden_layers):
            got = model.generate(**inputs, **options)
        assert torch.equal(got, eager.generate(**inputs, **options))


@pytest.mark.large
def test_whisper_gives_the_same_tokens(daemon):
    name = "openai/whisper-tiny"
    model = load(transformers.WhisperForConditionalGeneration, name)
    seconds = torch.arange(48000) / 16000
    sounds = [(torch.sin(pitch * seconds**2) * torch.sin(9 * seconds)).numpy() for pitch in (700, 2000)]
    features = transformers.AutoFeatureExtractor.from_pretrained(name)(
        sounds, sampling_rate=16000, return_tensors="pt"
    )
    # The second prompt is padded on the left.
    prompts = torch.tensor(
        [[50361, 2425, 50258, 50259, 50359, 50363], [50257, 50257, 50258, 50259, 50359, 50363]]
    )
    options = {"decoder_input_ids": prompts, "decoder_attention_mask": (prompts != 50257).long()}
    options |= {"do_sample": False, "min_new_tokens": 12, "max_new_tokens": 12}
    generate = transformers.GenerationMixin.generate
    with reaching(daemon, 4 + 12 * 8):
        got = generate(model, features.input_features, **options)
    assert torch.equal(got, generate(as_eager(model), features.input_features, **options))


@pytest.mark.large
@torch.no_grad()
def test_bert_gives_the_same_logits(daemon):
    name = "google-bert/bert-base-uncased"
    model = load(transformers.AutoModelForMaskedLM, name)
    for inputs in (batch(name, "right"), batch(name, "right", TEXTS[:1])):
        with reaching(daemon, 12):
            got = model(**inputs).logits
        torch.testing.assert_close(got, as_eager(model)(**inputs).logits, atol=2e-4, rtol=1e-4)


def losses(model, inputs, labels, steps):
    optimizer, curve = torch.optim.AdamW(model.train().parameters(), lr=5e-5, fused=True), []
    for _ in range(steps):
        loss = model(**inputs, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())
    return curve


@pytest.mark.large
def test_fine_tuning_follows_eagers_loss(daemon):
    model = load(transformers.AutoModelForCausalLM, GPT2, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    inputs = batch(GPT2, "right")
    labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
    expected = losses(as_eager(model), inputs, labels, 20)
    with reaching(daemon, 20 * 2 * 6):
        got = losses(model, inputs, labels, 20)
    assert got[-1] < got[0] / 2
    assert got == pytest.approx(expected, rel=1e-3, abs=1e-4)


SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
RANDOM_MODELS = {
    "grouped heads": lambda: transformers.LlamaConfig(**SIZES),
    "softcap and window": lambda: transformers.Gemma2Config(
        **SIZES, sliding_window=5, attn_logit_softcapping=0.5
    ),
    "sinks": lambda: transformers.GptOssConfig(
        **SIZES, sliding_window=5, num_local_experts=2, num_experts_per_tok=1, experts_implementation="eager"
    ),
}


@pytest.mark.parametrize("kind", RANDOM_MODELS)
def test_a_random_decoder_gives_the_same_logits_and_gradients(device, kind):
    model = transformers.AutoModelForCausalLM.from_config(RANDOM_MODELS[kind](), attn_implementation="attnd")
    tokens = torch.randint(99, (2, 12))

    def outcome(model, mask):
        logits = model(tokens, attention_mask=mask).logits[mask.bool()]
        return logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    for pads in ([[0], [0]], [[4], [0]]):
        mask, before = (torch.arange(12) >= torch.tensor(pads)).long(), attnd.calls_served()["backward"]
        torch.testing.assert_close(outcome(model, mask), outcome(as_eager(model), mask), atol=2e-4, rtol=1e-3)
        assert attnd.calls_served()["backward"] == before + 2


def test_a_layers_attention_compiles_without_a_graph_break():
    x = torch.randn(1, 2, 5, 8)

    def layer(x):
        return attnd.transformers.attention_forward(None, x, x, x, None)[0]

    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))


@pytest.mark.parametrize(
    "config",
    [
        lambda: transformers.BloomConfig(vocab_size=99, hidden_size=16, n_layer=1, n_head=2),
        lambda: transformers.MPNetConfig(**SIZES),
    ],
)
def test_a_model_with_only_its_own_attention_is_refused(config):
    with pytest.raises(attnd.InvalidError, match="Model needs an attention of its own"):
        transformers.AutoModel.from_config(config(), attn_implementation="attnd")
    assert transformers.AutoModel.from_config(config()).config._attn_implementation == "eager"


@pytest.mark.parametrize("name", ["head_mask", "block_indices", "sinks"])
def test_an_argument_that_would_change_the_result_is_not_ignored(name):
    x = torch.randn(1, 2, 3, 8)
    with pytest.raises(attnd.InvalidError, match=f"^{name}: "):
        attnd.transformers.attention_forward(None, x, x, x, None, **{name: x})


@pytest.mark.skipif(not hasattr(transformers, "Gemma4TextConfig"), reason="needs a later transformers")
@torch.no_grad()
def test_layers_that_keep_only_the_last_queries_stay_causal():
    config = transformers.Gemma4TextConfig(
        **SIZES | {"num_hidden_layers": 4},
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_kv_shared_layers=2,
        vocab_size_per_layer_input=99,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="attnd").eval()
    tokens = torch.randint(3, 99, (2, 12))
    torch.testing.assert_close(
        model(tokens, logits_to_keep=3).logits, as_eager(model)(tokens).logits[:, -3:], atol=2e-3, rtol=1e-3
    )


@torch.no_grad()
def test_a_diffusion_model_gives_the_same_image(daemon):
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=24,
    ).eval()
    vae = diffusers.AutoencoderKL(block_out_channels=(64,)).eval()
    noise, text = torch.randn(2, 4, 12, 12), torch.randn(2, 7, 24)
    text_mask = torch.arange(7) < torch.tensor([[7], [3]])

    def image():
        latents = noise
        for time in (900, 500, 100):
            latents = latents - 0.3 * unet(latents, time, text, encoder_attention_mask=text_mask).sample
        return vae.decode(latents).sample

    with attnd.torch.routed(), reaching(daemon, 3 * 8 + 1):
        got = image()
    for model in (unet, vae):
        model.set_attn_processor(diffusers.models.attention_processor.AttnProcessor())
    torch.testing.assert_close(got, image(), atol=1e-4, rtol=1e-4)


def test_the_example_of_four_processes_writes_what_eager_would(python, no_prefixes):
    path = ROOT / "examples/generate.py"
    lines = python(path.read_text(), "--tokens=6").stdout.splitlines()

    example, tokenizer = runpy.run_path(path), transformers.AutoTokenizer.from_pretrained(GPT2)
    eager = transformers.AutoModelForCausalLM.from_pretrained(GPT2, attn_implementation="eager")
    for opening, shared, line in zip(example["OPENINGS"], (0, 128, 128, 128), lines, strict=True):
        inputs = tokenizer(example["PROMPT"] + opening, return_tensors="pt")
        tokens = eager.generate(**inputs, do_sample=False, max_new_tokens=6)
        length, text = inputs.input_ids.shape[1], opening + tokenizer.decode(tokens[0, -6:])
        assert line == f"computed {length - shared} of {length} tokens: {text!r}"
