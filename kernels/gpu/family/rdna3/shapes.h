#pragma once

#include "kernels/gpu/attention/shape.h"

static const struct shapes rdna3_shapes = {
#include "kernels/gpu/family/rdna3/shapes.def"
    .flops_per_ns = 600,
};
