/* Both products take an 8-bit cache's codes as they are. K's scales multiply the scores, and V's the weights.
 *
 * A scale may be of any size, and a weight must fit fp16. So a row's weights and accumulators count in a unit
 * that follows its peak, the largest scaled weight so far. Like the running maximum, the peak moves only when
 * a weight passes it by a factor of 2^SOFTMAX_THRESHOLD. When that maximum rises, the peak falls in place of
 * the accumulators. */
#pragma once

#include "kernels/gpu/attention/query_units.h"
#include "kernels/gpu/attention/softmax.h"
#include "kernels/gpu/attention/source.h"

/* What a weight at the peak becomes. The excess makes it exact. */
#define PEAK_WEIGHT ((1 << SOFTMAX_P_EXPONENT) * (1 + EXCESS))
#define LEAST_PEAK 0x1p-116F

KERNEL_INLINE void scores_scale_columns(const struct block *block, const SHARED float *scales,
                                        struct scores *scores)
{
    FOR_EACH_TILE (t, c)
        scores->tile[t][c] *= tile_of_columns(&scales[wave_first_column(block) + c * TILE]);
}

/* Comes between the first product and the step's barrier. */
KERNEL_INLINE void scores_dequantize(const struct block *block, const SHARED struct step_scales *scales,
                                     struct scores *scores)
{
    FOR_EACH_SCORE (t, c, e)
        scores->tile[t][c][e] *= *query_unit(block, t, element_row(e));
    scores_scale_columns(block, scales->side[0], scores);
}

KERNEL_INLINE float lane_peak(const struct scores *weights, int row_tile, int r)
{
    float peak = LEAST_PEAK;

    FOR_EACH (c, COLUMN_TILES)
        FOR_EACH (e, TILE_ELEMENTS)
            if (element_row(e) == r)
                peak = __builtin_fmaxf(peak, __builtin_fabsf(weights->tile[row_tile][c][e]));
    return peak;
}

KERNEL_INLINE void softmax_raise_peak(struct softmax *softmax, const struct scores *weights, struct acc *acc)
{
    FOR_EACH (t, ROW_TILES) {
        float factors[LANE_ROWS];

        FOR_EACH (r, LANE_ROWS) {
            const float peak = __builtin_fmaxf(softmax->peak[t][r], row_max(lane_peak(weights, t, r)));

            factors[r] = peak == softmax->peak[t][r] ? 1 : softmax->peak[t][r] * fast_reciprocal(peak);
            softmax->peak[t][r] = peak;
        }
        acc_scale(acc, t, factors);
    }
}

/* Comes just before the second product. */
KERNEL_INLINE void weights_dequantize(const struct block *block, const SHARED struct step_scales *scales,
                                      struct softmax *softmax, struct scores *weights, struct acc *acc)
{
    bool passed = false;

    scores_scale_columns(block, scales->side[1], weights);
    FOR_EACH_ROW (t, r)
        passed |= (softmax->peak[t][r] < LEAST_PEAK) |
                  (lane_peak(weights, t, r) > softmax->peak[t][r] * (1 << SOFTMAX_THRESHOLD));
    if (UNLIKELY(wave_any(passed)))
        softmax_raise_peak(softmax, weights, acc);
    FOR_EACH_SCORE (t, c, e)
        weights->tile[t][c][e] *= PEAK_WEIGHT * fast_reciprocal(softmax->peak[t][element_row(e)]);
}

/* After the last step. */
KERNEL_INLINE void acc_dequantize(const struct softmax *softmax, struct acc *acc)
{
    FOR_EACH (t, ROW_TILES) {
        float units[LANE_ROWS];

        FOR_EACH (r, LANE_ROWS)
            units[r] = softmax->peak[t][r] * (1 / PEAK_WEIGHT);
        acc_scale(acc, t, units);
    }
}
