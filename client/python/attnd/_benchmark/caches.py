"""Times attention over a cache in pages, beside that over the same numbers in a dense tensor of 16 bits."""

import functools

import torch
from torch import Tensor

import attnd

from .calls import DTYPES, agree, step_of
from .cases import Case
from .timing import ATTND, Row, microseconds

PAGE_ROWS = 64
PEER = "dense"


def _in_place(tensor: Tensor) -> Tensor:
    """On the CPU, a copy that the daemon reads where it lies."""
    return tensor if tensor.is_cuda else attnd.empty(tuple(tensor.shape), tensor.dtype).copy_(tensor)


def _cache(case: Case, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Codes and scales as a sequence's pages have them, and the numbers that they stand for."""
    shape = (case.batch, case.keys // PAGE_ROWS, case.kv_heads, PAGE_ROWS)
    codes = torch.randn(*shape, case.dim, device=device).mul_(32).clamp_(-127, 127)
    codes = codes.to(getattr(torch, str(case.cache)))
    scales = (torch.rand(shape, device=device) + 0.5) / 32
    if codes.itemsize > 1:
        codes, scales = codes.to(dtype) / 32, torch.ones_like(scales)
    numbers = codes.float().mul_(scales[..., None]).to(dtype).transpose(1, 2).flatten(2, 3)
    return _in_place(codes.flatten(0, 1)), _in_place(scales.flatten(0, 1)), _in_place(numbers)


def measure(case: Case, row: Row, device: torch.device) -> None:
    dtype = DTYPES[row.dtype]
    q = torch.randn(case.batch, case.heads, case.queries, case.dim, device=device, dtype=dtype)
    (k_codes, k_scale, k), (v_codes, v_scale, v) = (_cache(case, dtype, device) for _ in range(2))
    pages = torch.arange(len(k_codes), dtype=torch.int32, device=device).view(case.batch, -1)
    lengths = torch.full_like(pages[:, 0], case.keys)
    dense = functools.partial(attnd.attention, layout="bhsd")
    paged = functools.partial(dense, block_table=pages, k_lengths=lengths)
    if k_codes.itemsize == 1:
        paged = functools.partial(paged, k_scale=k_scale, v_scale=v_scale)

    try:
        if not agree((paged(q, k_codes, v_codes),), (dense(q, k, v),)):
            row.errors[ATTND] = "its results differ from those of the dense tensor"
        steps = {
            ATTND: step_of(paged, [[q, k_codes, v_codes]], None),
            PEER: step_of(dense, [[q, k, v]], None),
        }
    except attnd.Error as error:
        row.note_error(ATTND, error)
        return
    row.us = microseconds(steps, device)
