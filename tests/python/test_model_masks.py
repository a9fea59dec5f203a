"""Windows, padding and packed documents reach attnd as options, and mean what transformers' own masks do."""

import random

import attnd
import attnd.transformers
import pytest
import torch
from attnd._lazy_mask import LazyMask
from attnd._model_masks import make_mask
from support import definition, tiny_decoder
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils as masks

LENGTH = 150
TOKENS = torch.randint(3, 99, (2, LENGTH), generator=torch.Generator().manual_seed(0))
INPUTS = {
    "whole": {},
    "left": {"attention_mask": (torch.arange(LENGTH) >= torch.tensor([[0], [40]])).long()},
    "right": {"attention_mask": (torch.arange(LENGTH) < torch.tensor([[70], [LENGTH]])).long()},
    "packed": {"position_ids": torch.arange(LENGTH) % torch.tensor([[33], [100]])},
}


def random_request(draw):
    batch, keys = draw.randint(1, 3), draw.randint(1, 12)
    queries = draw.choice([1, keys, draw.randint(1, keys)])
    k_offset, window = draw.choice([0, 0, 3]), draw.randint(1, 8)
    request = {"batch_size": batch, "q_length": queries, "kv_length": keys, "kv_offset": k_offset}
    request["q_offset"] = k_offset + draw.choice([0, keys - queries, draw.randint(0, keys - queries)])
    function = draw.choice(
        [
            masks.causal_mask_function,
            masks.bidirectional_mask_function,
            masks.sliding_window_causal_mask_function(window),
            masks.sliding_window_bidirectional_mask_function(window),
            masks.chunked_causal_mask_function(window, torch.zeros(batch, dtype=torch.long)),
            lambda b, h, q, k: (q - k < window) & (k - 2 <= q),
            lambda b, h, q, k: k < q,
            lambda b, h, q, k: (k <= q) | (k < 2),
            lambda b, h, q, k: (k <= q) & (b == 0),
        ]
    )
    if queries == keys and not k_offset and draw.random() < 0.7:
        documents = (torch.rand(batch, keys) < 0.3).cumsum(1) % draw.choice([2, 99])
        function = masks.and_masks(function, masks.packed_sequence_mask_function(documents))
    if draw.random() < 0.4:
        request["attention_mask"] = torch.rand(batch, k_offset + draw.randint(max(keys - 2, 1), keys)) < 0.8
    return request | {"mask_function": function, "allow_is_causal_skip": False, "device": "cpu"}


def test_random_masks_mean_what_transformers_own_do():
    draw, lazy = random.Random(0), 0
    for _ in range(400):
        request = random_request(draw)
        mask, wanted = make_mask(**request), masks.sdpa_mask(**request)
        lazy += isinstance(mask, LazyMask)
        q, k, v = (torch.randn(len(wanted), wanted.shape[axis], 2, 8) for axis in (2, 3, 3))
        got, _ = attnd.transformers.attention_forward(None, *(x.transpose(1, 2) for x in (q, k, v)), mask)
        torch.testing.assert_close(got, definition(q, k, v, mask=wanted)[0], atol=1e-5, rtol=1e-4)
        assert torch.equal(mask.clone(), wanted)
    assert lazy > 50


def test_padding_within_a_window_as_transformers_4_asks_for_it():
    seen = torch.arange(9)[None] >= 5
    mask = make_mask(
        batch_size=1,
        cache_position=torch.arange(7, 9),
        kv_length=5,
        kv_offset=torch.tensor(4),
        mask_function=masks.sliding_window_causal_mask_function(4),
        attention_mask=seen,
    )
    assert mask.padding.flatten().tolist() == [False, True, True, True, True]


def test_a_mask_that_the_model_writes_to_counts_as_written():
    request = {"batch_size": 1, "q_length": 6, "kv_length": 6, "allow_is_causal_skip": False, "device": "cpu"}
    x = torch.randn(1, 6, 2, 8)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            mask, wanted = make_mask(**request), masks.sdpa_mask(**request).clone()
            mask[..., 4] = wanted[..., 4] = True
            got, _ = attnd.transformers.attention_forward(None, *[x.transpose(1, 2)] * 3, mask)
        torch.testing.assert_close(got, definition(x, x, x, mask=wanted)[0], atol=1e-5, rtol=1e-4)


class Watcher(TorchDispatchMode):
    """Counts the tensors of length by length that are made, and the values that the host reads."""

    squares = reads = 0

    def __torch_dispatch__(self, function, _types, arguments=(), named=None):
        result = function(*arguments, **(named or {}))
        if type(result) is torch.Tensor and result.shape[-2:] == (LENGTH, LENGTH):
            self.squares += result.untyped_storage().nbytes() >= LENGTH**2
        self.reads += function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        return result


def outcome(model, inputs):
    logits = model(TOKENS, use_cache=False, **inputs).logits
    return logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))


@pytest.mark.parametrize(
    ("kind", "settings"), [("llama", {}), ("mistral", {"sliding_window": 20}), ("bert", {})]
)
@pytest.mark.parametrize("inputs", INPUTS)
def test_a_model_builds_no_mask_and_no_layer_waits(kind, settings, inputs):
    reads = set()
    for layers in (1, 2):
        model = tiny_decoder(kind, num_hidden_layers=layers, **settings)
        with Watcher() as watcher:
            got = outcome(model, INPUTS[inputs])
        assert watcher.squares == 0
        reads.add(watcher.reads)
    assert len(reads) == 1
    wanted = outcome(tiny_decoder(kind, "sdpa", **settings), INPUTS[inputs])
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_keep_the_options(reentrant):
    model = tiny_decoder("llama").train()
    wanted = outcome(model, INPUTS["packed"])[1]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with Watcher() as watcher:
        model(TOKENS, use_cache=False, **INPUTS["packed"]).logits.square().mean().backward()
    assert watcher.squares == 0
    torch.testing.assert_close(tuple(x.grad for x in model.parameters()), wanted)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_past_the_window(cache):
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache, **INPUTS["left"]}
    for window in (20, LENGTH + 3):
        with Watcher() as watcher:
            got = tiny_decoder("mistral", sliding_window=window).generate(TOKENS, **options)
        assert watcher.squares == 0
        assert torch.equal(
            got, tiny_decoder("mistral", "sdpa", sliding_window=window).generate(TOKENS, **options)
        )


@pytest.mark.parametrize(
    ("part", "inputs"), [("layer", "whole"), ("layer", "left"), ("layer", "packed"), ("model", "packed")]
)
def test_compiled_without_a_graph_break(part, inputs):
    torch.compiler.reset()
    model = tiny_decoder("mistral", sliding_window=20, num_hidden_layers=1)
    wanted = outcome(model, INPUTS[inputs])
    if part == "layer":
        model.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    else:
        model = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(outcome(model, INPUTS[inputs]), wanted, atol=2e-4, rtol=1e-3)
