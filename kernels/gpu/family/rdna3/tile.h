/* The tile layer on WMMA 16x16x16, in waves of 32. Both halves of a wave hold each operand whole.
 *
 * The instruction gives its even rows to the lower half and its odd rows to the upper. Lane l therefore gives
 * it streamed row (or dim) 8 * (l % 2) + l % 16 / 2, which leaves the lane with row l % 16 of a tile and the
 * eight columns from 8 * (l / 16) on. */
#pragma once

#include "kernels/gpu/family/amd/tile.h"

#define TILE_DEPTH 16
#define FRAG_CHUNKS 2
#define FRAG_LANES TILE
#define ROW_PITCH (LDS_DIM * 2 + CHUNK_BYTES)
#define B_TILE_BYTES(rows) ((rows) * ROW_PITCH)

typedef uint32_t u32x8 __attribute__((ext_vector_type(8)));

struct frag_a {
    u32x4 chunk[FRAG_CHUNKS];
};

struct frag_b {
    u32x4 chunk[FRAG_CHUNKS];
};

struct frag_p {
    u32x8 words;
};

struct frag_v {
    u32x8 words;
};

KERNEL_INLINE uint32_t frag_a_chunk(int i)
{
    return (uint32_t)i;
}

/* Rows lie in the order of the lanes that read them, which the padding puts in different banks. */
KERNEL_INLINE uint32_t b_tile_offset(uint32_t row, uint32_t chunk)
{
    return ((row & ~15U) + (row & 7) * 2 + (row >> 3 & 1)) * ROW_PITCH + chunk * CHUNK_BYTES;
}

/* Follows each operand's reads, so that they overlap the product before and no earlier one. Left alone, the
 * scheduler reads so far ahead that it runs out of registers. */
KERNEL_INLINE void operand_fence(void)
{
    schedule_barrier();
}

KERNEL_INLINE struct frag_b frag_b_load(const SHARED char *lds_tile, uint32_t tile, uint32_t depth)
{
    const SHARED char *first = lds_tile + lane_row(0) * ROW_PITCH;
    struct frag_b frag_b;

    FOR_EACH (i, FRAG_CHUNKS)
        frag_b.chunk[i] =
            *(const SHARED u32x4 *)(first + b_tile_offset(tile * TILE, depth * FRAG_CHUNKS + i));
    operand_fence();
    return frag_b;
}

/* Volatile, or the compiler pairs reads that belong to different operands and then has to move them. */
KERNEL_INLINE struct frag_v frag_v_load(const SHARED char *lds_tile, uint32_t tile, uint32_t dim_tile)
{
    const SHARED char *first = lds_tile + v_tile_offset(0, lane_row(0) % 2 * 8 + lane_row(0) / 2);
    struct frag_v frag_v;

    FOR_EACH (i, TILE / PATCH_ROWS) {
        u32x2 words = *(const volatile SHARED u32x2 *)(first + v_tile_offset(tile * TILE + i * PATCH_ROWS,
                                                                             dim_tile * TILE));

        frag_v.words[2 * i] = words.x;
        frag_v.words[2 * i + 1] = words.y;
    }
    operand_fence();
    return frag_v;
}

KERNEL_INLINE u32x8 chunks_join(u32x4 low, u32x4 high)
{
    return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
}

KERNEL_INLINE tile_t wmma(tile_t sum, u32x8 resident, u32x8 streamed)
{
    typedef _Float16 fp16x16 __attribute__((ext_vector_type(16)));
    typedef short bf16x16 __attribute__((ext_vector_type(16)));

    if (TILE_FP16)
        return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(BIT_CAST(fp16x16, streamed),
                                                          BIT_CAST(fp16x16, resident), sum);
    return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(BIT_CAST(bf16x16, streamed),
                                                       BIT_CAST(bf16x16, resident), sum);
}

KERNEL_INLINE tile_t mma_abt(tile_t scores, const struct frag_a *frag_a, const struct frag_b *frag_b)
{
    return wmma(scores, chunks_join(frag_a->chunk[0], frag_a->chunk[1]),
                chunks_join(frag_b->chunk[0], frag_b->chunk[1]));
}

/* Each half of the wave has half of a row's weights, and fetches the rest from the other. */
KERNEL_INLINE struct frag_p frag_p_of(tile_t tile)
{
    bool upper = lane_index() >= TILE;
    struct frag_p weights;

    FOR_EACH (i, 4) {
        uint32_t own = pack_weights(tile[2 * i], tile[2 * i + 1]);
        uint32_t other = __builtin_amdgcn_permlanex16(own, own, 0x76543210, 0xFEDCBA98, true, false);

        weights.words[i] = upper ? other : own;
        weights.words[i + 4] = upper ? own : other;
    }
    return weights;
}

KERNEL_INLINE tile_t mma_ab(tile_t acc, const struct frag_p *weights, const struct frag_v *frag_v)
{
    return wmma(acc, weights->words, frag_v->words);
}
