/* What the host tells the kernels that write a mask table. */
#pragma once

#include "kernels/gpu/dense.h"
#include "kernels/gpu/mask/table.h"

#define MASK_THREADS 128

struct mask_map_arguments {
    struct view view;
    struct dense_shape elements, tiles;
    struct mask_map map;
    uint32_t first_tile, end_tile;
};

struct mask_blocks_arguments {
    struct view view;
    struct dense_shape shape;
    uint64_t copy;
    uint32_t count;
    int32_t greatest; /* of the valid entries */
};
