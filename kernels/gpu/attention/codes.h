/* The codes of an 8-bit cache on their way to LDS. fp16 holds every code exactly, and is the cheapest type to
 * turn them into. kernels/quantize.h has the formats. */
#pragma once

#include "kernels/gpu/attention/source.h"
#include "kernels/quantize.h"

#define EACH_BYTE(byte) ((byte) * 0x01010101U)

typedef _Float16 fp16x2 __attribute__((ext_vector_type(2)));

/* The upper bytes of four e4m3 codes as fp16: the sign, a bit that only NaN sets, and six more of the code.
 */
KERNEL_INLINE uint32_t e4m3_upper_bytes(uint32_t codes, uint32_t type)
{
    const uint32_t sizes = codes & EACH_BYTE(0x7F), signs = codes & EACH_BYTE(0x80);

    if (type == TYPE_FP8_E4M3)
        return signs | ((sizes | ((sizes + EACH_BYTE(1)) & EACH_BYTE(0x80))) >> 1 & EACH_BYTE(0x7F));

    const uint32_t nans = signs & ~(sizes + EACH_BYTE(0x7F));
    return signs | (codes >> 1 & EACH_BYTE(0x3F)) | (nans - (nans >> 7));
}

/* An int8 plus 128 is the lower byte of an fp16 from 1,024 up. e4m3's smallest codes become denormals, which
 * MI200's matrix cores would flush, so its unit is applied here. */
KERNEL_INLINE u32x4 codes_to_chunk(u32x2 codes, uint32_t type)
{
    const bool integers = type == TYPE_INT8;
    u32x4 chunk;

    FOR_EACH (i, 4) {
        const uint32_t four = codes[i / 2];
        const uint32_t lower = integers ? four ^ EACH_BYTE(0x80) : four << 7 & EACH_BYTE(0x80);
        const uint32_t upper = integers ? EACH_BYTE(0x64) : e4m3_upper_bytes(four, type);
        const fp16x2 pair = BIT_CAST(fp16x2, interleave_bytes(lower, upper, i % 2));

        chunk[i] =
            BIT_CAST(uint32_t, integers ? pair - (_Float16)(1024 + 128) : pair *(_Float16)code_unit(type));
    }
    return chunk;
}

/* A number of the block tile, as a scalar where the card multiplies those apart from its lanes. */
KERNEL_INLINE int32_t as_scalar(int32_t value)
{
    return SCALAR_LOADS ? uniform(value) : value;
}

/* Where the block tile's KV head has a key, in K, V or their scales. */
KERNEL_INLINE int64_t key_index(const struct block *block, const struct view *view, struct key_place place)
{
    return view_index(view, place.batch, as_scalar(block->block_tile->kv_head), (uint32_t)place.row, 0);
}

/* A key's scale in K, or in V. */
KERNEL_INLINE const GLOBAL float *side_scale(const struct block *block, uint32_t side, struct key_place place)
{
    const struct view *scales = side ? job_v_scale(block->job) : &block->job->k_scale;

    return (const GLOBAL float *)(uintptr_t)scales->address + key_index(block, scales, place);
}
