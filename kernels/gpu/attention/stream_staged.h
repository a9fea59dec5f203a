/* stream.h through registers. A step's rows are loaded a whole step ahead, and each LDS tile is written while
 * the waves are at the product that does not read it, so one of each is enough:
 *
 *     write B tiles | barrier | write V tiles, load the next step, mma_abt | barrier | mma_ab
 */
#pragma once

#include "kernels/gpu/attention/resident.h"

enum {
    THREAD_PATCHES = THREAD_ROWS / PATCH_ROWS,
    STREAM_PARITIES = 1,
};

struct stream_memory {
    char b_tile[ABT_SIDES][B_TILE_BYTES(STEP)] __attribute__((aligned(128)));
    char v_tile[AB_SIDES][V_TILE_BYTES(STEP)];
    struct step_bwd_stats bwd_stats[2]; /* both products' phases read them */
};

struct stream {
    SHARED struct stream_memory *memory;
    struct source source;
    uint64_t next;    /* where the first row of the next fetch lies, if rows lie evenly */
    uint32_t offset;  /* from there to this thread's first chunk */
    int32_t even_end; /* the source's, or 0 if the offsets do not fit */
    int32_t fetched;  /* the first row of the next fetch */
    int32_t end;
    struct patch patch[THREAD_PATCHES];
    float stat;
};

KERNEL_INLINE u32x4 *stream_chunk(struct stream *stream, int row)
{
    return &stream->patch[row / PATCH_ROWS].chunk[row % PATCH_ROWS];
}

/* A load adds a lane's 32-bit offset to a scalar address for nothing, if the compiler sees both at hand. */
KERNEL_INLINE void stream_fetch_evenly(struct stream *stream)
{
    stream->offset = lane_pinned(stream->offset);
    FOR_EACH (i, THREAD_ROWS) {
        uint64_t row = stream->next + (uint64_t)(i * stream->source.stride);

        *stream_chunk(stream, i) =
            *(const GLOBAL u32x4 *)((const GLOBAL char *)(uintptr_t)row + stream->offset);
    }
    stream->offset = lane_pinned(stream->offset);
}

KERNEL_INLINE void stream_fetch_rows(struct stream *stream, const struct block *block)
{
    uint64_t addresses[THREAD_ROWS];

    if (!UNLIKELY(stream->fetched + STEP > stream->even_end)) {
        stream_fetch_evenly(stream);
        return;
    }
    source_locate(block, &stream->source, stream->fetched + (int32_t)thread_first_row(), THREAD_ROWS,
                  addresses);
    FOR_EACH (i, THREAD_ROWS)
        *stream_chunk(stream, i) =
            *(const GLOBAL u32x4 *)(uintptr_t)(addresses[i] + thread_chunk_offset(block));
}

KERNEL_INLINE void stream_fetch(struct stream *stream, const struct block *block)
{
    if (stream->fetched < stream->end && thread_fetches(block))
        stream_fetch_rows(stream, block);
    if (stream->fetched < stream->end && thread_fetches_bwd_stat())
        stream->stat = *source_bwd_stat(&stream->source, stream->fetched);
    stream->next += (uint64_t)stream->source.stride * STEP;
    stream->fetched += STEP;
}

KERNEL_INLINE void stream_open(struct stream *stream, const struct block *block,
                               SHARED struct stream_memory *memory, int32_t head, struct range rows)
{
    *stream = (struct stream){memory, source_of(block, head), .fetched = rows.begin, .end = rows.end};
    uint64_t first = stream->source.origin + (uint64_t)(rows.begin * stream->source.stride);
    stream->next = (uint64_t)wave_uniform(first >> 32) << 32 | wave_uniform((uint32_t)first);
    stream->offset = thread_first_row() * (uint32_t)stream->source.stride + thread_chunk_offset(block);
    stream->even_end = (uint64_t)stream->source.stride < INT32_MAX / STEP ? stream->source.even_end : 0;
    stream_fetch(stream, block);
}

KERNEL_INLINE void stream_await_first(void)
{
    if (KEYS_RESIDENT)
        shared_barrier();
}

KERNEL_INLINE SHARED struct step_bwd_stats *stream_bwd_stats_at(const struct stream *stream, int32_t fetched)
{
    return &stream->memory->bwd_stats[(uint32_t)fetched / STEP % 2];
}

KERNEL_INLINE void stream_mma_abt(struct stream *stream, const struct block *block,
                                  const struct resident *resident, uint32_t side, struct scores *scores)
{
    SHARED struct stream_memory *memory = stream->memory;
    uint32_t own = own_side(block);

    if (side_in_mma_abt(own) && thread_fetches(block)) {
        FOR_EACH (p, THREAD_PATCHES)
            b_tile_store(memory->b_tile[own % ABT_SIDES], thread_first_row() + p * PATCH_ROWS, thread_chunk(),
                         &stream->patch[p]);
    }
    if (thread_fetches_bwd_stat())
        *step_bwd_stat(stream_bwd_stats_at(stream, stream->fetched + STEP)) =
            stream->stat + bwd_stat_excess();
    shared_barrier();

    if (side_in_mma_ab(own) && thread_fetches(block)) {
        FOR_EACH (p, THREAD_PATCHES)
            v_tile_store(memory->v_tile[own % AB_SIDES], thread_first_row() + p * PATCH_ROWS, thread_chunk(),
                         &stream->patch[p]);
    }
    stream_fetch(stream, block);
    resident_mma_abt(block, resident, memory->b_tile[side], scores);
}

KERNEL_INLINE void stream_barrier(struct stream *stream, const struct block *block)
{
    (void)stream, (void)block;
    shared_barrier();
}

KERNEL_INLINE void stream_mma_ab(const struct stream *stream, const struct block *block,
                                 const struct scores *weights, uint32_t side, struct acc *acc)
{
    resident_mma_ab(block, weights, stream->memory->v_tile[side % AB_SIDES], acc);
}

KERNEL_INLINE void stream_advance(struct stream *stream)
{
    (void)stream;
}

KERNEL_INLINE const SHARED struct step_bwd_stats *stream_bwd_stats(const struct stream *stream)
{
    return stream_bwd_stats_at(stream, stream->fetched);
}

KERNEL_INLINE uint32_t stream_parity(const struct stream *stream)
{
    (void)stream;
    return 0;
}
