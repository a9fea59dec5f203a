/* The stages that turn a fragment of dots into scores. Every pass goes through the same ones, so that a score
 * is rounded alike in all of them. */
#pragma once

#include "kernels/gpu/hopper/fragment.h"
#include "kernels/gpu/hopper/rules.h"

KERNEL_INLINE void scores_scale(float *scores, const struct score_rules *rules)
{
    UNROLL
    for (int i = 0; i < STEP / 2; i++)
        scores[i] = score_scaled(rules, scores[i]);
}

KERNEL_INLINE void scores_add_alibi(float *scores, const struct score_rules *rules,
                                    const SHARED struct work_tile *work, int32_t first)
{
    float distance = fragment_first_distance(work, first);

    UNROLL
    for (int i = 0; i < STEP / 2; i++)
        scores[i] = score_biased(rules, scores[i], fragment_distance(distance, i), -0.0f);
}

#define BIAS_REGISTERS 8 /* of the scores, that one load serves */

/* The bias's pairs for the 16 columns that start with register `i`. Each lane names 8 keys of one query.
 * Where the keys are resident, the load transposes them. */
KERNEL_INLINE u32x4 bias_read(const struct ring *bias, uint32_t thread, int i)
{
    uint32_t lane = thread % WAVE_LANES;
    uint32_t row = (uint32_t)warp_first_row(thread) + (lane & 8), column = (uint32_t)i * 2 + lane / 16 * 8;
    uint32_t query = (KEEPS_KEYS ? column : row) + lane % 8, key = KEEPS_KEYS ? row : column;
    uint32_t chunk = key / CHUNK_COLUMNS * bias_tile_rows(PASS, &SHAPE);
    uint32_t swizzled = ((key / 8 ^ lane) % 8) * 16;

    return matrices_load(ring_tile(bias) + (chunk + query) * CHUNK_ROW_BYTES + swizzled, KEEPS_KEYS);
}

KERNEL_INLINE float bias_element(u32x4 pairs, int i)
{
    return pair_element(ELEMENT, pairs[i % BIAS_REGISTERS / 2], i % 2);
}

/* scores = scores * factor + bias. */
KERNEL_INLINE void scores_add_bias(float *scores, const struct ring *bias, float factor)
{
    uint32_t thread = thread_index_here();

    UNROLL
    for (int first = 0; first < STEP / 2; first += BIAS_REGISTERS) {
        u32x4 pairs = bias_read(bias, thread, first);

        UNROLL
        for (int i = first; i < first + BIAS_REGISTERS; i++)
            scores[i] = __builtin_fmaf(scores[i], factor, bias_element(pairs, i));
    }
}
