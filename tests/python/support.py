"""What the tests share: a daemon, attention by its definition, and the bound that results are held to."""

import json
import math
import os
import subprocess
import tempfile
from pathlib import Path

import torch
from attnd import _abi

ROOT = Path(__file__).resolve().parents[2]


class Daemon:
    def __init__(self, *options):
        self.folder = tempfile.TemporaryDirectory()
        self.socket, self.options = os.path.join(self.folder.name, "attnd.sock"), options
        self.start()

    def start(self):
        command = [_abi.program("attnd"), "--socket", self.socket, *self.options]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        log = ""
        while "listening on" not in log:
            line = self.process.stderr.readline()
            assert line, log
            log += line

    def stop(self):
        self.process.terminate()
        self.process.communicate(timeout=30)

    def status(self):
        command = [_abi.program("attnctl"), "status", "--json"]
        return json.loads(subprocess.check_output(command, env=os.environ | {"ATTND_SOCKET": self.socket}))

    def requests(self):
        """How many ops the daemon says that it has run."""
        return sum(device["requests"] for device in self.status()["devices"])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self.folder.cleanup()


def definition(q, k, v, *, causal=False, scale=None, q_start=None, keep=None, dropout=0.0, **options):
    """(out, lse) in the inputs' own precision, for [B, S, H, D]."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if q_start is None:
        q_start = 0 if options.pop("align", None) == "top-left" else k.shape[1] - q.shape[1]
    lead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None] - q_start
    if softcap := options.pop("softcap", 0):
        scores = softcap * torch.tanh(scores / softcap)
    if "alibi" in options:
        scores = scores - (options.pop("alibi")[..., None, None] * lead.abs()).to(q.dtype)
    if "bias" in options:
        scores = scores + options.pop("bias").to(q.dtype)
    left, right = options.pop("window_left", -1), options.pop("window_right", -1)
    right = 0 if causal else right
    seen = ((left < 0) | (lead >= -left)) & ((right < 0) | (lead <= right)) & options.pop("mask", True)
    scores = scores.masked_fill(~seen, -math.inf)
    sinks = options.pop("sinks", torch.full(q.shape[2:3], -math.inf)).to(q.dtype)
    assert not options, options

    logits = torch.cat((scores, sinks[:, None, None].expand(*scores.shape[:3], 1)), dim=-1)
    is_empty = (logits == -math.inf).all(-1, keepdim=True)
    weights = logits.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)[..., :-1]
    if keep is not None:
        weights = weights * keep / (1 - dropout)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v), logits.detach().double().logsumexp(-1)


def _with_gradients(function, inputs, dtype=None, dout=None):
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    out = function(*leaves)
    dout = torch.randn_like(out) if dout is None else dout
    return dout, [out, *torch.autograd.grad(out, leaves, dout.to(out.dtype))]


def assert_near(got, exact, rough, is_gradient=False):
    """The bound of tests/conformance.py. `exact` is from float64, and `rough` from the input type."""
    assert got.shape == exact.shape
    assert got.dtype == rough.dtype
    if got.numel():
        factor, floor = (3, 1e-4) if is_gradient else (2, 1e-5)
        step = torch.finfo(got.dtype).eps * exact.abs().max()
        error, bound = (got - exact).abs().max(), factor * (rough - exact).abs().max() + step + floor
        assert error <= bound, (
            f"{'a gradient' if is_gradient else 'out'} is off by {error:.3g}, over {bound:.3g}"
        )


def assert_same_function(function, expected, *inputs):
    """Holds a function's result, and its gradient for each input, to `expected` in float64."""
    dout, got = _with_gradients(function, inputs)
    _, exact = _with_gradients(expected, inputs, torch.float64, dout)
    _, rough = _with_gradients(expected, inputs, None, dout)
    for index, results in enumerate(zip(got, exact, rough, strict=True)):
        assert_near(*results, is_gradient=index > 0)


def randn(*shapes, dtype=torch.bfloat16):
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def tiny_decoder(kind, implementation="attnd", **settings):
    """Random weights, the same for each implementation of attention."""
    import transformers

    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).eval()


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)
