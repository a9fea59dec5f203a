"""What the tests of share() have in common. A model is compared with a twin that has eager attention."""

import contextlib

import torch
from attnd.transformers import share
from support import tiny_decoder

GREEDY = {"do_sample": False, "max_new_tokens": 4}
SLIDING = {"sliding_window": 24}


def tokens(count, seed=0):
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randint(3, 99, (1, count), generator=generator, device="cpu")


def question(seed, document=133):
    """Two pages and a bit that all questions have in common, and seven tokens of its own."""
    return torch.cat([tokens(document), tokens(7, 100 + seed)], 1)


def left_padded(*prompts):
    width = max(x.shape[1] for x in prompts)
    rows = torch.cat([torch.nn.functional.pad(x, (width - x.shape[1], 0)) for x in prompts])
    return {"input_ids": rows, "attention_mask": (rows != 0).long()}


def twins(kind="llama", implementation="attnd", dtype=None, **settings):
    model = tiny_decoder(kind, implementation, **settings)
    share(model, dtype)
    return model, tiny_decoder(kind, "eager", **settings)


@contextlib.contextmanager
def counting():
    """Gives a list of how many tokens each call has embedded. It leaves the model as it is."""
    counts = []

    def embed(weight, ids, *_):
        counts.append(ids.shape[-1])
        return weight[ids]

    with torch.library._scoped_library("aten", "IMPL") as kernels:
        for device in ("CPU", "CUDA"):
            kernels.impl("embedding", embed, device)
        yield counts


def generate(model, prompt=None, **options):
    torch.manual_seed(1)
    options = GREEDY | {"return_dict_in_generate": True, "output_logits": True} | options
    if prompt is not None:
        options = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)} | options
    return model.generate(**{x: y.to(model.device) if torch.is_tensor(y) else y for x, y in options.items()})


def assert_same(got, wanted, tolerance=1e-3):
    assert got.sequences.tolist() == wanted.sequences.tolist()
    logits = (torch.stack(x.logits).cpu() for x in (got, wanted))
    torch.testing.assert_close(*logits, atol=tolerance, rtol=tolerance)


def computed(model, eager, prompt=None, **options):
    """Checks an answer, and returns the most tokens that a call of the model computed for it."""
    with counting() as counts:
        got = generate(model, prompt, **options)
    assert_same(got, generate(eager, prompt, **options))
    return max(counts)


def cache_of(result):
    return next(result[name] for name in ("cache", "past_key_values") if name in result.keys())  # noqa: SIM118


def drop_prefixes(daemon):
    from attnd import _abi
    from attnd._client import Client

    client = Client(daemon.socket, None, interactive=False)
    drop = client.library.attnd_cache_drop
    drop.argtypes = (_abi.c_void_p,) * 3
    assert drop(client.handle, None, None) == _abi.OK
