#pragma once

#include "kernels/gpu/attention/shape.h"

/* sm_86 and sm_89 allow a block 99 KiB. */
static const struct shapes ampere_shapes = {
    .lanes = 32,
    .flops_per_ns = 2200,

    .forward[CLASS_64] = {4, 32, 64, 64, 34, 0},
    .forward[CLASS_128] = {4, 32, 32, 128, 42, 32},
    .forward[CLASS_256] = {4, 16, 32, 256, 66, 0},
    .forward[CLASS_64_GENERAL] = {4, 16, 32, 64, 18, 0},
    .forward[CLASS_128_GENERAL] = {4, 16, 32, 128, 34, 0},
    .forward[CLASS_256_GENERAL] = {4, 16, 16, 256, 34, 0},
    .forward[CLASS_FALLBACK] = {8, 16, 32, 256, 34, 0},
    .forward[CLASS_FALLBACK_FP32] = {4, 16, 32, 64, 26, 0},

    .decode[CLASS_64_GENERAL] = {4, 16, 64, 64, 34, 0},
    .decode[CLASS_128_GENERAL] = {4, 16, 64, 128, 66, 0},
    .decode[CLASS_256_GENERAL] = {2, 16, 32, 256, 66, 0},
    .decode[CLASS_FALLBACK] = {4, 16, 64, 128, 35, 0},
    .decode[CLASS_FALLBACK_FP32] = {4, 16, 64, 64, 50, 0},

    .backward[CLASS_64] = {4, 32, 32, 64, 43, 0},
    .backward[CLASS_128] = {8, 32, 32, 128, 83, 0},
    .backward[CLASS_256] = {8, 16, 16, 256, 59, 0},
    .backward[CLASS_64_GENERAL] = {8, 16, 32, 64, 43, 0},
    .backward[CLASS_128_GENERAL] = {8, 16, 32, 128, 67, 0},
    .backward[CLASS_256_GENERAL] = {8, 16, 16, 256, 59, 0},
    .backward[CLASS_FALLBACK] = {8, 16, 32, 128, 42, 0},
    .backward[CLASS_FALLBACK_FP32] = {8, 16, 32, 64, 58, 0},
};
