"""A digest of the contents of a model's tensors, which is cheap to ask for again.

SHA-256 needs the bytes on the host, so it runs only for a tensor whose checksum has changed."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from ._checksums import bytes_of, checksums

_CHUNK_BYTES = 32 << 20
_THREADS = 8


def _sha256(x: Tensor) -> bytes:
    digest = hashlib.sha256()
    for chunk in torch.split(bytes_of(x), _CHUNK_BYTES):
        digest.update(chunk.cpu().numpy().data)
    return digest.digest()


class TensorDigest:
    """It keeps no tensor alive. One thread at a time may use it."""

    def __init__(self) -> None:
        self._checksums: dict[int, Hashable] = {}
        self._digests: dict[int, bytes] = {}

    def of(self, tensors: Sequence[Tensor]) -> bytes:
        """The checksums wait for the caller's stream, so the threads see all that it has written."""
        now = checksums(tensors)
        if now != self._checksums:
            changed = [x for x in tensors if now[id(x)] != self._checksums.get(id(x))]
            with ThreadPoolExecutor(_THREADS) as threads:
                digests = self._digests | dict(
                    zip(map(id, changed), threads.map(_sha256, changed), strict=True)
                )
            self._checksums, self._digests = now, {key: digests[key] for key in now}
        return hashlib.sha256(b"".join(self._digests[id(x)] for x in tensors)).digest()
