/* stream.h with asynchronous copies, into a ring of images for each side.
 *
 * A step has one barrier, between its products. Once past that of step n, every wave has finished the first
 * product of step n and the second of step n - 1, so their images can be refilled. A tensor that is in the
 * first product must arrive a barrier earlier than one that is only in the second, and one that is in both
 * needs a third image. */
#pragma once

#include "kernels/gpu/attention/held.h"

enum {
    RING = BACKWARD ? 3 : 2,
    STREAM_PARITIES = 2,
};

struct stream_memory {
    char image[2][RING][ROW_IMAGE_BYTES(STEP)] __attribute__((aligned(128)));
    struct step_notes notes[RING];
};

struct stream {
    SHARED struct stream_memory *memory;
    struct feed feed;
    uint64_t next;   /* where this thread's first chunk of the next fetch lies, if rows lie evenly */
    int32_t fetched; /* the first row of the next fetch */
    int32_t end;
    uint32_t slot;
};

KERNEL_INLINE uint32_t stream_lead(const struct block *block)
{
    return side_is_dotted(own_side(block)) ? 2 : 1;
}

KERNEL_INLINE void stream_fetch_uneven(const struct stream *stream, const struct block *block,
                                       SHARED char *image)
{
    uint32_t row = thread_first_row(), end = row + THREAD_ROWS;

    NO_UNROLL while (row < end)
    {
        struct stretch stretch = feed_stretch(block, &stream->feed, stream->fetched + (int32_t)row);
        uint64_t from = stretch.address + thread_chunk_offset(block);

        NO_UNROLL for (uint32_t stop = MIN(row + (uint32_t)stretch.rows, end); row < stop; row++)
        {
            copy_chunk_async(image + row_image_offset(row, thread_chunk()), (const GLOBAL char *)from);
            from += (uint64_t)stretch.stride;
        }
    }
}

KERNEL_INLINE void stream_fetch(struct stream *stream, const struct block *block, uint32_t slot)
{
    SHARED char *image = stream->memory->image[own_side(block)][slot];

    if (stream->fetched < stream->end && thread_fetches(block)) {
        if (UNLIKELY(stream->fetched + STEP > stream->feed.even_end)) {
            stream_fetch_uneven(stream, block, image);
        } else {
            image += row_image_offset(thread_first_row(), thread_chunk());
            FOR_EACH (i, THREAD_ROWS)
                copy_chunk_async(row_image_move(image, i, 0),
                                 (const GLOBAL char *)stream->next + i * stream->feed.stride);
        }
    }
    if (stream->fetched < stream->end && thread_fetches_note())
        copy_float_async(step_note(&stream->memory->notes[slot]), feed_note(&stream->feed, stream->fetched));
    copies_end_group();
    stream->next += (uint64_t)stream->feed.stride * STEP;
    stream->fetched += STEP;
}

KERNEL_INLINE void stream_open(struct stream *stream, const struct block *block,
                               SHARED struct stream_memory *memory, int32_t head, struct range rows)
{
    *stream = (struct stream){memory, feed_of(block, head), .fetched = rows.begin, .end = rows.end};
    stream->next = stream->feed.origin +
                   (uint64_t)((rows.begin + (int32_t)thread_first_row()) * stream->feed.stride) +
                   thread_chunk_offset(block);
    if (KEYS_HELD)
        shared_barrier();
    if (stream_lead(block) == 1)
        copies_end_group();
    NO_UNROLL for (uint32_t slot = 0; slot < stream_lead(block); slot++) stream_fetch(stream, block, slot);
}

/* In decode every wave of every split holds the same rows, which may lie across the bus. So the block reads
 * them once, in whole lines, into the image that is the last to be filled. */
KERNEL_INLINE void stream_hold_shared(const struct stream *stream, const struct block *block,
                                      struct held *held)
{
    const struct view *q = &block->job->q;
    SHARED char *image = stream->memory->image[1][1];

    NO_UNROLL for (uint32_t i = thread_index(); i < TILE * ROW_CHUNKS; i += THREADS)
    {
        struct row row = panel_row(block, i / ROW_CHUNKS);
        int32_t dim = (int32_t)(i % ROW_CHUNKS) * CHUNK;

        *(SHARED u32x4 *)(image + row_image_offset(i / ROW_CHUNKS, i % ROW_CHUNKS)) =
            row.real && dim < block->job->dim
                ? held_chunk(row_address(block, q, row), q->type == TYPE_FP32, dim)
                : 0;
    }
    shared_barrier();
    FOR_EACH (depth, DEPTHS - PARKED_DEPTHS) {
        struct left *left = &held->left[0][depth];

        FOR_EACH (i, LEFT_CHUNKS)
            left->chunk[i] =
                *(const SHARED u32x4 *)(image + row_image_offset(lane_row(left_row(i)),
                                                                 depth * TILE_DEPTH / CHUNK + left_chunk(i)));
        left_arrange(left->chunk);
    }
}

KERNEL_INLINE void stream_hold_queries(const struct stream *stream, const struct block *block,
                                       struct held *held)
{
    if (PASS == PASS_DECODE && PARKED_DEPTHS == 0)
        stream_hold_shared(stream, block, held);
    else
        held_load(held, block, &block->job->q, (int32_t)block->job->dim);
}

KERNEL_INLINE void stream_prime(void)
{
    copies_await_all_but_last();
    shared_barrier();
}

KERNEL_INLINE void stream_dot(struct stream *stream, const struct block *block, const struct held *held,
                              uint32_t side, struct scores *scores)
{
    held_dot(block, held, stream->memory->image[side][stream->slot], scores);
}

KERNEL_INLINE void stream_turn(struct stream *stream, const struct block *block)
{
    uint32_t slot = stream->slot + stream_lead(block);

    copies_await_all();
    shared_barrier();
    stream_fetch(stream, block, slot < RING ? slot : slot - RING);
}

KERNEL_INLINE void stream_mix(const struct stream *stream, const struct block *block,
                              const struct scores *weights, uint32_t side, struct sums *sums)
{
    held_mix(block, weights, stream->memory->image[side][stream->slot], sums);
}

KERNEL_INLINE void stream_advance(struct stream *stream)
{
    stream->slot = stream->slot + 1 < RING ? stream->slot + 1 : 0;
}

KERNEL_INLINE const SHARED struct step_notes *stream_notes(const struct stream *stream)
{
    return &stream->memory->notes[stream->slot];
}

KERNEL_INLINE uint32_t stream_parity(const struct stream *stream)
{
    return (uint32_t)stream->fetched / STEP % STREAM_PARITIES;
}
