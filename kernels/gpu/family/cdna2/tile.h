/* The tile layer on MFMA 16x16x16, in waves of 64. Lane l has row l % 16 of a tile, and the four columns from
 * 4 * (l / 16) on.
 *
 * A dot product may take its terms in any order. So in the first product the lane takes chunk l / 16 of both
 * operands whole, and in the second its columns of two tiles. It spends them on two instructions, or on
 * gfx950 on one that is twice as deep. */
#pragma once

/* Where that would pad the dims, a depth is one instruction, and a lane takes half of chunk l / 32. Its reads
 * then take twice the cycles that they need, which the LDS has to spare at such small dims. */
#ifdef __gfx950__
#define TILE_DEPTH 32
#else
#define TILE_DEPTH (DIM % 32 == 0 ? 32 : 16)
#endif

#define AB_TILES (WAVE_COLUMNS % 32 == 0 ? 2 : 1)

#include "kernels/gpu/family/amd/one_chunk.h"

struct frag_p {
    u32x2 words;
};

struct frag_v {
    u32x2 words;
};

KERNEL_INLINE uint32_t lane_half_of_chunk(void)
{
    return lane_index() / TILE % 2;
}

KERNEL_INLINE struct frag_b frag_b_load(const SHARED char *lds_tile, uint32_t tile, uint32_t depth)
{
    const SHARED char *chunk = frag_b_address(lds_tile, tile, depth);

    if (TILE_DEPTH == 16)
        return (struct frag_b){((const SHARED u32x2 *)chunk)[lane_half_of_chunk()].xyxy};
    return (struct frag_b){*(const SHARED u32x4 *)chunk};
}

/* Volatile, for the reason that v_tile_load_chunk() gives. */
KERNEL_INLINE struct frag_v frag_v_load(const SHARED char *lds_tile, uint32_t tile, uint32_t dim_tile)
{
    const SHARED char *first = lds_tile + v_tile_offset(lane_column(), lane_row(0));

    return (struct frag_v){
        *(const volatile SHARED u32x2 *)(first + v_tile_offset(tile * TILE, dim_tile * TILE))};
}

KERNEL_INLINE tile_t mfma_16_deep(tile_t sum, u32x2 resident, u32x2 streamed)
{
    typedef _Float16 fp16x4 __attribute__((ext_vector_type(4)));
    typedef short bf16x4 __attribute__((ext_vector_type(4)));

    if (TILE_FP16)
        return __builtin_amdgcn_mfma_f32_16x16x16f16(BIT_CAST(fp16x4, streamed), BIT_CAST(fp16x4, resident),
                                                     sum, 0, 0, 0);
    return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(BIT_CAST(bf16x4, streamed), BIT_CAST(bf16x4, resident),
                                                     sum, 0, 0, 0);
}

KERNEL_INLINE tile_t mfma_32_deep(tile_t sum, u32x4 resident, u32x4 streamed)
{
#ifdef __gfx950__
    typedef _Float16 fp16x8 __attribute__((ext_vector_type(8)));
    typedef __bf16 bf16x8 __attribute__((ext_vector_type(8)));

    if (TILE_FP16)
        return __builtin_amdgcn_mfma_f32_16x16x32_f16(BIT_CAST(fp16x8, streamed), BIT_CAST(fp16x8, resident),
                                                      sum, 0, 0, 0);
    return __builtin_amdgcn_mfma_f32_16x16x32_bf16(BIT_CAST(bf16x8, streamed), BIT_CAST(bf16x8, resident),
                                                   sum, 0, 0, 0);
#else
    return mfma_16_deep(mfma_16_deep(sum, resident.lo, streamed.lo), resident.hi, streamed.hi);
#endif
}

KERNEL_INLINE tile_t mma_abt(tile_t scores, const struct frag_a *frag_a, const struct frag_b *frag_b)
{
    const u32x4 resident = frag_a->chunk[0];

    if (TILE_DEPTH == 16)
        return mfma_16_deep(scores, lane_half_of_chunk() ? resident.hi : resident.lo, frag_b->chunk.lo);
    return mfma_32_deep(scores, resident, frag_b->chunk);
}

KERNEL_INLINE struct frag_p frag_p_of(tile_t tile)
{
    return (struct frag_p){{pack_weights(tile.x, tile.y), pack_weights(tile.z, tile.w)}};
}

KERNEL_INLINE u32x4 halves_join(u32x2 low, u32x2 high)
{
    return __builtin_shufflevector(low, high, 0, 1, 2, 3);
}

KERNEL_INLINE tile_t mma_ab(tile_t acc, const struct frag_p weights[AB_TILES],
                            const struct frag_v frag_v[AB_TILES])
{
    if (AB_TILES == 1)
        return mfma_16_deep(acc, weights->words, frag_v->words);
    return mfma_32_deep(acc, halves_join(weights[0].words, weights[AB_TILES - 1].words),
                        halves_join(frag_v[0].words, frag_v[AB_TILES - 1].words));
}
