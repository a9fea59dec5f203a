"""attnd.flash_attn against what flash-attention 2 documents."""

import inspect
import itertools
import math

import attnd
import pytest
import torch
from attnd import flash_attn as flash
from support import assert_near, assert_same_function, definition, int32, randn

OPTIONS = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {OPTIONS}",
    "flash_attn_kvpacked_func": f"q, kv, {OPTIONS}",
    "flash_attn_qkvpacked_func": f"qkv, {OPTIONS}",
    "flash_attn_varlen_func": f"q, k, v, {LENGTHS}, {OPTIONS}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {LENGTHS}, {OPTIONS}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {OPTIONS}",
    "flash_attn_with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
    "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, "
    "causal=False, window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, "
    "num_splits=0, return_softmax_lse=False",
}


@pytest.mark.parametrize("name", flash.__all__)
def test_signatures(name):
    parameters = inspect.signature(getattr(flash, name)).parameters.values()
    assert ", ".join(str(each.replace(annotation=each.empty)) for each in parameters) == SIGNATURES[name]


@pytest.fixture(params=["plain", "causal", "all"])
def options(request, device):
    """The same options in flash-attention's words, and in the definition's."""
    if request.param != "all":
        return [{"causal": request.param == "causal"}] * 2
    slopes = torch.rand(4) / 4
    return (
        {
            "softmax_scale": 0.1,
            "window_size": (9, 2),
            "softcap": 3.0,
            "alibi_slopes": slopes,
            "deterministic": True,
        },
        {"scale": 0.1, "window_left": 9, "window_right": 2, "softcap": 3.0, "alibi": slopes},
    )


def test_dense_forms(options):
    given, meant = options
    q, kv, qkv = randn((2, 30, 4, 64), (2, 21, 2, 2, 64), (2, 21, 3, 4, 64))

    def expected(*inputs):
        return definition(*inputs, **meant)[0]

    assert_same_function(lambda *x: flash.flash_attn_func(*x, **given), expected, q, *kv.unbind(2))
    assert_same_function(
        lambda *x: flash.flash_attn_kvpacked_func(*x, **given),
        lambda q, kv: expected(q, *kv.unbind(2)),
        q,
        kv,
    )
    assert_same_function(
        lambda x: flash.flash_attn_qkvpacked_func(x, **given), lambda x: expected(*x.unbind(2)), qkv
    )


def each_sequence(q, k, v, q_offsets, k_offsets, **options):
    spans = zip(itertools.pairwise(q_offsets.tolist()), itertools.pairwise(k_offsets.tolist()), strict=True)
    return torch.cat(
        [definition(q[None, a:b], k[None, c:d], v[None, c:d], **options)[0][0] for (a, b), (c, d) in spans]
    )


def test_packed_forms(options):
    given, meant = options
    q, kv, qkv = randn((30, 4, 64), (50, 2, 2, 64), (50, 3, 4, 64))
    q_offsets, k_offsets = int32(0, 9, 9, 30), int32(0, 4, 10, 50)
    lengths = q_offsets, k_offsets, 21, k_offsets.diff().max()
    assert_same_function(
        lambda *x: flash.flash_attn_varlen_func(*x, *lengths, **given),
        lambda *x: each_sequence(*x, q_offsets, k_offsets, **meant),
        *(q, *kv.unbind(1)),
    )
    assert_same_function(
        lambda *x: flash.flash_attn_varlen_kvpacked_func(*x, *lengths, **given),
        lambda q, kv: each_sequence(q, *kv.unbind(1), q_offsets, k_offsets, **meant),
        *(q, kv),
    )
    assert_same_function(
        lambda x: flash.flash_attn_varlen_qkvpacked_func(x, k_offsets, 40, **given),
        lambda x: each_sequence(*x.unbind(1), k_offsets, k_offsets, **meant),
        qkv,
    )


