#pragma once

#include "kernels/gpu/attention/shape.h"

/* A product is 64 instructions or more, so the options cost little beside it and few classes are needed.
 * Short steps keep a loop within the 32 KiB of the instruction cache. */
static const struct shapes rdna2_shapes = {
    .lanes = 32,
    .flops_per_ns = 130, /* in bf16, which is the slower */
    .stops_early = true,
    .dropout_by_head = true,
    .no_matrix_cores = true,

    .forward[CLASS_64_TINY] = BLOCK(2, 16, 32, 11),
    .forward[CLASS_48] = BLOCK(4, 16, 32, 10),
    .forward[CLASS_64] = BLOCK(4, 16, 32, 10),
    .forward[CLASS_96] = BLOCK(8, 16, 16, 10),
    .forward[CLASS_128] = BLOCK(8, 16, 16, 10),
    .forward[CLASS_160] = BLOCK(8, 16, 16, 13),
    .forward[CLASS_64_GENERAL] = BLOCK(4, 16, 32, 12),
    .forward[CLASS_128_GENERAL] = BLOCK(8, 16, 16, 13),
    .forward[CLASS_256_GENERAL] = BLOCK(8, 16, 16, 28, .dim_waves = 2),
    .forward[CLASS_512_GENERAL] = BLOCK(16, 16, 16, 55, .dim_waves = 4),
    .forward[CLASS_576_GENERAL] = BLOCK(16, 16, 16, 59, .dim_waves = 4, .no_prefetch = true),
    .forward[CLASS_FALLBACK] = BLOCK(8, 16, 16, 13, .dim_chunk = 128, .no_prefetch = true),
    .forward[CLASS_64_GENERAL_FP32] = BLOCK(4, 16, 16, 16, .no_prefetch = true),
    .forward[CLASS_FALLBACK_FP32] = BLOCK(8, 16, 32, 57, .dim_chunk = 128, .no_prefetch = true),
    .forward[CLASS_128_QUANTIZED] = BLOCK(8, 16, 16, 14, .no_prefetch = true),
    .forward[CLASS_256_QUANTIZED] = BLOCK(8, 16, 16, 29, .dim_waves = 2, .no_prefetch = true),
    .forward[CLASS_FALLBACK_QUANTIZED] = BLOCK(8, 16, 16, 14, .dim_chunk = 128, .no_prefetch = true),

    .decode[CLASS_64_GENERAL] = BLOCK(4, 16, 64, 21),
    .decode[CLASS_128_GENERAL] = BLOCK(4, 16, 32, 22, .dim_waves = 2),
    .decode[CLASS_256_GENERAL] = BLOCK(4, 16, 16, 22, .dim_waves = 4),
    .decode[CLASS_FALLBACK] = BLOCK(2, 16, 32, 19, .dim_chunk = 128, .no_prefetch = true),
    .decode[CLASS_FALLBACK_FP32] = BLOCK(2, 16, 32, 30, .dim_chunk = 64, .no_prefetch = true),
    .decode[CLASS_64_QUANTIZED] = BLOCK(4, 16, 64, 22),
    .decode[CLASS_128_QUANTIZED] = BLOCK(4, 16, 32, 23, .dim_waves = 2),
    .decode[CLASS_FALLBACK_QUANTIZED] = BLOCK(2, 16, 32, 20, .dim_chunk = 128, .no_prefetch = true),

    .queries[CLASS_64_GENERAL] = BLOCK(8, 16, 32, 30),
    .queries[CLASS_128_GENERAL] = BLOCK(8, 16, 16, 24),
    .queries[CLASS_FALLBACK] = BLOCK(8, 16, 16, 24, .dim_chunk = 128, .no_prefetch = true),
    .queries[CLASS_FALLBACK_FP32] = BLOCK(8, 16, 16, 35, .dim_chunk = 64, .no_prefetch = true),

    .keys[CLASS_64_GENERAL] = BLOCK(8, 16, 32, 30),
    .keys[CLASS_128_GENERAL] = BLOCK(8, 16, 16, 24),
    .keys[CLASS_FALLBACK] = BLOCK(8, 16, 16, 24, .dim_chunk = 128, .no_prefetch = true),
    .keys[CLASS_FALLBACK_FP32] = BLOCK(8, 16, 16, 35, .dim_chunk = 64, .no_prefetch = true),

    .bias[CLASS_64_GENERAL] = BLOCK(8, 16, 16, 34),
    .bias[CLASS_FALLBACK] = BLOCK(8, 16, 16, 34, .dim_chunk = 128, .no_prefetch = true),
    .bias[CLASS_FALLBACK_FP32] = BLOCK(8, 16, 16, 34, .dim_chunk = 64, .no_prefetch = true),
};
