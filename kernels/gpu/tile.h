/* The tile layer: 16 x 16 matrices spread over the lanes of a wave, and the two products that attention is
 * made of. Each family implements it for its matrix cores.
 *
 * A wave holds some rows in its registers, while others stream past it through shared memory:
 *
 *     mma_abt    scores[resident row][streamed row] += frag_a[resident row][dim] * frag_b[streamed row][dim]
 *     mma_ab     acc[resident row][dim] += frag_p[resident row][streamed row] * frag_v[streamed row][dim]
 *
 * In the forward pass the first is Q K^T and the second P V. Every implementation leaves the result of the
 * first in the lanes where the second wants it, so frag_p_of() touches no memory. It takes weights that
 * are 1 + WEIGHT_EXCESS times too large.
 *
 * A tile_t is a lane's TILE_ELEMENTS of an fp32 tile. Element e lies in row lane_row(element_row(e)) and in
 * column lane_column() + element_column(e). Each run of TILE_RUN elements is side by side in one row.
 * tile_pack_row() gives a lane a run of a row in 16 bits, for storing.
 *
 * Operands move in chunks of eight 16-bit numbers. A frag_a or frag_b is TILE_DEPTH dims deep, and a
 * lane's chunk i of a frag_a is chunk frag_a_chunk(i) of its row frag_a_row(i), until frag_a_arrange() makes
 * them ready. Streamed rows lie in LDS tiles, whose layouts keep every access free of bank conflicts: a B
 * tile for mma_abt and a V tile for mma_ab. Both are written in patches, a chunk from each of PATCH_ROWS
 * rows.
 *
 * interleave_bytes(first, second, half) makes two 16-bit numbers from one half of each word: `first` has
 * their lower bytes, and `second` their upper.
 *
 * The includer defines these constants: TILE_FP16, false for bf16; DIM, the most dims of the first product,
 * or 0 for any; LDS_DIM, a multiple of 64; and WAVE_COLUMNS, the streamed rows that a wave takes at a time.
 */
#pragma once

#include "kernels/gpu/target.h"

#define TILE 16
#define CHUNK 8
#define CHUNK_BYTES 16
#define PATCH_ROWS 4

// NOLINTNEXTLINE(bugprone-macro-parentheses): `index` declares a variable
#define FOR_EACH(index, count) UNROLL for (int index = 0; index < (count); index++)

struct patch {
    u32x4 chunk[PATCH_ROWS];
};

KERNEL_INLINE uint32_t pack_operands(float low, float high)
{
    return TILE_FP16 ? pack_fp16(low, high) : pack_bf16(low, high);
}

#include FAMILY_HEADER(tile.h)

/* How many tiles of streamed rows one mma_ab takes, as arrays of frag_p and frag_v. */
#ifndef AB_TILES
#define AB_TILES 1
#endif

KERNEL_INLINE void b_tile_store(SHARED char *lds_tile, uint32_t row, uint32_t chunk,
                                const struct patch *patch)
{
    FOR_EACH (i, PATCH_ROWS)
        *(SHARED u32x4 *)(lds_tile + b_tile_offset(row + i, chunk)) = patch->chunk[i];
}

/* Over the lanes that share a row. */
KERNEL_INLINE float row_max(float x)
{
    for (uint32_t bit = ROW_LANES_APART; bit < ROW_LANES_APART * ROW_LANES; bit *= 2)
        x = __builtin_fmaxf(x, wave_read_float(x, lane_index() ^ bit));
    return x;
}

KERNEL_INLINE float row_sum(float x)
{
    for (uint32_t bit = ROW_LANES_APART; bit < ROW_LANES_APART * ROW_LANES; bit *= 2)
        x += wave_read_float(x, lane_index() ^ bit);
    return x;
}

/* A tile with one value in each of the lane's rows. */
KERNEL_INLINE tile_t tile_of_rows(const float values[LANE_ROWS])
{
    tile_t tile;

    FOR_EACH (e, TILE_ELEMENTS)
        tile[e] = values[element_row(e)];
    return tile;
}

/* A tile with one value in each column. `values` is aligned to 16 bytes. */
KERNEL_INLINE tile_t tile_of_columns(const SHARED float *values)
{
    typedef float run_t __attribute__((ext_vector_type(MIN(TILE_RUN, 4))));
    const int length = MIN(TILE_RUN, 4);
    tile_t tile;

    FOR_EACH (e, TILE_ELEMENTS)
        tile[e] =
            (*(const SHARED run_t *)(values + lane_column() + element_column(e - e % length)))[e % length];
    return tile;
}

KERNEL_INLINE tile_t tile_exp2(tile_t tile)
{
    FOR_EACH (e, TILE_ELEMENTS)
        tile[e] = fast_exp2(tile[e]);
    return tile;
}

/* A tile on its way to the same lanes of another wave. */
struct exchange_tile {
    f32x4 part[TILE_ELEMENTS / 4][WAVE_LANES];
};

KERNEL_INLINE void exchange_tile_store(SHARED struct exchange_tile *exchange_tile, tile_t tile)
{
    FOR_EACH (i, TILE_ELEMENTS / 4)
        exchange_tile->part[i][lane_index()] =
            (f32x4){tile[4 * i], tile[4 * i + 1], tile[4 * i + 2], tile[4 * i + 3]};
}

KERNEL_INLINE tile_t exchange_tile_load(const SHARED struct exchange_tile *exchange_tile)
{
    tile_t tile;

    FOR_EACH (i, TILE_ELEMENTS / 4) {
        f32x4 part = exchange_tile->part[i][lane_index()];

        FOR_EACH (j, 4)
            tile[4 * i + j] = part[j];
    }
    return tile;
}
