/* A fragment is one thread's part of a warpgroup's [64][n] matrix of floats: n / 2 registers. Each warp has
 * 16 rows, and each quad of lanes two of them. For lane l, register i holds
 *
 *     row     l / 4 + 8 * (i / 2 % 2)               i:   0 1 . . . . . . 4 5 . .      row l / 4
 *     column  l % 4 * 2 + 8 * (i / 4) + i % 2            2 3 . . . . . . 6 7 . .      row l / 4 + 8
 *
 * Packed in pairs, in order, the same registers are the left operand of another product. */
#pragma once

#include "kernels/gpu/hopper/lanes.h"
#include "kernels/gpu/hopper/ring.h"
#include "kernels/gpu/hopper/tile.h"
#include "kernels/gpu/hopper/wgmma.h"

#define WARP_ROWS 16
#define QUAD_LANES 4

/* A word with a bit for each register covers 64 columns. */
#define WORD_REGISTERS 32
#define STEP_WORDS DIV_UP(STEP / 2, WORD_REGISTERS)
#define MAX_STEP_WORDS (MAX_STEP / 2 / WORD_REGISTERS)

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

KERNEL_INLINE int fragment_first_column(uint32_t thread)
{
    return (int)(thread % QUAD_LANES) * 2;
}

/* The warp's first row, among the block's resident rows. */
KERNEL_INLINE int warp_first_row(uint32_t thread)
{
    uint32_t row = (thread - WARPGROUP_THREADS) / WAVE_LANES * WARP_ROWS;

    return (int)(DIM_SPLITS > 1 ? row % WARPGROUP_ROWS : row);
}

KERNEL_INLINE int fragment_row(uint32_t thread, int half)
{
    return warp_first_row(thread) + (int)(thread % WAVE_LANES / QUAD_LANES) + 8 * half;
}

KERNEL_INLINE void fragment_pack(uint32_t *pairs, const float *values, int n)
{
    UNROLL
    for (int i = 0; i < n / 4; i++)
        pairs[i] = pair_pack(ELEMENT, values[2 * i], values[2 * i + 1]);
}

/* Starts dots = resident . streamed, row by row, for one tensor of each side. Consumers that split the dims
 * take half of the columns of each chunk. */
KERNEL_INLINE void mma_abt_start(float *dots, int consumer, const struct ring *resident,
                                 const struct ring *streamed)
{
    int tensor = streamed->name - RING_STREAM, width = CHUNK_COLUMNS / DIM_SPLITS;
    uint32_t within = consumer % DIM_SPLITS * width * 2;
    uint32_t a = ring_resident_tile(resident, tensor) +
                 consumer / DIM_SPLITS * WARPGROUP_ROWS * CHUNK_ROW_BYTES + within;
    uint32_t b = ring_tile(streamed) + within;

    wgmma_discard(dots, STEP);
    wgmma_fence();
    UNROLL
    for (int depth = 0; depth < (tensor ? DIM_V : DIM) / DIM_SPLITS; depth += WGMMA_DEPTH) {
        int column = depth / width * CHUNK_COLUMNS + depth % width;

        wgmma_shared(STEP, dots, tile_descriptor(a, tile_column_offset(SHAPE.rows, column), SHAPE.rows),
                     tile_descriptor(b, tile_column_offset(STEP, column), STEP), depth > 0);
    }
    wgmma_commit();
}

/* Starts acc += weights * tile for n columns, or without `add`, acc = weights * tile. */
KERNEL_INLINE void mma_ab_start(float *acc, int n, uint32_t *weights, uint32_t tile, bool add)
{
    wgmma_pin_operand(weights, STEP);
    wgmma_fence();
    UNROLL
    for (int row = 0; row < STEP; row += WGMMA_DEPTH)
        wgmma_registers(n, acc, &weights[row / 4], tile_descriptor(tile, row * CHUNK_ROW_BYTES, STEP),
                        add || row > 0);
    wgmma_commit();
}

/* The key's index minus the query's, given the streamed row's minus the resident row's in the first register.
 */
KERNEL_INLINE float fragment_distance(float first_distance, int i)
{
    float distance = first_distance + (float)(fragment_offset(i) - 8 * fragment_half(i));

    return KEEPS_KEYS ? -distance : distance;
}

KERNEL_INLINE float fragment_first_distance(const SHARED struct work_tile *work, int32_t first)
{
    uint32_t thread = thread_index_here();

    return (float)(first + fragment_first_column(thread) - work->row - fragment_row(thread, 0));
}
