/* The online softmax of a block of rows: it takes their scores a tile at a time, gives weights for the
 * values, and keeps the weighted sums in step with each row's maximum. */
#pragma once

#include "kernels/cpu/simd/denominator.h"
#include "kernels/cpu/simd/keep.h"

/* A row keeps its old maximum until a score passes it by this much, in natural-log units. After the first
 * tile that is rare, so the sums are seldom rescaled. */
#define SOFTMAX_SLACK 4.0f

struct softmax {
    /* Scores that are only scaled or hidden stay raw dot products, and the scale goes into the exponent. */
    bool raw;
    float unit; /* what a score of 1 is in natural-log units */
    float slack;
    int dim;
    struct matrix values; /* the weighted sums, relative to `max` */
    float max[CPU_BLOCK_ROWS];
    vec sums[CPU_BLOCK_ROWS]; /* of the weights, lane by lane */
};

static void softmax_start(struct softmax *softmax, const struct job *job, int rows, bool biased,
                          float *values)
{
    uint32_t raw_features = FEATURES_PLAIN | FEATURE_MASK | FEATURE_BLOCK_MASK | (biased ? 0 : FEATURE_BIAS);

    softmax->raw = job_has_only(job, raw_features) && job->scale > 0x1p-60f && job->scale < 0x1p60f;
    softmax->unit = softmax->raw ? job->scale : 1;
    softmax->slack = SOFTMAX_SLACK / softmax->unit;
    softmax->dim = (int)job->dim_v;
    softmax->values = (struct matrix){values, ROUND_UP(job->dim_v, LANES)};
    for (int row = 0; row < rows; row++) {
        softmax->max[row] = -INFINITY;
        softmax->sums[row] = vec_splat(0);
    }
}

KERNEL_INLINE struct denominator softmax_denominator(const struct softmax *softmax, int row)
{
    return (struct denominator){softmax->max[row] * softmax->unit, vec_reduce_sum(softmax->sums[row])};
}

static void softmax_rescale(struct softmax *softmax, int row, float max)
{
    vec factor = vec_exp2(vec_splat((softmax->max[row] - max) * softmax->unit * SCORE_LOG2E), false);
    float *values = matrix_row(softmax->values, row);

    softmax->sums[row] *= factor;
    for (int i = 0; i < softmax->dim; i += LANES)
        vec_store(values + i, vec_load(values + i) * factor);
}

KERNEL_INLINE void softmax_raise_max(struct softmax *softmax, int row, const float *scores, int width)
{
    vec top = vec_load(scores + width - LANES), other = top;

    for (int i = 0; i + LANES < width; i += 2 * LANES) {
        top = vec_max(top, vec_load(scores + i));
        other = vec_max(other, vec_load(scores + i + LANES));
    }
    top = vec_max(top, other);
    if (!vec_any_above(top, softmax->max[row] + softmax->slack))
        return;
    float max = vec_reduce_max(top);
    if (softmax->max[row] != -INFINITY)
        softmax_rescale(softmax, row, max);
    softmax->max[row] = max;
}

/* Writes one row of `weights`, which may lie over the scores. `keep` is NULL without dropout. */
KERNEL_INLINE void softmax_weigh_row(struct softmax *softmax, int row, const float *scores, int width,
                                     struct operand weights, const struct keep_bits *keep)
{
    float max = softmax->max[row] == -INFINITY ? 0 : softmax->max[row], unit = softmax->unit * SCORE_LOG2E;
    vec sum = vec_splat(0);

    for (int i = 0; i < width; i += VECTOR_VALUES) {
        vec values[WORD_VALUES];

        UNROLLED
        for (int n = 0; n < WORD_VALUES; n++) {
            int first = i + n * LANES;

            values[n] =
                vec_exp2((vec_load(scores + first) - max) * unit, WORD_VALUES == 2 && weights.terms == 1);
            sum += values[n];
            if (keep)
                values[n] = keep_bits_apply(keep, first, values[n]);
        }
        for (int term = 0; term < weights.terms; term++)
            vec_store(operand_left_from(weights, 0, i).words + term * weights.plane,
                      words_of(values, term, weights.terms));
    }
    softmax->sums[row] += sum;
}

KERNEL_INLINE void softmax_weigh(struct softmax *softmax, const struct job *job, const struct span *span,
                                 const struct row_block *block, struct tile tile, struct matrix scores,
                                 struct operand weights, int terms)
{
    weights.terms = terms;
    for (int i = 0; i < range_length(tile.rows); i++) {
        int row = tile.rows.begin + i;
        struct operand to = operand_left_from(weights, i, 0);

        if (job->dropout_threshold == 0) {
            softmax_weigh_row(softmax, row, matrix_row(scores, i), tile.width, to, NULL);
        } else {
            struct keep_bits keep = keep_bits_of(job, span, block->rows[row], tile.keys);

            softmax_weigh_row(softmax, row, matrix_row(scores, i), tile.width, to, &keep);
        }
    }
}

/* From a tile's dot products to its weights. Rows that only fill the last step of rows are left as they
 * were: they reach only rows of the sums that are never read. */
static void softmax_tile(struct softmax *softmax, const struct job *job, const struct span *span,
                         const struct row_block *block, struct tile tile, struct matrix scores,
                         struct operand weights)
{
    const struct row *rows = block->rows + tile.rows.begin;
    int count = range_length(tile.rows);

    if (softmax->raw)
        scores_hide_tile(scores, job, span, &tile, rows);
    else
        for (int i = 0; i < count; i++)
            scores_apply_rules(matrix_row(scores, i), NULL, job, span, &tile, rows[i]);

    for (int i = 0; i < count; i++)
        softmax_raise_max(softmax, tile.rows.begin + i, matrix_row(scores, i), tile.width);

    // NOLINTNEXTLINE(bugprone-branch-clone): the two are alike only where MAX_TERMS is 1
    if (MAX_TERMS == 1 || weights.terms == 1)
        softmax_weigh(softmax, job, span, block, tile, scores, weights, 1);
    else
        softmax_weigh(softmax, job, span, block, tile, scores, weights, MAX_TERMS);
}
