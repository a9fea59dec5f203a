/* target.h's definitions, on the model. */
#pragma once

#include "tests/hopper/model/chip.h"

#define KERNEL __attribute__((visibility("default")))
#define KERNEL_ARGUMENTS(name) chip_place.arguments
#define WAVE_LANES 32

#define thread_index() (chip_place.thread)
#define block_index() (chip_place.block)
#define block_barrier() chip_named_barrier(0, 0, true)
#define shared_barrier block_barrier
#define wave_read(value, lane) chip_share(value)[lane]
#define wave_uniform(value) wave_read(value, 0)
#define lane_pinned(value) (value)
#define fast_exp2 __builtin_exp2f
#define fast_log2 __builtin_log2f
#define fast_reciprocal(x) (1 / (x))
#define pack_fp16(low, high) (chip_round(TYPE_FP16, low) | chip_round(TYPE_FP16, high) << 16)
#define pack_bf16(low, high) (chip_round(TYPE_BF16, low) | chip_round(TYPE_BF16, high) << 16)

#define wave_any(condition) (wave_ballot(condition) != 0)

static inline uint64_t wave_ballot(bool condition)
{
    const uint32_t *conditions = chip_share(condition);
    uint64_t ballot = 0;

    for (int lane = 0; lane < WAVE_LANES; lane++)
        ballot |= (uint64_t)conditions[lane] << lane;
    return ballot;
}

/* Unrolled for the host, the kernels would only take longer to compile. */
#undef UNROLL
#define UNROLL
