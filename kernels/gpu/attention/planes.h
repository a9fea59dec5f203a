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

/* The streamed planes are read from the last to the first. As each arrives, plane_mma_abt() and
 * plane_mma_ab() add the products that it completes. */
#if FP32 && defined(TILE_MULTIPLIES_FP32)
#include "kernels/gpu/attention/planes_joined.h"
#else
/* A row tile's weights of AB_TILES column tiles. */
struct p_planes {
    struct frag_p frag[PLANES][AB_TILES];
};

KERNEL_INLINE struct frag_p plane_frag_p(tile_t weights, int plane)
{
    FOR_EACH (e, PLANES == 1 ? 0 : TILE_ELEMENTS)
        weights[e] = BIT_CAST(float, BIT_CAST(uint32_t, plane_rest(weights[e], plane)) & 0xFFFF0000);
    return frag_p_of(weights);
}

KERNEL_INLINE struct p_planes p_planes_of(const tile_t weights[AB_TILES])
{
    struct p_planes p;

    FOR_EACH (plane, PLANES)
        FOR_EACH (i, AB_TILES)
            p.frag[plane][i] = plane_frag_p(weights[i], plane);
    return p;
}

KERNEL_INLINE tile_t plane_mma_abt(tile_t sum, const struct frag_a a[PLANES], const struct frag_b b[PLANES],
                                   int plane)
{
    FOR_EACH (i, PLANES - plane)
        sum = mma_abt(sum, &a[PLANES - 1 - plane - i], &b[plane]);
    return sum;
}

KERNEL_INLINE tile_t plane_mma_ab(tile_t sum, const struct p_planes *p,
                                  const struct frag_v v[PLANES][AB_TILES], int plane)
{
    FOR_EACH (i, PLANES - plane)
        sum = mma_ab(sum, p->frag[PLANES - 1 - plane - i], v[plane]);
    return sum;
}
#endif

/* `b_tiles` is a B tile for each plane. */
KERNEL_INLINE void planes_mma_abt(const struct block *block, const struct a_planes *a,
                                  const SHARED char *b_tiles, uint32_t depth, struct scores *scores)
{
    b_tiles += B_TILE_BYTES(wave_first_column(block));
    FOR_EACH (c, COLUMN_TILES) {
        struct frag_b frag_b[PLANES];
        tile_t sum[ROW_TILES];

        FOR_EACH (t, ROW_TILES)
            sum[t] = PLANES == 1 ? scores->tile[t][c] : 0;
        FOR_EACH (i, PLANES) {
            const int plane = PLANES - 1 - i;

            frag_b[plane] = frag_b_load(b_tiles + plane * B_TILE_BYTES(STEP), c, depth);
            FOR_EACH (t, ROW_TILES)
                sum[t] = plane_mma_abt(sum[t], a->frag[t], frag_b, plane);
        }
        FOR_EACH (t, ROW_TILES)
            scores->tile[t][c] = PLANES == 1 ? sum[t] : scores->tile[t][c] + sum[t];
    }
}

/* `v_tiles` is a V tile for each plane, from the wave's first dim on. Side 1's may have fewer dims. */
KERNEL_INLINE void planes_mma_ab(const struct block *block, const struct scores *weights,
                                 const SHARED char *v_tiles, uint32_t side, struct acc *acc)
{
    v_tiles += V_TILE_BYTES(wave_first_column(block));
    FOR_EACH (group, COLUMN_TILES / AB_TILES) {
        const int c = group * AB_TILES;
        struct p_planes p[ROW_TILES];

        FOR_EACH (t, ROW_TILES)
            p[t] = p_planes_of(&weights->tile[t][c]);
        FOR_EACH (d, ACC_TILES) {
            struct frag_v frag_v[PLANES][AB_TILES];
            tile_t sum[ROW_TILES];

            if (!CHUNKED && d * TILE >= DIM_V && side == 1)
                continue;
            FOR_EACH (t, ROW_TILES)
                sum[t] = PLANES == 1 ? acc->tile[t][d] : 0;
            FOR_EACH (i, PLANES) {
                const int plane = PLANES - 1 - i;

                FOR_EACH (j, AB_TILES)
                    frag_v[plane][j] = frag_v_load(v_tiles + plane * V_TILE_BYTES(STEP), c + j, d);
                FOR_EACH (t, ROW_TILES)
                    sum[t] = plane_mma_ab(sum[t], &p[t], frag_v, plane);
            }
            FOR_EACH (t, ROW_TILES)
                acc->tile[t][d] = PLANES == 1 ? sum[t] : acc->tile[t][d] + sum[t];
        }
    }
}
