/* stream.h with asynchronous copies, into a ring of LDS tiles for each side.
 *
 * A step has one barrier, between its products. Once past that of step n, every wave has finished the first
 * product of step n and the second of step n - 1, so their LDS tiles can be refilled. A tensor that is in the
 * first product must arrive a barrier earlier than one that is only in the second, and one that is in both
 * needs one more LDS tile.
 *
 * A variant that saves LDS has two tiles a side even so. Its step starts with another barrier, past which the
 * step before is finished, and refills that step's tile there. */
#pragma once

#include "kernels/gpu/attention/fetch.h"
#include "kernels/gpu/attention/resident.h"

enum {
    RING = STEP_LEAD + (BACKWARD && !SAVES_LDS),
    STREAM_PARITIES = 2,
    LOOKUP_STEPS = MIN(BAND_CHUNKS, WAVE_LANES), /* as many as there are lanes with the same rows */
    ROWS_ARE_OFTEN_SHORT = DIM > 32 && DIM <= 128 &&
                           (GENERAL || class_limits[DIM_CLASS].keys != 0 || DIM % 64 != 0),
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
    struct steps steps;
    uint32_t slot;
    int32_t looked_up;  /* decode: the first row of the steps that the lanes have looked up */
    uint64_t lane_rows; /* where this thread's rows start in one of those steps, or 0 if they lie unevenly */
};

KERNEL_INLINE uint32_t stream_lead(const struct block *block)
{
    return side_in_mma_abt(own_side(block)) && !SAVES_LDS ? STEP_LEAD : STEP_LEAD - 1;
}

/* Threads that all copy a row's last chunk each make a request of their own, so where rows are often shorter
 * than the class, the chunks past their end get zeros instead. That would cost the other classes 1%. */
KERNEL_INLINE bool thread_copies_zeros(const struct block *block, int band)
{
    return ROWS_ARE_OFTEN_SHORT &&
           (int32_t)thread_chunk(band) * CHUNK >= side_dims(block->job, own_side(block));
}

KERNEL_INLINE void stream_copy(SHARED char *to, const GLOBAL char *from, bool zeros)
{
    if (ROWS_ARE_OFTEN_SHORT)
        copy_chunk_or_zeros_async(to, from, zeros);
    else
        copy_chunk_async(to, from);
}

KERNEL_INLINE void stream_fetch_uneven(const struct stream *stream, const struct block *block,
                                       SHARED char *lds_tile, int band)
{
    const bool zeros = thread_copies_zeros(block, band);
    uint32_t row = thread_first_row(), end = row + THREAD_ROWS;

    NO_UNROLL while (row < end)
    {
        struct row_run row_run = source_row_run(block, &stream->source, stream->fetched + (int32_t)row);
        uint64_t from = row_run.address + thread_chunk_offset(block, band);

        NO_UNROLL for (uint32_t stop = MIN(row + (uint32_t)row_run.rows, end); row < stop; row++)
        {
            stream_copy(lds_tile + b_tile_offset(row, thread_chunk(band)), (const GLOBAL char *)from, zeros);
            from += (uint64_t)row_run.stride;
        }
    }
}

/* Points `next` into the pages of the next fetch, unless some thread's rows lie unevenly. A load of the page
 * table arrives only after the copies before it, so the lanes with the same rows each look up another step.
 */
KERNEL_INLINE bool stream_find_pages(struct stream *stream, const struct block *block)
{
    uint32_t number = (uint32_t)(stream->fetched - stream->looked_up) / STEP;

    if (number >= LOOKUP_STEPS) {
        const uint32_t ahead = lane_index() % LOOKUP_STEPS * STEP + thread_first_row();
        const struct row_run run = source_row_run(block, &stream->source, stream->fetched + (int32_t)ahead);

        stream->lane_rows = run.stride != 0 && run.rows >= THREAD_ROWS ? run.address : 0;
        stream->looked_up = stream->fetched;
        number = 0;
    }

    const uint64_t rows =
        wave_read_address(stream->lane_rows, lane_index() / LOOKUP_STEPS * LOOKUP_STEPS + number);
    stream->next = rows + thread_chunk_offset(block, 0);
    return !wave_any(rows == 0);
}

/* Fetches the step that is `count` ahead. */
KERNEL_INLINE void stream_fetch(struct stream *stream, const struct block *block, uint32_t count,
                                uint32_t slot)
{
    SHARED char *lds_tile = stream->memory->lds_tile[own_side(block)][slot];

    if (GENERAL) {
        stream->next +=
            (uint64_t)(stream->source.stride * (steps_column(&stream->steps, count) - stream->fetched));
        stream->fetched = steps_column(&stream->steps, count);
    }

    bool is_even = stream->fetched + STEP <= stream->source.even_end;
    if (PASS == PASS_DECODE && UNLIKELY(stream->source.even_end == 0) && stream->fetched < stream->steps.end)
        is_even = stream_find_pages(stream, block);
    FOR_EACH (band, BANDS) {
        if (stream->fetched >= stream->steps.end || !thread_fetches(block, band))
            continue;
        if (UNLIKELY(!is_even)) {
            stream_fetch_uneven(stream, block, lds_tile, band);
        } else {
            SHARED char *to = lds_tile + b_tile_offset(thread_first_row(), thread_chunk(band));
            const GLOBAL char *from = (const GLOBAL char *)stream->next + thread_band_offset(block, band);
            const bool zeros = thread_copies_zeros(block, band);

            FOR_EACH (i, THREAD_ROWS)
                stream_copy(b_tile_move(to, i, 0), from + i * stream->source.stride, zeros);
        }
    }
    if (stream->fetched < stream->steps.end && thread_fetches_bwd_stat())
        copy_float_async(step_bwd_stat(&stream->memory->bwd_stats[slot]),
                         source_bwd_stat(&stream->source, stream->fetched));
    copies_end_group();
    if (!GENERAL) {
        stream->next += (uint64_t)stream->source.stride * STEP;
        stream->fetched += STEP;
    }
}

