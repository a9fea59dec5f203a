/* The online softmax of a wave's rows.
 *
 * A row's weights are exp2((score - running_max) * unit + SOFTMAX_P_EXPONENT), where `unit` holds log2(e)
 * and, in the plain variants, the scale. The running maximum is raised only when a score passes it by
 * SOFTMAX_THRESHOLD, so most steps exchange nothing between lanes and rescale no accumulator.
 *
 * A weight then takes one FMA and one exponential. But the FMA's offset is rounded, which matters when the
 * maximum is far from zero, so then the maximum is subtracted first. It starts at the lowest float. */
#pragma once

#include "kernels/gpu/attention/scoring.h"

/* Weights stay below 2^15, and use the exponents that fp16 has above 1. */
#define SOFTMAX_P_EXPONENT (TILE_FP16 ? 10 : 0)
#define SOFTMAX_THRESHOLD 5
#define SOFTMAX_FAR (TYPE == TYPE_FP32 ? 0 : 1024)
#define LOWEST (-__FLT_MAX__)

/* With one row of a tile in a lane, there are registers to keep what follows from its maximum. */
#define SOFTMAX_KEEPS_BOUNDS (LANE_ROWS == 1)

struct softmax {
    float unit;
    bool far;
    float running_max[ROW_TILES][LANE_ROWS];
    float total[ROW_TILES][LANE_ROWS];  /* of this lane's weights */
    float bound[ROW_TILES][LANE_ROWS];  /* if kept: the score past which the maximum is raised */
    float offset[ROW_TILES][LANE_ROWS]; /* if kept: softmax_offset() */
    float peak[ROW_TILES][LANE_ROWS];   /* over an 8-bit cache; see scales.h */
};

/* What a score is multiplied by to be in natural-log units. */
KERNEL_INLINE float softmax_scale(const struct job *job)
{
    return GENERAL ? 1 : job->scale;
}

KERNEL_INLINE struct softmax softmax_start(const struct job *job)
{
    struct softmax softmax = {.unit = softmax_scale(job) * SCORE_LOG2E, .far = true};

    FOR_EACH_ROW (t, r)
        softmax.running_max[t][r] = LOWEST;
    return softmax;
}

KERNEL_INLINE float lane_max(const struct scores *scores, int row_tile, int r)
{
    float running_max = LOWEST;

    FOR_EACH (c, COLUMN_TILES)
        FOR_EACH (e, TILE_ELEMENTS)
            if (element_row(e) == r)
                running_max = __builtin_fmaxf(running_max, scores->tile[row_tile][c][e]);
    return running_max;
}

KERNEL_INLINE float softmax_offset(const struct softmax *softmax, int row_tile, int r)
{
    return SOFTMAX_P_EXPONENT + EXCESS_LOG2 -
           softmax->running_max[row_tile][r] * (softmax->far ? 0 : softmax->unit);
}

KERNEL_INLINE void softmax_raise_max(struct softmax *softmax, struct scores *scores, struct acc *acc)
{
    bool far = false;

    FOR_EACH (t, ROW_TILES) {
        float factors[LANE_ROWS];

        FOR_EACH (r, LANE_ROWS) {
            float running_max = __builtin_fmaxf(softmax->running_max[t][r], row_max(lane_max(scores, t, r)));

            factors[r] = fast_exp2((softmax->running_max[t][r] - running_max) * softmax->unit);
            softmax->running_max[t][r] = running_max;
            softmax->total[t][r] *= factors[r];
            if (QUANTIZED)
                softmax->peak[t][r] *= factors[r];
            far |= __builtin_fabsf(running_max * softmax->unit) >= SOFTMAX_FAR;
        }
        if (!QUANTIZED)
            acc_scale(acc, t, factors);
    }
    softmax->far = wave_any(far);
    FOR_EACH_TILE (t, c)
        scores->tile[t][c] -= tile_of_rows(softmax->running_max[t]) * (softmax->far ? 1.0F : 0.0F);
    if (SOFTMAX_KEEPS_BOUNDS) {
        FOR_EACH_ROW (t, r) {
            softmax->bound[t][r] =
                softmax->running_max[t][r] + SOFTMAX_THRESHOLD * fast_reciprocal(softmax->unit);
            softmax->offset[t][r] = softmax_offset(softmax, t, r);
        }
    }
}

