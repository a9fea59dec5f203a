/* A wave's two products with tiles in LDS, in any type.
 *
 * An fp32 number is cut into three bf16 planes of eight bits each, which sum to it exactly. Of the nine
 * products of planes, the six largest give fp32's precision. They are summed apart from the accumulator,
 * smallest first: matrix cores may round towards zero, and that error would pile up in a long running sum.
 * A 16-bit number is one plane. */
#pragma once

#include "kernels/gpu/attention/source.h"
#include "kernels/gpu/vec8.h"

enum {
    PLANES = TYPE == TYPE_FP32 ? 3 : 1
};

struct planes {
    u32x4 chunk[PLANES];
};

/* TILE_DEPTH dims of a wave's rows. */
struct a_planes {
    struct frag_a frag[ROW_TILES][PLANES];
};

/* What is left of x after `plane` planes have been taken. Its upper half is the next plane. */
KERNEL_INLINE float plane_rest(float x, int plane)
{
    FOR_EACH (i, plane)
        x -= BIT_CAST(float, BIT_CAST(uint32_t, x) & 0xFFFF0000);
    return x;
}

KERNEL_INLINE struct planes planes_of(f32x8 numbers)
{
    struct planes planes;

    FOR_EACH (plane, PLANES) {
        FOR_EACH (i, 4) {
            float low = plane_rest(numbers[2 * i], plane), high = plane_rest(numbers[2 * i + 1], plane);

            planes.chunk[plane][i] = PLANES == 1
                                         ? pack_operands(low, high)
                                         : high_halves(BIT_CAST(uint32_t, low), BIT_CAST(uint32_t, high));
        }
    }
    return planes;
}

#if FP32 && defined(TILE_MULTIPLIES_FP32)
#include "kernels/gpu/attention/planes_joined.h"
#else
/* `b_tiles` is a B tile for each plane. */
KERNEL_INLINE void planes_mma_abt(const struct block *block, const struct a_planes *a,
                                  const SHARED char *b_tiles, uint32_t depth, struct scores *scores)
{
    b_tiles += B_TILE_BYTES(wave_first_column(block));
    FOR_EACH (c, COLUMN_TILES) {
        tile_t sum[ROW_TILES];

        FOR_EACH (t, ROW_TILES)
            sum[t] = PLANES == 1 ? scores->tile[t][c] : 0;
        FOR_EACH (i, PLANES) {
            struct frag_b frag_b = frag_b_load(b_tiles + (PLANES - 1 - i) * B_TILE_BYTES(STEP), c, depth);

            FOR_EACH (j, i + 1)
                FOR_EACH (t, ROW_TILES)
                    sum[t] = mma_abt(sum[t], &a->frag[t][i - j], &frag_b);
        }
        FOR_EACH (t, ROW_TILES)
            scores->tile[t][c] = PLANES == 1 ? sum[t] : scores->tile[t][c] + sum[t];
    }
}

KERNEL_INLINE struct frag_p plane_frag_p(tile_t weights, int plane)
{
    FOR_EACH (e, PLANES == 1 ? 0 : TILE_ELEMENTS)
        weights[e] = BIT_CAST(float, BIT_CAST(uint32_t, plane_rest(weights[e], plane)) & 0xFFFF0000);
    return frag_p_of(weights);
}

/* `v_tiles` is a V tile for each plane, from the wave's first dim on. Side 1's may have fewer dims. */
KERNEL_INLINE void planes_mma_ab(const struct block *block, const struct scores *weights,
                                 const SHARED char *v_tiles, uint32_t side, struct acc *acc)
{
    v_tiles += V_TILE_BYTES(wave_first_column(block));
    FOR_EACH (c, COLUMN_TILES) {
        struct frag_p frag_p[ROW_TILES][PLANES];

        FOR_EACH (t, ROW_TILES)
            FOR_EACH (plane, PLANES)
                frag_p[t][plane] = plane_frag_p(weights->tile[t][c], plane);
        FOR_EACH (d, ACC_TILES) {
            tile_t sum[ROW_TILES];

            if (!CHUNKED && d * TILE >= DIM_V && side == 1)
                continue;
            FOR_EACH (t, ROW_TILES)
                sum[t] = PLANES == 1 ? acc->tile[t][d] : 0;
            FOR_EACH (i, PLANES) {
                struct frag_v frag_v = frag_v_load(v_tiles + (PLANES - 1 - i) * V_TILE_BYTES(STEP), c, d);

                FOR_EACH (j, i + 1)
                    FOR_EACH (t, ROW_TILES)
                        sum[t] = mma_ab(sum[t], &frag_p[t][i - j], &frag_v);
            }
            FOR_EACH (t, ROW_TILES)
                acc->tile[t][d] = PLANES == 1 ? sum[t] : acc->tile[t][d] + sum[t];
        }
    }
}
#endif
