/* A fragment is one thread's part of a warpgroup's [64][n] matrix of floats: n / 2 registers. Each warp has
 * 16 rows, and each quad of lanes two of them. For lane l, register i holds
 *
 *     row     l / 4 + 8 * (i / 2 % 2)               i:   0 1 . . . . . . 4 5 . .      row l / 4
 *     column  l % 4 * 2 + 8 * (i / 4) + i % 2            2 3 . . . . . . 6 7 . .      row l / 4 + 8
 *
 * Packed in pairs, in order, the same registers are the left operand of another product. */
#pragma once

#include "kernels/gpu/hopper/lanes.h"
#include "kernels/gpu/hopper/producer.h"
#include "kernels/gpu/hopper/tile.h"
#include "kernels/gpu/hopper/wgmma.h"

#define WARP_ROWS 16
#define QUAD_LANES 4

/* Which of the thread's two rows a register is in. */
KERNEL_INLINE int fragment_half(int i)
{
    return i / 2 % 2;
}

/* A register's column, counted from the thread's first. */
KERNEL_INLINE int fragment_offset(int i)
{
    return i / 4 * 8 + i % 2;
}

KERNEL_INLINE int fragment_first_column(void)
{
    return (int)(thread_index() % QUAD_LANES) * 2;
}

/* Among the block's resident rows. */
KERNEL_INLINE int fragment_row(int half)
{
    int warp = (int)(thread_index() / WAVE_LANES - WARPGROUP_THREADS / WAVE_LANES);

    return warp * WARP_ROWS + (int)(lane_index() / QUAD_LANES) + 8 * half;
}

KERNEL_INLINE void fragment_pack(uint32_t *pairs, const float *values, int n)
{
    UNROLL
    for (int i = 0; i < n / 4; i++)
        pairs[i] = pair_pack(ELEMENT, values[2 * i], values[2 * i + 1]);
}

/* A warpgroup's part of one resident tensor. */
KERNEL_INLINE uint32_t resident_tile(int warpgroup, const struct ring *resident, int tensor)
{
    return ring_tile(resident) + tensor * LAYOUT.resident_bytes +
           warpgroup * WARPGROUP_ROWS * CHUNK_ROW_BYTES;
}

/* Starts dots = resident . tile, row by row. */
KERNEL_INLINE void mma_abt_start(float *dots, uint32_t resident, uint32_t tile)
{
    wgmma_discard(dots, STEP);
    wgmma_fence();
    UNROLL
    for (int column = 0; column < DIM; column += WGMMA_DEPTH) {
        uint64_t a = tile_descriptor(resident, tile_column_offset(RESIDENT_ROWS, column), RESIDENT_ROWS);
        uint64_t b = tile_descriptor(tile, tile_column_offset(STEP, column), STEP);

        wgmma_shared(STEP, dots, a, b, column > 0);
    }
    wgmma_commit();
}

/* Starts acc += weights * tile, or without `add`, acc = weights * tile. */
KERNEL_INLINE void mma_ab_start(float *acc, uint32_t *weights, uint32_t tile, bool add)
{
    wgmma_pin_operand(weights, STEP);
    wgmma_fence();
    UNROLL
    for (int row = 0; row < STEP; row += WGMMA_DEPTH)
        wgmma_registers(DIM, acc, &weights[row / 4], tile_descriptor(tile, row * CHUNK_ROW_BYTES, STEP),
                        add || row > 0);
    wgmma_commit();
}

/* The streamed rows that meet every row of a warpgroup. A tile among them needs no mask. */
KERNEL_INLINE struct range unmasked_range(int warpgroup, const SHARED struct work_tile *work)
{
    struct span span = work->span;
    int32_t row = work->row + warpgroup * WARPGROUP_ROWS;
    struct range unmasked = pass_reach(PASS, &span, (struct range){row + WARPGROUP_ROWS - 1, row + 1});

    return (struct range){(int32_t)wave_uniform(unmasked.begin), (int32_t)wave_uniform(unmasked.end)};
}

KERNEL_INLINE bool tile_is_within(struct range range, int32_t first)
{
    return first >= range.begin && first + STEP <= range.end;
}

/* One bit for each of a thread's columns in a row of a tile: those that lie less than `bound` past its first.
 */
