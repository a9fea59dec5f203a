/* The forward pass's short way from Q and K to a tile's weights, for plain scores on AMX.
 *
 * There the exponentials take about as long as the products, but on other units of the core. So the tile is
 * swept in squares of 32 by 32, and the products of one square are issued among the exponentials of the one
 * before. No maximum is sought, except in a row's first square: the sweep bets that the one that it has is
 * near enough, and the sums show afterwards whether it was. */
#pragma once

#include "kernels/cpu/simd/lookahead.h"
#include "kernels/cpu/simd/product_amx.h"
#include "kernels/cpu/simd/softmax.h"

#define SQUARE (2 * TILE_SIDE)

/* The bet is lost if the weights of the whole tile add up to more than this. */
#define SWEEP_SUM_LIMIT 0x1p18f

/* An exponent is formed in one rounding, as score * unit + offset. That is only as exact as subtracting the
 * maximum first while the offset is small. */
#define SWEEP_OFFSET_LIMIT 0x1p8f

struct sweep {
    float unit;
    int rows;
    bool has_blind_rows; /* which have seen no key yet */
    float offsets[SQUARE];
    vec sums[SQUARE];
    CACHE_ALIGNED float squares[2][SQUARE * SQUARE];
};

/* A blind row takes its maximum from this square, which is right even if the bet is lost. */
static bool sweep_set_offsets(struct sweep *sweep, float *max, const float *square)
{
    bool usable = true;

    sweep->has_blind_rows = false;
    for (int row = 0; row < sweep->rows; row++, square += SQUARE) {
        if (max[row] == -INFINITY)
            max[row] = vec_reduce_max(vec_max(vec_load(square), vec_load(square + LANES)));
        sweep->has_blind_rows |= max[row] == -INFINITY;
        sweep->offsets[row] = max[row] == -INFINITY ? 0 : -max[row] * sweep->unit;
        usable &= fabsf(sweep->offsets[row]) < SWEEP_OFFSET_LIMIT;
    }
    return usable;
}

KERNEL_INLINE void sweep_weigh(struct sweep *sweep, const float *square, struct operand weights, int begin,
                               int end)
{
    float unit = sweep->unit;

    end = MIN(end, sweep->rows);
    for (ptrdiff_t row = begin; row < end; row++) {
        const float *scores = square + row * SQUARE;
        vec values[] = {vec_exp2(vec_load(scores) * unit + sweep->offsets[row], weights.terms == 1),
                        vec_exp2(vec_load(scores + LANES) * unit + sweep->offsets[row], weights.terms == 1)};

        sweep->sums[row] += values[0] + values[1];
        UNROLLED
        for (int term = 0; term < weights.terms; term++)
            vec_store(operand_term(weights, term).words + row * weights.stride,
                      words_of(values, term, weights.terms));
    }
}

/* Weighs `square` while it computes `next`. A share of the rows follows each step of the product. */
KERNEL_INLINE void sweep_overlap(struct sweep *sweep, const float *square, struct operand weights,
                                 float *next, struct operand q, struct operand k, int dim, int share)
{
    int row = 0;

    tiles_start((struct matrix){next, SQUARE}, false, true);
    for (int pair = weights.terms * weights.terms - 1; pair >= 0; pair--) {
        for (int at = 0; at < dim; at += DEPTH_STEP, row += share) {
            tiles_add(operand_term(q, pair / 2), operand_term(k, pair % 2), at, true);
            sweep_weigh(sweep, square, weights, row, row + share);
        }
    }
    tiles_finish((struct matrix){next, SQUARE}, true);
    sweep_weigh(sweep, square, weights, row, SQUARE);
    tiles_fence();
}

static bool sweep_commit(const struct sweep *sweep, vec *sums)
{
    vec total = {0};

    for (int row = 0; row < sweep->rows; row++)
        total += sweep->sums[row];
    if (!(vec_reduce_sum(total) <= SWEEP_SUM_LIMIT))
        return false;
    for (int row = 0; row < sweep->rows; row++)
        sums[row] += sweep->sums[row];
    return true;
}

KERNEL_INLINE bool sweep_terms(struct softmax *softmax, const struct job *job, const struct span *span,
                               const struct row *rows, struct tile tile, struct operand q, struct operand k,
                               struct operand weights, struct lookahead *lookahead, int terms)
{
    struct sweep sweep;
    int dim = (int)job->dim;
    int share = MAX(SQUARE / (terms * terms * DIV_UP(dim, DEPTH_STEP) + 1), 1);

    weights.terms = terms;
    sweep.unit = softmax->unit * SCORE_LOG2E;
    sweep.rows = range_length(tile.rows);
    sweep.has_blind_rows = true;
    for (int row = 0; row < SQUARE; row++)
        sweep.sums[row] = vec_splat(0);
    multiply((struct matrix){sweep.squares[0], SQUARE}, q, k, (struct product){SQUARE, SQUARE, dim, false});

    for (int i = 0, column = 0; column < tile.width; i ^= 1, column += SQUARE) {
        struct tile part = {.rows = tile.rows,
                            .keys = range_block(tile.keys, SQUARE, column / SQUARE),
                            .width = SQUARE,
                            .hides = tile.hides >> column / CPU_CELL & ((1U << SQUARE / CPU_CELL) - 1)};
        struct operand to = operand_left_from(weights, 0, column);

        lookahead_advance(lookahead, (tile.width - column) / SQUARE);
        scores_hide_tile((struct matrix){sweep.squares[i], SQUARE}, job, span, &part, rows);
        if (sweep.has_blind_rows &&
            !sweep_set_offsets(&sweep, softmax->max + tile.rows.begin, sweep.squares[i]))
            return false;
        if (column + SQUARE < tile.width)
            sweep_overlap(&sweep, sweep.squares[i], to, sweep.squares[i ^ 1], q,
                          operand_right_from(k, 0, column + SQUARE), dim, share);
        else
            sweep_weigh(&sweep, sweep.squares[i], to, 0, SQUARE);
    }
    return sweep_commit(&sweep, softmax->sums + tile.rows.begin);
}

/* `rows`, `q` and `k` start where the tile does. False if the tile must go the long way. */
static bool sweep_tile(struct softmax *softmax, const struct job *job, const struct span *span,
                       const struct row *rows, struct tile tile, struct operand q, struct operand k,
                       struct operand weights, struct lookahead *lookahead)
{
    if (!softmax->raw)
        return false;
    if (weights.terms == 1)
        return sweep_terms(softmax, job, span, rows, tile, q, k, weights, lookahead, 1);

    return sweep_terms(softmax, job, span, rows, tile, q, k, weights, lookahead, MAX_TERMS);
}
