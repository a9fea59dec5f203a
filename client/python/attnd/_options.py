"""The types of the public functions' arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, TypeVar

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray
    from torch.nn.attention.flex_attention import BlockMask

Array: TypeAlias = "NDArray[Any] | torch.Tensor"
ArrayT = TypeVar("ArrayT", bound=Array)
Layout: TypeAlias = Literal["bshd", "bhsd"]


class Options(TypedDict, total=False):
    """The options of the attention op. None is the same as leaving one out.

    B is the batch, H the query heads, Sq and Sk the lengths, and D the head dim.

    causal          a query sees no key that stands after it
    scale           of the scores; default 1 / sqrt(D)
    layout          "bshd", the default, or "bhsd"
    align           "bottom-right", the default: the last query stands at the last key; or "top-left"
    q_start, k_start            the positions of the first query and key, in place of `align`
    window_left, window_right   how far behind and ahead a query sees; negative: no limit
    softcap         scores become softcap * tanh(score / softcap)
    bias            added to the scores; q's dtype or float32, broadcast to [B, H, Sq, Sk]
    mask            bool, broadcast likewise; True is seen
    block_mask      for each block of scores, broadcast to [B, H, rows, columns]: 0 is hidden, 1 is seen, and
                    n is partial_blocks[n - 2]; bool or int32. Or FlexAttention's BlockMask.
    partial_blocks  bool [N, block_q, block_k]
    block_q, block_k            the queries and keys of a block: multiples of 64; default 128
    alibi           float32 slopes, [H] or [B, H]
    sinks           float32 logits, [H]
    cu_seqlens_q, cu_seqlens_k  int32 [B + 1] offsets of packed sequences; q, k and v are then [total, H, D]
    max_seqlen_q, max_seqlen_k  the longest of each, which saves work on a GPU
    dropout         the probability of dropping a score
    seed, seed_offset           fix the dropout mask; default: from PyTorch's generator, or else random
    rng_state       int64 [2], added to those two when the op runs
    k_lengths       int32 [B]: how many rows of k and v are in use
    k_first         int32 [B]: how many of those are left padding
    block_table     int32 [B, n]: each sequence's pages; k and v are then [pages, page size, heads, D]
    k_scale, v_scale            float32 factors for an 8-bit k and v: fixed, [] or [Hk]; or one for each row,
                    in k's shape without its last axis, which an append then writes
    trust_tables    saves the launch that checks offsets, lengths and pages on a GPU; wrong ones then give any
                    numbers, and not NaN
    deterministic   the backward pass gives the same bits on every run
    deadline_us     the daemon fails the op if it takes longer than this
    """

    # In the order of the arguments of PyTorch's ops, which saved programs rely on. A new one goes last.
    bias: Array | None
    mask: Array | None
    alibi: Array | None
    sinks: Array | None
    cu_seqlens_q: Array | None
    cu_seqlens_k: Array | None
    rng_state: Array | None
    k_lengths: Array | None
    k_first: Array | None
    block_table: Array | None
    causal: bool | None
    scale: float | None
    layout: Layout | None
    align: Literal["bottom-right", "top-left"] | None
    q_start: int | None
    k_start: int | None
    window_left: int | None
    window_right: int | None
    softcap: float | None
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    dropout: float | None
    seed: int | None
    seed_offset: int | None
    deterministic: bool | None
    deadline_us: int | None
    block_mask: Array | BlockMask | None
    partial_blocks: Array | None
    block_q: int | None
    block_k: int | None
    k_scale: Array | None
    v_scale: Array | None
    trust_tables: bool | None
