"""A digest of the contents of a model's tensors, which is cheap to ask for again.

SHA-256 needs the bytes on the host, so it runs only for a tensor that has changed. A write through `.data`
leaves no mark on a tensor, so a change is found by sums that are taken on the tensor's own device."""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from ._pages import wait_for

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_SUMMED_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# A tensor of up to this many elements stands for itself.
_SMALL = 16384
_CHUNK_BYTES = 32 << 20
_THREADS = 8


def _sums(x: Tensor) -> list[Tensor]:
    """Of the bits of each row and of each column. Those wrap around, and so would miss an even number of
    changed signs, which the sums of the values show."""
    x = x.contiguous()
    if x.numel() <= _SMALL:
        return [x.view(-1) if x.dtype in _SUMMED_FLOATS else x.view(-1).view(torch.uint8)]
    if x.ndim != 2 or min(x.shape) < 64:
        x = x.view(-1, math.gcd(x.numel(), 4096))
    words = x.view(_WORDS[math.gcd(8, x.shape[1] * x.itemsize, int(x.storage_offset()) * x.itemsize)])
    return [words.sum(1), words.sum(0), *([x.sum(0)] if x.dtype in _SUMMED_FLOATS else [])]


def _join(parts: Iterable[Tensor]) -> list[Tensor]:
    """Copies of their bytes, in as few tensors as there are devices and types."""
    alike = defaultdict(list)
    for part in parts:
        alike[part.device, part.dtype].append(part)
    return [torch.cat(group).view(torch.uint8) for group in alike.values()]


def _are_equal(a: Sequence[Tensor], b: Sequence[Tensor]) -> bool:
    return len(a) == len(b) and all(x.device == y.device and x.equal(y) for x, y in zip(a, b, strict=True))


def _sha256(x: Tensor) -> bytes:
    digest = hashlib.sha256()
    for chunk in torch.split(x.detach().contiguous().view(-1).view(torch.uint8), _CHUNK_BYTES):
        digest.update(chunk.cpu().numpy().data)
    return digest.digest()


class TensorDigest:
    """It keeps no tensor alive. One thread at a time may use it."""

    def __init__(self) -> None:
        self._all_sums: list[Tensor] = []
        self._digest = b""
        self._by_id: dict[int, tuple[list[Tensor], bytes]] = {}

    @torch.no_grad()
    def of(self, tensors: Sequence[Tensor]) -> bytes:
        sums = [_sums(x) for x in tensors]
        all_sums = _join(part for parts in sums for part in parts)
        if not _are_equal(all_sums, self._all_sums):
            self._by_id = self._hash_changed(tensors, [_join(parts) for parts in sums])
            self._digest = hashlib.sha256(b"".join(self._by_id[id(x)][1] for x in tensors)).digest()
            self._all_sums = all_sums
        return self._digest

    def _hash_changed(
        self, tensors: Sequence[Tensor], sums: Sequence[list[Tensor]]
    ) -> dict[int, tuple[list[Tensor], bytes]]:
        def entry(x: Tensor, new_sums: list[Tensor]) -> tuple[list[Tensor], bytes]:
            old = self._by_id.get(id(x))
            return old if old and _are_equal(old[0], new_sums) else (new_sums, _sha256(x))

        # The threads are on other streams than the caller.
        for device in {x.device for x in tensors}:
            wait_for(device)
        with ThreadPoolExecutor(_THREADS) as threads:
            return dict(zip(map(id, tensors), threads.map(entry, tensors, sums), strict=True))
