#pragma once

#include "kernels/gpu/attention/shape.h"

/* Resident rows take half the registers that they do on RDNA3, so a wave can hold more of their dims. */
SHAPES_OVERRIDE_BEGIN
static const struct shapes rdna4_shapes = {
#include "kernels/gpu/family/rdna3/shapes.def"
    .flops_per_ns = 1100,

    .forward[CLASS_256] = BLOCK(8, 16, 16, 26, .dim_waves = 2),
    .forward[CLASS_512_GENERAL_FP32] =
        BLOCK(8, 16, 16, 63, .dim_waves = 8, .saves_lds = true, .no_prefetch = true),

    .decode[CLASS_128_GENERAL] = BLOCK(2, 16, 32, 19),
    .decode[CLASS_256_GENERAL] = BLOCK(4, 16, 16, 21, .dim_waves = 4),
    .decode[CLASS_128_QUANTIZED] = BLOCK(2, 16, 32, 20),

    .queries[CLASS_256] = BLOCK(16, 16, 16, 49, .dim_waves = 2),
    .queries[CLASS_256_GENERAL] = BLOCK(16, 16, 16, 52, .dim_waves = 2),
    .queries[CLASS_384_GENERAL] =
        BLOCK(16, 16, 16, 53, .dim_waves = 2, .saves_lds = true, .no_prefetch = true),

    .keys[CLASS_384_GENERAL] = BLOCK(16, 16, 16, 53, .dim_waves = 2, .saves_lds = true, .no_prefetch = true),
};
SHAPES_OVERRIDE_END
