#pragma once

#include "kernels/gpu/attention/shape.h"

/* Two waves a SIMD leave 256 registers to a lane, and a compute unit has 64 KiB. */
static const struct shapes cdna2_shapes = {
    .lanes = 64,
    .flops_per_ns = 1000,

    .forward[CLASS_48] = BLOCK(4, 32, 64, 19),
    .forward[CLASS_64] = BLOCK(4, 32, 64, 19),
    .forward[CLASS_96] = BLOCK(4, 32, 32, 18),
    .forward[CLASS_128] = BLOCK(8, 32, 64, 35),
    .forward[CLASS_160] = BLOCK(4, 32, 32, 26),
    .forward[CLASS_192] = BLOCK(4, 32, 32, 26),
    .forward[CLASS_256] = BLOCK(8, 16, 32, 34),
    .forward[CLASS_32_GENERAL] = BLOCK(4, 16, 32, 11),
    .forward[CLASS_64_GENERAL] = BLOCK(4, 32, 32, 13),
    .forward[CLASS_128_GENERAL] = BLOCK(4, 32, 32, 21),
    .forward[CLASS_256_GENERAL] = BLOCK(8, 16, 32, 37),
    .forward[CLASS_384_GENERAL] = BLOCK(8, 16, 16, 36, .dim_waves = 2),
    .forward[CLASS_512_GENERAL] = BLOCK(8, 16, 16, 44, .dim_waves = 2),
    .forward[CLASS_576_GENERAL] = BLOCK(8, 16, 16, 48, .dim_waves = 2),
    .forward[CLASS_FALLBACK] = BLOCK(4, 16, 32, 19, .dim_chunk = 128, .no_prefetch = true),
    .forward[CLASS_64_GENERAL_FP32] = BLOCK(4, 16, 32, 29),
    .forward[CLASS_128_GENERAL_FP32] = BLOCK(8, 16, 32, 55, .no_prefetch = true),
    .forward[CLASS_FALLBACK_FP32] = BLOCK(4, 16, 32, 29, .dim_chunk = 64, .no_prefetch = true),

    .decode[CLASS_64_GENERAL] = BLOCK(4, 16, 64, 20),
    .decode[CLASS_128_GENERAL] = BLOCK(2, 16, 32, 18),
    .decode[CLASS_256_GENERAL] = BLOCK(2, 16, 32, 34, .no_prefetch = true),
    .decode[CLASS_FALLBACK] = BLOCK(2, 16, 32, 18, .dim_chunk = 128, .no_prefetch = true),
    .decode[CLASS_FALLBACK_FP32] = BLOCK(2, 16, 32, 28, .dim_chunk = 64, .no_prefetch = true),

    .backward[CLASS_48] = BLOCK(4, 32, 32, 27),
    .backward[CLASS_64] = BLOCK(4, 32, 32, 27),
    .backward[CLASS_96] = BLOCK(8, 32, 32, 51),
    .backward[CLASS_128] = BLOCK(8, 32, 32, 51),
    .backward[CLASS_160] = BLOCK(8, 16, 16, 30),
    .backward[CLASS_192] = BLOCK(8, 16, 16, 30),
    .backward[CLASS_256] = BLOCK(8, 16, 16, 38),
    .backward[CLASS_32_GENERAL] = BLOCK(8, 16, 32, 29),
    .backward[CLASS_64_GENERAL] = BLOCK(4, 32, 32, 29),
    .backward[CLASS_128_GENERAL] = BLOCK(8, 16, 32, 45),
    .backward[CLASS_256_GENERAL] = BLOCK(8, 16, 16, 39),
    .backward[CLASS_FALLBACK] = BLOCK(8, 16, 32, 44, .dim_chunk = 128, .no_prefetch = true),
    .backward[CLASS_64_GENERAL_FP32] = BLOCK(4, 16, 32, 60),
    .backward[CLASS_128_GENERAL_FP32] = BLOCK(8, 16, 16, 57, .no_prefetch = true),
    .backward[CLASS_FALLBACK_FP32] = BLOCK(8, 16, 16, 33, .dim_chunk = 64, .no_prefetch = true),

    .bias[CLASS_32_GENERAL] = BLOCK(8, 16, 32, 34),
    .bias[CLASS_64_GENERAL] = BLOCK(8, 16, 32, 34),
    .bias[CLASS_128_GENERAL] = BLOCK(8, 16, 32, 34),
    .bias[CLASS_FALLBACK] = BLOCK(8, 16, 32, 35, .dim_chunk = 128, .no_prefetch = true),
    .bias[CLASS_FALLBACK_FP32] = BLOCK(8, 16, 16, 34, .dim_chunk = 64, .no_prefetch = true),
};
