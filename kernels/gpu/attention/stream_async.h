/* stream.h with asynchronous copies, into a ring of LDS tiles for each side.
 *
 * A step has one barrier, between its products. Once past that of step n, every wave has finished the first
 * product of step n and the second of step n - 1, so their LDS tiles can be refilled. A tensor that is in the
 * first product must arrive a barrier earlier than one that is only in the second, and one that is in both
 * needs a third LDS tile. */
#pragma once

#include "kernels/gpu/attention/resident.h"

enum {
    RING = BACKWARD ? 3 : 2,
    STREAM_PARITIES = 2,
};

struct stream_memory {
    char lds_tile[2][RING][B_TILE_BYTES(STEP)] __attribute__((aligned(128)));
    struct step_bwd_stats bwd_stats[RING];
};

struct stream {
    SHARED struct stream_memory *memory;
    struct source source;
    uint64_t next;   /* where this thread's first chunk of the next fetch lies, if rows lie evenly */
    int32_t fetched; /* the first row of the next fetch */
    int32_t end;
    uint32_t slot;
};

KERNEL_INLINE uint32_t stream_lead(const struct block *block)
{
    return side_in_mma_abt(own_side(block)) ? 2 : 1;
}

KERNEL_INLINE void stream_fetch_uneven(const struct stream *stream, const struct block *block,
                                       SHARED char *lds_tile)
{
    uint32_t row = thread_first_row(), end = row + THREAD_ROWS;

    NO_UNROLL while (row < end)
    {
        struct row_run row_run = source_row_run(block, &stream->source, stream->fetched + (int32_t)row);
        uint64_t from = row_run.address + thread_chunk_offset(block);

        NO_UNROLL for (uint32_t stop = MIN(row + (uint32_t)row_run.rows, end); row < stop; row++)
        {
            copy_chunk_async(lds_tile + b_tile_offset(row, thread_chunk()), (const GLOBAL char *)from);
            from += (uint64_t)row_run.stride;
        }
    }
}

KERNEL_INLINE void stream_fetch(struct stream *stream, const struct block *block, uint32_t slot)
{
    SHARED char *lds_tile = stream->memory->lds_tile[own_side(block)][slot];

    if (stream->fetched < stream->end && thread_fetches(block)) {
        if (UNLIKELY(stream->fetched + STEP > stream->source.even_end)) {
            stream_fetch_uneven(stream, block, lds_tile);
        } else {
            lds_tile += b_tile_offset(thread_first_row(), thread_chunk());
            FOR_EACH (i, THREAD_ROWS)
                copy_chunk_async(b_tile_move(lds_tile, i, 0),
                                 (const GLOBAL char *)stream->next + i * stream->source.stride);
        }
    }
    if (stream->fetched < stream->end && thread_fetches_bwd_stat())
        copy_float_async(step_bwd_stat(&stream->memory->bwd_stats[slot]),
                         source_bwd_stat(&stream->source, stream->fetched));
    copies_end_group();
    stream->next += (uint64_t)stream->source.stride * STEP;
    stream->fetched += STEP;
}

KERNEL_INLINE void stream_open(struct stream *stream, const struct block *block,
                               SHARED struct stream_memory *memory, int32_t head, struct range rows)
{
    *stream = (struct stream){memory, source_of(block, head), .fetched = rows.begin, .end = rows.end};
    stream->next = stream->source.origin +
                   (uint64_t)((rows.begin + (int32_t)thread_first_row()) * stream->source.stride) +
                   thread_chunk_offset(block);
    if (KEYS_RESIDENT)
        shared_barrier();
    if (stream_lead(block) == 1)
        copies_end_group();
    NO_UNROLL for (uint32_t slot = 0; slot < stream_lead(block); slot++) stream_fetch(stream, block, slot);
}

/* In decode every wave of every split holds the same rows, which may lie across the bus. So the block reads
 * them once, in whole lines, into the LDS tile that is the last to be filled. */
KERNEL_INLINE void stream_load_shared(const struct stream *stream, const struct block *block,
                                      struct resident *resident)
{
    const struct view *q = &block->job->q;
    SHARED char *lds_tile = stream->memory->lds_tile[1][1];

    NO_UNROLL for (uint32_t i = thread_index(); i < TILE * ROW_CHUNKS; i += THREADS)
    {
        struct row row = block_tile_row(block, i / ROW_CHUNKS);
        int32_t dim = (int32_t)(i % ROW_CHUNKS) * CHUNK;

        *(SHARED u32x4 *)(lds_tile + b_tile_offset(i / ROW_CHUNKS, i % ROW_CHUNKS)) =
            row.real && dim < block->job->dim
                ? resident_chunk(row_address(block, q, row), q->type == TYPE_FP32, dim)
                : 0;
    }
    shared_barrier();
    FOR_EACH (depth, DEPTHS - LDS_DEPTHS) {
        struct frag_a *frag_a = &resident->frag_a[0][depth];

        FOR_EACH (i, FRAG_CHUNKS)
            frag_a->chunk[i] = *(
                const SHARED u32x4 *)(lds_tile + b_tile_offset(lane_row(frag_a_row(i)),
                                                               depth * TILE_DEPTH / CHUNK + frag_a_chunk(i)));
        frag_a_arrange(frag_a->chunk);
    }
}

KERNEL_INLINE void stream_load_queries(const struct stream *stream, const struct block *block,
                                       struct resident *resident)
{
    if (PASS == PASS_DECODE && LDS_DEPTHS == 0)
        stream_load_shared(stream, block, resident);
    else
        resident_load(resident, block, &block->job->q, (int32_t)block->job->dim);
}

KERNEL_INLINE void stream_await_first(void)
{
    copies_await_all_but_last();
    shared_barrier();
}

KERNEL_INLINE void stream_mma_abt(struct stream *stream, const struct block *block,
                                  const struct resident *resident, uint32_t side, struct scores *scores)
{
    resident_mma_abt(block, resident, stream->memory->lds_tile[side][stream->slot], scores);
}

KERNEL_INLINE void stream_barrier(struct stream *stream, const struct block *block)
{
    uint32_t slot = stream->slot + stream_lead(block);

    copies_await_all();
    shared_barrier();
    stream_fetch(stream, block, slot < RING ? slot : slot - RING);
}

KERNEL_INLINE void stream_mma_ab(const struct stream *stream, const struct block *block,
                                 const struct scores *weights, uint32_t side, struct acc *acc)
{
    resident_mma_ab(block, weights, stream->memory->lds_tile[side][stream->slot], acc);
}

KERNEL_INLINE void stream_advance(struct stream *stream)
{
    stream->slot = stream->slot + 1 < RING ? stream->slot + 1 : 0;
}

KERNEL_INLINE const SHARED struct step_bwd_stats *stream_bwd_stats(const struct stream *stream)
{
    return &stream->memory->bwd_stats[stream->slot];
}

KERNEL_INLINE uint32_t stream_parity(const struct stream *stream)
{
    return (uint32_t)stream->fetched / STEP % STREAM_PARITIES;
}
