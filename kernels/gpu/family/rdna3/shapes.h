#pragma once

#include "kernels/gpu/attention/shape.h"

/* Resident rows take twice the registers here, since both halves of a wave have them. */
static const struct shapes rdna3_shapes = {
    .lanes = 32,
    .flops_per_ns = 600,

    .forward[CLASS_48] = BLOCK(4, 32, 32, 10),
    .forward[CLASS_64] = BLOCK(4, 32, 32, 10),
    .forward[CLASS_96] = BLOCK(8, 16, 32, 18),
    .forward[CLASS_128] = BLOCK(8, 16, 32, 18),
    .forward[CLASS_160] = BLOCK(8, 16, 16, 13),
    .forward[CLASS_192] = BLOCK(8, 16, 16, 13),
    .forward[CLASS_256] = BLOCK(4, 16, 16, 49, .in_lds = 256),
    .forward[CLASS_32_GENERAL] = BLOCK(4, 16, 32, 12),
    .forward[CLASS_64_GENERAL] = BLOCK(4, 16, 32, 12),
    .forward[CLASS_128_GENERAL] = BLOCK(8, 16, 32, 21),
    .forward[CLASS_256_GENERAL] = BLOCK(8, 16, 16, 28, .dim_waves = 2),
    .forward[CLASS_384_GENERAL] = BLOCK(16, 16, 16, 47, .dim_waves = 4),
    .forward[CLASS_512_GENERAL] = BLOCK(16, 16, 16, 55, .dim_waves = 4),
    .forward[CLASS_576_GENERAL] = BLOCK(16, 16, 16, 59, .dim_waves = 4, .no_prefetch = true),
    .forward[CLASS_FALLBACK] = BLOCK(8, 16, 32, 21, .dim_chunk = 128, .no_prefetch = true),
    .forward[CLASS_64_GENERAL_FP32] = BLOCK(4, 16, 16, 16, .no_prefetch = true),
    .forward[CLASS_FALLBACK_FP32] = BLOCK(4, 16, 32, 31, .dim_chunk = 64, .no_prefetch = true),

    .decode[CLASS_64_GENERAL] = BLOCK(4, 16, 64, 21),
    .decode[CLASS_128_GENERAL] = BLOCK(2, 16, 32, 23, .in_lds = 64),
    .decode[CLASS_256_GENERAL] = BLOCK(2, 16, 32, 51, .dim_chunk = 64, .in_lds = 256, .no_prefetch = true),
    .decode[CLASS_FALLBACK] = BLOCK(2, 16, 32, 19, .dim_chunk = 128, .no_prefetch = true),
    .decode[CLASS_FALLBACK_FP32] = BLOCK(2, 16, 32, 30, .dim_chunk = 64, .no_prefetch = true),

    .backward[CLASS_48] = BLOCK(8, 16, 32, 28),
    .backward[CLASS_64] = BLOCK(8, 16, 32, 28),
    .backward[CLASS_96] = BLOCK(8, 16, 32, 44),
    .backward[CLASS_128] = BLOCK(8, 16, 32, 44),
    .backward[CLASS_160] = BLOCK(8, 16, 16, 30),
    .backward[CLASS_256] = BLOCK(8, 16, 16, 62, .dim_chunk = 128, .in_lds = 96),
    .backward[CLASS_32_GENERAL] = BLOCK(8, 16, 32, 30),
    .backward[CLASS_64_GENERAL] = BLOCK(8, 16, 32, 30),
    .backward[CLASS_128_GENERAL] = BLOCK(8, 16, 16, 24),
    .backward[CLASS_256_GENERAL] = BLOCK(8, 16, 16, 64, .dim_chunk = 128, .in_lds = 96, .no_prefetch = true),
    .backward[CLASS_FALLBACK] = BLOCK(8, 16, 16, 24, .dim_chunk = 128, .no_prefetch = true),
    .backward[CLASS_64_GENERAL_FP32] = BLOCK(8, 16, 16, 35, .no_prefetch = true),
    .backward[CLASS_FALLBACK_FP32] = BLOCK(8, 16, 16, 35, .dim_chunk = 64, .no_prefetch = true),

    .bias[CLASS_32_GENERAL] = BLOCK(8, 16, 32, 34),
    .bias[CLASS_64_GENERAL] = BLOCK(8, 16, 32, 34),
    .bias[CLASS_128_GENERAL] = BLOCK(8, 16, 16, 34),
    .bias[CLASS_FALLBACK] = BLOCK(8, 16, 16, 34, .dim_chunk = 128, .no_prefetch = true),
    .bias[CLASS_FALLBACK_FP32] = BLOCK(8, 16, 16, 34, .dim_chunk = 64, .no_prefetch = true),
};
