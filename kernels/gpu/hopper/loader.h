/* The loaders are one thread in each of the producer's other three warps. They follow the segments, and have
 * the copy engine fill the rings: one the resident side's, and one each streamed tensor's. */
#pragma once

#include "kernels/gpu/hopper/destination.h"

/* A row of one sequence, on the axes of a tensor map. */
struct source {
    int32_t row, shift, head, batch;
};

KERNEL_INLINE struct source source_of(const struct job *job, const SHARED struct work_tile *work, bool keys,
                                      int32_t head, int32_t row)
{
    int32_t length = keys ? work->span.keys : work->span.queries;
    int32_t first = keys ? work->span.k_first : work->span.q_first;

    if (!view_is_present(keys ? &job->k_offsets : &job->q_offsets))
        return (struct source){row, 0, head, work->span.index};
    return (struct source){PACKED_ROWS - length + row, first + length, head, PACKED_ROWS};
}

KERNEL_INLINE uint64_t map_at(uint64_t maps, int number)
{
    return maps + (uint64_t)number * TENSOR_MAP_BYTES;
}

KERNEL_INLINE void tile_load(uint32_t tile, int rows, int columns, uint32_t barrier, uint64_t map,
                             struct source from, int32_t first_column)
{
    UNROLL
    for (int column = 0; column < columns; column += CHUNK_COLUMNS)
        tensor_load(tile + column * rows * 2, barrier, map,
                    (int32_t[]){first_column + column, from.row, from.shift, from.head, from.batch});
}

KERNEL_INLINE void tile_prefetch(int columns, uint64_t map, struct source from)
{
    UNROLL
    for (int column = 0; column < columns; column += CHUNK_COLUMNS)
        tensor_prefetch(map, (int32_t[]){column, from.row, from.shift, from.head, from.batch});
}

KERNEL_INLINE void resident_load(const struct pass_arguments *arguments, uint64_t maps, struct ring *ring,
                                 const SHARED struct work_tile *work, SHARED struct destination *destination)
{
    struct source from = source_of(&arguments->job, work, KEEPS_KEYS, work->head, work->row);

    /* A single buffer stays in use until the last step of the previous work tile. */
    if (SHAPE.stages[RING_RESIDENT] == 1) {
        UNROLL
        for (int tensor = 0; tensor < pass_resident_tensors(PASS); tensor++)
            tile_prefetch(tensor ? DIM_V : DIM, map_at(maps, MAP_RESIDENT + tensor), from);
    }

    uint32_t full = ring_reserve(ring, 0);
    UNROLL
    for (int tensor = 0; tensor < pass_resident_tensors(PASS); tensor++)
        tile_load(ring_resident_tile(ring, tensor), SHAPE.rows, tensor ? DIM_V : DIM, full,
                  map_at(maps, MAP_RESIDENT + tensor), from, 0);
    destination_fill(destination, arguments, work);
    barrier_arrive(full, true);
    ring_advance(ring);
}

KERNEL_INLINE void stream_load(uint64_t maps, struct ring *ring, struct source from)
{
    bool with_stats = KEEPS_KEYS && ring->name == RING_STREAM;
    uint32_t full = ring_reserve(ring, with_stats * LAYOUT.bwd_stats_bytes);

    tile_load(ring_tile(ring), STEP, ring->name == RING_STREAM ? DIM : DIM_V, full,
              map_at(maps, MAP_STREAM + ring->name), from, 0);
    UNROLL
    for (int row = 0; with_stats && row < STEP; row += bwd_stats_box_rows(&SHAPE))
        tensor_load(shared_address(&ring_bwd_stats(ring)[row]), full, map_at(maps, MAP_BWD_STATS),
                    (int32_t[]){(from.row + row) * BWD_STATS_FLOATS, 0, from.shift, from.head, from.batch});
    ring_advance(ring);
}

KERNEL_INLINE void bias_load(uint64_t maps, struct ring *ring, const SHARED struct segment *segment,
                             int32_t step)
{
    const SHARED struct work_tile *work = &segment->work;
    uint32_t full = ring_reserve(ring, 0);
    int32_t first = segment->first + step * STEP;
    struct source from = {KEEPS_KEYS ? first : work->row, 0, KEEPS_KEYS ? segment->head : work->head,
                          work->span.index};

    tile_load(ring_tile(ring), bias_tile_rows(PASS, &SHAPE), bias_tile_columns(PASS, &SHAPE), full,
              map_at(maps, MAP_BIAS), from, KEEPS_KEYS ? work->row : first);
    ring_advance(ring);
}

/* The loader of the second streamed tensor also loads the bias, in the order in which consumers need them. */
KERNEL_INLINE void segment_load(const struct job *job, uint64_t maps, struct ring *ring, struct ring *bias,
                                const SHARED struct segment *segment)
{
    struct source from = source_of(job, &segment->work, !KEEPS_KEYS, segment->head, segment->first);
    bool with_bias = GENERAL && ring->name != RING_STREAM && segment->flags & SEGMENT_BIASED;

    NO_UNROLL
    for (int32_t step = 0; step < segment->steps; step++, from.row += STEP) {
        if (ring->name == RING_STREAM)
            barrier_arrive(BARRIER(nearly_loaded),
                           step == segment->steps - 1 && segment->flags & SEGMENT_LAST);
        if (with_bias && IS_FORWARD)
            bias_load(maps, bias, segment, step);
        stream_load(maps, ring, from);
        if (with_bias && !IS_FORWARD)
            bias_load(maps, bias, segment, step);
    }
}

KERNEL_INLINE void loader_run(const struct pass_arguments *arguments, uint64_t maps, enum ring_name name)
{
    struct ring ring = {.name = name}, bias = {.name = RING_BIAS};
    const SHARED struct segment *segment;

    tensor_map_prefetch(map_at(maps, name == RING_RESIDENT ? MAP_RESIDENT : MAP_STREAM + name));
    for (uint32_t number = 0, work_tiles = 0; (segment = segment_wait(number))->steps != 0; number++) {
        if (name != RING_RESIDENT)
            segment_load(&arguments->job, maps, &ring, &bias, segment);
        else if (segment->flags & SEGMENT_FIRST)
            resident_load(arguments, maps, &ring, &segment->work, destination_at(work_tiles++));
        segment_release(number, true);
    }
}
