"""The single calls that are timed, by kind of work."""

import dataclasses
from collections.abc import Callable

from torch import Tensor

# Whether a query sees a key, from tensors of the sequence's, the query's and the key's index.
Visibility = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class Case:
    kind: str
    name: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    dim_v: int | None = None
    dtype: str = "bf16"
    causal: bool = False
    dropout: float = 0
    mask: Visibility | None = None  # given to every side but FlexAttention as a dense tensor
    bias: bool = False  # one for each head, shared by the batch, and trained
    trains: bool = True
    cache: str | None = None  # PyTorch's name for the type of K and V, if they are in pages
    chunk: int = 0  # the queries of one more sequence, in a batch of vLLM's


def right_padding(keys: int, shortest: int, batch: int, causal: bool = False) -> Visibility:
    """The sequences' lengths fall evenly from `keys` to `shortest`."""
    step = (keys - shortest) // (batch - 1)
    if causal:
        return lambda sequence, query, key: (key < keys - step * sequence) & (key <= query)
    return lambda sequence, _query, key: key < keys - step * sequence


def documents(length: int) -> Visibility:
    return lambda _sequence, query, key: (key <= query) & (key >= query - query % length)


def window(width: int) -> Visibility:
    return lambda _sequence, query, key: (key <= query) & (key > query - width)


GPU_CASES = [
    Case("plain", "llama-prefill", 4, 32, 8, 4096, 4096, 128, causal=True),
    Case("plain", "long", 1, 16, 16, 16384, 16384, 128),
    Case("plain", "flux", 1, 24, 24, 4608, 4608, 128),
    Case("plain", "sdxl", 2, 10, 10, 4096, 4096, 64),
    Case("plain", "sd15", 2, 8, 8, 4096, 4096, 40),
    Case("plain", "bert", 32, 12, 12, 512, 512, 64),
    Case("plain", "vit", 64, 12, 12, 197, 197, 64),
    Case("plain", "cross-attention", 2, 10, 10, 4096, 77, 64),
    Case("plain", "short", 512, 8, 8, 32, 32, 64),
    Case("plain", "chunk", 1, 32, 8, 256, 32768, 128, trains=False),
    Case("mask", "bert-padded", 32, 12, 12, 512, 512, 64, mask=right_padding(512, 128, 32)),
    Case("mask", "llama-padded", 4, 32, 8, 2048, 2048, 128, mask=right_padding(2048, 1024, 4, causal=True)),
    Case("mask", "documents", 1, 32, 8, 8192, 8192, 128, mask=documents(1200)),
    Case("mask", "window", 1, 32, 8, 8192, 8192, 128, mask=window(2048)),
    Case("bias", "t5", 8, 12, 12, 1024, 1024, 64, bias=True),
    Case("bias", "swin", 2048, 4, 4, 64, 64, 32, bias=True),
    Case("dropout", "gpt2", 8, 12, 12, 1024, 1024, 64, causal=True, dropout=0.1),
    Case("dropout", "bert-dropout", 32, 12, 12, 512, 512, 64, dropout=0.1, mask=right_padding(512, 128, 32)),
    Case("wide", "dim-160", 2, 16, 16, 4096, 4096, 160),
    Case("wide", "deepseek", 1, 32, 32, 4096, 4096, 192, dim_v=128, causal=True),
    Case("wide", "gemma", 2, 16, 8, 4096, 4096, 256, causal=True),
    Case("wide", "vae", 1, 1, 1, 16384, 16384, 512),
    Case("fp32", "float32", 8, 12, 12, 1024, 1024, 64, dtype="fp32"),
    Case("fp32", "vae-float32", 1, 1, 1, 4096, 4096, 512, dtype="fp32"),
    Case("decode", "decode-1", 1, 32, 8, 1, 4096, 128, trains=False),
    Case("decode", "decode-32", 32, 32, 8, 1, 8192, 128, trains=False),
    Case("decode", "decode-long", 1, 32, 8, 1, 131072, 128, trains=False),
    Case("decode", "decode-dim-64", 32, 64, 8, 1, 4096, 64, trains=False),
    Case("decode", "decode-padded", 8, 32, 8, 1, 8192, 128, mask=right_padding(8192, 1024, 8), trains=False),
    Case("decode", "speculative", 16, 64, 8, 5, 8192, 128, trains=False),
    Case("decode", "latent", 16, 128, 1, 1, 4096, 576, dim_v=512, trains=False),
    Case("pages", "decode-1-paged", 1, 32, 8, 1, 4096, 128, trains=False, cache="bfloat16"),
    Case("pages", "decode-32-paged", 32, 32, 8, 1, 8192, 128, trains=False, cache="bfloat16"),
    Case("8-bit", "decode-32-int8", 32, 32, 8, 1, 8192, 128, trains=False, cache="int8"),
    Case("8-bit", "decode-32-e4m3", 32, 32, 8, 1, 8192, 128, trains=False, cache="float8_e4m3fn"),
    Case("8-bit", "decode-dim-64-int8", 32, 64, 8, 1, 4096, 64, trains=False, cache="int8"),
    Case("8-bit", "chunk-int8", 1, 32, 8, 256, 32768, 128, trains=False, cache="int8"),
    Case("vllm", "vllm-decode-1", 1, 32, 8, 1, 4096, 128, trains=False, cache="bfloat16"),
    Case("vllm", "vllm-decode-long", 1, 32, 8, 1, 32768, 128, trains=False, cache="bfloat16"),
    Case("vllm", "vllm-decode-32", 32, 32, 8, 1, 8192, 128, trains=False, cache="bfloat16"),
    Case("vllm", "vllm-decode-256", 256, 32, 8, 1, 1024, 128, trains=False, cache="bfloat16"),
    Case("vllm", "vllm-mixed", 32, 32, 8, 1, 8192, 128, trains=False, cache="bfloat16", chunk=1024),
    Case("vllm", "vllm-decode-32-e4m3", 32, 32, 8, 1, 8192, 128, trains=False, cache="float8_e4m3fn"),
    Case("vllm", "vllm-decode-32-int8", 32, 32, 8, 1, 8192, 128, trains=False, cache="int8"),
]

CPU_CASES = [
    Case("plain", "llama-prefill", 1, 32, 8, 1024, 1024, 128, causal=True),
    Case("plain", "sdxl", 1, 10, 10, 2048, 2048, 64),
    Case("plain", "bert", 8, 12, 12, 512, 512, 64),
    Case("mask", "bert-padded", 8, 12, 12, 512, 512, 64, mask=right_padding(512, 128, 8)),
    Case("mask", "documents", 1, 8, 2, 2048, 2048, 128, mask=documents(300)),
    Case("bias", "t5", 4, 8, 8, 512, 512, 64, bias=True),
    Case("dropout", "gpt2", 2, 12, 12, 512, 512, 64, causal=True, dropout=0.1),
    Case("wide", "vae", 1, 1, 1, 2048, 2048, 512, trains=False),
    Case("decode", "decode-1", 1, 32, 8, 1, 4096, 128, trains=False),
    Case("8-bit", "decode-1-int8", 1, 32, 8, 1, 4096, 128, trains=False, cache="int8"),
    Case("8-bit", "decode-1-e4m3", 1, 32, 8, 1, 4096, 128, trains=False, cache="float8_e4m3fn"),
]
