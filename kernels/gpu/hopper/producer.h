/* The producer claims a block's work tiles and loads their tiles. Three threads of the block's first
 * warpgroup run it; the other warpgroups are consumers, which read the buffers and release them. Each buffer
 * has a barrier that says it is full, and one that says every warp is done with it.
 *
 * A module defines PASS, DIM and ELEMENT. */
#pragma once

#include "kernels/gpu/hopper/pass.h"
#include "kernels/gpu/hopper/ptx.h"

#define SHAPE (*pass_shape(PASS, DIM))
#define LAYOUT pass_layout(PASS, DIM)
#define STEP (SHAPE.step)
#define RESIDENT_ROWS (SHAPE.warpgroups * WARPGROUP_ROWS)

struct work_tile {
    struct span span;
    int32_t head, row; /* the first resident row, within its sequence */
    int32_t first;     /* the first streamed row */
    int32_t tiles;     /* of each streamed head; 0: the block has no more work tiles */
};

/* The producer is never more than MAX_STAGES and three work tiles ahead of any reader, so a work tile's slot
 * needs no release. */
#define WORK_SLOTS 8

enum ring_name {
    RING_STREAM, /* two; the statistics travel with the first */
    RING_RESIDENT = RING_STREAM + 2,
    RINGS,
};

struct control {
    uint64_t posted[WORK_SLOTS];
    uint64_t full[RINGS][MAX_STAGES];
    uint64_t empty[RINGS][MAX_STAGES];
    struct work_tile slots[WORK_SLOTS];
};

_Static_assert(sizeof(struct control) <= CONTROL_BYTES, "the layout has room for the control block");

/* One thread's place in a ring of buffers. */
struct ring {
    enum ring_name name;
    uint32_t stage, parity;
};

KERNEL_INLINE SHARED struct control *control(void)
{
    return (SHARED struct control *)(gpu_shared + LAYOUT.control);
}

#define BARRIER(member) shared_address(&control()->member)

KERNEL_INLINE void ring_advance(struct ring *ring)
{
    uint32_t stages = ring->name == RING_RESIDENT ? SHAPE.resident_stages : SHAPE.stages[ring->name];
    bool wraps = ring->stage == stages - 1;

    ring->stage = wraps ? 0 : ring->stage + 1;
    ring->parity ^= wraps;
}

KERNEL_INLINE uint32_t ring_tile(const struct ring *ring)
{
    if (ring->name == RING_RESIDENT)
        return shared_address(gpu_shared) + LAYOUT.resident +
               ring->stage * pass_resident_tensors(PASS) * LAYOUT.resident_bytes;
    return shared_address(gpu_shared) + LAYOUT.streams[ring->name] + ring->stage * LAYOUT.tile_bytes;
}

KERNEL_INLINE SHARED struct bwd_stats *ring_bwd_stats(const struct ring *ring)
{
    return (SHARED struct bwd_stats *)(gpu_shared + LAYOUT.bwd_stats) + ring->stage * STEP;
}

KERNEL_INLINE void ring_wait(const struct ring *ring)
{
    barrier_wait(BARRIER(full[ring->name][ring->stage]), ring->parity);
}

/* By a whole warp, which then moves to the next stage. */
KERNEL_INLINE void ring_release(struct ring *ring)
{
    barrier_arrive(BARRIER(empty[ring->name][ring->stage]), lane_index() == 0);
    ring_advance(ring);
}

/* Waits until the stage may be filled. Returns the barrier at which its bytes are to be counted. */
KERNEL_INLINE uint32_t ring_reserve(const struct ring *ring, uint32_t bytes)
{
    uint32_t full = BARRIER(full[ring->name][ring->stage]);

    barrier_wait(BARRIER(empty[ring->name][ring->stage]), ring->parity ^ 1);
    barrier_arrive_expecting(full, bytes);
    return full;
}

/* A block numbers its work tiles from 0. */
KERNEL_INLINE SHARED struct work_tile *work_at(uint32_t number)
{
    return &control()->slots[number % WORK_SLOTS];
}

