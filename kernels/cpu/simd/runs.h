/* Weighted sums of fp32 values. A long chain of additions loses digits, which no 16-bit result shows but an
 * fp32 one does. So a block of keys is summed in short runs, each from zero. */
#pragma once

#include "kernels/cpu/simd/product.h"

#define RUN_DEPTH 32
#define RUN_COLUMNS 64

/* multiply(), for up to FORWARD_TILE_ROWS. The runs are added to each other before they are added to C. */
static void multiply_in_runs(struct matrix c, struct operand left, struct operand right,
                             struct product product)
{
    CACHE_ALIGNED float floats[FORWARD_TILE_ROWS * RUN_COLUMNS];
    struct matrix sums = {floats, RUN_COLUMNS};

    for (int column = 0; column < product.columns; column += RUN_COLUMNS) {
        int columns = MIN(product.columns - column, RUN_COLUMNS);

        for (int first = 0; first < product.depth; first += RUN_DEPTH)
            multiply(
                sums, operand_left_from(left, 0, first), operand_right_from(right, first, column),
                (struct product){product.rows, columns, MIN(product.depth - first, RUN_DEPTH), first > 0});
        for (int row = 0; row < product.rows; row++) {
            for (int i = 0; i < columns; i += LANES) {
                float *at = matrix_from(c, row, column + i).at;
                vec sum = vec_load(matrix_from(sums, row, i).at);

                vec_store(at, product.accumulate ? vec_load(at) + sum : sum);
            }
        }
    }
}
