#pragma once

#include "kernels/gpu/attention/shape.h"

/* Resident rows take twice the registers here, since both halves of a wave have them. */
static const struct shapes rdna3_shapes = {
    .lanes = 32,
    .flops_per_ns = 600,

    .forward[CLASS_64] = {4, 32, 32, 64, 10, 0},
    .forward[CLASS_128] = {8, 16, 32, 128, 18, 0},
    .forward[CLASS_256] = {4, 16, 16, 256, 49, 256},
    .forward[CLASS_64_GENERAL] = {4, 16, 32, 64, 10, 0},
    .forward[CLASS_128_GENERAL] = {8, 16, 32, 128, 18, 0},
    .forward[CLASS_256_GENERAL] = {8, 16, 16, 128, 41, 96},
    .forward[CLASS_FALLBACK] = {8, 16, 32, 128, 18, 0},
    .forward[CLASS_FALLBACK_FP32] = {4, 16, 32, 64, 29, 0},

    .decode[CLASS_64_GENERAL] = {4, 16, 64, 64, 20, 0},
    .decode[CLASS_128_GENERAL] = {2, 16, 32, 128, 22, 64},
    .decode[CLASS_256_GENERAL] = {2, 16, 32, 64, 50, 256},
    .decode[CLASS_FALLBACK] = {2, 16, 32, 128, 18, 0},
    .decode[CLASS_FALLBACK_FP32] = {2, 16, 32, 64, 29, 0},

    .backward[CLASS_64] = {8, 16, 32, 64, 28, 0},
    .backward[CLASS_128] = {8, 16, 32, 128, 44, 0},
    .backward[CLASS_256] = {8, 16, 16, 128, 62, 96},
    .backward[CLASS_64_GENERAL] = {8, 16, 32, 64, 28, 0},
    .backward[CLASS_128_GENERAL] = {8, 16, 16, 128, 22, 0},
    .backward[CLASS_256_GENERAL] = {8, 16, 16, 128, 62, 96},
    .backward[CLASS_FALLBACK] = {8, 16, 16, 128, 22, 0},
    .backward[CLASS_FALLBACK_FP32] = {8, 16, 16, 64, 33, 0},
};