/* Decode's queries borrow the LDS tile that the stream fills last. */
KERNEL_INLINE SHARED char *queries_lds_tile(const struct stream *stream)
{
    return stream->memory->lds_tile[1][RING - 1];
}

/* In decode every wave of every split holds the same rows, which may lie across the bus, so the block reads
 * them once. The waves that fetch V do it, since they start with one step less. */
KERNEL_INLINE void stream_fetch_queries(const struct stream *stream, const struct block *block)
{
    enum {
        ROW_THREADS = SIDE_THREADS / TILE
    };
    const struct view *q = &block->job->q;
    const uint32_t number = thread_index() % SIDE_THREADS / ROW_THREADS;
    const struct row row = block_tile_row(block, number);
    const uint64_t address = row_address(block, q, row);
    const uint32_t chunks = row.real ? (uint32_t)block->job->dim / CHUNK : 0;

    NO_UNROLL for (uint32_t chunk = thread_index() % ROW_THREADS; chunk < ROW_CHUNKS; chunk += ROW_THREADS)
    {
        SHARED char *to = queries_lds_tile(stream) + b_tile_offset(number, chunk);

        if (chunk >= chunks)
            *(SHARED u32x4 *)to = 0;
        else if (UNLIKELY(q->type == TYPE_FP32))
            *(SHARED u32x4 *)to = resident_chunk(address, true, (int32_t)chunk * CHUNK).chunk[0];
        else
            copy_chunk_async(to, (const GLOBAL char *)address + chunk * CHUNK_BYTES);
    }
    copies_end_group();
}

KERNEL_INLINE void stream_open(struct stream *stream, const struct block *block,
                               SHARED struct stream_memory *memory, int32_t head, const struct steps *steps)
{
    *stream =
        (struct stream){memory, source_of(block, head), .fetched = steps_column(steps, 0), .steps = *steps};
    stream->next = stream->source.origin +
                   (uint64_t)((stream->fetched + (int32_t)thread_first_row()) * stream->source.stride) +
                   thread_chunk_offset(block, 0);
    stream->looked_up = stream->fetched - LOOKUP_STEPS * STEP;
    if (KEYS_RESIDENT)
        shared_barrier();
    if (STREAM_FETCHES_QUERIES && own_side(block) == 1)
        stream_fetch_queries(stream, block);
    NO_UNROLL for (uint32_t slot = 0; slot < stream_lead(block); slot++)
        stream_fetch(stream, block, slot, slot);
}

KERNEL_INLINE void stream_load_queries(const struct stream *stream, const struct block *block,
                                       struct resident *resident)
{
    if (!STREAM_FETCHES_QUERIES) {
        resident_load(resident, block, &block->job->q, (int32_t)block->job->dim);
        return;
    }
    FOR_EACH (depth, DEPTHS - LDS_DEPTHS) {
        struct frag_a *frag_a = &resident->depth[depth].frag[0][0];

        FOR_EACH (i, FRAG_CHUNKS) {
            const uint32_t chunk = depth * TILE_DEPTH / CHUNK + frag_a_chunk(i);

            frag_a->chunk[i] = *(const SHARED u32x4 *)(queries_lds_tile(stream) +
                                                       b_tile_offset(lane_row(frag_a_row(i)), chunk));
        }
        frag_a_arrange(frag_a->chunk);
    }
}

KERNEL_INLINE void stream_await_first(void)
{
    COPIES_AWAIT(STEP_LEAD - 1);
    shared_barrier();
}

KERNEL_INLINE const SHARED char *stream_b_tiles(const struct stream *stream, uint32_t side)
{
    return stream->memory->lds_tile[side][stream->slot];
}

/* Waits at a barrier for the oldest fetch, and starts another. */
KERNEL_INLINE void stream_refill(struct stream *stream, const struct block *block)
{
    uint32_t slot = stream->slot + stream_lead(block);

    COPIES_AWAIT(STEP_LEAD - 2);
    shared_barrier();
    stream_fetch(stream, block, stream_lead(block), slot < RING ? slot : slot - RING);
}

KERNEL_INLINE void stream_mma_abt(struct stream *stream, const struct block *block,
                                  const struct resident *resident, uint32_t side, struct scores *scores)
{
    if (SAVES_LDS)
        stream_refill(stream, block);
    resident_mma_abt(block, resident, stream_b_tiles(stream, side), side, scores);
}

KERNEL_INLINE void stream_barrier(struct stream *stream, const struct block *block)
{
    if (SAVES_LDS)
        shared_barrier();
    else
        stream_refill(stream, block);
}

KERNEL_INLINE void stream_mma_ab(const struct stream *stream, const struct block *block,
                                 const struct scores *weights, uint32_t side, struct acc *acc)
{
    resident_mma_ab(block, weights, stream->memory->lds_tile[side][stream->slot], side, acc);
}

KERNEL_INLINE void stream_advance(struct stream *stream)
{
    steps_advance(&stream->steps);
    stream->slot = stream->slot + 1 < RING ? stream->slot + 1 : 0;
}

KERNEL_INLINE const SHARED struct step_bwd_stats *stream_bwd_stats(const struct stream *stream)
{
    return &stream->memory->bwd_stats[stream->slot];
}

KERNEL_INLINE uint32_t stream_parity(const struct stream *stream)
{
    return steps_parity(&stream->steps);
}
