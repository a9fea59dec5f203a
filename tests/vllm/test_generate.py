"""vLLM, with `attention_backend="ATTND"`, gives the tokens that transformers does."""

import gc
import pickle
import subprocess
import sys

import attnd
import pytest
import torch
import transformers
from attnd._vllm import batch

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = (
    "The lighthouse keeper counted the ships that passed each night, and wrote their names in a green book. "
    "In winter there were few, and he read the old pages instead. "
) * 4
TINY = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.3}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 24, "intermediate_size": 64}


@pytest.fixture
def start():
    """Starts an engine, and ends it with the test, since a process's engines share their process groups."""
    from vllm import LLM

    defaults = {"attention_backend": "ATTND", "dtype": "float32", "enforce_eager": True, "block_size": 16}
    defaults |= {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 96}
    defaults |= {"kv_cache_memory_bytes": 24 << 20, "gpu_memory_utilization": 0.02}
    defaults |= {"distributed_executor_backend": "uni", "compilation_config": {"custom_ops": ["none"]}}
    defaults |= {"kernel_config": {"enable_jit_warmup": False}}
    engines = []

    def start(model, **settings):
        engines.append(LLM(str(model), **defaults | settings))
        return engines[-1]

    yield start
    while engines:
        engines.pop().llm_engine.engine_core.shutdown()
    gc.collect()


def generate(llm, prompts, count=10):
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)


def assert_greedy(model, results, slack=0.0):
    """Each new token is the one that transformers finds likeliest after those before it."""
    for result in results:
        prompt, new = list(result.prompt_token_ids), list(result.outputs[0].token_ids)
        with torch.no_grad():
            logits = model(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1]
        assert len(new) == 10
        assert (logits[range(len(new)), new] >= logits.amax(-1) - slack).all()


@pytest.fixture
def steps(monkeypatch):
    """For each step, and each of its ops: how many tokens each request adds, and how many it then has."""
    steps, cut = [], batch.cut

    def record(*arguments):
        made = cut(*arguments)
        steps.append([(part.offsets.diff().tolist(), part.lengths.tolist()) for part in made.parts])
        return made

    monkeypatch.setattr(batch, "cut", record)
    return steps


def test_smollm2_with_chunked_prefill_prefix_caching_and_mixed_batches(start, steps):
    encode = transformers.AutoTokenizer.from_pretrained(SMOLLM).encode
    llm, before = start(SMOLLM, enable_prefix_caching=True), attnd.calls_served()["forward"]
    steps.clear()
    first = generate(llm, [encode("The capital of France is"), encode("One, two, three,"), encode(STORY)])
    (second,) = generate(llm, [encode(STORY + "One night")])

    assert any(ops[0][0] == [1, 1] and 1 < ops[-1][0][0] < ops[-1][1][0] for ops in steps), (
        "no later chunk ran beside the decodes"
    )
    assert second.num_cached_tokens >= 128
    assert attnd.calls_served()["forward"] - before >= 30 * sum(map(len, steps))
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    assert_greedy(model, [*first, second])


@pytest.mark.parametrize(
    ("kind", "shape", "settings", "slack"),
    [
        ("gemma2", HEADS | {"sliding_window": 20, "attn_logit_softcapping": 2.0}, {}, 0),
        ("bloom", {"n_head": 4}, {"block_size": 7}, 0),
        ("llama", HEADS, {"enforce_eager": False}, 0),
        ("llama", HEADS, {"kv_cache_dtype": "int8_per_token_head"}, 0.5),
        ("llama", HEADS | {"initializer_range": 0.1}, {"kv_cache_dtype": "fp8"}, 0.25),
    ],
    ids=["window-and-softcap", "alibi", "compiled", "int8", "fp8"],
)
def test_a_tiny_model(start, tmp_path, kind, shape, settings, slack):
    """The slack, in logits, is for the rounding of an 8-bit cache."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY | shape)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(tmp_path)
    llm = start(tmp_path, skip_tokenizer_init=True, kv_cache_memory_bytes=1 << 20, **settings)
    assert_greedy(
        model, generate(llm, [torch.randint(256, [length]).tolist() for length in (3, 30, 200)]), slack
    )


def test_an_encoder(start, tmp_path):
    torch.manual_seed(0)
    model = transformers.BertModel(
        transformers.BertConfig(**TINY, num_attention_heads=4, intermediate_size=64)
    )
    model.eval().save_pretrained(tmp_path)
    llm = start(tmp_path, tokenizer=SMOLLM, runner="pooling", max_num_batched_tokens=256)
    prompts = [torch.randint(256, [length]) for length in (1, 9, 100)]
    results = llm.embed([{"prompt_token_ids": prompt.tolist()} for prompt in prompts], use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        expected = torch.nn.functional.normalize(model(prompt[None]).last_hidden_state[0, 0], dim=0)
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), expected.detach())


def test_vllm_refuses_a_cache_type_that_attnd_lacks(start):
    with pytest.raises(ValueError, match="kv_cache_dtype not supported"):
        start(SMOLLM, kv_cache_dtype="fp8_e5m2")


def test_a_spawned_worker_knows_the_backend_before_it_loads_plugins():
    from vllm.config import AttentionConfig
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    source = "import pickle, sys; assert pickle.load(sys.stdin.buffer).backend.name == 'ATTND'"
    subprocess.run(
        [sys.executable, "-c", source], input=pickle.dumps(AttentionConfig(backend="ATTND")), check=True
    )
