/* stream.h for an 8-bit cache. It goes through registers in the order of stream_staged.h, and codes become
 * fp16 as they are written to LDS. A step's scales go to the header along with its rows.
 *
 * A step has half the bytes of a 16-bit one and more to compute, which leads to two differences:
 *
 *   - A thread takes the same keys of K and of V. In decode a wave then fetches just the keys that it
 *     multiplies, and waits for no other wave.
 *   - A thread reads the page table a step before the rows that it leads to. */
#pragma once

#include "kernels/gpu/attention/codes.h"
#include "kernels/gpu/attention/fetch.h"
#include "kernels/gpu/attention/resident.h"

enum {
    STREAM_PARITIES = 1,
    THREAD_KEYS = MAX(STEP * BAND_CHUNKS / THREADS, PATCH_ROWS),
    KEY_WAVES = STEP / THREAD_KEYS * BAND_CHUNKS / WAVE_LANES, /* that fetch */
    WAVES_APART = PASS == PASS_DECODE && DIM_WAVES == 1 && KEY_WAVES == WAVES && BAND_CHUNKS <= WAVE_LANES,
};

_Static_assert(THREAD_KEYS <= BAND_CHUNKS, "the threads that share some keys look up one each");

struct stream_memory {
    char b_tile[B_TILE_BYTES(STEP)] __attribute__((aligned(128)));
    char v_tile[V_TILE_BYTES(STEP)];
    struct step_scales scales;
};

struct stream {
    SHARED struct stream_memory *memory;
    struct steps steps;

    /* This thread's own key of the next fetch: its entry in the page table as it was loaded, and its row in
     * that page. */
    uint32_t entry_low, entry_high;
    int32_t page_row;

    u32x2 loaded[2][BANDS][THREAD_KEYS];
    float scales[2];
};

KERNEL_INLINE uint32_t thread_first_key(void)
{
    return thread_index() / BAND_CHUNKS * THREAD_KEYS;
}

/* Which of its keys a thread looks up, and loads the scales of. */
KERNEL_INLINE uint32_t thread_own_key(void)
{
    return thread_index() % THREAD_KEYS;
}

KERNEL_INLINE bool wave_fetches(const struct block *block)
{
    return KEY_WAVES == WAVES || block->wave < KEY_WAVES;
}

/* The chunks of a row of K, or of V, that a product reads. */
KERNEL_INLINE uint32_t side_chunks(uint32_t side)
{
    return ROUND_UP(side ? DIM_V : DIM, TILE_DEPTH) / CHUNK;
}

KERNEL_INLINE void stream_sync(void)
{
    if (WAVES_APART)
        wave_barrier();
    else
        shared_barrier();
}

/* Sets page_row for the step that is `count` ahead, and returns where its entry lies, or without pages some
 * other word. As in a source, a key past the end is the last key again. */
KERNEL_INLINE const GLOBAL uint32_t *stream_look_up(struct stream *stream, const struct block *block,
                                                    uint32_t count)
{
    const struct job *job = block->job;
    const struct span *span = &block->block_tile->span;
    const int32_t key =
        steps_column(&stream->steps, count) + (int32_t)(thread_first_key() + thread_own_key());

    stream->page_row = span->k_first + MIN(key, span->keys - 1);
    if (!source_is_paged(block))
        return VIEW_AT(const uint32_t, &job->k_scale, 0, 0, 0, 0);

    const uint32_t number = (uint32_t)stream->page_row / (uint32_t)job->page_size;
    const int64_t index = view_index(&job->pages, as_scalar(span->index), 0, 0, number);
    stream->page_row -= (int32_t)number * job->page_size;
    return VIEW_AT(const uint32_t, &job->pages, 0, 0, 0, 0) +
           (job->pages.type == TYPE_INT64 ? 2 * index : index);
}

/* Unlike span_page(), this does not wait for the entry. */
KERNEL_INLINE void stream_load_entry(struct stream *stream, const struct block *block,
                                     const GLOBAL uint32_t *entry)
{
    stream->entry_low = entry[0];
    stream->entry_high = entry[block->job->pages.type == TYPE_INT64];
}

KERNEL_INLINE struct key_place stream_place(const struct stream *stream, const struct block *block)
{
    const struct job *job = block->job;
    const int64_t page = job->pages.type == TYPE_INT64
                             ? (int64_t)((uint64_t)stream->entry_high << 32 | stream->entry_low)
                             : (int32_t)stream->entry_low;

    return (struct key_place){source_is_paged(block) ? CLAMP(page, 0, job->page_count - 1)
                                                     : block->block_tile->span.index,
                              stream->page_row};
}

/* Where in a row the thread's chunk comes from: past the end, the last chunk again. */
KERNEL_INLINE uint32_t code_chunk_offset(const struct block *block, uint32_t side, int band)
{
    return MIN(thread_chunk(band) * CHUNK, (uint32_t)side_dims(block->job, side) - CHUNK);
}

/* The addresses of a thread's first chunk in each of its rows of K, or of V. Unless the rows lie evenly, it
 * gets each from the lane that looked it up. */
