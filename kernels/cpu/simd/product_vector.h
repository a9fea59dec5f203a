/* The matrix product in vector registers, with fused multiply-adds or AVX-512 BF16's dot products. A block of
 * C stays in registers for the whole depth; each step loads a few vectors of R and broadcasts words of L. It
 * starts from zero and is added to C at the end, so that no small term is rounded against a large total. */
#pragma once

#include "kernels/cpu/simd/operand.h"

#define BLOCK_ROWS 6
#define SHORT_BLOCK_ROWS 4
#define BLOCK_VECTORS (VECTOR_REGISTERS / 8)

/* The rows that the forward pass takes through both of its products at a time, and in one step. */
#define FORWARD_TILE_ROWS 48
#define FORWARD_STEP_ROWS FORWARD_TILE_ROWS

KERNEL_INLINE void product_enter(void)
{
}

KERNEL_INLINE void product_leave(void)
{
}

KERNEL_INLINE vec words_multiply_add(vec sum, vec left, vec right)
{
#if WORD_VALUES == 2
    return _mm512_dpbf16_ps(sum, (__m512bh)left, (__m512bh)right);
#else
    return sum + left * right;
#endif
}

KERNEL_INLINE void product_block(struct matrix c, struct operand left, struct operand right,
                                 struct product product, int rows, int vectors)
{
    vec sums[BLOCK_ROWS][BLOCK_VECTORS], columns[BLOCK_VECTORS];

    UNROLLED
    for (int r = 0; r < rows; r++) {
        UNROLLED
        for (int v = 0; v < vectors; v++)
            sums[r][v] = vec_splat(0);
    }
#pragma GCC unroll 4
    for (ptrdiff_t word = 0; word < DIV_UP(product.depth, WORD_VALUES); word++) {
        UNROLLED
        for (int v = 0; v < vectors; v++)
            columns[v] = vec_load(right.words + v * right.stride + word * LANES);
        UNROLLED
        for (int r = 0; r < rows; r++) {
            vec factor = vec_splat(left.words[r * left.stride + word]);

            UNROLLED
            for (int v = 0; v < vectors; v++)
                sums[r][v] = words_multiply_add(sums[r][v], factor, columns[v]);
        }
    }
    UNROLLED
    for (int r = 0; r < rows; r++) {
        UNROLLED
        for (int v = 0; v < vectors; v++) {
            float *at = matrix_from(c, r, v * LANES).at;

            vec_store(at, product.accumulate ? vec_load(at) + sums[r][v] : sums[r][v]);
        }
    }
}

/* All rows of a few panels, which stay in the level 1 cache meanwhile. A block of ROW_STEP has too few sums
 * to hide the latency of an addition, so the last 8 rows go as two blocks of 4. */
KERNEL_INLINE void product_strip(struct matrix c, struct operand left, struct operand right,
                                 struct product product, int vectors)
{
    int row = 0, rows = ROUND_UP(product.rows, ROW_STEP);

    for (; rows - row >= BLOCK_ROWS && rows - row != 2 * SHORT_BLOCK_ROWS; row += BLOCK_ROWS)
        product_block(matrix_from(c, row, 0), operand_left_from(left, row, 0), right, product, BLOCK_ROWS,
                      vectors);
    for (; rows - row >= SHORT_BLOCK_ROWS; row += SHORT_BLOCK_ROWS)
        product_block(matrix_from(c, row, 0), operand_left_from(left, row, 0), right, product,
                      SHORT_BLOCK_ROWS, vectors);
    if (row < rows)
        product_block(matrix_from(c, row, 0), operand_left_from(left, row, 0), right, product, ROW_STEP,
                      vectors);
}

static __attribute__((noinline)) void multiply(struct matrix c, struct operand left, struct operand right,
                                               struct product product)
{
    for (int column = 0; column < product.columns; column += BLOCK_VECTORS * LANES) {
        struct matrix strip = matrix_from(c, 0, column);
        struct operand panels = operand_right_from(right, 0, column);
        int vectors = DIV_UP(product.columns - column, LANES);

        if (vectors >= BLOCK_VECTORS)
            product_strip(strip, left, panels, product, BLOCK_VECTORS);
        else if (vectors == 1)
            product_strip(strip, left, panels, product, 1);
        else if (vectors == 2)
            product_strip(strip, left, panels, product, 2);
        else
            product_strip(strip, left, panels, product, BLOCK_VECTORS - 1);
    }
}
