/* ptx.h's instructions, on the model. */
#pragma once

#include "kernels/gpu/target.h"

#define shared_address(pointer) chip_shared_address((const void *)(uintptr_t)(pointer))
#define block_count() (chip_place.blocks)
#define wave_elect() (lane_index() == 0)
#define wave_exchange_bits(value, flip) wave_read(value, lane_index() ^ (flip))
#define registers_give_up(count) (void)(count)
#define registers_take(count) (void)(count)
#define named_barrier_wait(number, threads) chip_named_barrier(number, threads, true)
#define named_barrier_arrive(number, threads) chip_named_barrier(number, threads, false)
#define barrier_init chip_barrier_init
#define barrier_publish() (void)0
#define barrier_arrive(barrier, condition) ((condition) ? chip_barrier_arrive(barrier, 0) : (void)0)
#define barrier_arrive_expecting chip_barrier_arrive
#define barrier_wait chip_barrier_wait
#define tensor_map_prefetch(map) (void)(map)
#define tensor_load chip_tensor_load
#define tensor_prefetch(map, ...) ((void)(map), (void)(__VA_ARGS__))
#define select_by_bit(bits, bit, set, clear) ((bits) >> (bit) & 1 ? (set) : (clear))

static inline uint32_t counter_advance(uint64_t address, uint32_t last)
{
    uint32_t *counter = (uint32_t *)address, value = *counter;

    *counter = value >= last ? 0 : value + 1;
    return value;
}
