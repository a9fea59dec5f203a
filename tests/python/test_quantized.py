"""8-bit caches, against PyTorch's own conversions."""

import attnd
import pytest
import torch
from support import assert_near, definition, int32, randn

FORMATS = [
    torch.int8,
    *(getattr(torch, n) for n in ("float8_e4m3fn", "float8_e4m3fnuz") if hasattr(torch, n)),
]


def quantize(x, dtype, scale=None):
    largest = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    if scale is None:
        scale = x.float().abs().amax(-1) / torch.tensor(
            largest
        )  # by a plain number, a GPU multiplies instead
    codes = (x.float() / scale[..., None]).clamp(-largest, largest)
    return (codes.round() if dtype == torch.int8 else codes).to(dtype), scale


def assert_attends(out, q, *caches):
    k, v = (codes.cpu().double() * scale.cpu().double()[..., None] for codes, scale in caches)
    with torch.device("cpu"):
        exact, _ = definition(q.cpu().double(), k, v, causal=True)
        assert_near(out.cpu(), exact, definition(q.cpu(), k.to(q.dtype), v.to(q.dtype), causal=True)[0])


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("per_row", [False, True])
def test_an_append_quantizes_as_pytorch_does(device, dtype, per_row):
    q, k_new, v_new = randn((2, 9, 4, 32), (2, 9, 2, 32), (2, 9, 2, 32))
    fixed = None if per_row else torch.tensor([0.01, 0.03])
    expected = [quantize(x, dtype, fixed) for x in (k_new, v_new)]
    k, v = (torch.zeros(2, 12, 2, 32).to(dtype) for _ in range(2))
    scales = [torch.full((2, 12, 2), -1.0) if per_row else fixed for _ in range(2)]
    cache = {"k_lengths": int32(0, 0), "k_scale": scales[0], "v_scale": scales[1]}

    out = attnd.attention(q, k, v, k_new=k_new, v_new=v_new, causal=True, **cache)
    assert_attends(out, q, *expected)
    for codes, scale, (wanted_codes, wanted_scale) in zip((k, v), scales, expected, strict=True):
        assert torch.equal(codes[:, :9].view(torch.uint8), wanted_codes.view(torch.uint8))
        if per_row:
            assert torch.equal(scale[:, :9], wanted_scale) and (scale[:, 9:] == -1).all()


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_kv_cache_keeps_its_own_scales(dtype):
    q, k, v = randn((1, 1, 4, 32), (1, 70, 2, 32), (1, 70, 2, 32))
    with attnd.KVCache(1, 2, 32, dtype) as cache:
        assert cache.dtype == str(dtype).removeprefix("torch.")
        cache.append(0, k[:, :69], v[:, :69])
        assert_attends(cache.attend(0, q, k[:, 69:], v[:, 69:]), q, quantize(k, dtype), quantize(v, dtype))


def test_packed_keys_have_packed_scales(device):
    q, k, v = randn((7, 2, 16), (30, 2, 16), (30, 2, 16))
    (k, k_scale), (v, v_scale) = quantize(k, torch.int8), quantize(v, torch.int8)
    offsets = {"cu_seqlens_q": int32(0, 3, 7), "cu_seqlens_k": int32(0, 10, 30)}
    out = attnd.attention(q, k, v, k_scale=k_scale, v_scale=v_scale, causal=True, **offsets)
    assert_attends(out[None, 3:], q[None, 3:], (k[None, 10:], k_scale[10:]), (v[None, 10:], v_scale[10:]))


def test_a_compiled_append_writes_the_scales():
    q, k_new, v_new = randn((1, 3, 2, 16), (1, 3, 2, 16), (1, 3, 2, 16))
    k, v = (torch.zeros(1, 3, 2, 16, dtype=torch.int8) for _ in range(2))
    k_scale, v_scale, lengths = torch.zeros(1, 3, 2), torch.zeros(1, 3, 2), int32(0)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(q):
        cache = {"k_lengths": lengths, "k_scale": k_scale, "v_scale": v_scale}
        return attnd.attention(q, k, v, k_new=k_new, v_new=v_new, causal=True, **cache)

    assert_attends(step(q), q, quantize(k_new, torch.int8), quantize(v_new, torch.int8))
    assert torch.equal(v_scale, quantize(v_new, torch.int8)[1])


