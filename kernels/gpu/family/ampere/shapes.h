#pragma once

#include "kernels/gpu/attention/shape.h"

/* sm_86 and sm_89 allow a block 99 KiB. */
static const struct shapes ampere_shapes = {
    .lanes = 32,
    .flops_per_ns = 2200,

    .forward[CLASS_48] = BLOCK(4, 32, 64, 34),
    .forward[CLASS_64] = BLOCK(4, 32, 64, 34),
    .forward[CLASS_96] = BLOCK(4, 32, 32, 34),
    .forward[CLASS_128] = BLOCK(4, 32, 32, 42, .in_lds = 32),
    .forward[CLASS_160] = BLOCK(4, 16, 32, 50),
    .forward[CLASS_192] = BLOCK(4, 16, 32, 50),
    .forward[CLASS_256] = BLOCK(4, 16, 32, 66),
    .forward[CLASS_32_GENERAL] = BLOCK(4, 16, 32, 20),
    .forward[CLASS_64_GENERAL] = BLOCK(4, 16, 32, 20),
    .forward[CLASS_128_GENERAL] = BLOCK(4, 16, 32, 36),
    .forward[CLASS_256_GENERAL] = BLOCK(4, 16, 16, 36, .no_prefetch = true),
    .forward[CLASS_384_GENERAL] = BLOCK(8, 16, 16, 69, .dim_waves = 2),
    .forward[CLASS_512_GENERAL] = BLOCK(8, 16, 16, 85, .dim_waves = 2, .no_prefetch = true),
    .forward[CLASS_576_GENERAL] = BLOCK(8, 16, 16, 93, .dim_waves = 2, .no_prefetch = true),
    .forward[CLASS_FALLBACK] = BLOCK(8, 16, 32, 37, .dim_chunk = 256, .no_prefetch = true),
    .forward[CLASS_64_GENERAL_FP32] = BLOCK(4, 16, 32, 28),
    .forward[CLASS_128_GENERAL_FP32] = BLOCK(8, 16, 16, 29, .no_prefetch = true),
    .forward[CLASS_FALLBACK_FP32] = BLOCK(4, 16, 32, 28, .dim_chunk = 64, .no_prefetch = true),

    .decode[CLASS_64_GENERAL] = BLOCK(4, 16, 64, 36),
    .decode[CLASS_128_GENERAL] = BLOCK(4, 16, 64, 68, .no_prefetch = true),
    .decode[CLASS_256_GENERAL] = BLOCK(2, 16, 32, 67, .no_prefetch = true),
    .decode[CLASS_FALLBACK] = BLOCK(4, 16, 64, 37, .dim_chunk = 128, .no_prefetch = true),
    .decode[CLASS_FALLBACK_FP32] = BLOCK(4, 16, 64, 52, .dim_chunk = 64, .no_prefetch = true),

    .backward[CLASS_48] = BLOCK(4, 32, 32, 43),
    .backward[CLASS_64] = BLOCK(4, 32, 32, 43),
    .backward[CLASS_96] = BLOCK(8, 32, 32, 83),
    .backward[CLASS_128] = BLOCK(8, 32, 32, 83),
    .backward[CLASS_160] = BLOCK(8, 16, 32, 91),
    .backward[CLASS_192] = BLOCK(8, 16, 32, 91),
    .backward[CLASS_256] = BLOCK(8, 16, 16, 59),
    .backward[CLASS_32_GENERAL] = BLOCK(8, 16, 32, 45),
    .backward[CLASS_64_GENERAL] = BLOCK(8, 16, 32, 45),
    .backward[CLASS_128_GENERAL] = BLOCK(8, 16, 32, 69),
    .backward[CLASS_256_GENERAL] = BLOCK(8, 16, 16, 60, .no_prefetch = true),
    .backward[CLASS_FALLBACK] = BLOCK(8, 16, 32, 44, .dim_chunk = 128, .no_prefetch = true),
    .backward[CLASS_64_GENERAL_FP32] = BLOCK(8, 16, 32, 61),
    .backward[CLASS_128_GENERAL_FP32] = BLOCK(8, 16, 16, 56, .no_prefetch = true),
    .backward[CLASS_FALLBACK_FP32] = BLOCK(8, 16, 32, 60, .dim_chunk = 64, .no_prefetch = true),

    .bias[CLASS_32_GENERAL] = BLOCK(8, 16, 32, 44),
    .bias[CLASS_64_GENERAL] = BLOCK(8, 16, 32, 44),
    .bias[CLASS_128_GENERAL] = BLOCK(8, 16, 32, 68),
    .bias[CLASS_FALLBACK] = BLOCK(8, 16, 32, 36, .dim_chunk = 128, .no_prefetch = true),
    .bias[CLASS_FALLBACK_FP32] = BLOCK(8, 16, 32, 48, .dim_chunk = 64, .no_prefetch = true),
};
