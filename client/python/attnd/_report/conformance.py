"""The conformance cases as .npy files and flags, for `attnctl submit --check`. They need only NumPy."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
Draw = Callable[..., Array]  # normal values, of the given shape


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    dtype: str
    shape: tuple[int, int, int, int, int, int]  # batch, heads, KV heads, queries, keys, head dim
    flags: str = ""
    dim_v: int | None = None
    lengths: tuple[list[int], list[int]] | None = None  # packed sequences: of the queries, and of the keys
    more: Callable[[Draw], dict[str, Array]] = lambda _: {}  # further inputs, or others in place of these
    backward: bool = True

    def write(self, folder: Path) -> list[str]:
        """Saves the inputs, and returns attnctl's arguments."""
        generator = np.random.default_rng(zlib.crc32(self.name.encode()))

        def draw(*shape: int) -> Array:
            return generator.standard_normal(shape, np.float32)

        inputs = self._rows(draw) | self.more(draw)
        for name, lengths in zip(("cu_seqlens_q", "cu_seqlens_k"), self.lengths or (), strict=False):
            inputs[name] = np.cumsum([0, *lengths])
        for name, array in inputs.items():
            is_typed = array.dtype == np.float32 and name not in ("alibi", "sinks")
            np.save(folder / name, _as_dtype(array, self.dtype) if is_typed else array)
        return [*(f"{name}={folder / name}.npy" for name in inputs), *self.flags.split()]

    def _rows(self, draw: Draw) -> dict[str, Array]:
        batch, heads, kv_heads, queries, keys, dim = self.shape
        q, k = ([sum(n)] for n in self.lengths) if self.lengths else ([batch, queries], [batch, keys])
        dim_v = self.dim_v or dim
        rows = {"q": draw(*q, heads, dim), "k": draw(*k, kv_heads, dim), "v": draw(*k, kv_heads, dim_v)}
        if self.backward:
            rows["dout"] = draw(*q, heads, dim_v)
        return {name: x.swapaxes(1, 2) if "bhsd" in self.flags else x for name, x in rows.items()}


def _as_dtype(array: Array, dtype: str) -> Array:
    """attnctl takes two raw bytes for bfloat16."""
    if dtype == "bfloat16":
        return (np.ascontiguousarray(array).view(np.uint32) >> 16).astype(np.uint16).view("V2")
    return array.astype(dtype)


def _full(value: float, *shape: int) -> Array:
    return np.full(shape, value, np.float32)


def _left_padding() -> Array:
    bias = np.triu(_full(-65504, 2, 1, 9, 9), 1)
    bias[1, :, :, :4] = -65504
    bias[1, :, :4] = 0
    return bias


def _padded_rows() -> Array:
    bias = _full(0, 1, 1, 64, 64)
    bias[:, :, :5] = np.finfo(np.float32).min
    return bias


F16, BF16, F32 = "float16", "bfloat16", "float32"

# fmt: off
CASES = [
    *(
        Case(f"{dtype}-d{dim}{'-causal' * causal}", dtype, (2, 4, 2, 150, 211, dim), "--causal" * causal)
        for dtype in (F16, BF16) for dim in (32, 64, 128) for causal in (False, True)
    ),
    Case("one-query", BF16, (3, 8, 2, 1, 700, 128), "--causal"),
    Case("more-queries-than-keys", F16, (1, 2, 1, 140, 33, 64), "--causal"),
    Case("top-left-bhsd", F16, (2, 3, 3, 70, 130, 64), "--causal --align=top-left --layout=bhsd"),
    Case("own-scale", BF16, (1, 2, 2, 257, 257, 64), "--scale=0.3"),
    *(Case(f"d{dim}", F16, (1, 2, 2, 130, 77, dim)) for dim in (8, 40, 59, 80, 160, 256, 512)),
    Case("float32", F32, (2, 4, 2, 100, 130, 64), "--causal"),
    Case("qk192-v128", BF16, (1, 4, 4, 130, 130, 192), "--causal", dim_v=128),
    Case("window", BF16, (1, 4, 2, 300, 300, 64), "--causal --window=127,-1"),
    Case("two-sided-window", F16, (1, 4, 2, 200, 260, 64), "--window=17,40"),
    Case("softcap", BF16, (1, 4, 2, 150, 150, 128), "--causal --softcap=5 --scale=0.5"),
    Case("alibi", F16, (2, 4, 4, 90, 150, 64), "--causal", more=lambda draw: {"alibi": abs(draw(4)) / 8}),
    Case("sinks", BF16, (1, 8, 1, 200, 200, 64), "--causal --window=127,-1",
         more=lambda draw: {"sinks": 3 * draw(8)}),
    Case("bias-causal-gqa", F16, (2, 4, 2, 70, 99, 64), "--causal",
         more=lambda draw: {"bias": draw(1, 4, 70, 99)}),
    Case("key-padding-mask", BF16, (3, 2, 2, 80, 80, 64),
         more=lambda _: {"mask": np.arange(80) < np.reshape([80, 31, 0], (3, 1, 1, 1))}),
    Case("dropout", F16, (2, 4, 4, 128, 160, 64), "--dropout=0.17 --seed=7"),
    Case("packed", BF16, (0, 4, 2, 0, 0, 128), "--causal", lengths=([5, 130, 64], [70, 130, 65])),
    Case("huge-negative-score", F16, (1, 2, 2, 1, 1, 128), backward=False,
         more=lambda _: {"q": _full(60, 1, 1, 2, 128), "k": _full(-60, 1, 1, 2, 128)}),
    Case("sum-beyond-fp16", F16, (1, 1, 1, 4, 3000, 64), backward=False,
         more=lambda _: {"q": _full(0, 1, 4, 1, 64), "v": _full(90, 1, 3000, 1, 64)}),
    Case("left-padded-bias", F16, (2, 4, 4, 9, 9, 128), backward=False,
         more=lambda _: {"bias": _left_padding()}),
    Case("padded-rows", BF16, (1, 2, 2, 64, 64, 64), more=lambda _: {"bias": _padded_rows()}),
    Case("long-decode", F16, (2, 8, 2, 1, 32771, 128), "--causal", backward=False),
    Case("one-key", F16, (1, 1, 1, 1, 1, 16)),
    Case("empty-sequences", BF16, (0, 6, 2, 0, 0, 64), "--causal", lengths=([0, 2, 0, 3], [4, 5, 0, 0])),
    Case("batch-70000", F16, (70000, 1, 1, 2, 3, 8), backward=False),
    Case("scale-zero", BF16, (1, 2, 2, 70, 70, 64), "--causal --scale=0", backward=False),
]
# fmt: on
