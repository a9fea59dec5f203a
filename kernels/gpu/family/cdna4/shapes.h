#pragma once

#include "kernels/gpu/attention/shape.h"

/* Products take half as long as on CDNA3, the second only if a wave has 32 streamed rows for it. A compute
 * unit has 160 KiB, which allows longer steps and more rows. */
SHAPES_OVERRIDE_BEGIN
static const struct shapes cdna4_shapes = {
#include "kernels/gpu/family/cdna2/shapes.def"
    .flops_per_ns = 3000,

    .forward[CLASS_256] = BLOCK(8, 32, 32, 66, .dim_waves = 2),

    .decode[CLASS_128_GENERAL] = BLOCK(4, 16, 64, 35),
    .decode[CLASS_256_GENERAL] = BLOCK(4, 16, 32, 38, .dim_waves = 2),

    .queries[CLASS_48] = BLOCK(8, 32, 64, 70),
    .queries[CLASS_64] = BLOCK(8, 32, 64, 70),
    .queries[CLASS_96] = BLOCK(8, 32, 64, 102),
    .queries[CLASS_128] = BLOCK(8, 32, 64, 102),
    .queries[CLASS_160] = BLOCK(8, 32, 32, 67),
    .queries[CLASS_192] = BLOCK(8, 32, 32, 67),
    .queries[CLASS_256] = BLOCK(8, 16, 32, 75),
    .queries[CLASS_128_GENERAL] = BLOCK(8, 32, 32, 54),
    .queries[CLASS_256_GENERAL] = BLOCK(8, 16, 32, 77),
    .queries[CLASS_128_GENERAL_FP32] = BLOCK(8, 16, 32, 113, .no_prefetch = true),

    .keys[CLASS_48] = BLOCK(8, 32, 64, 70),
    .keys[CLASS_64] = BLOCK(8, 32, 64, 70),
    .keys[CLASS_96] = BLOCK(8, 32, 64, 102),
    .keys[CLASS_128] = BLOCK(8, 32, 64, 102),
    .keys[CLASS_160] = BLOCK(8, 32, 32, 67),
    .keys[CLASS_192] = BLOCK(8, 32, 32, 67),
    .keys[CLASS_256] = BLOCK(8, 16, 32, 75),
    .keys[CLASS_128_GENERAL] = BLOCK(8, 32, 32, 54),
    .keys[CLASS_256_GENERAL] = BLOCK(8, 16, 32, 77),
    .keys[CLASS_128_GENERAL_FP32] = BLOCK(8, 16, 32, 113, .no_prefetch = true),
};
SHAPES_OVERRIDE_END
