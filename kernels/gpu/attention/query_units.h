/* The queries of an 8-bit cache are multiplied in fp16, whatever their type. So that its range does not show,
 * each row counts in a unit of its own: the power of two that brings its largest element to between 2^14 and
 * 2^15. Every bf16 element that could matter beside that one is then exact. */
#pragma once

#include "kernels/gpu/attention/block_tile.h"
#include "kernels/gpu/vec8.h"

#define QUERY_LARGEST_EXPONENT 14

/* A fallback has zeros past the row's end. Any other variant must stay within it, and does not branch on the
 * type, so that its loads can be in flight together. */
KERNEL_INLINE f32x8 query_load(const struct job *job, uint64_t row, int32_t dim)
{
    if (FALLBACK)
        return vec8_load(row, job->q.type, job->q.column, dim, (int32_t)job->dim);

    const bool fp32 = job->q.type == TYPE_FP32;
    const GLOBAL u32x4 *chunks = (const GLOBAL u32x4 *)(uintptr_t)(row + (uint32_t)dim * (fp32 ? 4 : 2));
    const u32x4 first = chunks[0], second = chunks[fp32];
    f32x8 numbers;

    FOR_EACH (i, CHUNK) {
        const uint16_t half = (uint16_t)(first[i / 2] >> i % 2 * 16);
        const uint32_t bits = fp32 ? (i < 4 ? first : second)[i % 4] : (uint32_t)half << 16;

        numbers[i] = job->q.type == TYPE_FP16 ? (float)BIT_CAST(_Float16, half) : BIT_CAST(float, bits);
    }
    return numbers;
}

KERNEL_INLINE SHARED float *query_unit(const struct block *block, int row_tile, int r)
{
    return &block->header->query_units[block->wave][row_tile * TILE + lane_row(r)];
}

/* The lanes that share a row take its chunks in turn. */
KERNEL_INLINE void query_units_choose(const struct block *block)
{
    enum {
        ROUND_CHUNKS = FALLBACK ? 1 : 4 /* that a lane loads at once */
    };
    const struct job *job = block->job;
    const int32_t dims = uniform((int32_t)job->dim), first = (int32_t)lane_column() / TILE_RUN * CHUNK;

    FOR_EACH_ROW (t, r) {
        const uint64_t row = row_address(block, &job->q, resident_row(block, t, r));
        float largest = 0x1p-112F;

        NO_UNROLL for (int32_t dim = first; dim < dims; dim += ROUND_CHUNKS * ROW_LANES * CHUNK)
        {
            FOR_EACH (chunk, ROUND_CHUNKS) {
                const f32x8 numbers =
                    query_load(job, row, chunk ? MIN(dim + chunk * ROW_LANES * CHUNK, dims - CHUNK) : dim);

                FOR_EACH (i, CHUNK)
                    largest = __builtin_fmaxf(largest, __builtin_fabsf(numbers[i]));
            }
        }

        const uint32_t exponent = BIT_CAST(uint32_t, row_max(largest)) >> 23;
        if (lane_column() == 0)
            *query_unit(block, t, r) = BIT_CAST(float, (exponent - QUERY_LARGEST_EXPONENT) << 23);
    }
    wave_barrier();
}

/* A chunk of one of this lane's rows, which lies at `row`, in its unit. */
KERNEL_INLINE u32x4 query_chunk(const struct block *block, int row_tile, int r, uint64_t row, int32_t dim)
{
    const float inverse = BIT_CAST(float, (254U << 23) - BIT_CAST(uint32_t, *query_unit(block, row_tile, r)));
    const f32x8 numbers = query_load(block->job, row, dim) * inverse;
    u32x4 chunk;

    FOR_EACH (i, 4)
        chunk[i] = pack_fp16(numbers[2 * i], numbers[2 * i + 1]);
    return chunk;
}
