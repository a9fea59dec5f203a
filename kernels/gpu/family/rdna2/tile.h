/* The tile layer for RDNA2, which has no matrix cores, in waves of 32. Lane l has row l % 16 of a tile, and
 * the eight columns from 8 * (l / 16) on. Both halves of a wave hold the resident rows whole. Of the streamed
 * operand, a half holds only the rows (or dims) of its own columns, as dots.h wants them:
 *
 *     lane      0 .. 7    8 .. 15    16 .. 23    24 .. 31
 *     row       0 .. 7    0 .. 7      8 .. 15     8 .. 15
 *     frag_b    chunk 0   chunk 1    chunk 0     chunk 1
 *     frag_v    chunk 0   chunk 1    chunk 1     chunk 0      first the chunk whose weights the half has
 */
#pragma once

/* Half a wave reads eight dims of both chunks at once. */
#define V_CHUNK_SKEW CHUNK_BYTES

#include "kernels/gpu/family/amd/tile.h"
#include "kernels/gpu/family/rdna2/dots.h"

#define TILE_MULTIPLIES_FP32
#define TILE_DEPTH 16
#define FRAG_CHUNKS 2
#define FRAG_LANES TILE
#define ROW_PITCH (LDS_DIM * 2 + CHUNK_BYTES)
#define B_TILE_BYTES(rows) ((rows) * ROW_PITCH)

struct frag_a {
    u32x4 chunk[FRAG_CHUNKS];
};

struct frag_b {
    u32x4 chunk;
};

struct frag_p {
    u32x4 own, other;
};

struct frag_v {
    u32x4 chunk;
};

KERNEL_INLINE uint32_t frag_a_chunk(int i)
{
    return (uint32_t)i;
}

KERNEL_INLINE uint32_t b_tile_offset(uint32_t row, uint32_t chunk)
{
    return row * ROW_PITCH + chunk * CHUNK_BYTES;
}

KERNEL_INLINE uint32_t streamed_row(void)
{
    return lane_column() + lane_index() % CHUNK;
}

KERNEL_INLINE uint32_t streamed_chunk(void)
{
    return lane_index() / CHUNK % 2;
}

KERNEL_INLINE struct frag_b frag_b_load(const SHARED char *lds_tile, uint32_t tile, uint32_t depth)
{
    const SHARED char *first = lds_tile + b_tile_offset(streamed_row(), streamed_chunk());

    return (struct frag_b){*(const SHARED u32x4 *)(first + b_tile_offset(tile * TILE, depth * FRAG_CHUNKS))};
}

KERNEL_INLINE struct frag_v frag_v_load(const SHARED char *lds_tile, uint32_t tile, uint32_t dim_tile)
{
    const SHARED char *first =
        lds_tile + v_tile_offset(streamed_chunk() * CHUNK ^ lane_column(), streamed_row());

    return (struct frag_v){v_tile_load_chunk(first + v_tile_offset(tile * TILE, dim_tile * TILE))};
}

KERNEL_INLINE tile_t mma_abt(tile_t scores, const struct frag_a *frag_a, const struct frag_b *frag_b)
{
    return dots(scores, frag_a->chunk[0], frag_a->chunk[1], frag_b->chunk);
}

KERNEL_INLINE uint32_t other_half_read(uint32_t own)
{
    return __builtin_amdgcn_permlanex16(own, own, 0x76543210, 0xFEDCBA98, true, false);
}

KERNEL_INLINE struct frag_p frag_p_of(tile_t tile)
{
    struct frag_p weights;

    FOR_EACH (i, 4) {
        weights.own[i] = pack_weights(tile[2 * i], tile[2 * i + 1]);
        weights.other[i] = other_half_read(weights.own[i]);
    }
    return weights;
}

KERNEL_INLINE tile_t mma_ab(tile_t acc, const struct frag_p *weights, const struct frag_v *frag_v)
{
    return dots(acc, weights->own, weights->other, frag_v->chunk);
}

/* The fp32 numbers that three chunks of bf16 are the parts of. */
KERNEL_INLINE f32x8 chunks_sum(u32x4 high, u32x4 middle, u32x4 low)
{
    f32x8 sum;

    FOR_EACH (i, CHUNK) {
        const int shift = i % 2 * 16;

        sum[i] = bf16_to_float(high[i / 2] >> shift) + bf16_to_float(middle[i / 2] >> shift) +
                 bf16_to_float(low[i / 2] >> shift);
    }
    return sum;
}

KERNEL_INLINE tile_t product_abt_fp32(const struct frag_a a[3], const struct frag_b b[3])
{
    return dots_fp32(chunks_sum(a[0].chunk[0], a[1].chunk[0], a[2].chunk[0]),
                     chunks_sum(a[0].chunk[1], a[1].chunk[1], a[2].chunk[1]),
                     chunks_sum(b[0].chunk, b[1].chunk, b[2].chunk));
}

KERNEL_INLINE tile_t product_ab_fp32(tile_t weights, const struct frag_v v[3])
{
    f32x8 other;

    FOR_EACH (e, TILE_ELEMENTS) {
        const float own = weights[e];

        other[e] = BIT_CAST(float, other_half_read(BIT_CAST(uint32_t, own)));
    }
    return dots_fp32(weights, other, chunks_sum(v[0].chunk, v[1].chunk, v[2].chunk));
}
