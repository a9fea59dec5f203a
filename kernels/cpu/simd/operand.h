/* The operands of a matrix product C = L R, packed the way that this build's instructions want them.
 *
 * An operand is made of 32-bit words. A word is one float or, in a build with bf16 products, two bf16 values
 * that are neighbours along the depth (the axis that the product sums over).
 *
 *     L: [row][depth word]                    each row is `stride` words
 *     R: [column / LANES][depth word][LANES]  each panel of LANES columns is `stride` words
 *
 * AMX's bf16 products serve fp16 too. A value is then the exact sum of two bf16 terms, and the operand has a
 * plane for each. fp32 would need three terms and six products, which measures slower than multiply-adds. */
#pragma once

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/simd/line.h"

/* Packing fills the rows and the depth with zeros up to a multiple of ROW_STEP and of DEPTH_STEP. */
#if defined(__AMX_BF16__)
#define WORD_VALUES 2
#define MAX_TERMS 2
#define ROW_STEP 32
#define DEPTH_STEP 32
#elif defined(__AVX512BF16__)
#define WORD_VALUES 2
#define MAX_TERMS 1
#define ROW_STEP 2
#define DEPTH_STEP 2
#else
#define WORD_VALUES 1
#define MAX_TERMS 1
#define ROW_STEP 2
#define DEPTH_STEP 1
#endif

/* The values in a vector of words. */
#define VECTOR_VALUES (LANES * WORD_VALUES)

/* The room that an operand of so many values needs, when each of its axes is a multiple of CPU_BLOCK_ALIGN.
 */
#define OPERAND_WORDS(values) ((values) * MAX_TERMS / WORD_VALUES)

/* Packing prefetches this many lines ahead. With several heads, a head's lines lie too far apart for the
 * hardware's prefetcher. */
#define PACK_LEAD 16

struct operand {
    float *words;
    ptrdiff_t stride, plane;
    int terms;
};

/* C, in floats. Its rows have room for whole vectors, and it has room for whole steps of rows. */
struct matrix {
    float *at;
    ptrdiff_t stride;
};

struct product {
    int rows, columns, depth;
    bool accumulate; /* add to C, in place of setting it */
};

KERNEL_INLINE float *matrix_row(struct matrix matrix, int row)
{
    return matrix.at + row * matrix.stride;
}

KERNEL_INLINE struct matrix matrix_from(struct matrix matrix, int row, int column)
{
    return (struct matrix){matrix_row(matrix, row) + column, matrix.stride};
}

KERNEL_INLINE int operand_terms(uint32_t type)
{
    // NOLINTNEXTLINE(bugprone-branch-clone): the two are alike only where MAX_TERMS is 1
    return type == TYPE_FP16 ? MAX_TERMS : 1;
}

KERNEL_INLINE struct operand operand_left(float *words, int rows, int depth, int terms)
{
    ptrdiff_t stride = ROUND_UP(depth, VECTOR_VALUES) / WORD_VALUES;

    return (struct operand){words, stride, ROUND_UP(rows, CPU_BLOCK_ALIGN) * stride, terms};
}

/* Where a word is a float, a matrix is a left operand as it lies. */
KERNEL_INLINE struct operand operand_of_floats(struct matrix matrix)
{
    return (struct operand){.words = matrix.at, .stride = matrix.stride, .terms = 1};
}

KERNEL_INLINE struct operand operand_right(float *words, int depth, int columns, int terms)
{
    ptrdiff_t stride = (ptrdiff_t)DIV_UP(depth, VECTOR_VALUES) * LANES * LANES;

    return (struct operand){words, stride, DIV_UP(columns, LANES) * stride, terms};
}

KERNEL_INLINE struct operand operand_left_from(struct operand left, int row, int depth)
{
    left.words += row * left.stride + depth / WORD_VALUES;
    return left;
}

KERNEL_INLINE struct operand operand_right_from(struct operand right, int depth, int column)
{
    right.words += column / LANES * right.stride + (ptrdiff_t)depth / WORD_VALUES * LANES;
    return right;
}

#if WORD_VALUES == 2

/* The words of one term of 2 * LANES values, in order. All terms but the last are cut off, not rounded, so
 * that what remains is exact and nothing overflows. */
KERNEL_INLINE vec words_of(const vec *values, int term, int terms)
{
    vec low = values[0], high = values[1];

    for (int taken = 0; taken < term; taken++) {
        low -= (vec)((uvec)low & 0xFFFF0000);
        high -= (vec)((uvec)high & 0xFFFF0000);
    }
    if (term < terms - 1) {
        low = (vec)((uvec)low & 0xFFFF0000);
        high = (vec)((uvec)high & 0xFFFF0000);
    }
    return (vec)_mm512_cvtne2ps_pbh(high, low);
}

KERNEL_INLINE bool lines_hold_words(struct lines lines)
{
    return lines.type == TYPE_BF16 && lines.stride == 1;
}

