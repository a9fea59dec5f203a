/* planes.h's products of planes, for a family that multiplies in fp32 anyway. It waits for all three planes,
 * adds them up again, and then takes one product in place of six. */
#pragma once

#include "kernels/gpu/attention/variant.h"

struct p_planes {
    tile_t weights;
};

KERNEL_INLINE struct p_planes p_planes_of(const tile_t weights[1])
{
    return (struct p_planes){weights[0]};
}

KERNEL_INLINE tile_t plane_mma_abt(tile_t sum, const struct frag_a a[3], const struct frag_b b[3], int plane)
{
    return plane == 0 ? product_abt_fp32(a, b) : sum;
}

KERNEL_INLINE tile_t plane_mma_ab(tile_t sum, const struct p_planes *p, const struct frag_v v[3][1],
                                  int plane)
{
    return plane == 0 ? product_ab_fp32(p->weights, (struct frag_v[]){v[0][0], v[1][0], v[2][0]}) : sum;
}
