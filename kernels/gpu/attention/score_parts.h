/* Waves that share out the dims of the same rows each compute a part of every score. Each stores its parts,
 * and after a barrier adds the others'. All add them in the same order, and so have the same bits. */
#pragma once

#include "kernels/gpu/attention/source.h"

struct score_parts {
    struct exchange_tile tile[DIM_WAVES > 1 ? WAVES : 0][ROW_TILES][COLUMN_TILES];
};

KERNEL_INLINE void score_parts_store(SHARED struct score_parts *parts, const struct block *block,
                                     const struct scores *scores)
{
    if (DIM_WAVES > 1) {
        FOR_EACH_TILE (t, c)
            exchange_tile_store(&parts->tile[block->wave][t][c], scores->tile[t][c]);
    }
}

KERNEL_INLINE void score_parts_add(const SHARED struct score_parts *parts, const struct block *block,
                                   struct scores *scores)
{
    if (DIM_WAVES == 2) {
        FOR_EACH_TILE (t, c)
            scores->tile[t][c] += exchange_tile_load(&parts->tile[block->wave ^ SHARE_WAVES][t][c]);
    } else if (DIM_WAVES > 2) {
        const uint32_t first = (PAIRED ? own_side(block) * (WAVES / 2) : 0) + block->wave % SHARE_WAVES;

        *scores = (struct scores){0};
        FOR_EACH (share, DIM_WAVES)
            FOR_EACH_TILE (t, c)
                scores->tile[t][c] += exchange_tile_load(&parts->tile[share * SHARE_WAVES + first][t][c]);
    }
}
