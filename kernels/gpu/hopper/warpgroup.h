/* A pass's entry point, which gives each warpgroup of the block its role. The includer defines
 * consumer_run(). */
#pragma once

#include "kernels/gpu/hopper/producer.h"

/* The work of one consumer. They count from 0. */
KERNEL_INLINE void consumer_run(const struct pass_arguments *arguments, int index);

/* Ping-pong scheduling: consumers take turns to start their products, so that one's softmax overlaps
 * another's products. */
KERNEL_INLINE void turn_wait(int warpgroup)
{
    if (SHAPE.ping_pong)
        named_barrier_wait(1 + warpgroup, 2 * WARPGROUP_THREADS);
}

KERNEL_INLINE void turn_pass(int warpgroup)
{
    if (SHAPE.ping_pong)
        named_barrier_arrive(warpgroup == SHAPE.warpgroups - 1 ? 1 : 2 + warpgroup, 2 * WARPGROUP_THREADS);
}

/* A block starts with an even share of a multiprocessor's registers, which come in eights. */
KERNEL_INLINE void consumer_begin(int warpgroup)
{
    int warpgroups = SHAPE.warpgroups + 1,
        registers = 65536 / WARPGROUP_THREADS / warpgroups / 8 * 8 * warpgroups;

    registers_take((registers - SHAPE.producer_registers) / SHAPE.warpgroups / 8 * 8);
    if (warpgroup == SHAPE.warpgroups - 1)
        turn_pass(warpgroup);
}

KERNEL void hopper_pass(const struct pass_arguments arguments)
{
    uint64_t maps = (uintptr_t)KERNEL_ARGUMENTS(hopper_pass) + offsetof(struct pass_arguments, maps);
    int warpgroup = (int)wave_uniform(thread_index() / WARPGROUP_THREADS) - 1;

    producer_init(maps);
    if (warpgroup < 0) {
        producer_run(&arguments, maps);
    } else {
        consumer_begin(warpgroup);
        consumer_run(&arguments, warpgroup);
    }
}
