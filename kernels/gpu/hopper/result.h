/* Stores a consumer's accumulators at a work tile's destination. */
#pragma once

#include "kernels/gpu/hopper/fragment.h"

/* Word w of lane l and word l of lane w change places, within each quad. */
KERNEL_INLINE u32x4 quad_transpose(u32x4 words)
{
    UNROLL
    for (int flip = 1; flip < QUAD_LANES; flip *= 2) {
        bool upper = thread_index() & flip;

        UNROLL
        for (int w = 0; w < QUAD_LANES; w++) {
            if (w & flip)
                continue;
            uint32_t received = wave_exchange_bits(upper ? words[w] : words[w + flip], flip);
            words[w] = upper ? received : words[w];
            words[w + flip] = upper ? words[w + flip] : received;
        }
    }
    return words;
}

/* The lanes of a quad exchange pairs, so that each stores 16 contiguous bytes. */
KERNEL_INLINE void row_store(GLOBAL uint16_t *row, int first, int32_t columns, const float *acc, int n,
                             float factor)
{
    UNROLL
    for (int column = 0; column < n; column += 32) {
        u32x4 words;

        UNROLL
        for (int w = 0; w < QUAD_LANES; w++)
            words[w] =
                pair_pack(ELEMENT, acc[column / 2 + 4 * w] * factor, acc[column / 2 + 4 * w + 1] * factor);
        vector_store_if(row + first * QUAD_LANES + column, quad_transpose(words),
                        column < columns - first * QUAD_LANES);
    }
}

KERNEL_INLINE void row_store_fp32(GLOBAL float *row, int first, int32_t columns, const float *acc, int n,
                                  float factor)
{
    UNROLL
    for (int column = 0; column < n; column += 8)
        if (column < columns)
            *(GLOBAL f32x2 *)(row + first + column) = (f32x2){acc[column / 2], acc[column / 2 + 1]} * factor;
}

KERNEL_INLINE GLOBAL void *rows_at(const SHARED struct rows *rows, int row)
{
    return (GLOBAL void *)(rows->address + row * rows->stride_bytes);
}

/* Writes `n` accumulators of each row, times the row's factor, from column `start` on but not past `dim`. */
KERNEL_INLINE void result_store(const SHARED struct destination *to, const SHARED struct rows *rows,
                                int start, int32_t dim, const float *acc, int n, const float factors[2])
{
    uint32_t thread = thread_index_here();
    int first = fragment_first_column(thread);
    GLOBAL void *at[2];
    int32_t columns[2];

    UNROLL
    for (int half = 0; half < 2; half++) {
        at[half] = rows_at(rows, fragment_row(thread, half));
        columns[half] = fragment_row(thread, half) < to->rows ? dim - start : 0;
    }
    if (UNLIKELY(wave_any(to->is_fp32))) {
        row_store_fp32((GLOBAL float *)at[0] + start, first, columns[0], acc, n, factors[0]);
        row_store_fp32((GLOBAL float *)at[1] + start, first, columns[1], acc + 2, n, factors[1]);
    } else {
        row_store((GLOBAL uint16_t *)at[0] + start, first, columns[0], acc, n, factors[0]);
        row_store((GLOBAL uint16_t *)at[1] + start, first, columns[1], acc + 2, n, factors[1]);
    }
}
