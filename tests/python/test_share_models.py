"""share() on many architectures. Each gives eager attention's tokens, and computes only what is new."""

import pytest
import torch
import transformers
from attnd.transformers import share
from sharing import SLIDING, assert_same, computed, counting, generate, left_padded, question, twins
from support import ROOT

pytestmark = [pytest.mark.usefixtures("no_prefixes"), pytest.mark.filterwarnings("error:attnd")]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPERTS = {"num_experts_per_tok": 1, "moe_intermediate_size": 16, "experts_implementation": "eager"}
LATENT = {"kv_lora_rank": 24, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
LATENT |= {"v_head_dim": 12, "num_key_value_heads": 4, "head_dim": 8}
PER_LAYER = {"vocab_size_per_layer_input": 99, "hidden_size_per_layer_input": 8}
PLAIN = """llama qwen2 qwen3 phi phi3 gemma olmo2 granite cohere stablelm glm4 nemotron smollm3 gpt2
gpt_bigcode gpt_neox diffllama doge opt"""
ARCHITECTURES = {name: {} for name in PLAIN.split()} | {
    "mistral": SLIDING,
    "starcoder2": SLIDING,
    "cohere2": SLIDING,
    "gemma2": SLIDING | {"attn_logit_softcapping": 0.5},
    "gemma3_text": SLIDING | {"layer_types": ["sliding_attention", "full_attention"]},
    "gemma4_text": SLIDING | PER_LAYER,
    "gemma3n_text": SLIDING | PER_LAYER | {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
    | {"laurel_rank": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt_oss": SLIDING | EXPERTS | {"num_local_experts": 2},
    "mixtral": EXPERTS | {"num_local_experts": 2},
    "qwen3_moe": EXPERTS | {"num_experts": 2},
    "llama4_text": EXPERTS | {"num_local_experts": 2, "intermediate_size_mlp": 32, "attention_chunk_size": 48}
    | {"floor_scale": 16, "no_rope_layers": [1, 0]},
    "deepseek_v3": LATENT,
    "minicpm3": LATENT,
    "gptj": {"rotary_dim": 8},
    "bloom": {},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 32, "init_std": 0.2},
}  # fmt: skip
# Their keys may depend on the padding, so a padded row shares only with rows that have as much.
PLACED_BY_COLUMN = ("opt", "bloom", "bart", "llama4_text")


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_architecture(kind):
    pair = twins(kind, "eager" if kind == "bloom" else "attnd", **ARCHITECTURES[kind])
    assert computed(*pair, question(0), max_new_tokens=2) == 140
    assert computed(*pair, question(1), max_new_tokens=3) == 12
    rows = left_padded(question(2), question(3, 80))
    assert computed(*pair, **rows, max_new_tokens=2) == (87 if kind in PLACED_BY_COLUMN else 23)


def smol(implementation="sdpa"):
    return transformers.AutoModelForCausalLM.from_pretrained(
        SMOL, attn_implementation=implementation, dtype=torch.float32
    )


@pytest.mark.large
def test_a_conversation_with_a_pretrained_model():
    model, eager, tokenizer = smol(), smol("eager"), transformers.AutoTokenizer.from_pretrained(SMOL)
    share(model)
    chat, length = [{"role": "system", "content": (ROOT / "LICENSE").read_text()[:600]}], 0
    for text in ("What may I do with this software?", "Must I pay for it?"):
        chat.append({"role": "user", "content": text})
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        ).input_ids
        with counting() as counts:
            got = generate(model, prompt, max_new_tokens=24)
        assert_same(got, generate(eager, prompt, max_new_tokens=24))
        assert counts[0] == prompt.shape[1] - length // 64 * 64
        length = got.sequences.shape[1] - 1
        answer = tokenizer.decode(got.sequences[0, prompt.shape[1] :], skip_special_tokens=True)
        chat.append({"role": "assistant", "content": answer})


def perplexity(model, tokens):
    logits = []
    with model.lm_head.register_forward_hook(lambda _, __, x: logits.append(x)):
        model.generate(tokens, max_new_tokens=1, logits_to_keep=0)
    return float(torch.nn.functional.cross_entropy(logits[-1][0, :-1], tokens[0, 1:]).exp())


@pytest.mark.large
def test_int8_keeps_the_perplexity_of_a_pretrained_model():
    model, tokenizer = smol(), transformers.AutoTokenizer.from_pretrained(SMOL)
    tokens = tokenizer((ROOT / "docs/architecture.md").read_text(), return_tensors="pt").input_ids[:, :1024]
    plain = perplexity(model, tokens)
    share(model, "int8")
    assert 0 < abs(perplexity(model, tokens) / plain - 1) < 0.01
