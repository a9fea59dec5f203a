#pragma once

#include "kernels/gpu/attention/shape.h"

/* Two waves a SIMD leave 256 registers to a lane, and a compute unit has 64 KiB. */
static const struct shapes cdna2_shapes = {
    .lanes = 64,
    .flops_per_ns = 1000,

    .forward[CLASS_64] = {4, 32, 64, 64, 19, 0},
    .forward[CLASS_128] = {8, 32, 64, 128, 35, 0},
    .forward[CLASS_256] = {8, 16, 32, 256, 34, 0},
    .forward[CLASS_64_GENERAL] = {4, 32, 32, 64, 10, 0},
    .forward[CLASS_128_GENERAL] = {4, 32, 32, 128, 18, 0},
    .forward[CLASS_256_GENERAL] = {8, 16, 32, 256, 34, 0},
    .forward[CLASS_FALLBACK] = {4, 16, 32, 128, 18, 0},
    .forward[CLASS_FALLBACK_FP32] = {4, 16, 32, 64, 28, 0},

    .decode[CLASS_64_GENERAL] = {4, 16, 64, 64, 19, 0},
    .decode[CLASS_128_GENERAL] = {2, 16, 32, 128, 18, 0},
    .decode[CLASS_256_GENERAL] = {2, 16, 32, 256, 34, 0},
    .decode[CLASS_FALLBACK] = {2, 16, 32, 128, 18, 0},
    .decode[CLASS_FALLBACK_FP32] = {2, 16, 32, 64, 28, 0},

    .backward[CLASS_64] = {4, 32, 32, 64, 27, 0},
    .backward[CLASS_128] = {8, 32, 32, 128, 51, 0},
    .backward[CLASS_256] = {8, 16, 16, 256, 38, 0},
    .backward[CLASS_64_GENERAL] = {4, 32, 32, 64, 27, 0},
    .backward[CLASS_128_GENERAL] = {8, 16, 32, 128, 43, 0},
    .backward[CLASS_256_GENERAL] = {8, 16, 16, 256, 38, 0},
    .backward[CLASS_FALLBACK] = {8, 16, 32, 128, 43, 0},
    .backward[CLASS_FALLBACK_FP32] = {8, 16, 16, 64, 32, 0},
};
