/* The forward pass's fast path from Q and K to a tile's weights, for unbiased scores on AMX.
 *
 * There the exponentials take about as long as the products, but on other units of the core. So the tile is
 * computed in squares of 32 by 32, and the products of one square are issued among the exponentials of the
 * one before. A row's maximum is taken only from its first square, and assumed to be near enough from then
 * on. The sums show afterwards whether it was. If not, the tile is computed again by the general path. */
#pragma once

#include "kernels/cpu/simd/lookahead.h"
#include "kernels/cpu/simd/product_amx.h"
#include "kernels/cpu/simd/softmax.h"

#define SQUARE (2 * TILE_SIDE)

/* The maximum was too low if the weights of the whole tile add up to more than this. */
#define FUSED_SUM_LIMIT 0x1p18f

/* An exponent is formed in one rounding, as score * unit + offset. That is only as exact as subtracting the
 * maximum first while the offset is small. */
#define FUSED_OFFSET_LIMIT 0x1p8f

struct fused {
    float unit;
    int rows;
    bool has_unset_max; /* some row has seen no key yet */
    float offsets[SQUARE];
    vec sums[SQUARE];
    CACHE_ALIGNED float squares[2][SQUARE * SQUARE];
};

/* A row with no maximum takes it from this square, which stays valid if the tile is computed again. */
static bool fused_set_offsets(struct fused *fused, float *max, const float *square)
{
    bool usable = true;

    fused->has_unset_max = false;
    for (int row = 0; row < fused->rows; row++, square += SQUARE) {
        if (max[row] == -INFINITY)
            max[row] = vec_reduce_max(vec_max(vec_load(square), vec_load(square + LANES)));
        fused->has_unset_max |= max[row] == -INFINITY;
        fused->offsets[row] = max[row] == -INFINITY ? 0 : -max[row] * fused->unit;
        usable &= fabsf(fused->offsets[row]) < FUSED_OFFSET_LIMIT;
    }
    return usable;
}

KERNEL_INLINE void fused_weigh(struct fused *fused, const float *square, struct operand weights, int begin,
                               int end)
{
    float unit = fused->unit;

    end = MIN(end, fused->rows);
    for (ptrdiff_t row = begin; row < end; row++) {
        const float *scores = square + row * SQUARE;
        vec values[] = {vec_exp2(vec_load(scores) * unit + fused->offsets[row], weights.terms == 1),
                        vec_exp2(vec_load(scores + LANES) * unit + fused->offsets[row], weights.terms == 1)};

        fused->sums[row] += values[0] + values[1];
        UNROLLED
        for (int term = 0; term < weights.terms; term++)
            vec_store(operand_term(weights, term).words + row * weights.stride,
                      words_of(values, term, weights.terms));
    }
}

/* Weighs `square` while it computes `next`. A share of the rows follows each step of the product. */
KERNEL_INLINE void fused_overlap(struct fused *fused, const float *square, struct operand weights,
                                 float *next, struct operand q, struct operand k, int dim, int share)
{
    int row = 0;

    tiles_start((struct matrix){next, SQUARE}, false, true);
    for (int pair = weights.terms * weights.terms - 1; pair >= 0; pair--) {
        for (int at = 0; at < dim; at += DEPTH_STEP, row += share) {
            tiles_add(operand_term(q, pair / 2), operand_term(k, pair % 2), at, true);
            fused_weigh(fused, square, weights, row, row + share);
        }
    }
    tiles_finish((struct matrix){next, SQUARE}, true);
    fused_weigh(fused, square, weights, row, SQUARE);
    tiles_fence();
}

static bool fused_commit(const struct fused *fused, vec *sums)
{
    vec total = {0};

    for (int row = 0; row < fused->rows; row++)
        total += fused->sums[row];
    if (!(vec_reduce_sum(total) <= FUSED_SUM_LIMIT))
        return false;
    for (int row = 0; row < fused->rows; row++)
        sums[row] += fused->sums[row];
    return true;
}

KERNEL_INLINE bool fused_terms(struct softmax *softmax, const struct job *job, const struct span *span,
                               const struct row *rows, struct tile tile, struct operand q, struct operand k,
                               struct operand weights, struct lookahead *lookahead, int terms)
{
    struct fused fused;
    int dim = (int)job->dim;
    int share = MAX(SQUARE / (terms * terms * DIV_UP(dim, DEPTH_STEP) + 1), 1);

    weights.terms = terms;
    fused.unit = softmax->unit * SCORE_LOG2E;
    fused.rows = range_length(tile.rows);
    fused.has_unset_max = true;
    for (int row = 0; row < SQUARE; row++)
        fused.sums[row] = vec_splat(0);
    multiply((struct matrix){fused.squares[0], SQUARE}, q, k, (struct product){SQUARE, SQUARE, dim, false});

    for (int i = 0, column = 0; column < tile.width; i ^= 1, column += SQUARE) {
        struct tile part = {.rows = tile.rows,
                            .keys = range_block(tile.keys, SQUARE, column / SQUARE),
                            .width = SQUARE,
                            .hides = tile.hides >> column / CPU_CELL & ((1U << SQUARE / CPU_CELL) - 1)};
        struct operand to = operand_left_from(weights, 0, column);

        lookahead_advance(lookahead, (tile.width - column) / SQUARE);
        scores_hide_tile((struct matrix){fused.squares[i], SQUARE}, job, span, &part, rows);
        if (fused.has_unset_max &&
            !fused_set_offsets(&fused, softmax->max + tile.rows.begin, fused.squares[i]))
            return false;
        if (column + SQUARE < tile.width)
            fused_overlap(&fused, fused.squares[i], to, fused.squares[i ^ 1], q,
                          operand_right_from(k, 0, column + SQUARE), dim, share);
        else
            fused_weigh(&fused, fused.squares[i], to, 0, SQUARE);
    }
    return fused_commit(&fused, softmax->sums + tile.rows.begin);
}

/* `rows`, `q` and `k` start where the tile does. False if the tile needs the general path. */
static bool fused_tile(struct softmax *softmax, const struct job *job, const struct span *span,
                       const struct row *rows, struct tile tile, struct operand q, struct operand k,
                       struct operand weights, struct lookahead *lookahead)
{
    if (!softmax->raw)
        return false;
    if (weights.terms == 1)
        return fused_terms(softmax, job, span, rows, tile, q, k, weights, lookahead, 1);

    return fused_terms(softmax, job, span, rows, tile, q, k, weights, lookahead, MAX_TERMS);
}
