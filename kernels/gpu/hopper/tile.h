/* A tile in shared memory is a row of chunks, each [rows][64 elements] with the 128-byte swizzle, as the copy
 * engine leaves it and as the matrix products read it. */
#pragma once

#include "kernels/gpu/hopper/pass.h"
#include "kernels/gpu/target.h"

#define WGMMA_DEPTH 16 /* how many columns or rows of a tile one product takes */

/* Describes the part of a tile that starts `offset` bytes in. Fields count in 16 bytes:
 * 0-13 the address, 16-29 from chunk to chunk, 32-45 from eight rows to the next eight, 62 the swizzle. */
KERNEL_INLINE uint64_t tile_descriptor(uint32_t tile, uint32_t offset, int rows)
{
    uint32_t low = tile / 16 + offset / 16 + (rows * CHUNK_ROW_BYTES / 16 << 16);
    uint32_t high = 8 * CHUNK_ROW_BYTES / 16 | 1U << 30;

    return BIT_CAST(uint64_t, ((u32x2){low, high}));
}

/* Where a column starts in the first row of a tile. */
KERNEL_INLINE uint32_t tile_column_offset(int rows, int column)
{
    return column / CHUNK_COLUMNS * rows * CHUNK_ROW_BYTES + column % CHUNK_COLUMNS * 2;
}
