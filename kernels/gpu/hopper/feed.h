/* The feed brings a block its items and their tiles. Three threads of the block's first team run it; the
 * other teams take what it brings and release it. Each buffer has a barrier that says it is full, and one
 * that says every warp is done with it.
 *
 * A module defines PASS, DIM and ELEMENT. */
#pragma once

#include "kernels/gpu/hopper/pass.h"
#include "kernels/gpu/hopper/ptx.h"

#define SHAPE (*pass_shape(PASS, DIM))
#define LAYOUT pass_layout(PASS, DIM)
#define STEP (SHAPE.step)
#define OWN_ROWS (SHAPE.teams * TEAM_ROWS)

struct item {
    struct span span;
    int32_t head, row; /* the first own row, within its sequence */
    int32_t first;     /* the first streamed row */
    int32_t tiles;     /* of each streamed head; 0: the block has no more items */
};

/* The feed is never more than MAX_STAGES and three items ahead of any reader, so an item's slot needs no
 * release. */
#define ITEM_SLOTS 8

enum ring_name {
    RING_STREAM, /* two; the records travel with the first */
    RING_OWN = RING_STREAM + 2,
    RINGS,
};

struct control {
    uint64_t posted[ITEM_SLOTS];
    uint64_t full[RINGS][MAX_STAGES];
    uint64_t empty[RINGS][MAX_STAGES];
    struct item items[ITEM_SLOTS];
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
    uint32_t stages = ring->name == RING_OWN ? SHAPE.own_stages : SHAPE.stages[ring->name];
    bool wraps = ring->stage == stages - 1;

    ring->stage = wraps ? 0 : ring->stage + 1;
    ring->parity ^= wraps;
}

KERNEL_INLINE uint32_t ring_tile(const struct ring *ring)
{
    if (ring->name == RING_OWN)
        return shared_address(gpu_shared) + LAYOUT.own +
               ring->stage * pass_own_tensors(PASS) * LAYOUT.own_tile_bytes;
    return shared_address(gpu_shared) + LAYOUT.streams[ring->name] + ring->stage * LAYOUT.tile_bytes;
}

