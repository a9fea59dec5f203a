#pragma once

#include "kernels/gpu/attention/shape.h"

/* Products take half as long as on CDNA2, so the LDS limits a wave of 16 rows. Where the registers allow it,
 * a wave holds 32, and each operand that it reads serves two products. */
SHAPES_OVERRIDE_BEGIN
static const struct shapes cdna3_shapes = {
#include "kernels/gpu/family/cdna2/shapes.def"
    .flops_per_ns = 1800,

    .queries[CLASS_160] = BLOCK(8, 32, 16, 34),
    .queries[CLASS_192] = BLOCK(8, 32, 16, 34),
    .queries[CLASS_128_GENERAL] = BLOCK(8, 32, 32, 54),

    .keys[CLASS_160] = BLOCK(8, 32, 16, 34),
    .keys[CLASS_192] = BLOCK(8, 32, 16, 34),
    .keys[CLASS_128_GENERAL] = BLOCK(8, 32, 32, 54),
};
SHAPES_OVERRIDE_END
