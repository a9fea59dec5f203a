"""Tables of blocks, and FlexAttention's BlockMask, against the masks that they stand for."""

import attnd
import numpy as np
import pytest
import torch
from attnd.torch import block_options, scaled_dot_product_attention
from support import assert_same_function, definition, randn

flex = pytest.importorskip("torch.nn.attention.flex_attention")
QUERIES, KEYS = 200, 330


def operands():
    return randn((2, QUERIES, 4, 16), *[(2, KEYS, 2, 16)] * 2, dtype=torch.float32)


def same(function, mask):
    assert_same_function(function, lambda *x: definition(*x, mask=mask)[0], *operands())


def dense(mask_mod):
    return flex.create_mask(mask_mod, 2, 4, QUERIES, KEYS, device=torch.get_default_device())


def sparse(mask_mod, batch=None, heads=None, **options):
    return flex.create_block_mask(
        mask_mod, batch, heads, QUERIES, KEYS, torch.get_default_device(), **options
    )


def test_a_table_of_ones_own(device):
    table, partial = torch.randint(4, (2, 1, 4, 3), dtype=torch.int32), torch.rand(2, 64, 128) < 0.5
    blocks = torch.cat((torch.zeros_like(partial[:1]), torch.ones_like(partial[:1]), partial))[table]
    mask = blocks.transpose(3, 4).reshape(2, 1, 256, 384)[..., :QUERIES, :KEYS]
    same(lambda *x: attnd.attention(*x, block_mask=table, partial_blocks=partial, block_q=64), mask)


def test_a_table_in_numpy():
    q, k, v = (x.numpy() for x in operands())
    got = attnd.attention(q, k, v, block_mask=np.array([[False, True, False]]))
    np.testing.assert_allclose(got, attnd.attention(q, k[:, 128:256], v[:, 128:256]), atol=1e-5)


@pytest.mark.parametrize("size", [128, (64, 256), 48, 1024])
def test_a_block_mask_of_any_size(device, size):
    documents = (torch.rand(2, KEYS) < 0.01).cumsum(1)

    def mask_mod(b, h, i, j):
        return (j <= i + 40 * h) & (documents[b, i] == documents[b, j])

    mask = sparse(mask_mod, 2, 4, BLOCK_SIZE=size)
    same(lambda *x: attnd.attention(*x, block_mask=mask), dense(mask_mod))


def test_only_partial_blocks_are_evaluated():
    mask = flex.create_block_mask(lambda b, h, i, j: j <= i, None, None, 1024, 1024, "cpu")
    options = block_options(mask, batch=3, heads=5)
    assert (options["block_mask"].shape, options["partial_blocks"].shape) == ((1, 1, 8, 8), (8, 128, 128))


def test_listed_blocks_with_no_mask_mod_are_whole(device):
    counts, indices = torch.tensor([[[1, 2]]]).int(), torch.tensor([[[[2, 0, 0], [0, 1, 0]]]]).int()
    mask = flex.BlockMask.from_kv_blocks(counts, indices, seq_lengths=(QUERIES, KEYS))
    assert "partial_blocks" not in block_options(mask)
    same(lambda *x: attnd.attention(*x, block_mask=mask), dense(lambda b, h, i, j: (i < 128) == (j >= 256)))


def test_mask_mod_sees_true_indices_and_present_values(device):
    step = torch.tensor(3)

    def mask_mod(b, h, i, j):
        return (i + j + h + b) % step == 0

    def attend(*inputs):
        transposed = (x.transpose(1, 2) for x in inputs)
        return scaled_dot_product_attention(*transposed, mask, enable_gqa=True).transpose(1, 2)

    mask = sparse(mask_mod)
    for value in (3, 5):
        step.fill_(value)
        same(attend, dense(mask_mod))


def test_block_options_compile_without_a_graph_break(device):
    def mask_mod(b, h, i, j):
        return (i - j).abs() < 70

    options = block_options(sparse(mask_mod))
    compiled = torch.compile(lambda *x: attnd.attention(*x, **options), fullgraph=True, backend="aot_eager")
    same(compiled, dense(mask_mod))


def test_refusals():
    (q, k, v), mask = operands(), sparse(lambda b, h, i, j: j <= i)
    with pytest.raises(attnd.InvalidError, match=r"block_mask: was made for lengths of \(200, 330\)"):
        attnd.attention(q[:, 1:], k, v, block_mask=mask)
    with pytest.raises(attnd.InvalidError, match="block_q: cannot be combined with a BlockMask"):
        attnd.attention(q, k, v, block_mask=mask, block_q=64)