KERNEL_INLINE uint64_t fragment_columns_below(int32_t bound)
{
    uint32_t clamped = CLAMP(bound, 0, STEP);

    return (1ULL << (clamped / 8 * 2 + MIN(clamped % 8, 2))) - 1;
}

/* Those of them that neither the window nor the sequence's end hides, in the tile that starts at `first`. */
KERNEL_INLINE uint64_t fragment_seen(const SHARED struct work_tile *work, int32_t first, int half)
{
    struct span span = work->span;
    int32_t row = work->row + fragment_row(half), column = first + fragment_first_column();
    struct range reach = pass_reach(PASS, &span, (struct range){row, row + 1});

    return fragment_columns_below(MAX(reach.end, 0) - column) & ~fragment_columns_below(reach.begin - column);
}

KERNEL_INLINE float fragment_select(uint64_t seen, int i, float value, float hidden)
{
    int bit = i / 4 * 2 + i % 2;

    return select_by_bit((uint32_t)(seen >> bit / 32 * 32), bit % 32, value, hidden);
}

KERNEL_INLINE void fragment_mask(float *values, const SHARED struct work_tile *work, int32_t first,
                                 float hidden)
{
    UNROLL
    for (int half = 0; half < 2; half++) {
        uint64_t seen = fragment_seen(work, first, half);

        UNROLL
        for (int i = 0; i < STEP / 2; i++)
            if (fragment_half(i) == half)
                values[i] = fragment_select(seen, i, values[i], hidden);
    }
}

/* The key's index minus the query's, given the streamed row's minus the resident row's in the first register.
 */
KERNEL_INLINE float fragment_distance(float first_distance, int i)
{
    float distance = first_distance + (float)(fragment_offset(i) - 8 * fragment_half(i));

    return pass_keeps_keys(PASS) ? -distance : distance;
}

KERNEL_INLINE float fragment_first_distance(const SHARED struct work_tile *work, int32_t first)
{
    return (float)(first + fragment_first_column() - work->row - fragment_row(0));
}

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
KERNEL_INLINE void fragment_store_row(GLOBAL uint16_t *row, int32_t columns, const float *acc, float factor)
{
    int first = fragment_first_column() * QUAD_LANES;

    UNROLL
    for (int column = 0; column < DIM; column += 32) {
        u32x4 words;

        UNROLL
        for (int w = 0; w < QUAD_LANES; w++)
            words[w] =
                pair_pack(ELEMENT, acc[column / 2 + 4 * w] * factor, acc[column / 2 + 4 * w + 1] * factor);
        words = quad_transpose(words);
        if (column < columns - first)
            *(GLOBAL u32x4 *)(row + first + column) = words;
    }
}

KERNEL_INLINE void fragment_store_fp32_row(GLOBAL float *row, int32_t columns, const float *acc, float factor)
{
    int first = fragment_first_column();

    UNROLL
    for (int column = 0; column < DIM; column += 8)
        if (column < columns)
            *(GLOBAL f32x2 *)(row + first + column) = (f32x2){acc[column / 2], acc[column / 2 + 1]} * factor;
}

/* Writes a work tile's resident rows of a result, each times its factor. */
KERNEL_INLINE void fragment_store(const struct view *view, int64_t dim, const SHARED struct work_tile *work,
                                  const float *acc, const float factors[2])
{
    struct span span = work->span;
    int32_t first = pass_keeps_keys(PASS) ? span.k_first : span.q_first;

    UNROLL
    for (int half = 0; half < 2; half++) {
        int32_t row = work->row + fragment_row(half);
        int32_t columns = row < pass_resident_length(PASS, &span) ? (int32_t)dim : 0;
        int64_t index = view_index(view, span.index, work->head, first + row, 0);

        // NOLINTNEXTLINE(misc-redundant-expression): PASS differs from module to module
        if (PASS == HOPPER_FORWARD && UNLIKELY(view->type == TYPE_FP32))
            fragment_store_fp32_row((GLOBAL float *)view->address + index, columns, acc + 2 * half,
                                    factors[half]);
        else
            fragment_store_row((GLOBAL uint16_t *)view->address + index, columns, acc + 2 * half,
                               factors[half]);
    }
}
