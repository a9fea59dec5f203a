"""Never a wrong hit: whatever decides a model's keys and values is in their key, or ends the reuse."""

import copy
import functools
import sys
import types
import warnings

import pytest
import torch
import transformers
from attnd import _model_state
from attnd._tensor_digest import TensorDigest
from attnd.transformers import share
from sharing import assert_same, cache_of, computed, counting, generate, question, tokens, twins
from support import tiny_decoder

pytestmark = [pytest.mark.usefixtures("no_prefixes"), pytest.mark.filterwarnings("error:attnd")]


def used_twins(*arguments, **settings):
    pair = twins(*arguments, **settings)
    assert computed(*pair, question(0)) == 140
    return pair


def says_once(reason, *pair, **options):
    """Twice, with no reuse."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        counts = [computed(*pair, **options) for _ in range(2)]
    (message,) = [str(x.message) for x in caught if str(x.message).startswith("attnd")]
    assert reason in message
    assert counts[1] >= 140


def attention(model):
    return model.model.layers[0].self_attn


class Adapter(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.active, self.scaling = base, ["a"], {"a": 1.0, "b": 1.0}
        generator = torch.Generator().manual_seed(0)
        self.deltas = torch.nn.ParameterDict(
            {x: torch.randn(base.weight.shape, generator=generator) for x in "ab"}
        )

    def forward(self, x):
        return self.base(x) + sum(x @ self.deltas[name].T * self.scaling[name] for name in self.active) / 9


def scale_forward(model, factor):
    def forward(self, x):
        return type(self).forward(self, x) * factor

    attention(model).v_proj.forward = types.MethodType(forward, attention(model).v_proj)


CHANGES = {
    "one weight through data": lambda x: attention(x).v_proj.weight.data[3, 5].add_(1),
    "a new parameter": lambda x: setattr(attention(x).v_proj, "bias", torch.nn.Parameter(torch.ones(32))),
    "a buffer": lambda x: x.model.rotary_emb.inv_freq.mul_(2),
    "an attribute": lambda x: setattr(attention(x), "scaling", 0.5),
    "the configuration": lambda x: setattr(x.config, "num_hidden_layers", 1),
    "the active adapter": lambda x: attention(x).k_proj.active.append("b"),
    "an adapter's scaling": lambda x: attention(x).k_proj.scaling.update(a=2.0),
    "a patch's closure": lambda x: scale_forward(x, 3.0),
    "a module's class": lambda x: setattr(x.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_changes_has_other_prefixes(change):
    pair = twins()
    for model in pair:
        attention(model).k_proj = Adapter(attention(model).k_proj)
        scale_forward(model, 2.0)
    assert [computed(*pair, question(seed)) for seed in (0, 1)] == [140, 12]
    for model in pair:
        CHANGES[change](model)
    assert [computed(*pair, question(seed)) for seed in (2, 3)] == [140, 12]


def test_patched_code_has_other_prefixes(monkeypatch):
    pair = used_twins()
    module = sys.modules[type(pair[0]).__module__]
    monkeypatch.setattr(module, "rotate_half", lambda x: x.flip(-1))
    assert computed(*pair, question(1)) == 140
    monkeypatch.setattr(module.LlamaMLP, "forward", lambda _, x: x)
    assert computed(*pair, question(2)) == 140
    monkeypatch.undo()
    assert computed(*pair, question(3)) == 12


@pytest.mark.parametrize(
    ("scope", "name", "patch"),
    [
        (torch.nn.functional, "silu", lambda x, **_: x.relu()),
        (torch, "rsqrt", torch.sqrt),
        (torch.Tensor, "sin", torch.Tensor.tanh),
    ],
)
def test_a_patched_pytorch_has_other_prefixes(monkeypatch, scope, name, patch):
    pair = used_twins()
    monkeypatch.setattr(scope, name, patch)
    assert [computed(*pair, question(seed)) for seed in (1, 2)] == [140, 12]


def test_another_release_of_transformers_has_other_prefixes(monkeypatch):
    pair = used_twins()
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "99.0")
    monkeypatch.setattr(_model_state, "_release", _model_state._release.__wrapped__)
    assert computed(*pair, question(1)) == 140


def test_types_and_autocast_have_other_prefixes():
    model, _ = used_twins("llama", "sdpa")

    def new_tokens():
        with counting() as counts:
            generate(model, question(1))
        return max(counts)

    with torch.autocast("cpu"):
        assert [new_tokens(), new_tokens()] == [140, 12]
    share(model, "int8")
    assert new_tokens() == 140
    share(model.bfloat16())
    assert [new_tokens(), new_tokens()] == [140, 12]


def test_the_same_weights_share_wherever_they_came_from(tmp_path):
    tiny_decoder("llama").save_pretrained(tmp_path / "a")
    tiny_decoder("llama").save_pretrained(tmp_path / "b")
    first, second = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / x) for x in "ab")
    for model, new in ((first, 140), (second, 12), (copy.deepcopy(first), 12)):
        share(model)
        assert computed(model, tiny_decoder("llama", "eager"), question(0)) == new


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8])
@pytest.mark.parametrize("shape", [(256, 128), (3, 100, 67), (40000,)])
def test_no_change_of_a_large_tensor_is_missed(dtype, shape):
    x, digest = (torch.randn(shape) * 30).to(dtype), TensorDigest()
    rows, bits = x.view(-1, shape[-1] if len(shape) > 1 else 200).data, x.view(torch.uint8).view(-1).data
    changes = [
        lambda: bits[1000].bitwise_xor_(1),
        rows[:, 3].neg_,
        rows[:, 7].neg_,
        lambda: rows.copy_(rows.roll(1, 0)),
        lambda: rows.copy_(rows.roll(8, 1)),
        rows.neg_,
    ]
    seen = {digest.of([x])}
    for change in changes:
        change()
        seen.add(digest.of([x]))
    assert len(seen) == 1 + len(changes)
    assert digest.of([x]) == TensorDigest().of([x.clone()])


def test_a_tensor_has_one_digest_however_it_lies():
    x = torch.arange(15.0).view(3, 5)
    views = [x[:1, 2], x[1:2, 2:3], x[2, 2], x[:, 1], x.T, x[0].expand(2, 5)]
    digests = [TensorDigest().of([view]) for view in views]
    assert digests == [TensorDigest().of([torch.tensor(view.tolist())]) for view in views]
    assert len(set(digests)) == len(views)


@pytest.mark.parametrize("hook", [False, True], ids=["weights", "hook"])
def test_an_answer_is_not_shared_if_the_model_changes_meanwhile(hook):
    model, eager = twins()
    weight, handles = attention(model).v_proj.weight.data, []

    def change(ids, scores):
        if ids.shape[1] == 190 and hook:
            handles.append(attention(model).v_proj.register_forward_hook(lambda _, __, x: -x))
        elif ids.shape[1] == 190:
            weight.neg_()
        return scores

    answer = generate(model, question(0, 181), max_new_tokens=8, logits_processor=[change]).sequences
    handles[0].remove() if hook else weight.neg_()
    assert computed(model, eager, answer) == 196 - 128


def test_a_cache_from_before_a_change_is_not_shared():
    pair = twins()
    firsts = [generate(model, question(0)) for model in pair]
    for model in pair:
        attention(model).v_proj.weight.data.neg_()
    prompt = torch.cat([firsts[0].sequences, tokens(70, 1)], 1)
    assert_same(
        *(generate(x, prompt, past_key_values=cache_of(y)) for x, y in zip(pair, firsts, strict=True))
    )
    assert computed(*pair, prompt) == 214


def test_a_hook_that_only_looks_is_no_obstacle():
    pair, seen = used_twins(), []
    handle = attention(pair[0]).v_proj.register_forward_hook(lambda _, __, x: seen.append(x.shape[1]))
    assert computed(*pair, question(1)) == 12
    handle.remove()
    assert seen == [12, 1, 1, 1]
    assert not attention(pair[0]).v_proj._forward_hooks


def negate_in_place(_module, _inputs, x):
    torch.neg(x.data, out=x.data)


def replace_for_long_prompts(_module, _inputs, x):
    return -x if x.shape[1] > 100 else None


def patch_one_position(_module, _inputs, x):
    if x.shape[1] > 100:
        x[:, 100] = 3


def patch_through_another_function(*arguments):
    patch_one_position(*arguments)


@pytest.mark.parametrize(
    "hook",
    [
        lambda _, __, x: -x,
        negate_in_place,
        replace_for_long_prompts,
        patch_one_position,
        patch_through_another_function,
    ],
)
def test_a_hook_that_changes_values_ends_the_reuse(hook):
    pair = used_twins()
    handles = [attention(model).v_proj.register_forward_hook(hook) for model in pair]
    says_once("hooks", *pair, prompt=question(1))
    for handle in handles:
        handle.remove()
    assert computed(*pair, question(2)) == 12


def test_a_hook_for_every_module_ends_the_reuse():
    pair = used_twins()
    negate = lambda module, inputs: -inputs[0] if isinstance(module, torch.nn.Linear) else None  # noqa: E731
    with torch.nn.modules.module.register_module_forward_pre_hook(negate):
        says_once("hooks", *pair, prompt=question(1))


HOLE = torch.ones(1, 140, dtype=torch.long).index_fill(1, torch.tensor([70]), 0)


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("attention_mask", {"attention_mask": HOLE}),
        ("position_ids", {"position_ids": torch.arange(140)[None] * 2}),
        ("token_type_ids", {"token_type_ids": 1 - HOLE}),
        ("StaticCache", {"cache_implementation": "static"}),
    ],
)
def test_other_inputs_end_the_reuse(reason, options):
    pair = used_twins("gpt2")
    says_once(reason, *pair, prompt=question(1), **options)
    assert computed(*pair, question(1)) == 12


def test_token_types_of_zero_are_in_the_key():
    pair = used_twins("gpt2")
    assert [computed(*pair, question(x), token_type_ids=0 * HOLE) for x in (1, 2)] == [140, 12]


def test_embeddings_end_the_reuse():
    model, eager = used_twins()
    inputs = {"input_ids": question(1), "inputs_embeds": torch.randn(1, 140, 64)}
    with pytest.warns(UserWarning, match="prompt is not one row of tokens"):
        assert_same(generate(model, **inputs), generate(eager, **inputs))
    assert computed(model, eager, question(1)) == 12


def test_images_end_the_reuse_and_text_alone_is_shared():
    def make(implementation):
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.LlavaConfig(
            vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
            text_config=tiny_decoder("llama").config,
            image_token_index=2,
        )
        torch.manual_seed(0)
        return transformers.AutoModelForImageTextToText.from_config(
            config, attn_implementation=implementation
        ).eval()

    pair = make("attnd"), make("eager")
    share(pair[0])
    prompt = question(0).index_fill(1, torch.arange(4), 2)
    with pytest.warns(UserWarning, match="it is given"):
        assert [computed(*pair, prompt, pixel_values=torch.randn(1, 3, 8, 8)) for _ in range(2)] == [140, 140]
    assert [computed(*pair, question(seed)) for seed in (0, 1)] == [140, 12]


LONG_ROPE = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 190}


@pytest.mark.parametrize(
    ("rope", "longest", "last_hit"),
    [({"rope_type": "dynamic"}, 190, 230), ({"rope_type": "longrope", **LONG_ROPE}, 760, 38)],
    ids=["dynamic", "longrope"],
)
def test_rotary_scaling_that_depends_on_the_length_is_in_the_key(rope, longest, last_hit):
    pair = used_twins(
        rope_parameters=rope | {"factor": 4.0, "rope_theta": 100.0}, max_position_embeddings=longest
    )
    assert computed(*pair, question(1)) == 12
    # The scaling changes during this answer.
    answer = generate(pair[0], question(2, 181), max_new_tokens=8).sequences
    generate(pair[1], question(2, 181), max_new_tokens=8)
    assert computed(*pair, answer) == 196
    assert computed(*pair, question(3)) == 12
    assert computed(*pair, question(4, 200)) == (207 if longest == 190 else 207 - 128)
    assert computed(*pair, question(5, 223)) == last_hit


def with_running_sum(implementation):
    model = tiny_decoder("llama", implementation)
    mlp = model.model.layers[1].mlp
    mlp.forward = functools.partial(lambda x: x + 0.05 * x.cumsum(1))
    return model


def reusing_its_values(implementation):
    model = tiny_decoder("llama", implementation)
    attention, made = model.model.layers[0].self_attn, []
    project, finish = attention.v_proj.forward, attention.o_proj.forward
    attention.v_proj.forward = lambda x: made.append(project(x)) or made[-1]
    attention.o_proj.forward = lambda x: finish(x) + made.pop().zero_().sum()
    return model


def holding_a_generator(implementation):
    model = tiny_decoder("llama", implementation)
    model.numbers = (x for x in "abc")
    return model


@pytest.mark.parametrize(
    ("reason", "make"),
    [
        (
            "more than keys and values",
            lambda x: tiny_decoder("lfm2", x, layer_types=["full_attention", "conv"]),
        ),
        ("more than keys and values", lambda _: tiny_decoder("mamba", "eager", state_size=4)),
        ("more than keys and values", with_running_sum),
        ("after it has cached", reusing_its_values),
        ("sliding window", lambda x: tiny_decoder("llama", x, sliding_window=24)),
        ("follow them", lambda x: tiny_decoder("llama", x, is_causal=False)),
        ("training mode", lambda _: tiny_decoder("llama", "eager", attention_dropout=0.01).train()),
        ("float64", lambda _: tiny_decoder("llama", "eager").double()),
        ("cannot be read", holding_a_generator),
    ],
)
def test_a_model_that_cannot_share_is_right_and_says_so_once(reason, make):
    model = make("attnd")
    share(model)
    says_once(reason, model, make("eager"), prompt=question(0))


def test_a_model_with_an_encoder_is_right_and_says_so_once():
    config = transformers.T5Config(vocab_size=99, d_model=16, d_ff=16, num_layers=1, num_heads=2, d_kv=8)
    config.decoder_start_token_id = 0
    eager = transformers.T5ForConditionalGeneration(config).eval()
    model = copy.deepcopy(eager)
    share(model)
    says_once("encoder", model, eager, prompt=question(0))
