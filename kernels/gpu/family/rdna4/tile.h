/* The tile layer on RDNA4's WMMA 16x16x16, in waves of 32. Lane l has row l % 16 of a tile, and the eight
 * columns from 8 * (l / 16) on. Each half of the wave gives the instruction half of the depth, so a lane
 * takes chunk l / 16 of both operands, and its scores are the weights that it must give next. */
#pragma once

#define TILE_DEPTH 16

#include "kernels/gpu/family/amd/one_chunk.h"

struct frag_p {
    u32x4 words;
};

struct frag_v {
    u32x4 words;
};

KERNEL_INLINE struct frag_b frag_b_load(const SHARED char *lds_tile, uint32_t tile, uint32_t depth)
{
    return (struct frag_b){*(const SHARED u32x4 *)frag_b_address(lds_tile, tile, depth)};
}

KERNEL_INLINE struct frag_v frag_v_load(const SHARED char *lds_tile, uint32_t tile, uint32_t dim_tile)
{
    const SHARED char *first = lds_tile + v_tile_offset(lane_column(), lane_row(0));

    return (struct frag_v){v_tile_load_chunk(first + v_tile_offset(tile * TILE, dim_tile * TILE))};
}

KERNEL_INLINE tile_t wmma(tile_t sum, u32x4 resident, u32x4 streamed)
{
    typedef _Float16 fp16x8 __attribute__((ext_vector_type(8)));
    typedef short bf16x8 __attribute__((ext_vector_type(8)));

    if (TILE_FP16)
        return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(BIT_CAST(fp16x8, streamed),
                                                                BIT_CAST(fp16x8, resident), sum);
    return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(BIT_CAST(bf16x8, streamed),
                                                             BIT_CAST(bf16x8, resident), sum);
}

KERNEL_INLINE tile_t mma_abt(tile_t scores, const struct frag_a *frag_a, const struct frag_b *frag_b)
{
    return wmma(scores, frag_a->chunk[0], frag_b->chunk);
}

KERNEL_INLINE struct frag_p frag_p_of(tile_t tile)
{
    return (struct frag_p){{pack_weights(tile.s0, tile.s1), pack_weights(tile.s2, tile.s3),
                            pack_weights(tile.s4, tile.s5), pack_weights(tile.s6, tile.s7)}};
}

KERNEL_INLINE tile_t mma_ab(tile_t acc, const struct frag_p *weights, const struct frag_v *frag_v)
{
    return wmma(acc, weights->words, frag_v->words);
}