KERNEL_INLINE void chunks_locate(const struct block *block, uint32_t side, struct key_place place,
                                 bool evenly, uint64_t chunks[THREAD_KEYS])
{
    const struct view *view = side ? &block->job->v : &block->job->k;
    const uint64_t own_row = view->address + (uint64_t)key_index(block, view, place);
    const uint32_t own = thread_own_key(), offset = code_chunk_offset(block, side, 0);

    FOR_EACH (i, THREAD_KEYS) {
        if (evenly) {
            chunks[i] =
                i ? chunks[i - 1] + (uint64_t)view->row : own_row + offset - (uint64_t)(own * view->row);
        } else {
            const uint32_t lane = lane_index() - own + (uint32_t)i;
            const uint64_t high = wave_read((uint32_t)(own_row >> 32), lane);

            chunks[i] = (high << 32 | wave_read((uint32_t)own_row, lane)) + offset;
        }
    }
}

KERNEL_INLINE void stream_load_side(struct stream *stream, const struct block *block, uint32_t side,
                                    const uint64_t chunks[THREAD_KEYS])
{
    FOR_EACH (band, (int)DIV_UP(side_chunks(side), BAND_CHUNKS)) {
        const uint32_t further =
            band ? code_chunk_offset(block, side, band) - code_chunk_offset(block, side, 0) : 0;

        FOR_EACH (i, THREAD_KEYS)
            stream->loaded[side][band][i] = *(const GLOBAL u32x2 *)(uintptr_t)(chunks[i] + further);
    }
}

/* Fetches the step that is `count` ahead, and looks up the one after it. Every address comes before the first
 * load: AMD's 64-bit products may name a register that they do not use, and would wait for a load into it. */
KERNEL_INLINE void stream_fetch(struct stream *stream, const struct block *block, uint32_t count)
{
    const int32_t column = steps_column(&stream->steps, count), own = (int32_t)thread_own_key();

    if (column >= stream->steps.end || !wave_fetches(block))
        return;

    const struct key_place place = stream_place(stream, block);
    const GLOBAL uint32_t *entry = stream_look_up(stream, block, count + 1);
    const int32_t key = column + (int32_t)thread_first_key() + own;
    uint64_t chunks[2][THREAD_KEYS];

    if (UNLIKELY(wave_any((place.row < own) | (key >= source_length(block))))) {
        FOR_EACH (side, 2)
            chunks_locate(block, side, place, false, chunks[side]);
    } else {
        FOR_EACH (side, 2)
            chunks_locate(block, side, place, true, chunks[side]);
    }

    const GLOBAL float *scales[] = {side_scale(block, 0, place), side_scale(block, 1, place)};
    schedule_barrier();
    stream_load_entry(stream, block, entry);
    FOR_EACH (side, 2) {
        stream_load_side(stream, block, side, chunks[side]);
        stream->scales[side] = *scales[side];
    }
}

KERNEL_INLINE void stream_open(struct stream *stream, const struct block *block,
                               SHARED struct stream_memory *memory, int32_t head, const struct steps *steps)
{
    (void)head;
    *stream = (struct stream){memory, .steps = *steps};
    stream_load_entry(stream, block, stream_look_up(stream, block, 0));
    stream_fetch(stream, block, 0);
}

KERNEL_INLINE void stream_await_first(void)
{
}

KERNEL_INLINE void stream_store_as(const struct stream *stream, uint32_t side, uint32_t type)
{
    FOR_EACH (band, BANDS) {
        if (thread_chunk(band) >= side_chunks(side))
            continue;
        FOR_EACH (p, THREAD_KEYS / PATCH_ROWS) {
            const uint32_t row = thread_first_key() + p * PATCH_ROWS;
            struct patch patch;

            FOR_EACH (r, PATCH_ROWS)
                patch.chunk[r] = codes_to_chunk(stream->loaded[side][band][p * PATCH_ROWS + r], type);
            if (side == 0)
                b_tile_store(stream->memory->b_tile, row, thread_chunk(band), &patch);
            else
                v_tile_store(stream->memory->v_tile, row, thread_chunk(band), &patch);
            schedule_barrier();
        }
    }
}

/* Writes the loaded rows of K, or of V, and their scales. */
KERNEL_INLINE void stream_store(const struct stream *stream, const struct block *block, uint32_t side)
{
    const uint32_t type = block->job->k.type;

    if (!wave_fetches(block))
        return;
    if (type == TYPE_INT8)
        stream_store_as(stream, side, TYPE_INT8);
    else if (type == TYPE_FP8_E4M3)
        stream_store_as(stream, side, TYPE_FP8_E4M3);
    else
        stream_store_as(stream, side, TYPE_FP8_E4M3_FNUZ);
    if (thread_chunk(0) < THREAD_KEYS)
        stream->memory->scales.side[side][thread_first_key() + thread_own_key()] = stream->scales[side];
}

KERNEL_INLINE void stream_mma_abt(struct stream *stream, const struct block *block,
                                  const struct resident *resident, uint32_t side, struct scores *scores)
{
    stream_store(stream, block, 0);
    stream_sync();

    stream_store(stream, block, 1);
    stream_fetch(stream, block, 1);
    resident_mma_abt(block, resident, stream->memory->b_tile, side, scores);
}

KERNEL_INLINE void stream_barrier(struct stream *stream, const struct block *block)
{
    (void)stream, (void)block;
    stream_sync();
}

KERNEL_INLINE void stream_mma_ab(const struct stream *stream, const struct block *block,
                                 const struct scores *weights, uint32_t side, struct acc *acc)
{
    resident_mma_ab(block, weights, stream->memory->v_tile, side, acc);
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
