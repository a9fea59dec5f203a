/* Rows that a wave keeps in registers for as long as it runs, and its products with whole LDS tiles. For all
 * but the fallback variants: their tensors are aligned, and their dims are whole chunks. */
#pragma once

#include "kernels/gpu/attention/planes.h"
#include "kernels/gpu/attention/query_units.h"

enum {
    DEPTHS = DIV_UP(DIM, TILE_DEPTH) / DIM_WAVES,
    V_DEPTHS = DIV_UP(DIM_V, TILE_DEPTH),
};

struct resident {
    struct a_planes depth[DEPTHS - LDS_DEPTHS];
};

/* Waves that share out the dims take the depths in turn. */
KERNEL_INLINE uint32_t wave_depth(const struct block *block, int32_t depth)
{
    return (uint32_t)depth * DIM_WAVES + wave_dim_share(block);
}

KERNEL_INLINE uint32_t in_lds_lane(const struct block *block)
{
    return FRAG_LANES == WAVE_LANES ? thread_index() : block->wave * FRAG_LANES + lane_index() % FRAG_LANES;
}

KERNEL_INLINE struct planes resident_chunk(uint64_t row, bool fp32, int32_t dim)
{
    if (fp32)
        return planes_of(vec8_load_fp32(row + (uint32_t)dim * 4));
    return (struct planes){{*(const GLOBAL u32x4 *)(uintptr_t)(row + (uint32_t)dim * 2)}};
}

/* Dims past the end are zero here, so that the streamed rows may have any finite number there. */
KERNEL_INLINE struct a_planes a_planes_load(const struct block *block, const uint64_t (*rows)[FRAG_CHUNKS],
                                            uint32_t depth, int32_t dims, bool fp32)
{
    struct a_planes a;

    FOR_EACH (t, ROW_TILES) {
        FOR_EACH (i, FRAG_CHUNKS) {
            int32_t dim = (int32_t)(depth * TILE_DEPTH + frag_a_chunk(i) * CHUNK);
            struct planes planes = QUANTIZED
                                       ? (struct planes){{query_chunk(block, t, frag_a_row(i), rows[t][i],
                                                                      MIN(dim, dims - CHUNK))}}
                                       : resident_chunk(rows[t][i], fp32, MIN(dim, dims - CHUNK));

            FOR_EACH (plane, PLANES)
                a.frag[t][plane].chunk[i] = planes.chunk[plane] & (dim < dims ? ~0U : 0);
        }
        FOR_EACH (plane, PLANES)
            frag_a_arrange(a.frag[t][plane].chunk);
    }
    return a;
}

/* The dims that stay in LDS are loaded in rounds, since there are no registers for all of their loads to be
 * in flight. */
KERNEL_INLINE void resident_load_as(struct resident *resident, const struct block *block,
                                    const struct view *view, int32_t dims, bool fp32)
{
    enum {
        ROUND_DEPTHS = (SHAPE.in_lds % 64 == 0 ? 64 : 32) / TILE_DEPTH
    };
    _Static_assert(LDS_DEPTHS == 0 || PLANES == 1, "LDS keeps one plane");
    uint64_t rows[ROW_TILES][FRAG_CHUNKS];

    FOR_EACH (t, ROW_TILES)
        FOR_EACH (i, FRAG_CHUNKS)
            rows[t][i] = row_address(block, view, resident_row(block, t, frag_a_row(i)));
    FOR_EACH (kept, DEPTHS - LDS_DEPTHS)
        resident->depth[kept] = a_planes_load(block, rows, wave_depth(block, LDS_DEPTHS + kept), dims, fp32);
    NO_UNROLL for (int32_t first = 0; first < LDS_DEPTHS; first += ROUND_DEPTHS)
    {
        struct a_planes round[ROUND_DEPTHS];

        FOR_EACH (d, ROUND_DEPTHS)
            round[d] = a_planes_load(block, rows, wave_depth(block, first + d), dims, fp32);
        FOR_EACH (d, ROUND_DEPTHS)
            FOR_EACH (t, ROW_TILES)
                FOR_EACH (i, FRAG_CHUNKS)
                    block->header->in_lds[first + d][t][i][in_lds_lane(block)] = round[d].frag[t][0].chunk[i];
    }
}

KERNEL_INLINE void resident_load(struct resident *resident, const struct block *block,
                                 const struct view *view, int32_t dims)
{
    if (TYPE == TYPE_FP32 || (GENERAL && !BACKWARD && !QUANTIZED && view->type == TYPE_FP32))
        resident_load_as(resident, block, view, dims, true);
    else
        resident_load_as(resident, block, view, dims, false);
}

KERNEL_INLINE struct a_planes resident_depth(const struct block *block, const struct resident *resident,
                                             int depth)
{
    struct a_planes a;

    if (depth >= LDS_DEPTHS)
        return resident->depth[depth - LDS_DEPTHS];
    FOR_EACH (t, ROW_TILES)
        FOR_EACH (i, FRAG_CHUNKS)
            a.frag[t][0].chunk[i] = block->header->in_lds[depth][t][i][in_lds_lane(block)];
    return a;
}

KERNEL_INLINE void resident_mma_abt(const struct block *block, const struct resident *resident,
                                    const SHARED char *b_tiles, uint32_t side, struct scores *scores)
{
    *scores = (struct scores){0};
    FOR_EACH (depth, DEPTHS) {
        struct a_planes a = resident_depth(block, resident, depth);

        if (depth < V_DEPTHS || side == 0)
            planes_mma_abt(block, &a, b_tiles, wave_depth(block, depth), scores);
    }
}

KERNEL_INLINE void resident_mma_ab(const struct block *block, const struct scores *weights,
                                   const SHARED char *v_tiles, uint32_t side, struct acc *acc)
{
    planes_mma_ab(block, weights, v_tiles + wave_first_dim(block) * 2, side, acc);
}