KERNEL_INLINE bool softmax_must_raise_max(const struct softmax *softmax, const struct scores *scores)
{
    bool passed = softmax->far;

    if (SOFTMAX_KEEPS_BOUNDS) {
        FOR_EACH_ROW (t, r)
            passed |= wave_any(lane_max(scores, t, r) > softmax->bound[t][r]);
        return passed;
    }
    FOR_EACH_ROW (t, r)
        passed |= (lane_max(scores, t, r) - softmax->running_max[t][r]) * softmax->unit > SOFTMAX_THRESHOLD;
    return wave_any(passed);
}

/* Turns a step's scores into weights, and rescales the accumulators when a maximum rises. */
KERNEL_INLINE void softmax_step(struct softmax *softmax, struct scores *scores, struct acc *acc)
{
    if (UNLIKELY(softmax_must_raise_max(softmax, scores)))
        softmax_raise_max(softmax, scores, acc);

    FOR_EACH (t, ROW_TILES) {
        float offsets[LANE_ROWS];
        f32x2 pairs[LANE_ROWS]; /* CDNA adds two at a time */

        FOR_EACH (r, LANE_ROWS) {
            offsets[r] = SOFTMAX_KEEPS_BOUNDS ? softmax->offset[t][r] : softmax_offset(softmax, t, r);
            pairs[r] = -0.0F;
        }
        FOR_EACH (c, COLUMN_TILES) {
            tile_t weights = tile_exp2(scores->tile[t][c] * softmax->unit + tile_of_rows(offsets));

            scores->tile[t][c] = weights;
            FOR_EACH (pair, TILE_ELEMENTS / 2)
                pairs[element_row(2 * pair)] += (f32x2){weights[2 * pair], weights[2 * pair + 1]};
        }
        FOR_EACH (r, LANE_ROWS)
            softmax->total[t][r] += pairs[r].x + pairs[r].y;
    }

    /* Or AMD's compiler adds the weights after dropout, and copies them all in every job. */
    if (GENERAL) {
        FOR_EACH_ROW (t, r)
            softmax->total[t][r] = lane_pinned_float(softmax->total[t][r]);
    }
}

KERNEL_INLINE float softmax_total(const struct softmax *softmax, int row_tile, int r)
{
    return row_sum(softmax->total[row_tile][r]) * (1 / (1 + EXCESS));
}

/* Adds the sink to a row that has seen all its keys, writes its statistics if `reports`, and returns what its
 * accumulators must be multiplied by. */
KERNEL_INLINE float softmax_finish(const struct block *block, struct row row, float running_max, float total,
                                   bool reports)
{
    const struct job *job = block->job;
    const float drop = 1.0F / (1 << SOFTMAX_P_EXPONENT);
    float max = total != 0 ? running_max * softmax_scale(job) : -INFINITE, sum = total * drop, kept = 1;

    if (view_is_present(&job->sinks)) {
        float sink = *VIEW_AT(const float, &job->sinks, block->block_tile->span.index, row.head, 0, 0);
        float lesser = sink == -INFINITE ? 0 : fast_exp2(-__builtin_fabsf(sink - max) * SCORE_LOG2E);

        kept = sink > max ? lesser : 1;
        sum = sum * kept + (sink > max ? 1 : lesser);
        max = __builtin_fmaxf(max, sink);
    }
    if (reports && row.real && view_is_present(&job->lse))
        ((GLOBAL float *)(uintptr_t)job->lse.address)[row_place(block, &job->lse, row)] =
            max + fast_log2(sum) * SCORE_LN2;
    if (reports && row.real && view_is_present(&job->stats.max)) {
        ((GLOBAL float *)(uintptr_t)job->stats.max.address)[row_place(block, &job->stats.max, row)] = max;
        ((GLOBAL float *)(uintptr_t)job->stats.sum.address)[row_place(block, &job->stats.sum, row)] = sum;
    }
    if (DROPOUT_CLASS || (GENERAL && job->dropout_threshold != 0))
        kept *= job->dropout_scale;
    return sum != 0 ? kept * drop * fast_reciprocal(sum) : 0;
}
