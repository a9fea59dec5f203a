/* planes.h's two products in fp32, for a family that multiplies in fp32 anyway. It adds the planes up again,
 * and then takes one product in place of six. */
#pragma once

#include "kernels/gpu/attention/source.h"

KERNEL_INLINE void planes_mma_abt(const struct block *block, const struct a_planes *a,
                                  const SHARED char *b_tiles, uint32_t depth, struct scores *scores)
{
    b_tiles += B_TILE_BYTES(wave_first_column(block));
    FOR_EACH (c, COLUMN_TILES) {
        struct frag_b frag_b[PLANES];

        FOR_EACH (plane, PLANES)
            frag_b[plane] = frag_b_load(b_tiles + plane * B_TILE_BYTES(STEP), c, depth);
        FOR_EACH (t, ROW_TILES)
            scores->tile[t][c] += product_abt_fp32(a->frag[t], frag_b);
    }
}

KERNEL_INLINE void planes_mma_ab(const struct block *block, const struct scores *weights,
                                 const SHARED char *v_tiles, uint32_t side, struct acc *acc)
{
    v_tiles += V_TILE_BYTES(wave_first_column(block));
    FOR_EACH (c, COLUMN_TILES) {
        FOR_EACH (d, ACC_TILES) {
            struct frag_v frag_v[PLANES];

            if (!CHUNKED && d * TILE >= DIM_V && side == 1)
                continue;
            FOR_EACH (plane, PLANES)
                frag_v[plane] = frag_v_load(v_tiles + plane * V_TILE_BYTES(STEP), c, d);
            FOR_EACH (t, ROW_TILES)
                acc->tile[t][d] += product_ab_fp32(weights->tile[t][c], frag_v);
        }
    }
}
