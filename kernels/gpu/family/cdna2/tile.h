/* The tile layer on MFMA 16x16x16, in waves of 64. Lane l has row l % 16 of a tile, and the four columns from
 * 4 * (l / 16) on. A dot product may take its dims in any order, so the lane takes chunk l / 16 of both
 * operands whole, and spends it on two instructions, or on gfx950 on one that is twice as deep. */
#pragma once

#include "kernels/gpu/family/amd/tile.h"

#define TILE_DEPTH 32
#define FRAG_CHUNKS 1
#define FRAG_LANES WAVE_LANES
#define B_TILE_BYTES(rows) ((rows) * LDS_DIM * 2)

struct frag_a {
    u32x4 chunk[FRAG_CHUNKS];
};

struct frag_b {
    u32x4 chunk;
};

struct frag_p {
    u32x2 words;
};

struct frag_v {
    u32x2 words;
};

KERNEL_INLINE uint32_t frag_a_chunk(int i)
{
    (void)i;
    return lane_index() / TILE;
}

/* A 128-bit read serves four rows of one chunk together with four rows of the next, which no padding keeps
 * apart. */
KERNEL_INLINE uint32_t b_tile_offset(uint32_t row, uint32_t chunk)
{
    return row * LDS_DIM * 2 + (chunk ^ row % 8) * CHUNK_BYTES;
}

KERNEL_INLINE struct frag_b frag_b_load(const SHARED char *lds_tile, uint32_t tile, uint32_t depth)
{
    const SHARED char *first = lds_tile + b_tile_offset(lane_row(0), depth % 2 * 4 + frag_a_chunk(0));

    return (struct frag_b){*(const SHARED u32x4 *)(first + B_TILE_BYTES(tile * TILE) + depth / 2 * 128)};
}

KERNEL_INLINE struct frag_v frag_v_load(const SHARED char *lds_tile, uint32_t tile, uint32_t dim_tile)
{
    const SHARED char *first = lds_tile + v_tile_offset(lane_column(), lane_row(0));

    return (struct frag_v){*(const SHARED u32x2 *)(first + v_tile_offset(tile * TILE, dim_tile * TILE))};
}

KERNEL_INLINE tile_t mfma(tile_t sum, u32x2 resident, u32x2 streamed)
{
    typedef _Float16 fp16x4 __attribute__((ext_vector_type(4)));
    typedef short bf16x4 __attribute__((ext_vector_type(4)));

    if (TILE_FP16)
        return __builtin_amdgcn_mfma_f32_16x16x16f16(BIT_CAST(fp16x4, streamed), BIT_CAST(fp16x4, resident),
                                                     sum, 0, 0, 0);
    return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(BIT_CAST(bf16x4, streamed), BIT_CAST(bf16x4, resident),
                                                     sum, 0, 0, 0);
}

KERNEL_INLINE tile_t mma_abt(tile_t scores, const struct frag_a *frag_a, const struct frag_b *frag_b)
{
#ifdef __gfx950__
    typedef _Float16 fp16x8 __attribute__((ext_vector_type(8)));
    typedef __bf16 bf16x8 __attribute__((ext_vector_type(8)));

    if (TILE_FP16)
        return __builtin_amdgcn_mfma_f32_16x16x32_f16(BIT_CAST(fp16x8, frag_b->chunk),
                                                      BIT_CAST(fp16x8, frag_a->chunk[0]), scores, 0, 0, 0);
    return __builtin_amdgcn_mfma_f32_16x16x32_bf16(BIT_CAST(bf16x8, frag_b->chunk),
                                                   BIT_CAST(bf16x8, frag_a->chunk[0]), scores, 0, 0, 0);
#else
    return mfma(mfma(scores, frag_a->chunk[0].lo, frag_b->chunk.lo), frag_a->chunk[0].hi, frag_b->chunk.hi);
#endif
}

KERNEL_INLINE struct frag_p frag_p_of(tile_t tile)
{
    return (struct frag_p){{pack_weights(tile.x, tile.y), pack_weights(tile.z, tile.w)}};
}

KERNEL_INLINE tile_t mma_ab(tile_t acc, const struct frag_p *weights, const struct frag_v *frag_v)
{
    return mfma(acc, weights->words, frag_v->words);
}