KERNEL_INLINE const SHARED struct work_tile *work_wait(uint32_t number)
{
    barrier_wait(BARRIER(posted[number % WORK_SLOTS]), number / WORK_SLOTS % 2);
    return work_at(number);
}

KERNEL_INLINE void work_post(uint32_t number, const struct work_tile *work)
{
    *work_at(number) = *work;
    barrier_arrive(BARRIER(posted[number % WORK_SLOTS]), true);
}

KERNEL_INLINE uint32_t group_size(const struct job *job)
{
    return (uint32_t)job->heads / (uint32_t)job->kv_heads;
}

/* A work tile streams every query head of its KV head's group, or the one KV head of its query head. */
KERNEL_INLINE struct range work_streamed_heads(const struct job *job, int32_t head)
{
    int32_t group = (int32_t)group_size(job), shared = (int32_t)((uint32_t)head / group_size(job));

    return pass_keeps_keys(PASS) ? (struct range){head * group, (head + 1) * group}
                                 : (struct range){shared, shared + 1};
}

/* It has no tiles if its rows lie past the end of its sequence. */
KERNEL_INLINE struct work_tile work_of(const struct pass_arguments *arguments, uint32_t index)
{
    const struct job *job = &arguments->job;
    struct work_place place =
        work_place(&arguments->order, pass_keeps_keys(PASS) ? job->kv_heads : job->heads, RESIDENT_ROWS,
                   arguments->first_work + index);
    struct work_tile work = {.span = span_of(job, place.sequence), .head = place.head, .row = place.row};
    struct range resident = {work.row, MIN(work.row + RESIDENT_ROWS, pass_resident_length(PASS, &work.span))};
    struct range reach = pass_reach(PASS, &work.span, resident);

    work.first = reach.end > reach.begin ? reach.begin : 0;
    work.tiles = resident.end > resident.begin ? pass_tiles(reach, STEP) : 0;
    return work;
}

KERNEL_INLINE uint32_t work_claim_after(const struct pass_arguments *arguments, uint32_t index)
{
    return block_count() +
           (arguments->counter ? counter_advance(arguments->counter, arguments->work_count - 1) : index);
}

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

KERNEL_INLINE void tile_load(uint32_t tile, int rows, uint32_t barrier, uint64_t map, struct source from)
{
    UNROLL
    for (int chunk = 0; chunk < DIM / CHUNK_COLUMNS; chunk++)
        tensor_load(tile + chunk * rows * CHUNK_ROW_BYTES, barrier, map,
                    (int32_t[]){chunk * CHUNK_COLUMNS, from.row, from.shift, from.head, from.batch});
}

KERNEL_INLINE void tile_prefetch(uint64_t map, struct source from)
{
    UNROLL
    for (int chunk = 0; chunk < DIM / CHUNK_COLUMNS; chunk++)
        tensor_prefetch(map, (int32_t[]){chunk * CHUNK_COLUMNS, from.row, from.shift, from.head, from.batch});
}

KERNEL_INLINE void bwd_stats_load(SHARED struct bwd_stats *bwd_stats, uint32_t barrier, uint64_t map,
                                  struct source from)
{
    UNROLL
    for (int row = 0; row < STEP; row += bwd_stats_box_rows(&SHAPE))
        tensor_load(shared_address(&bwd_stats[row]), barrier, map,
                    (int32_t[]){(from.row + row) * BWD_STATS_FLOATS, 0, from.shift, from.head, from.batch});
}

KERNEL_INLINE uint64_t map_at(uint64_t maps, int number)
{
    return maps + (uint64_t)number * TENSOR_MAP_BYTES;
}

KERNEL_INLINE void producer_resident(const struct job *job, uint64_t maps, struct ring *ring,
                                     const SHARED struct work_tile *work)
{
    struct source from = source_of(job, work, pass_keeps_keys(PASS), work->head, work->row);

    /* A single buffer stays in use until the last step of the previous work tile. */
    if (SHAPE.resident_stages == 1)
        for (int tensor = 0; tensor < pass_resident_tensors(PASS); tensor++)
            tile_prefetch(map_at(maps, MAP_RESIDENT + tensor), from);

    uint32_t full = ring_reserve(ring, pass_resident_tensors(PASS) * LAYOUT.resident_bytes);
    for (int tensor = 0; tensor < pass_resident_tensors(PASS); tensor++)
        tile_load(ring_tile(ring) + tensor * LAYOUT.resident_bytes, RESIDENT_ROWS, full,
                  map_at(maps, MAP_RESIDENT + tensor), from);
    ring_advance(ring);
}