def test_packed_queries_over_pages(device):
    q, k, v = randn((12, 4, 64), *[(4, 16, 2, 64)] * 2, dtype=torch.float32)
    offsets, table = (int32(0, 5, 12), int32(0, 20, 29)), int32([3, 1], [0, 2])
    got = flash.flash_attn_varlen_func(q, k, v, *offsets, 7, 20, causal=True, block_table=table)
    k, v = (torch.cat((x[3], x[1, :4], x[0, :9])) for x in (k, v))
    torch.testing.assert_close(got, each_sequence(q, k, v, *offsets, causal=True), atol=1e-4, rtol=1e-4)


def test_the_results_of_return_attn_probs(device):
    q, k, v = randn((2, 12, 4, 64), (2, 9, 2, 64), (2, 9, 2, 64), dtype=torch.float32)
    out, lse, signs = flash.flash_attn_func(q, k, v, 0.3, causal=True, return_attn_probs=True)
    expected, expected_lse = definition(q, k, v, causal=True, keep=signs >= 0, dropout=0.3)
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(lse[..., 3:], expected_lse[..., 3:].float(), atol=1e-4, rtol=1e-4)
    assert (lse[..., :3] == math.inf).all()

    offsets = int32(0, 2, 12), int32(0, 6, 9)
    out, lse, signs = flash.flash_attn_varlen_func(
        q[0], k[0], v[0], *offsets, 10, 6, 0.3, return_attn_probs=True
    )
    assert (lse.shape, signs.shape) == ((4, 12), (2, 4, 10, 6))
    expected = definition(q[:1, 2:], k[:1, 6:], v[:1, 6:], keep=signs[1:, :, :, :3] >= 0, dropout=0.3)[0]
    torch.testing.assert_close(out[2:], expected[0], atol=1e-4, rtol=1e-4)


def rotated(x, angles, interleaved):
    """Turns pairs of x, [length, heads, head dim], as complex numbers by `angles`, [length or 1, pairs]."""
    pairs, result = torch.arange(angles.shape[1]), x.double()
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = (
        torch.complex(result[..., real], result[..., imaginary])
        * torch.complex(angles.cos(), angles.sin())[:, None]
    )
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result.to(x.dtype)


@pytest.mark.parametrize("storage", ["dense", "indexed", "paged", "padded"])
@pytest.mark.parametrize("rotary", [None, "interleaved", "halves"])
@pytest.mark.parametrize("causal", [False, True])
def test_kvcache(device, storage, rotary, causal):
    q, k, v, *caches = randn((2, 3, 4, 64), *[(2, 3, 2, 64)] * 2, *[(3, 48, 2, 64)] * 2)
    lengths, slots, pads, angles = [30, 7], [0, 1], [0, 0], torch.rand(48, 16, dtype=torch.float64) * 6
    expected_caches, stored, given = [cache.clone() for cache in caches], caches, {}
    if storage == "indexed":
        slots = [2, 0]
        given["cache_batch_idx"] = int32(*slots)
    elif storage == "paged":
        slots, stored = [1, 0], [cache.view(9, 16, 2, 64) for cache in caches]
        given["block_table"] = int32([3, 4, 5], [0, 1, 2])
    elif storage == "padded":
        pads = [11, 7]
        given["cache_leftpad"] = int32(*pads)
    interleaved = rotary == "interleaved"
    if rotary:
        given.update(
            rotary_cos=angles.cos().float(), rotary_sin=angles.sin().float(), rotary_interleaved=interleaved
        )

    out, lse = flash.flash_attn_with_kvcache(
        q, *stored, k, v, cache_seqlens=int32(*lengths), causal=causal, return_softmax_lse=True, **given
    )
    for row, (length, slot, pad) in enumerate(zip(lengths, slots, pads, strict=True)):
        query, key, new = q[row], k[row], slice(length, length + 3)
        if rotary:
            query = rotated(query, angles[new] if causal else angles[new][:1], interleaved)
            key = rotated(key, angles[new], interleaved)
        expected_caches[0][slot, new], expected_caches[1][slot, new] = key, v[row]
        inputs = query[None], *(cache[None, slot, pad : new.stop] for cache in expected_caches)
        exact, exact_lse = definition(*(x.double() for x in inputs), causal=causal)
        assert_near(out[row, None], exact, definition(*inputs, causal=causal)[0])
        torch.testing.assert_close(lse[row], exact_lse[0].float(), atol=2e-3, rtol=2e-3)
    torch.testing.assert_close(caches, expected_caches)