def test_autocast_leaves_the_codes_and_there_is_no_gradient():
    q, k, v = randn((1, 3, 2, 16), (1, 5, 2, 16), (1, 5, 2, 16), dtype=torch.float32)
    (k, k_scale), (v, v_scale) = caches = quantize(k, torch.int8), quantize(v, torch.int8)
    with torch.autocast("cpu", torch.bfloat16):
        out = attnd.attention(
            q.requires_grad_(), k, v, k_lengths=int32(5), k_scale=k_scale, v_scale=v_scale, causal=True
        )
    assert_attends(out.detach(), q.detach().bfloat16(), *caches)
    with pytest.raises(NotImplementedError, match="no backward pass over an 8-bit cache"):
        out.sum().backward()


def test_a_view_of_k_cannot_have_scales_of_its_own():
    q, new = randn((1, 1, 1, 24), (1, 1, 1, 24))
    k, k_scale = torch.zeros(1, 4, 1, 24, dtype=torch.int8), torch.zeros(1, 4, 1)
    cache = {"k_new": new, "v_new": new[..., :16], "k_lengths": int32(0), "k_scale": k_scale}
    with pytest.raises(attnd.InvalidError, match="v is a view of k"):
        attnd.attention(q, k, k[..., :16], v_scale=k_scale.clone(), **cache)
    codes, scale = quantize(new, torch.int8)
    assert_attends(attnd.attention(q, k, k[..., :16], **cache), q, (codes, scale), (codes[..., :16], scale))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, *FORMATS])
@pytest.mark.parametrize(
    ("dim", "queries", "page_size"),
    [
        (64, 1, 16),
        (72, 1, 64),
        (128, 1, 24),
        (128, 2, 256),
        (256, 1, 32),
        (64, 40, 7),
        (128, 40, 16),
        (576, 9, 64),
    ],
)
@pytest.mark.parametrize("masked", [False, True])
def test_long_caches_in_scattered_pages(dtype, dim, queries, page_size, masked):
    """There are so many sequences that a block has more keys than it looks up at once."""
    count, columns = 280, 3000 // page_size
    with torch.device("cuda"):
        q, k = randn((count, queries, 4, dim), (2 * columns, page_size, 1, dim), dtype=torch.bfloat16)
        k, scale = (k, torch.ones(k.shape[:3])) if dtype == torch.bfloat16 else quantize(k, dtype)
        v = k[..., :512] if dim > 512 else k.view(torch.uint8).roll(1, 0).view(dtype)
        table = torch.randint(len(k), (count, columns), dtype=torch.int32)
        lengths = torch.randint(2500, columns * page_size, (count,), dtype=torch.int32)
        firsts = torch.randint(4, (count,), dtype=torch.int32) ** 4
        shown = (torch.rand(count, 1, 1, 30) < (0.7 if masked else 1)).repeat_interleave(100, 3)
        options = {} if dtype == torch.bfloat16 else {"k_scale": scale, "v_scale": scale}
        options |= {"mask": shown[..., : columns * page_size]} if masked else {}
        out = attnd.attention(q, k, v, block_table=table, k_lengths=lengths, k_first=firsts, **options)

        for i in range(0, count, 31):
            rows = [
                x.float()[table[i]].flatten(0, 1)[None, firsts[i] : lengths[i]]
                for x in (k, v, scale[..., None])
            ]
            inputs = q[i, None].double(), rows[0].double() * rows[2], rows[1].double() * rows[2]
            mask = shown[i, None, :, :, : rows[0].shape[1]]
            rough, _ = definition(*(x.bfloat16() for x in inputs), mask=mask)
            assert_near(out[i, None], definition(*inputs, mask=mask)[0], rough)
