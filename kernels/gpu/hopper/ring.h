/* What passes from a block's producer to its consumers: segments, which say what to compute, and the tiles
 * that it takes. Both go through rings in shared memory. Each place in a ring has a barrier that says it is
 * full, and one that says every reader is done with it. */
#pragma once

#include "kernels/dropout.h"
#include "kernels/gpu/hopper/module.h"
#include "kernels/gpu/hopper/ptx.h"

struct work_tile {
    struct span span;
    int32_t head, row; /* the first resident row, within its sequence */
    int32_t partial;   /* as in struct work_place */
};

/* The first four are given for each group of 64 resident rows, ROW_GROUP_FLAG_BITS apart. */
enum segment_flag {
    SEGMENT_HIDDEN = 1 << 0,       /* these rows see nothing here */
    SEGMENT_WINDOWED = 1 << 1,     /* the window or the sequence's end hides some scores */
    SEGMENT_MASKED = 1 << 2,       /* the mask does */
    SEGMENT_BLOCK_MASKED = 1 << 3, /* the block mask does */
    SEGMENT_BIASED = 1 << 16,      /* the bias is not all zero, and its tiles are loaded */
    SEGMENT_FIRST = 1 << 17,       /* of its work tile */
    SEGMENT_LAST = 1 << 18,
};

#define ROW_GROUP_FLAG_BITS 4
#define SEGMENT_HIDES_SOME (SEGMENT_WINDOWED | SEGMENT_MASKED | SEGMENT_BLOCK_MASKED)
#define SEGMENT_HIDES_ANY (SEGMENT_HIDDEN | SEGMENT_HIDES_SOME)

/* Consecutive steps of a work tile that are all treated alike. */
struct segment {
    struct work_tile work;
    int32_t head, first; /* of the streamed side */
    int32_t steps;       /* 0: the block has no more work */
    uint32_t flags;
    struct philox_key dropout;
};

KERNEL_INLINE int32_t query_head(const SHARED struct work_tile *work, int32_t streamed_head)
{
    return KEEPS_KEYS ? streamed_head : work->head;
}

/* A step overlaps one or two tiles of the mask table. */
#define STEP_MASK_TILES (MASK_TILE % STEP == 0 ? 1 : 2)

/* A resident row's place in one of those tiles, for the step that starts at `first`. */
KERNEL_INLINE struct mask_place step_mask_place(const SHARED struct work_tile *work, int32_t streamed_head,
                                                int32_t row, int32_t first, int tile)
{
    int32_t length = KEEPS_KEYS ? work->span.queries : work->span.keys;
    int32_t column = tile == 0 ? first : MIN(first + STEP, length) - 1;

    return (struct mask_place){work->span.index, query_head(work, streamed_head), KEEPS_KEYS ? column : row,
                               KEEPS_KEYS ? row : column};
}

/* A work tile's rows of one tensor. */
struct rows {
    _Alignas(16) uint64_t address; /* 0: the job has no such tensor */
    int64_t stride_bytes;
};

/* Where a work tile's results go. It is complete when the work tile's resident stage is full. */
struct destination {
    struct rows values; /* O or dV */
    union {
        struct rows dx;
        struct {
            struct rows lse, max, sum;
        };
    };
    int32_t rows; /* from the work tile's first to the sequence's end */
    uint32_t is_fp32;
    float sink;
};

#define SEGMENT_SLOTS 8
/* A consumer stores one work tile before it releases the resident stage of the second after it. There are at
 * most two such stages, so this many destinations need no release. */
#define DESTINATION_SLOTS 4
#define LOADERS 3

struct control {
    uint64_t full[RINGS][MAX_STAGES], empty[RINGS][MAX_STAGES];
    uint64_t posted[SEGMENT_SLOTS], released[SEGMENT_SLOTS];
    uint64_t nearly_loaded; /* a phase ends when a work tile has one step left to load */
    struct segment segments[SEGMENT_SLOTS];
    struct destination destinations[DESTINATION_SLOTS];
    struct work_tile claimed; /* the scheduler's own */
};

_Static_assert(sizeof(struct control) <= CONTROL_BYTES, "the layout has room for the control block");

KERNEL_INLINE SHARED struct control *control(void)
{
    return (SHARED struct control *)(gpu_shared + LAYOUT.control);
}

#define BARRIER(member) shared_address(&control()->member)

