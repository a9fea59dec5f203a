/* ptx.h's instructions, on the model. */
#pragma once

#include "kernels/gpu/target.h"

#define shared_address(pointer) chip_shared_address((const void *)(uintptr_t)(pointer))
#define thread_index_here thread_index
#define wave_sync() (void)chip_share(0)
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
#define select_by_predicate(bits, bit, set, clear) ((bits) >> (bit) & 1 ? (set) : (clear))

static inline u32x4 matrices_load(uint32_t address, bool transposed)
{
    const uint32_t *rows = chip_share(address), quad = lane_index() / 4, pair = lane_index() % 4 * 2;
    u32x4 words = {0};

    for (uint32_t matrix = 0; matrix < 4; matrix++) {
        for (uint32_t i = 0; i < 2; i++) {
            uint32_t row = transposed ? pair + i : quad, column = transposed ? quad : pair + i;

            words[matrix] |= chip_shared_row(rows[matrix * 8 + row])[column] * (1U << 16 * i);
        }
    }
    return words;
}

static inline void vector_store_if(GLOBAL void *address, u32x4 words, bool condition)
{
    if (condition)
        *(GLOBAL u32x4 *)address = words;
}

static inline uint32_t pairs_clamp(uint32_t pair, uint32_t low, uint32_t high)
{
    return CLAMP(pair & 0xFFFF, low & 0xFFFF, high & 0xFFFF) | CLAMP(pair >> 16, low >> 16, high >> 16) << 16;
}

static inline uint32_t pairs_from_sign(uint32_t pair, bool upper)
{
    return (pair >> (upper ? 15 : 7) & 0x10001) * 0xFFFF;
}

static inline uint32_t counter_advance(uint64_t address, uint32_t last)
{
    uint32_t *counter = (uint32_t *)address, value = *counter;

    *counter = value >= last ? 0 : value + 1;
    return value;
}