KERNEL_INLINE void producer_stream(const struct job *job, uint64_t maps, struct ring *ring,
                                   const SHARED struct work_tile *work)
{
    bool with_bwd_stats = pass_keeps_keys(PASS) && ring->name == RING_STREAM;
    struct range heads = work_streamed_heads(job, work->head);
    struct source from = source_of(job, work, !pass_keeps_keys(PASS), 0, work->first);

    NO_UNROLL
    for (int32_t tiles = work->tiles; tiles > 0; tiles--, from.row += STEP) {
        NO_UNROLL
        for (from.head = heads.begin; from.head < heads.end; from.head++) {
            uint32_t full = ring_reserve(ring, LAYOUT.tile_bytes + with_bwd_stats * LAYOUT.bwd_stats_bytes);

            tile_load(ring_tile(ring), STEP, full, map_at(maps, MAP_STREAM + ring->name), from);
            if (with_bwd_stats)
                bwd_stats_load(ring_bwd_stats(ring), full, map_at(maps, MAP_BWD_STATS), from);
            ring_advance(ring);
        }
    }
}

/* Claims a work tile only once all loads of the previous one have started, which balances the blocks best.
 */
KERNEL_INLINE void producer_lead(const struct pass_arguments *arguments, uint64_t maps)
{
    struct ring stream = {.name = RING_STREAM};
    uint32_t number = 0;

    for (uint32_t index = block_index(); index < arguments->work_count;
         index = work_claim_after(arguments, index)) {
        struct work_tile work = work_of(arguments, index);

        if (work.tiles == 0)
            continue;
        work_post(number, &work);
        producer_stream(&arguments->job, maps, &stream, work_at(number++));
    }
    work_post(number, &(struct work_tile){.tiles = 0});
}

KERNEL_INLINE void producer_follow(const struct job *job, uint64_t maps, enum ring_name name)
{
    struct ring ring = {.name = name};
    const SHARED struct work_tile *work;

    for (uint32_t number = 0; (work = work_wait(number))->tiles != 0; number++) {
        if (name == RING_RESIDENT)
            producer_resident(job, maps, &ring, work);
        else
            producer_stream(job, maps, &ring, work);
    }
}

/* By the whole block, before anything else. */
KERNEL_INLINE void producer_init(uint64_t maps)
{
    uint32_t thread = thread_index();

    /* compute-sanitizer loses track of barriers that several lanes make at once. */
    if (thread == 0) {
        UNROLL
        for (int slot = 0; slot < WORK_SLOTS; slot++)
            barrier_init(BARRIER(posted[slot]), 1);
        UNROLL
        for (int i = 0; i < RINGS * MAX_STAGES; i++) {
            barrier_init(BARRIER(full[i / MAX_STAGES][i % MAX_STAGES]), 1);
            barrier_init(BARRIER(empty[i / MAX_STAGES][i % MAX_STAGES]),
                         SHAPE.warpgroups * WARPGROUP_THREADS / WAVE_LANES);
        }
    }
    if (thread == WAVE_LANES) {
        tensor_map_prefetch(map_at(maps, MAP_RESIDENT));
        tensor_map_prefetch(map_at(maps, MAP_STREAM));
        tensor_map_prefetch(map_at(maps, MAP_STREAM + 1));
    }
    barrier_publish();
    block_barrier();
}

KERNEL_INLINE void producer_run(const struct pass_arguments *arguments, uint64_t maps)
{
    uint32_t warp = wave_index();

    registers_give_up(SHAPE.producer_registers);
    if (!wave_elect())
        return;
    if (warp == 0)
        producer_lead(arguments, maps);
    else if (warp == 1)
        producer_follow(&arguments->job, maps, RING_RESIDENT);
    else if (warp == 2)
        producer_follow(&arguments->job, maps, RING_STREAM + 1);
}
