/* The running softmax of a thread's two rows of scores.
 *
 * Weights are taken against a reference that need not be the row's maximum, so long as none grows too large.
 * A tile is first exponentiated with the current reference. Only if its sum passes a limit is the maximum
 * found and the tile exponentiated again, so most tiles need no comparisons, no traffic between lanes
 * and no rescaling of what was summed before. A row's result does not depend on the other rows of its warp.
 */
#pragma once

#include "kernels/gpu/hopper/fragment.h"
#include "kernels/gpu/hopper/rules.h"

#define OUT_COLUMNS (DIM_V / DIM_SPLITS) /* of one consumer */

/* The most that one lane's weights in a row of a tile may add up to. fp16 holds sixteen times its limit. bf16
 * has fp32's range, so its limit lets scores rise by about 20 before the reference follows them. */
#define SOFTMAX_LIMIT (ELEMENT == TYPE_BF16 ? 0x1p32f : 0x1p12f)

struct softmax {
    float to_log;       /* scores are dots in a plain job with no bias, and else natural logs */
    float reference[2]; /* a score */
    float offset[2];    /* the reference in log2 units, if that is exact enough, and else 0 */
    float limit[2];     /* SOFTMAX_LIMIT, or without an offset negative, so that no tile passes */
    float sum[2];       /* of this lane's columns */
};

KERNEL_INLINE struct softmax softmax_empty(const struct pass_arguments *arguments)
{
    return (struct softmax){
        .to_log = arguments->plain && !has_bias(&arguments->job) ? arguments->job.scale : 1,
        .reference = {-INFINITE, -INFINITE},
        .limit = {-1, -1},
    };
}

KERNEL_INLINE void softmax_exponentiate(const struct softmax *softmax, const float *scores, uint32_t *weights,
                                        float sums[2])
{
    float to_log2 = softmax->to_log * SCORE_LOG2E;

    UNROLL
    for (int i = 0; i < STEP / 2; i += 2) {
        int half = fragment_half(i);
        float first = fast_exp2(__builtin_fmaf(scores[i], to_log2, -softmax->offset[half]));
        float second = fast_exp2(__builtin_fmaf(scores[i + 1], to_log2, -softmax->offset[half]));

        sums[half] = (i < 4 ? first : sums[half] + first) + second;
        weights[i / 2] = pair_pack(ELEMENT, first, second);
    }
}

KERNEL_INLINE float softmax_lane_max(const float *scores, int half)
{
    float even = -INFINITE, odd = -INFINITE;

    UNROLL
    for (int i = 2 * half; i < STEP / 2; i += 4) {
        even = __builtin_fmaxf(even, scores[i]);
        odd = __builtin_fmaxf(odd, scores[i + 1]);
    }
    return __builtin_fmaxf(even, odd);
}

/* Raises each reference to the scores of the lanes that are over their limit, and gives the factors that
 * earlier sums must shrink by. A reference too large for an offset is subtracted from the scores here. */
KERNEL_INLINE void softmax_raise(struct softmax *softmax, float *scores, const bool over[2], float factors[2])
{
    float to_log2 = softmax->to_log * SCORE_LOG2E, subtract[2];

    UNROLL
    for (int half = 0; half < 2; half++) {
        float old = softmax->reference[half], max = softmax_lane_max(scores, half);
        float reference = over[half] ? __builtin_fmaxf(max, old) : old;

        reference = __builtin_fmaxf(reference, wave_exchange(reference, 1));
        reference = __builtin_fmaxf(reference, wave_exchange(reference, 2));
        float offset = reference * to_log2;
        bool ordinary = score_abs(offset) <= OFFSET_LIMIT;

        factors[half] = reference == old ? 1 : fast_exp2((old - reference) * to_log2);
        subtract[half] = ordinary || reference == -INFINITE ? 0 : reference;
        softmax->reference[half] = reference;
        softmax->offset[half] = ordinary ? offset : 0;
        softmax->limit[half] = ordinary ? SOFTMAX_LIMIT : -1;
        softmax->sum[half] *= factors[half];
    }
    if (UNLIKELY(wave_any(subtract[0] != 0 || subtract[1] != 0))) {
        UNROLL
        for (int i = 0; i < STEP / 2; i++)
            scores[i] -= subtract[fragment_half(i)];
    }
}

/* Turns a tile's scores into weights, and rescales `out`, the sum over earlier tiles, if the reference rises.
 */
KERNEL_INLINE void softmax_step(struct softmax *softmax, bool is_first, float *scores, uint32_t *weights,
                                float *out)
{
    bool over[2] = {true, true};
    float sums[2] = {0}, factors[2];

    if (!UNLIKELY(is_first)) {
        softmax_exponentiate(softmax, scores, weights, sums);
        over[0] = sums[0] > softmax->limit[0];
        over[1] = sums[1] > softmax->limit[1];
    }
    if (UNLIKELY(is_first || wave_any(over[0] || over[1]))) {
        softmax_raise(softmax, scores, over, factors);
        softmax_exponentiate(softmax, scores, weights, sums);
        if (!is_first) {
            UNROLL
            for (int i = 0; i < OUT_COLUMNS / 2; i++)
                out[i] *= factors[fragment_half(i)];
        }
    }
    softmax->sum[0] += sums[0];
    softmax->sum[1] += sums[1];
}

/* A row's denominator, exp(max) * sum, and the factor that turns its summed values into its output. */
struct softmax_total {
    float max, sum, factor;
};

KERNEL_INLINE struct softmax_total softmax_total(const struct softmax *softmax, int half, float sink)
{
    float keys_max = softmax->reference[half] * softmax->to_log, max = __builtin_fmaxf(keys_max, sink);
    float keys_share = keys_max == max ? 1 : fast_exp2((keys_max - max) * SCORE_LOG2E);
    float sink_share = sink == -INFINITE ? 0 : fast_exp2((sink - max) * SCORE_LOG2E);
    float sum = wave_sum(softmax->sum[half], QUAD_LANES) * keys_share + sink_share;

    return (struct softmax_total){max, sum, sum == 0 ? 0 : keys_share * fast_reciprocal(sum)};
}