/* By one thread. compute-sanitizer loses track of barriers that several lanes make at once. */
KERNEL_INLINE void control_init(void)
{
    int consumer_warps = SHAPE.consumers * WARPGROUP_THREADS / WAVE_LANES;

    UNROLL
    for (int slot = 0; slot < SEGMENT_SLOTS; slot++) {
        barrier_init(BARRIER(posted[slot]), 1);
        barrier_init(BARRIER(released[slot]), consumer_warps + LOADERS);
    }
    UNROLL
    for (int i = 0; i < RINGS * MAX_STAGES; i++) {
        if (i % MAX_STAGES < SHAPE.stages[i / MAX_STAGES]) {
            barrier_init(BARRIER(full[i / MAX_STAGES][i % MAX_STAGES]),
                         i / MAX_STAGES == RING_RESIDENT ? 2 : 1);
            barrier_init(BARRIER(empty[i / MAX_STAGES][i % MAX_STAGES]), consumer_warps);
        }
    }
    barrier_init(BARRIER(nearly_loaded), 1);
}

/* A block numbers its segments from 0. */
KERNEL_INLINE SHARED struct segment *segment_at(uint32_t number)
{
    return &control()->segments[number % SEGMENT_SLOTS];
}

KERNEL_INLINE SHARED struct segment *segment_reserve(uint32_t number)
{
    barrier_wait(BARRIER(released[number % SEGMENT_SLOTS]), (number / SEGMENT_SLOTS % 2) ^ 1);
    return segment_at(number);
}

KERNEL_INLINE void segment_post(uint32_t number)
{
    barrier_arrive(BARRIER(posted[number % SEGMENT_SLOTS]), true);
}

KERNEL_INLINE const SHARED struct segment *segment_wait(uint32_t number)
{
    barrier_wait(BARRIER(posted[number % SEGMENT_SLOTS]), number / SEGMENT_SLOTS % 2);
    return segment_at(number);
}

/* Each loader releases a segment, and one lane of each consumer warp. */
KERNEL_INLINE void segment_release(uint32_t number, bool condition)
{
    barrier_arrive(BARRIER(released[number % SEGMENT_SLOTS]), condition);
}

/* It numbers its work tiles likewise. */
KERNEL_INLINE SHARED struct destination *destination_at(uint32_t number)
{
    return &control()->destinations[number % DESTINATION_SLOTS];
}

/* One thread's place in a ring of tiles. */
struct ring {
    enum ring_name name;
    uint32_t position; /* goes twice round the stages, which gives the parity without a register of its own */
};

KERNEL_INLINE uint32_t ring_parity(const struct ring *ring)
{
    return ring->position >= (uint32_t)SHAPE.stages[ring->name];
}

KERNEL_INLINE uint32_t ring_stage(const struct ring *ring)
{
    return ring->position - ring_parity(ring) * SHAPE.stages[ring->name];
}

KERNEL_INLINE void ring_advance(struct ring *ring)
{
    ring->position = ring->position == 2U * SHAPE.stages[ring->name] - 1 ? 0 : ring->position + 1;
}

KERNEL_INLINE uint32_t ring_tile(const struct ring *ring)
{
    return shared_address(gpu_shared) + LAYOUT.rings[ring->name] +
           ring_stage(ring) * LAYOUT.stage_bytes[ring->name];
}

/* A stage of the resident ring holds both of that side's tensors. */
KERNEL_INLINE uint32_t ring_resident_tile(const struct ring *ring, int tensor)
{
    return ring_tile(ring) + tensor * SHAPE.rows * DIM * 2;
}

KERNEL_INLINE SHARED struct bwd_stats *ring_bwd_stats(const struct ring *ring)
{
    return (SHARED struct bwd_stats *)(gpu_shared + LAYOUT.bwd_stats) + ring_stage(ring) * STEP;
}

KERNEL_INLINE void ring_wait(const struct ring *ring)
{
    barrier_wait(BARRIER(full[ring->name][ring_stage(ring)]), ring_parity(ring));
}

/* By a whole warp, which then moves to the next stage. */
KERNEL_INLINE void ring_release(struct ring *ring)
{
    barrier_arrive(BARRIER(empty[ring->name][ring_stage(ring)]), lane_index() == 0);
    ring_advance(ring);
}

/* Waits until the stage may be filled. Returns the barrier at which its bytes are to be counted. */
KERNEL_INLINE uint32_t ring_reserve(const struct ring *ring, uint32_t extra_bytes)
{
    uint32_t full = BARRIER(full[ring->name][ring_stage(ring)]);

    barrier_wait(BARRIER(empty[ring->name][ring_stage(ring)]), ring_parity(ring) ^ 1);
    barrier_arrive_expecting(full, LAYOUT.stage_bytes[ring->name] + extra_bytes);
    return full;
}
