/* The forward pass's two products for a few rows, where packing K and V would cost more than the products do.
 * Each key is loaded from where it lies, converted, and used at once for several rows. The lines of K and V
 * have stride 1, and the left operands hold floats. */
#pragma once

#include "kernels/cpu/simd/codes.h"

#define DECODE_ROWS 4
#define DECODE_VECTORS (VECTOR_REGISTERS / 8)

/* The most keys that are dotted with a row at once: the pointers to more would not fit in registers. */
#define DECODE_KEYS MIN(LANES, 8)

/* A copy of the products for each type takes minutes to compile with sanitizers. Builds that only tests run
 * have one copy, which looks at the type in each load. */
#ifdef CPU_TEST_BUILD
#define DECODE_PER_TYPE static __attribute__((noinline))
#else
#define DECODE_PER_TYPE KERNEL_INLINE
#endif

DECODE_PER_TYPE vec decode_load(struct line line, int first, int length)
{
    return type_is_quantized(line.type) ? codes_load(line, first, length) : line_load(line, first, length);
}

KERNEL_INLINE void decode_dot_vector(vec *sums, struct operand q, char *const *keys, struct lines k, int at,
                                     int length, int rows, int count)
{
    UNROLLED
    for (int n = 0; n < count; n++) {
        vec key = decode_load((struct line){keys[n], 1, k.type}, at, length);

        UNROLLED
        for (int r = 0; r < rows; r++)
            sums[r * count + n] += vec_load(operand_left_from(q, r, at).words) * key;
    }
}

/* Every pair of a row and a key gets a vector of partial sums, and those are then added up all together. */
KERNEL_INLINE void decode_dot_rows(struct matrix scores, struct operand q, struct lines k, struct lines ahead,
                                   int rows)
{
    int count = MIN(LANES / rows, DECODE_KEYS);

    for (int first = 0; first < k.count; first += count) {
        vec sums[LANES] = {0};
        char *keys[DECODE_KEYS];
        int at = 0;

        lines_prefetch(ahead, first, first + count);
        UNROLLED
        for (int n = 0; n < count; n++)
            keys[n] = k.at[MIN(first + n, k.count - 1)];
        for (; at + LANES <= k.length; at += LANES)
            decode_dot_vector(sums, q, keys, k, at, at + LANES, rows, count);
        if (at < k.length)
            decode_dot_vector(sums, q, keys, k, at, k.length, rows, count);

        vec dots = vec_sum_each(sums);
        UNROLLED
        for (int r = 0; r < rows; r++)
            memcpy(matrix_from(scores, r, first).at, (float *)&dots + (ptrdiff_t)r * count,
                   count * sizeof(float));
    }
}

/* `length` is how many elements each line of V has from `first` on, or any more than the vectors hold. */
KERNEL_INLINE void decode_add_block(struct matrix values, struct operand weights, struct lines v,
                                    struct lines ahead, int first, int length, int rows, int vectors)
{
    vec sums[DECODE_ROWS][DECODE_VECTORS] = {0};

    for (int key = 0; key < v.count; key++) {
        struct line line = line_after((struct line){v.at[key], 1, v.type}, first);

        lines_prefetch(ahead, key, key + 1);
        UNROLLED
        for (int n = 0; n < vectors; n++) {
            vec value = decode_load(line, n * LANES, length);

            UNROLLED
            for (int r = 0; r < rows; r++)
                sums[r][n] += *operand_left_from(weights, r, key).words * value;
        }
    }
    UNROLLED
    for (int r = 0; r < rows; r++) {
        UNROLLED
        for (int n = 0; n < vectors; n++) {
            float *at = matrix_from(values, r, first + n * LANES).at;

            vec_store(at, vec_load(at) + sums[r][n]);
        }
    }
}

KERNEL_INLINE void decode_add_rows(struct matrix values, struct operand weights, struct lines v,
                                   struct lines ahead, int rows)
{
    int first = 0, step = DECODE_VECTORS * LANES;

    for (; first + step <= v.length; first += step, ahead.count = 0)
        decode_add_block(values, weights, v, ahead, first, step, rows, DECODE_VECTORS);
    for (; first < v.length; first += LANES, ahead.count = 0)
        decode_add_block(values, weights, v, ahead, first, v.length - first, rows, 1);
}

enum decode_product {
    DECODE_DOT, /* C = L K', a score for each row and key */
    DECODE_ADD, /* C += L V */
};

KERNEL_INLINE void decode_rows(enum decode_product product, struct matrix c, struct operand left,
                               struct lines right, struct lines ahead, int rows)
{
    if (product == DECODE_DOT)
        decode_dot_rows(c, left, right, ahead, rows);
    else
        decode_add_rows(c, left, right, ahead, rows);
}

DECODE_PER_TYPE void decode_typed(enum decode_product product, struct matrix c, struct operand left,
                                  struct lines right, struct lines ahead, int rows, uint32_t type)
{
    right.type = ahead.type = type;
    if (rows == 1)
        decode_rows(product, c, left, right, ahead, 1);
    else
        decode_rows(product, c, left, right, ahead, DECODE_ROWS);
}

/* Prefetches `ahead` meanwhile. C and L have room for whole steps of DECODE_ROWS. */
KERNEL_INLINE void decode_multiply(enum decode_product product, struct matrix c, struct operand left,
                                   struct lines right, struct lines ahead, int rows)
{
    for (int row = 0; row < rows; row += DECODE_ROWS, ahead.count = 0) {
        struct matrix c_rows = matrix_from(c, row, 0);
        struct operand left_rows = operand_left_from(left, row, 0);

        if (right.type == TYPE_BF16)
            decode_typed(product, c_rows, left_rows, right, ahead, rows - row, TYPE_BF16);
        else if (right.type == TYPE_FP16)
            decode_typed(product, c_rows, left_rows, right, ahead, rows - row, TYPE_FP16);
        else if (right.type == TYPE_FP32)
            decode_typed(product, c_rows, left_rows, right, ahead, rows - row, TYPE_FP32);
        else if (right.type == TYPE_INT8)
            decode_typed(product, c_rows, left_rows, right, ahead, rows - row, TYPE_INT8);
        else if (right.type == TYPE_FP8_E4M3)
            decode_typed(product, c_rows, left_rows, right, ahead, rows - row, TYPE_FP8_E4M3);
        else
            decode_typed(product, c_rows, left_rows, right, ahead, rows - row, TYPE_FP8_E4M3_FNUZ);
    }
}
