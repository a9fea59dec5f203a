/* What the host tells the kernel that writes one map of a mask table. */
#pragma once

#include "kernels/gpu/mask/table.h"

#define MASK_THREADS 128

struct mask_arguments {
    struct view view;
    struct mask_map map;
    int32_t queries, keys; /* of the view; 1 along an axis that it broadcasts */
    uint32_t heads, row_tiles, column_tiles;
    uint32_t first_tile, end_tile;
};
