/* The model's shared memory, and the two units that work on it: the copy engine and the matrix unit. */
#pragma once

#include "kernels/gpu/plan.h"
#include "tests/hopper/model/chip.h"

#define LANES 32

struct box_copy {
    uint32_t destination, barrier;
    struct gpu_tensor_map map;
    int32_t at[5];
};

_Noreturn void chip_fail(const char *why);

/* Fills a block's shared memory with NaN, and refuses the units anything past it. */
void memory_reset(uint32_t bytes);

void memory_start_copy(const struct box_copy *copy);

/* Returns how many bytes it wrote. */
uint32_t memory_finish_copy(const struct box_copy *copy);

/* The 16 rows of a product that belong to one of a warpgroup's four warps. */
void memory_multiply(const struct chip_product lanes[LANES], int warp);
