/* stream.h through registers. A step's rows are loaded a whole step ahead, and each LDS tile is written while
 * the waves are at the product that does not read it, so one of each is enough:
 *
 *     write B tiles | barrier | write V tiles, load the next step, mma_abt | barrier | mma_ab
 *
 * In a variant that saves LDS, a side's V tile takes the place of its B tile. Backward, the third barrier is
 * pair.h's:
 *
 *     barrier | write B tiles | barrier | mma_abt | barrier | write V tiles, load the next | barrier | mma_ab
 */
#pragma once

#include "kernels/gpu/attention/fetch.h"
#include "kernels/gpu/attention/resident.h"

enum {
    THREAD_PATCHES = THREAD_ROWS / PATCH_ROWS,
    CHUNK_LOADS = ELEMENT_BYTES / 2,
    STREAM_PARITIES = 1,
};

struct stream_memory {
    char b_tiles[ABT_SIDES][PLANES * MAX(B_TILE_BYTES(STEP), SAVES_LDS ? V_TILE_BYTES(STEP) : 0)]
        __attribute__((aligned(128)));
    char v_tile[SAVES_LDS ? 0 : AB_SIDES][PLANES][V_TILE_BYTES(STEP)];
    struct step_bwd_stats bwd_stats[2]; /* both products' phases read them */
};

struct stream {
    SHARED struct stream_memory *memory;
    struct source source;
    struct steps steps;
    uint64_t next;    /* where the first row of the next fetch lies, if rows lie evenly */
    uint32_t offset;  /* from there to this thread's first chunk */
    int32_t even_end; /* the source's, or 0 if the offsets do not fit */
    u32x4 loaded[BANDS][THREAD_ROWS][CHUNK_LOADS];
    float stat;
};

KERNEL_INLINE void stream_load_chunk(struct stream *stream, int band, int row, const GLOBAL char *from)
{
    FOR_EACH (i, CHUNK_LOADS)
        stream->loaded[band][row][i] = ((const GLOBAL u32x4 *)from)[i];
}

/* A load adds a lane's 32-bit offset to a scalar address for nothing, if the compiler sees both at hand. */
KERNEL_INLINE void stream_fetch_evenly(struct stream *stream, const struct block *block, int band)
{
    stream->offset = lane_pinned(stream->offset);
    FOR_EACH (i, THREAD_ROWS) {
        uint64_t row = stream->next + (uint64_t)(i * stream->source.stride);

        stream_load_chunk(stream, band, i,
                          (const GLOBAL char *)(uintptr_t)row +
                              (stream->offset + thread_band_offset(block, band)));
    }
    stream->offset = lane_pinned(stream->offset);
}

KERNEL_INLINE void stream_fetch_rows(struct stream *stream, const struct block *block, int32_t first,
                                     int band)
{
    uint64_t addresses[THREAD_ROWS];

    if (!UNLIKELY(first + STEP > stream->even_end)) {
        stream_fetch_evenly(stream, block, band);
        return;
    }
    source_locate(block, &stream->source, first + (int32_t)thread_first_row(), THREAD_ROWS, addresses);
    FOR_EACH (i, THREAD_ROWS)
        stream_load_chunk(stream, band, i,
                          (const GLOBAL char *)(uintptr_t)(addresses[i] + thread_chunk_offset(block, band)));
}

/* Fetches the step that is `count` ahead. */
KERNEL_INLINE void stream_fetch(struct stream *stream, const struct block *block, uint32_t count)
{
    const int32_t first = steps_column(&stream->steps, count);

    stream->next += (uint64_t)(stream->source.stride * (first - steps_column(&stream->steps, 0)));
    FOR_EACH (band, BANDS)
        if (first < stream->steps.end && thread_fetches(block, band))
            stream_fetch_rows(stream, block, first, band);
    if (first < stream->steps.end && thread_fetches_bwd_stat())
        stream->stat = *source_bwd_stat(&stream->source, first);
}

KERNEL_INLINE void stream_open(struct stream *stream, const struct block *block,
                               SHARED struct stream_memory *memory, int32_t head, const struct steps *steps)
{
    *stream = (struct stream){memory, source_of(block, head), .steps = *steps};
    uint64_t first = stream->source.origin + (uint64_t)(steps_column(steps, 0) * stream->source.stride);
    stream->next = (uint64_t)wave_uniform(first >> 32) << 32 | wave_uniform((uint32_t)first);
    stream->offset = thread_first_row() * (uint32_t)stream->source.stride + thread_chunk_offset(block, 0);
    stream->even_end = (uint64_t)stream->source.stride < INT32_MAX / STEP ? stream->source.even_end : 0;
    stream_fetch(stream, block, 0);
}