KERNEL_INLINE SHARED struct record *ring_records(const struct ring *ring)
{
    return (SHARED struct record *)(gpu_shared + LAYOUT.records) + ring->stage * STEP;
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

/* A block numbers its items from 0. */
KERNEL_INLINE SHARED struct item *item_at(uint32_t number)
{
    return &control()->items[number % ITEM_SLOTS];
}

KERNEL_INLINE const SHARED struct item *item_wait(uint32_t number)
{
    barrier_wait(BARRIER(posted[number % ITEM_SLOTS]), number / ITEM_SLOTS % 2);
    return item_at(number);
}

KERNEL_INLINE void item_post(uint32_t number, const struct item *item)
{
    *item_at(number) = *item;
    barrier_arrive(BARRIER(posted[number % ITEM_SLOTS]), true);
}

KERNEL_INLINE uint32_t group_size(const struct job *job)
{
    return (uint32_t)job->heads / (uint32_t)job->kv_heads;
}

/* An item streams every query head of its KV head's group, or the one KV head of its query head. */
KERNEL_INLINE struct range item_streamed_heads(const struct job *job, int32_t head)
{
    int32_t group = (int32_t)group_size(job), shared = (int32_t)((uint32_t)head / group_size(job));

    return pass_owns_keys(PASS) ? (struct range){head * group, (head + 1) * group}
                                : (struct range){shared, shared + 1};
}

/* It has no tiles if its rows lie past the end of its sequence. */
KERNEL_INLINE struct item item_of(const struct pass_arguments *arguments, uint32_t index)
{
    const struct job *job = &arguments->job;
    struct item_place place = item_place(&arguments->order, pass_owns_keys(PASS) ? job->kv_heads : job->heads,
                                         OWN_ROWS, arguments->first_item + index);
    struct item item = {.span = span_of(job, place.sequence), .head = place.head, .row = place.row};
    struct range own = {item.row, MIN(item.row + OWN_ROWS, pass_own_length(PASS, &item.span))};
    struct range reach = pass_reach(PASS, &item.span, own);

    item.first = reach.end > reach.begin ? reach.begin : 0;
    item.tiles = own.end > own.begin ? pass_tiles(reach, STEP) : 0;
    return item;
}

KERNEL_INLINE uint32_t item_claim_after(const struct pass_arguments *arguments, uint32_t index)
{
    return block_count() +
           (arguments->counter ? counter_advance(arguments->counter, arguments->items - 1) : index);
}

/* A row of one sequence, on the axes of a tensor map. */
struct source {
    int32_t row, shift, head, batch;
};

KERNEL_INLINE struct source source_of(const struct job *job, const SHARED struct item *item, bool keys,
                                      int32_t head, int32_t row)
{
    int32_t length = keys ? item->span.keys : item->span.queries;
    int32_t first = keys ? item->span.k_first : item->span.q_first;

    if (!view_is_present(keys ? &job->k_offsets : &job->q_offsets))
        return (struct source){row, 0, head, item->span.index};
    return (struct source){PACKED_ROWS - length + row, first + length, head, PACKED_ROWS};
}

KERNEL_INLINE void tile_load(uint32_t tile, int rows, uint32_t barrier, uint64_t map, struct source from)
{
    UNROLL
    for (int panel = 0; panel < DIM / PANEL_COLUMNS; panel++)
        tensor_load(tile + panel * rows * PANEL_ROW_BYTES, barrier, map,
                    (int32_t[]){panel * PANEL_COLUMNS, from.row, from.shift, from.head, from.batch});
}

KERNEL_INLINE void tile_prefetch(uint64_t map, struct source from)
{
    UNROLL
    for (int panel = 0; panel < DIM / PANEL_COLUMNS; panel++)
        tensor_prefetch(map, (int32_t[]){panel * PANEL_COLUMNS, from.row, from.shift, from.head, from.batch});
}

KERNEL_INLINE void records_load(SHARED struct record *records, uint32_t barrier, uint64_t map,
                                struct source from)
{
    UNROLL
    for (int row = 0; row < STEP; row += record_box_rows(&SHAPE))
        tensor_load(shared_address(&records[row]), barrier, map,
                    (int32_t[]){(from.row + row) * RECORD_FLOATS, 0, from.shift, from.head, from.batch});
}

KERNEL_INLINE uint64_t map_at(uint64_t maps, int number)
{
    return maps + (uint64_t)number * TENSOR_MAP_BYTES;
}

KERNEL_INLINE void feed_own(const struct job *job, uint64_t maps, struct ring *ring,
                            const SHARED struct item *item)
{
    struct source from = source_of(job, item, pass_owns_keys(PASS), item->head, item->row);

    /* A lone buffer is in use until the last item all but ends. */
    if (SHAPE.own_stages == 1)
        for (int tensor = 0; tensor < pass_own_tensors(PASS); tensor++)
            tile_prefetch(map_at(maps, MAP_OWN + tensor), from);

    uint32_t full = ring_reserve(ring, pass_own_tensors(PASS) * LAYOUT.own_tile_bytes);
    for (int tensor = 0; tensor < pass_own_tensors(PASS); tensor++)
        tile_load(ring_tile(ring) + tensor * LAYOUT.own_tile_bytes, OWN_ROWS, full,
                  map_at(maps, MAP_OWN + tensor), from);
    ring_advance(ring);
}

KERNEL_INLINE void feed_stream(const struct job *job, uint64_t maps, struct ring *ring,
                               const SHARED struct item *item)
{
    bool with_records = pass_owns_keys(PASS) && ring->name == RING_STREAM;
    struct range heads = item_streamed_heads(job, item->head);
    struct source from = source_of(job, item, !pass_owns_keys(PASS), 0, item->first);

    NO_UNROLL
    for (int32_t tiles = item->tiles; tiles > 0; tiles--, from.row += STEP) {
        NO_UNROLL
        for (from.head = heads.begin; from.head < heads.end; from.head++) {
            uint32_t full = ring_reserve(ring, LAYOUT.tile_bytes + with_records * LAYOUT.records_bytes);

            tile_load(ring_tile(ring), STEP, full, map_at(maps, MAP_STREAM + ring->name), from);
            if (with_records)
                records_load(ring_records(ring), full, map_at(maps, MAP_RECORDS), from);
            ring_advance(ring);
        }
    }
}

/* Claims an item only when the last one's tiles are all on their way: the later, the more evenly blocks end.
 */
KERNEL_INLINE void feed_lead(const struct pass_arguments *arguments, uint64_t maps)
{
    struct ring stream = {.name = RING_STREAM};
    uint32_t number = 0;

    for (uint32_t index = block_index(); index < arguments->items;
         index = item_claim_after(arguments, index)) {
        struct item item = item_of(arguments, index);

        if (item.tiles == 0)
            continue;
        item_post(number, &item);
        feed_stream(&arguments->job, maps, &stream, item_at(number++));
    }
    item_post(number, &(struct item){.tiles = 0});
}

KERNEL_INLINE void feed_follow(const struct job *job, uint64_t maps, enum ring_name name)
{
    struct ring ring = {.name = name};
    const SHARED struct item *item;

    for (uint32_t number = 0; (item = item_wait(number))->tiles != 0; number++) {
        if (name == RING_OWN)
            feed_own(job, maps, &ring, item);
        else
            feed_stream(job, maps, &ring, item);
    }
}

/* By the whole block, before anything else. */
KERNEL_INLINE void feed_init(uint64_t maps)
{
    uint32_t thread = thread_index();

    /* compute-sanitizer loses track of barriers that several lanes make at once. */
    if (thread == 0) {
        UNROLL
        for (int slot = 0; slot < ITEM_SLOTS; slot++)
            barrier_init(BARRIER(posted[slot]), 1);
        UNROLL
        for (int i = 0; i < RINGS * MAX_STAGES; i++) {
            barrier_init(BARRIER(full[i / MAX_STAGES][i % MAX_STAGES]), 1);
            barrier_init(BARRIER(empty[i / MAX_STAGES][i % MAX_STAGES]),
                         SHAPE.teams * TEAM_THREADS / WAVE_LANES);
        }
    }
    if (thread == WAVE_LANES) {
        tensor_map_prefetch(map_at(maps, MAP_OWN));
        tensor_map_prefetch(map_at(maps, MAP_STREAM));
        tensor_map_prefetch(map_at(maps, MAP_STREAM + 1));
    }
    barrier_publish();
    block_barrier();
}

KERNEL_INLINE void feed_run(const struct pass_arguments *arguments, uint64_t maps)
{
    uint32_t warp = wave_index();

    registers_give_up(SHAPE.feed_registers);
    if (!wave_elect())
        return;
    if (warp == 0)
        feed_lead(arguments, maps);
    else if (warp == 1)
        feed_follow(&arguments->job, maps, RING_OWN);
    else if (warp == 2)
        feed_follow(&arguments->job, maps, RING_STREAM + 1);
}