def test_kvcache_lengths_may_be_one_number_or_none(device):
    q, k, v = randn((2, 1, 4, 64), *[(2, 40, 2, 64)] * 2, dtype=torch.float32)
    for length in (None, 17):
        got = flash.flash_attn_with_kvcache(q.requires_grad_(), k, v, cache_seqlens=length)
        assert not got.requires_grad
        torch.testing.assert_close(got, definition(q, k[:, :length], v[:, :length])[0], atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="cache_seqlens: is missing"):
        flash.flash_attn_with_kvcache(q, k, v, k[:, :1], v[:, :1])


def test_compile_kvcache_without_a_graph_break(device):
    q, k, v, *caches = randn((2, 1, 4, 64), *[(2, 1, 2, 64)] * 2, *[(2, 40, 2, 64)] * 2)
    copies, lengths = [cache.clone() for cache in caches], int32(5, 20)
    compiled = torch.compile(flash.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    got = compiled(q, *caches, k, v, cache_seqlens=lengths)
    torch.testing.assert_close(got, flash.flash_attn_with_kvcache(q, *copies, k, v, cache_seqlens=lengths))
    torch.testing.assert_close(caches, copies, atol=0, rtol=0)


def test_autocast_changes_nothing(device):
    q, k, v = randn(*[(1, 5, 2, 16)] * 3)
    wanted = flash.flash_attn_func(q, k, v)
    with torch.autocast(device.type, dtype=torch.float16):
        assert torch.equal(flash.flash_attn_func(q, k, v), wanted)
        assert_near(flash.flash_attn_with_kvcache(q, k, v), wanted.double(), wanted)


def test_errors_name_the_callers_arguments(device):
    q, new, cache = randn((2, 1, 4, 16), (2, 1, 2, 16), (2, 8, 2, 16))
    rows, offsets, table = q.expand(2, 3, 4, 16), int32(0, 2), torch.ones(4, 8)

    def cached(*arguments, **named):
        return flash.flash_attn_with_kvcache(q, cache, cache.clone(), *arguments, **named)

    for message, call in {
        "cache_seqlens: is 9": lambda: cached(cache_seqlens=9),
        "cache_seqlens: is 8 and k adds 1": lambda: cached(new, new, cache_seqlens=8),
        "cache_seqlens: dtype": lambda: cached(cache_seqlens=torch.tensor([1.0, 2.0])),
        "cache_leftpad: ": lambda: cached(cache_leftpad=int32(0, 0, 0)),
        "cache_batch_idx: ": lambda: cached(cache_batch_idx=int32(0, 0, 0)),
        "k: .* k_cache": lambda: cached(q, new, cache_seqlens=1),
        "rotary_cos: has 4 rows": lambda: cached(new, new, table, table, cache_seqlens=4),
        "softmax_scale: ": lambda: flash.flash_attn_func(q, new, new, softmax_scale=math.inf),
        "dropout_p: ": lambda: flash.flash_attn_func(q, new, new, dropout_p=1.5),
        "alibi_slopes: ": lambda: flash.flash_attn_func(q, new, new, alibi_slopes=torch.ones(3)),
        "kv: ": lambda: flash.flash_attn_kvpacked_func(q, torch.stack((new, new), 2).half()),
        "cu_seqlens: ": lambda: flash.flash_attn_varlen_qkvpacked_func(rows, offsets.float(), 2),
    }.items():
        with pytest.raises(attnd.InvalidError, match="^" + message):
            call()


def test_merge_takes_the_lse_of_a_part_with_no_keys(device):
    q, k, v = randn(*[(1, 8, 2, 16)] * 3)
    full, empty = (
        flash.flash_attn_with_kvcache(q, k, v, cache_seqlens=n, return_softmax_lse=True) for n in (8, 0)
    )
    torch.testing.assert_close(attnd.merge(*full, *empty), full)
    torch.testing.assert_close(attnd.merge(*empty, *full), full)
