/* The first product's operands where a lane holds one chunk of each, as on CDNA and RDNA4. The groups of 16
 * lanes share out the chunks of a depth. The includer defines TILE_DEPTH. */
#pragma once

#include "kernels/gpu/family/amd/tile.h"

#define FRAG_CHUNKS 1
#define FRAG_LANES WAVE_LANES
#define DEPTH_CHUNKS (TILE_DEPTH / CHUNK)
#define B_TILE_BYTES(rows) ((rows) * LDS_DIM * 2)

struct frag_a {
    u32x4 chunk[FRAG_CHUNKS];
};

struct frag_b {
    u32x4 chunk;
};

KERNEL_INLINE uint32_t frag_a_chunk(int i)
{
    (void)i;
    return lane_index() / (WAVE_LANES / DEPTH_CHUNKS);
}

/* A 128-bit read serves four rows of one chunk together with four rows of the next, which no padding keeps
 * apart. */
KERNEL_INLINE uint32_t b_tile_offset(uint32_t row, uint32_t chunk)
{
    return row * LDS_DIM * 2 + (chunk ^ row % 8) * CHUNK_BYTES;
}

/* Where this lane's chunk lies. The order of a row's chunks repeats after eight. */
KERNEL_INLINE const SHARED char *frag_b_address(const SHARED char *lds_tile, uint32_t tile, uint32_t depth)
{
    const uint32_t period = 8 / DEPTH_CHUNKS;
    const SHARED char *first =
        lds_tile + b_tile_offset(lane_row(0), depth % period * DEPTH_CHUNKS + frag_a_chunk(0));

    return first + B_TILE_BYTES(tile * TILE) + depth / period * 8 * CHUNK_BYTES;
}