KERNEL_INLINE __m512i lines_load_bf16(struct lines lines, int index, int first, int most)
{
    int count = CLAMP(lines.length - first, 0, most);

    if (index >= lines.count)
        return _mm512_setzero_si512();
    return _mm512_maskz_loadu_epi16((__mmask32)((1ULL << count) - 1), lines_at(lines, index).at + 2L * first);
}

/* A vector of words whose depth runs along a line. */
KERNEL_INLINE vec words_along(struct lines lines, int index, int first, int term, int terms)
{
    if (terms == 1 && lines_hold_words(lines))
        return (vec)lines_load_bf16(lines, index, first, VECTOR_VALUES);
    return words_of((vec[]){lines_load(lines, index, first), lines_load(lines, index, first + LANES)}, term,
                    terms);
}

/* A vector of words whose depth runs from one line to the next. */
KERNEL_INLINE vec words_across(struct lines lines, int index, int first, int term, int terms)
{
    __m512i interleave = (__m512i)(vec_lanes() | (vec_lanes() + LANES) << 16), both;

    if (terms == 1 && lines_hold_words(lines))
        both = _mm512_inserti64x4(lines_load_bf16(lines, index, first, LANES),
                                  _mm512_castsi512_si256(lines_load_bf16(lines, index + 1, first, LANES)), 1);
    else
        both = (__m512i)words_of(
            (vec[]){lines_load(lines, index, first), lines_load(lines, index + 1, first)}, term, terms);
    return (vec)_mm512_permutexvar_epi16(interleave, both);
}

#else

KERNEL_INLINE vec words_of(const vec *values, int term, int terms)
{
    (void)term, (void)terms;
    return values[0];
}

KERNEL_INLINE vec words_along(struct lines lines, int index, int first, int term, int terms)
{
    return words_of((vec[]){lines_load(lines, index, first)}, term, terms);
}

#define words_across words_along

#endif

/* L, with a row for each line. */
static struct operand pack_left(float *words, struct lines lines, int terms)
{
    struct operand left = operand_left(words, lines.count, lines.length, terms);

    for (int row = 0; row < ROUND_UP(lines.count, ROW_STEP); row++) {
        lines_prefetch(lines, row + PACK_LEAD, row + PACK_LEAD + 1);
        for (int term = 0; term < terms; term++)
            for (int depth = 0; depth < lines.length; depth += VECTOR_VALUES)
                vec_store(operand_left_from(left, row, depth).words + term * left.plane,
                          words_along(lines, row, depth, term, terms));
    }
    return left;
}

/* R, with a step of depth for each line. */
static struct operand pack_right(float *words, struct lines lines, int terms)
{
    struct operand right = operand_right(words, lines.count, lines.length, terms);

    for (int depth = 0; depth < ROUND_UP(lines.count, DEPTH_STEP); depth += WORD_VALUES) {
        lines_prefetch(lines, depth + PACK_LEAD, depth + PACK_LEAD + WORD_VALUES);
        for (int term = 0; term < terms; term++)
            for (int column = 0; column < lines.length; column += LANES)
                vec_store(operand_right_from(right, depth, column).words + term * right.plane,
                          words_across(lines, depth, column, term, terms));
    }
    return right;
}

KERNEL_INLINE void pack_square(float *words, ptrdiff_t stride, vec square[LANES])
{
    vec_transpose(square);
    UNROLLED
    for (int i = 0; i < LANES; i++)
        vec_store(words + i * stride, square[i]);
}

/* L, with a step of depth for each line. */
static struct operand pack_left_transposed(float *words, struct lines lines, int terms)
{
    struct operand left = operand_left(words, lines.length, lines.count, terms);
    vec square[LANES];

    for (int depth = 0; depth < lines.count; depth += VECTOR_VALUES)
        for (int row = 0; row < ROUND_UP(lines.length, ROW_STEP); row += LANES)
            for (int term = 0; term < terms; term++) {
                for (int i = 0; i < LANES; i++)
                    square[i] = words_across(lines, depth + i * WORD_VALUES, row, term, terms);
                pack_square(operand_left_from(left, row, depth).words + term * left.plane, left.stride,
                            square);
            }
    return left;
}

/* R, with a column for each line. */
static struct operand pack_right_transposed(float *words, struct lines lines, int terms)
{
    struct operand right = operand_right(words, lines.length, lines.count, terms);
    vec square[LANES];

    for (int column = 0; column < lines.count; column += LANES) {
        lines_prefetch(lines, column + PACK_LEAD, column + PACK_LEAD + LANES);
        for (int depth = 0; depth < lines.length; depth += VECTOR_VALUES)
            for (int term = 0; term < terms; term++) {
                for (int i = 0; i < LANES; i++)
                    square[i] = words_along(lines, column + i, depth, term, terms);
                pack_square(operand_right_from(right, depth, column).words + term * right.plane, LANES,
                            square);
            }
    }
    return right;
}