KERNEL_INLINE void stream_await_first(void)
{
    if (KEYS_RESIDENT)
        shared_barrier();
}

KERNEL_INLINE struct planes stream_planes(const struct stream *stream, int band, int row)
{
    const u32x4 *loaded = stream->loaded[band][row];

    if (PLANES == 1)
        return (struct planes){{loaded[0]}};
    return planes_of(
        BIT_CAST(f32x8, __builtin_shufflevector(loaded[0], loaded[CHUNK_LOADS - 1], 0, 1, 2, 3, 4, 5, 6, 7)));
}

KERNEL_INLINE SHARED char *stream_v_tile(const struct stream *stream, uint32_t side, int plane)
{
    const uint32_t index = AB_SIDES == 2 ? side : 0;

    return SAVES_LDS ? stream->memory->b_tiles[index] + plane * V_TILE_BYTES(STEP)
                     : stream->memory->v_tile[index][plane];
}

/* Writes the loaded rows to this side's B tiles, or else to its V tiles. */
KERNEL_INLINE void stream_store(const struct stream *stream, const struct block *block, bool b_tiles)
{
    SHARED struct stream_memory *memory = stream->memory;
    const uint32_t own = own_side(block);

    FOR_EACH (band, BANDS) {
        if (!thread_fetches(block, band))
            continue;
        FOR_EACH (p, THREAD_PATCHES) {
            const uint32_t row = thread_first_row() + p * PATCH_ROWS;

            FOR_EACH (plane, PLANES) {
                struct patch patch;

                FOR_EACH (r, PATCH_ROWS)
                    patch.chunk[r] = stream_planes(stream, band, p * PATCH_ROWS + r).chunk[plane];
                if (b_tiles)
                    b_tile_store(memory->b_tiles[own % ABT_SIDES] + plane * B_TILE_BYTES(STEP), row,
                                 thread_chunk(band), &patch);
                else
                    v_tile_store(stream_v_tile(stream, own, plane), row, thread_chunk(band), &patch);
            }
        }
    }
}

KERNEL_INLINE SHARED struct step_bwd_stats *stream_bwd_stats(const struct stream *stream)
{
    return &stream->memory->bwd_stats[steps_parity(&stream->steps)];
}

KERNEL_INLINE const SHARED char *stream_b_tiles(const struct stream *stream, uint32_t side)
{
    return stream->memory->b_tiles[side];
}

/* Makes the last use of the loaded rows, and loads the next. */
KERNEL_INLINE void stream_refill(struct stream *stream, const struct block *block)
{
    if (side_in_mma_ab(own_side(block)))
        stream_store(stream, block, false);
    stream_fetch(stream, block, 1);
}

KERNEL_INLINE void stream_mma_abt(struct stream *stream, const struct block *block,
                                  const struct resident *resident, uint32_t side, struct scores *scores)
{
    if (SAVES_LDS)
        shared_barrier();
    if (side_in_mma_abt(own_side(block)))
        stream_store(stream, block, true);
    /* Unless every thread waits for it here, RDNA4 waits before it loads the next, and so for the rows. */
    if (KEYS_RESIDENT)
        stream->stat = lane_pinned_float(stream->stat);
    if (thread_fetches_bwd_stat())
        *step_bwd_stat(stream_bwd_stats(stream)) = stream->stat + bwd_stat_excess();
    shared_barrier();

    if (!SAVES_LDS)
        stream_refill(stream, block);
    resident_mma_abt(block, resident, stream_b_tiles(stream, side), side, scores);
}

KERNEL_INLINE void stream_barrier(struct stream *stream, const struct block *block)
{
    if (SAVES_LDS && !BACKWARD)
        shared_barrier();
    if (SAVES_LDS)
        stream_refill(stream, block);
    shared_barrier();
}

KERNEL_INLINE void stream_mma_ab(const struct stream *stream, const struct block *block,
                                 const struct scores *weights, uint32_t side, struct acc *acc)
{
    resident_mma_ab(block, weights, stream_v_tile(stream, side, 0), side, acc);
}

KERNEL_INLINE void stream_advance(struct stream *stream)
{
    steps_advance(&stream->steps);
}

KERNEL_INLINE uint32_t stream_parity(const struct stream *stream)
{
    (void)stream;
    return 0;
}
