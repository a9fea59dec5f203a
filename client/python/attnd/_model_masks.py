"""The masks that transformers asks for, as attnd's options wherever those can express them.

It runs once for each call of a model, and may wait for the device. The layers then never do."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sdpa_mask

from ._lazy_mask import LazyMask
from ._mask_function import Visibility, interpret
from ._op import Scalars
from ._uncompiled import uncompiled


class _NeedsBuildingError(Exception):
    """attnd's options cannot express the mask."""


def _window_options(visibility: Visibility, q_start: int, queries: int, keys: int) -> Scalars:
    """The options for the range of leads, less any limit that hides nothing. The first key stands at 0."""
    if visibility.least_lead > 0 or visibility.most_lead < 0:
        raise _NeedsBuildingError
    options: Scalars = {}
    if visibility.least_lead > 1 - queries - q_start:
        options["window_left"] = -visibility.least_lead
    if visibility.most_lead < keys - 1 - q_start:
        options |= {"window_right": visibility.most_lead} if visibility.most_lead else {"causal": True}
    if options and q_start != keys - queries:
        options |= {"q_start": q_start} if q_start else {"align": "top-left"}
    return options


def _find_documents(visibility: Visibility, batch: int, length: int) -> tuple[Tensor, int]:
    """cu_seqlens and a bound on the longest document. Each must be one run of consecutive positions."""
    assert visibility.documents is not None
    tables = (visibility.documents, *visibility.positions)
    if any(table.shape != (batch, length) or not _can_wait_for(table) for table in tables):
        raise _NeedsBuildingError
    documents, *positions = (table.cpu().numpy().astype(np.int64) for table in tables)
    steps = np.diff(documents)
    if (steps < 0).any() or any((x < 0).any() or (np.diff(x)[steps == 0] != 1).any() for x in positions):
        raise _NeedsBuildingError
    starts = np.flatnonzero(np.pad(steps, ((0, 0), (1, 0)), constant_values=1))
    cu_seqlens = np.append(starts, batch * length).astype(np.int32)
    # With a rounded bound, a compiled layer is not compiled again for each batch.
    longest = min(2 ** math.ceil(math.log2(np.diff(cu_seqlens).max())), length)
    return torch.from_numpy(cu_seqlens).to(visibility.documents.device), longest


def _is_traced() -> bool:
    """Whether the tensors may have no values. A mode that only watches the ops does not count."""
    keys = torch._C._TorchDispatchModeKey
    return bool(
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or (
            torch._C._len_torch_dispatch_stack()
            and any(torch._C._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY))
        )
    )


def _can_wait_for(tensor: Tensor) -> bool:
    return not (tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))


def _query_range(request: dict[str, Any]) -> tuple[int, int]:
    """The index of the first query, and how many there are. Older releases list the indices."""
    indices = None if "q_length" in request else request["cache_position"]
    first, count = (
        (request.get("q_offset", 0), request["q_length"]) if indices is None else (indices, len(indices))
    )
    if not isinstance(first, Tensor):
        return first, count
    # One row is cheaper to build than to wait for.
    if count <= 1 or not _can_wait_for(first):
        raise _NeedsBuildingError
    listed = first.flatten().tolist()
    if indices is not None and listed != list(range(listed[0], listed[0] + count)):
        raise _NeedsBuildingError
    return listed[0], count


def _padding(mask: Tensor | None, first: int, keys: int, reachable: int) -> Tensor | None:
    """[B, 1, 1, Sk], or None if none of the first `reachable` keys is padding."""
    if mask is None:
        return None
    if mask.ndim != 2:
        raise _NeedsBuildingError
    if mask.shape[1] != keys or first:
        # Older releases give `first` as a tensor. Keys beyond the mask's end are hidden.
        mask = mask[:, int(first) :][:, :keys]
        if mask.shape[1] < keys:
            mask = F.pad(mask, (0, keys - mask.shape[1]))
    if _can_wait_for(mask) and (mask if reachable >= keys else mask[:, :reachable]).all():
        return None
    return mask.bool().view(mask.shape[0], 1, 1, keys)


def _describe(request: dict[str, Any], builds_one_row: bool) -> Tensor | None:
    visibility = interpret(request.get("mask_function", causal_mask_function))
    if visibility is None or _is_traced():
        raise _NeedsBuildingError
    (q_offset, queries), keys, k_offset = (
        _query_range(request),
        request["kv_length"],
        request.get("kv_offset", 0),
    )
    shape, q_start = (request["batch_size"], 1, queries, keys), q_offset - k_offset
    options = _window_options(visibility, q_start, queries, keys)
    if 0 in shape or (options and queries == 1 and builds_one_row):
        raise _NeedsBuildingError
    reachable = q_start + queries if "causal" in options else keys
    padding = _padding(request.get("attention_mask"), k_offset, keys, reachable)
    device = request["device"] if "device" in request else request["cache_position"].device

    if visibility.documents is not None:
        if padding is not None or q_offset or k_offset or queries != keys:
            raise _NeedsBuildingError
        cu_seqlens, longest = _find_documents(visibility, shape[0], keys)
        options |= {"max_seqlen_q": longest, "max_seqlen_k": longest}
        return LazyMask(shape, options, torch.empty(0, device=device), None, cu_seqlens)
    if visibility.positions:
        raise _NeedsBuildingError
    if padding is None and _may_omit(request, options, q_start, queries):
        return None
    if options or not builds_one_row:
        return LazyMask(shape, options, torch.empty(0, device=device), padding)
    return (torch.ones(keys, dtype=torch.bool, device=device) if padding is None else padding).expand(shape)


def _may_omit(request: dict[str, Any], options: Scalars, q_start: int, queries: int) -> bool:
    """A layer with no mask is causal from the top left if it says so and has several queries."""
    if not request.get("allow_is_causal_skip", True):
        return not options and bool(request.get("allow_is_bidirectional_skip"))
    if queries == 1:
        return not options
    return "causal" in options and "window_left" not in options and q_start == 0


def make_mask(*arguments: Any, builds_one_row: bool = True, **request: Any) -> Tensor | None:
    """Means what `sdpa_mask` does. The one row of a decode step is small, and suits a compiled model best."""
    # Layers that borrow another's keys may keep only the last queries, and only a mask can place those.
    if getattr(request.get("config"), "num_kv_shared_layers", 0):
        request["allow_is_causal_skip"] = False
    if not arguments and not torch.compiler.is_compiling():
        with contextlib.suppress(_NeedsBuildingError):
            return _describe(request, builds_one_row)
    return sdpa_mask(*arguments, **request)


@uncompiled
def make_cached_mask(*arguments: Any, **request: Any) -> Tensor | None:
    """Rows of pages may differ in length, and only options are right for them all."""
    if "q_length" not in request and "cache_position" in request:
        queries, end = len(request["cache_position"]), request.get("kv_offset", 0) + request["kv_length"]
        request |= {"q_length": queries, "q_offset": end - queries}
    return make_mask(*arguments, builds_one_row=False, **request)
