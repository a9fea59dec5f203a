/* Which chunks of a step's rows a thread fetches, in the variants whose rows are aligned chunks.
 *
 * A band is BAND_CHUNKS chunks of each row, a power of two. A thread takes one chunk of a band from each of
 * THREAD_ROWS rows in a row, or nothing if a step is too small to go round. */
#pragma once

#include "kernels/gpu/attention/source.h"

enum {
    BAND_CHUNKS = ROW_CHUNKS <= 8 ? 8 : ROW_CHUNKS <= 16 ? 16 : ROW_CHUNKS <= 32 ? 32 : 64,
    BANDS = DIV_UP(ROW_CHUNKS, BAND_CHUNKS),
    THREAD_ROWS = MAX(STEP * BAND_CHUNKS / SIDE_THREADS, PATCH_ROWS),
    FETCHING_WAVES = STEP / THREAD_ROWS * BAND_CHUNKS / WAVE_LANES,
};

_Static_assert((THREAD_ROWS & (THREAD_ROWS - 1)) == 0, "LDS tiles permute the bits of a row's number");
_Static_assert(FETCHING_WAVES > 0, "a step has a patch for each lane of a wave");

KERNEL_INLINE uint32_t thread_chunk(int band)
{
    return (uint32_t)band * BAND_CHUNKS + thread_index() % BAND_CHUNKS;
}

KERNEL_INLINE uint32_t thread_first_row(void)
{
    return thread_index() % SIDE_THREADS / BAND_CHUNKS * THREAD_ROWS;
}

/* Chunks that no product reads are left out. */
KERNEL_INLINE bool thread_fetches(const struct block *block, int band)
{
    const uint32_t chunks =
        (own_side(block) ? ROUND_UP(DIM_V, TILE_DEPTH) : ROUND_UP(DIM, TILE_DEPTH)) / CHUNK;

    return block->wave % (WAVES / 2) < FETCHING_WAVES && thread_chunk(band) < chunks;
}

/* Where in a row the thread's chunk comes from: past the end, the last chunk again. */
KERNEL_INLINE uint32_t thread_chunk_offset(const struct block *block, int band)
{
    return MIN(thread_chunk(band) * CHUNK, (uint32_t)side_dims(block->job, own_side(block)) - CHUNK) *
           ELEMENT_BYTES;
}

/* From the thread's chunk of the first band to that of another. */
KERNEL_INLINE uint32_t thread_band_offset(const struct block *block, int band)
{
    return band == 0 ? 0 : thread_chunk_offset(block, band) - thread_chunk_offset(block, 0);
}
