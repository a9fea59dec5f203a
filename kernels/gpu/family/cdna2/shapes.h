#pragma once

#include "kernels/gpu/attention/shape.h"

static const struct shapes cdna2_shapes = {
#include "kernels/gpu/family/cdna2/shapes.def"
    .flops_per_ns = 1000,
};
