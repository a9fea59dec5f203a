/* Rows that a wave keeps in registers for as long as it runs, and its products with whole LDS tiles. For all
 * but the fallback variants: their tensors are aligned, and their dims are whole chunks. */
#pragma once

#include "kernels/gpu/attention/source.h"
#include "kernels/gpu/vec8.h"

enum {
    DEPTHS = WIDTH / TILE_DEPTH
};

struct resident {
    struct frag_a frag_a[ROW_TILES][DEPTHS - LDS_DEPTHS];
};

KERNEL_INLINE uint32_t in_lds_lane(const struct block *block)
{
    return FRAG_LANES == WAVE_LANES ? thread_index() : block->wave * FRAG_LANES + lane_index() % FRAG_LANES;
}

KERNEL_INLINE u32x4 resident_chunk(uint64_t row, bool fp32, int32_t dim)
{
    if (!fp32)
        return *(const GLOBAL u32x4 *)(uintptr_t)(row + (uint32_t)dim * 2);

    f32x8 vec8 = vec8_load_fp32(row + (uint32_t)dim * 4);
    u32x4 chunk;
    FOR_EACH (i, 4)
        chunk[i] = pack_operands(vec8[2 * i], vec8[2 * i + 1]);
    return chunk;
}

/* Dims past the end are zero here, so that the streamed rows may have any finite number there. */
KERNEL_INLINE struct frag_a frag_a_load(const uint64_t rows[FRAG_CHUNKS], int32_t depth, int32_t dims,
                                        bool fp32)
{
    struct frag_a frag_a;

    FOR_EACH (i, FRAG_CHUNKS) {
        int32_t dim = depth * TILE_DEPTH + (int32_t)frag_a_chunk(i) * CHUNK;

        frag_a.chunk[i] = resident_chunk(rows[i], fp32, MIN(dim, dims - CHUNK)) & (dim < dims ? ~0U : 0);
    }
    frag_a_arrange(frag_a.chunk);
    return frag_a;
}

/* The dims that stay in LDS are loaded in rounds, since there are no registers for all of their loads to be
 * in flight. */
KERNEL_INLINE void resident_load_as(struct resident *resident, const struct block *block,
                                    const struct view *view, int32_t dims, bool fp32)
{
    enum {
        ROUND_DEPTHS = (SHAPE.in_lds % 64 == 0 ? 64 : 32) / TILE_DEPTH
    };
    uint64_t rows[ROW_TILES][FRAG_CHUNKS];

    FOR_EACH (t, ROW_TILES) {
        FOR_EACH (i, FRAG_CHUNKS)
            rows[t][i] = row_address(block, view, resident_row(block, t, frag_a_row(i)));
        FOR_EACH (kept, DEPTHS - LDS_DEPTHS)
            resident->frag_a[t][kept] = frag_a_load(rows[t], LDS_DEPTHS + kept, dims, fp32);
    }
    NO_UNROLL for (int32_t first = 0; first < LDS_DEPTHS; first += ROUND_DEPTHS)
    {
        struct frag_a round[ROUND_DEPTHS][ROW_TILES];

        FOR_EACH (d, ROUND_DEPTHS)
            FOR_EACH (t, ROW_TILES)
                round[d][t] = frag_a_load(rows[t], first + d, dims, fp32);
        FOR_EACH (d, ROUND_DEPTHS)
            FOR_EACH (t, ROW_TILES)
                FOR_EACH (i, FRAG_CHUNKS)
                    block->header->in_lds[first + d][t][i][in_lds_lane(block)] = round[d][t].chunk[i];
    }
}

KERNEL_INLINE void resident_load(struct resident *resident, const struct block *block,
                                 const struct view *view, int32_t dims)
{
    if (GENERAL && !BACKWARD && view->type == TYPE_FP32)
        resident_load_as(resident, block, view, dims, true);
    else
        resident_load_as(resident, block, view, dims, false);
}

KERNEL_INLINE struct frag_a resident_frag_a(const struct block *block, const struct resident *resident,
                                            int row_tile, int depth)
{
    struct frag_a frag_a;

    if (depth >= LDS_DEPTHS)
        return resident->frag_a[row_tile][depth - LDS_DEPTHS];
    FOR_EACH (i, FRAG_CHUNKS)
        frag_a.chunk[i] = block->header->in_lds[depth][row_tile][i][in_lds_lane(block)];
    return frag_a;
}

KERNEL_INLINE void resident_mma_abt(const struct block *block, const struct resident *resident,
                                    const SHARED char *lds_tile, struct scores *scores)
{
    lds_tile += B_TILE_BYTES(wave_first_column(block));
    *scores = (struct scores){0};
    FOR_EACH (depth, DEPTHS) {
        struct frag_a frag_a[ROW_TILES];

        FOR_EACH (t, ROW_TILES)
            frag_a[t] = resident_frag_a(block, resident, t, depth);
        FOR_EACH (c, COLUMN_TILES) {
            struct frag_b frag_b = frag_b_load(lds_tile, c, depth);

            FOR_EACH (t, ROW_TILES)
                scores->tile[t][c] = mma_abt(scores->tile[t][c], &frag_a[t], &frag_b);
        }
    }
}

KERNEL_INLINE void resident_mma_ab(const struct block *block, const struct scores *scores,
                                   const SHARED char *lds_tile, struct acc *acc)
{
    lds_tile +=
        V_TILE_BYTES(wave_first_column(block)) + (DIM_CHUNK == WIDTH ? 0 : block->block_tile->first_dim * 2);
    FOR_EACH (c, COLUMN_TILES) {
        struct frag_p weights[ROW_TILES];

        FOR_EACH (t, ROW_TILES)
            weights[t] = frag_p_of(scores->tile[t][c]);
        FOR_EACH (d, DIM_CHUNK_TILES) {
            struct frag_v frag_v = frag_v_load(lds_tile, c, d);

            FOR_EACH (t, ROW_TILES)
                acc->tile[t][d] = mma_ab(acc->tile[t][d], &weights[t], &frag_v);
        }
    }
}

/* A thread fetches one chunk from each of THREAD_ROWS rows in a row, or nothing if a step is too small to go
 * round. */
enum {
    THREAD_ROWS = MAX(STEP * ROW_CHUNKS / SIDE_THREADS, PATCH_ROWS)
};

_Static_assert((THREAD_ROWS & (THREAD_ROWS - 1)) == 0, "images permute the bits of a row's number");

KERNEL_INLINE uint32_t thread_chunk(void)
{
    return thread_index() % ROW_CHUNKS;
}

KERNEL_INLINE uint32_t thread_first_row(void)
{
    return thread_index() % SIDE_THREADS / ROW_CHUNKS * THREAD_ROWS;
}

KERNEL_INLINE bool thread_fetches(const struct block *block)
{
    enum {
        FETCHING_WAVES = STEP / THREAD_ROWS * ROW_CHUNKS / WAVE_LANES
    };

    return block->wave % (WAVES / 2) < FETCHING_WAVES;
}

/* Where in a row the thread's chunk comes from: past the end, the last chunk again. */
KERNEL_INLINE uint32_t thread_chunk_offset(const struct block *block)
{
    return MIN(thread_chunk() * CHUNK, (uint32_t)side_dims(block->job, own_side(block)) - CHUNK) * 2;
}
