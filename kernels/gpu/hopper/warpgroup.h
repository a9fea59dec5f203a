/* A pass's entry point, which gives each warpgroup of the block its role. The first is the producer, and the
 * others are consumers. The includer defines consumer_run(). */
#pragma once

#include "kernels/gpu/hopper/loader.h"
#include "kernels/gpu/hopper/scheduler.h"

/* The work of one consumer. They count from 0. */
KERNEL_INLINE void consumer_run(const struct pass_arguments *arguments, int index);

/* Ping-pong scheduling: consumers take turns to start their products, so that one's softmax overlaps
 * another's products. */
KERNEL_INLINE void turn_wait(int consumer)
{
    if (SHAPE.ping_pong)
        named_barrier_wait(1 + consumer, 2 * WARPGROUP_THREADS);
}

KERNEL_INLINE void turn_pass(int consumer)
{
    if (SHAPE.ping_pong)
        named_barrier_arrive(consumer == SHAPE.consumers - 1 ? 1 : 2 + consumer, 2 * WARPGROUP_THREADS);
}

/* A consumer's place among the block's segments. Every lane holds the same values. */
struct cursor {
    uint32_t number;    /* of the segment */
    int32_t first, end; /* the streamed rows that it has left */
    uint32_t flags;     /* with only this consumer's row group's, in the lowest bits */
};

/* Waits for the cursor's segment. Returns false if the block has no more work. */
KERNEL_INLINE bool cursor_open(struct cursor *cursor, int consumer)
{
    const SHARED struct segment *segment = segment_wait(cursor->number);
    uint32_t flags = wave_uniform(segment->flags);

    cursor->first = (int32_t)wave_uniform(segment->first);
    cursor->end = cursor->first + (int32_t)wave_uniform(segment->steps) * STEP;
    cursor->flags = (flags & -SEGMENT_BIASED) |
                    (flags >> consumer / DIM_SPLITS * ROW_GROUP_FLAG_BITS & SEGMENT_HIDES_ANY);
    return cursor->first != cursor->end;
}

KERNEL_INLINE bool cursor_is_at_last_step(const struct cursor *cursor)
{
    return cursor->flags & SEGMENT_LAST && cursor->first + STEP == cursor->end;
}

/* Goes on to the next segment if this one has no step left. Returns false if there is none. */
KERNEL_INLINE bool cursor_continue(struct cursor *cursor, int consumer)
{
    if (cursor->first != cursor->end)
        return true;
    wave_sync();
    segment_release(cursor->number++, lane_index() == 0);
    return cursor_open(cursor, consumer);
}

/* A block starts with an even share of a multiprocessor's registers, which come in eights. */
KERNEL_INLINE void consumer_begin(int consumer)
{
    int warpgroups = SHAPE.consumers + 1;
    int registers = 65536 / WARPGROUP_THREADS / warpgroups / 8 * 8 * warpgroups;

    registers_take((registers - SHAPE.producer_registers) / SHAPE.consumers / 8 * 8);
    if (consumer == SHAPE.consumers - 1)
        turn_pass(consumer);
}

KERNEL_INLINE void producer_run(const struct pass_arguments *arguments, uint64_t maps)
{
    uint32_t warp = wave_index();

    registers_give_up(SHAPE.producer_registers);
    if (warp == 0)
        scheduler_run(arguments);
    else if (!wave_elect())
        return;
    else if (warp == 1)
        loader_run(arguments, maps, RING_RESIDENT);
    else if (warp == 2)
        loader_run(arguments, maps, RING_STREAM);
    else
        loader_run(arguments, maps, RING_STREAM + 1);
}

KERNEL void hopper_pass(const struct pass_arguments arguments)
{
    uint64_t maps = (uintptr_t)KERNEL_ARGUMENTS(hopper_pass) + offsetof(struct pass_arguments, maps);
    int consumer = (int)wave_uniform(thread_index() / WARPGROUP_THREADS) - 1;

    if (thread_index() == 0)
        control_init();
    barrier_publish();
    block_barrier();
    if (consumer < 0) {
        producer_run(&arguments, maps);
    } else {
        consumer_begin(consumer);
        consumer_run(&arguments, consumer);
    }
}
