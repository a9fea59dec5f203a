/* The score rules of score.h and the masks, applied to a wave's tiles. Either queries or keys may be the
 * rows. Each option is one uniform branch around all the tiles of a step. */
#pragma once

#include "kernels/gpu/attention/score_bias.h"
#include "kernels/gpu/attention/score_dropout.h"
#include "kernels/gpu/attention/score_mask.h"
#include "kernels/gpu/attention/steps.h"

typedef float score_t;

KERNEL_INLINE float score_abs(float x)
{
    return __builtin_fabsf(x);
}

/* Near 0 the exponential cancels, and the series does not. */
KERNEL_INLINE float score_tanh(float x)
{
    float square = x * x;
    float near = x + x * square * (-1.0F / 3 + square * (2.0F / 15 + square * (-17.0F / 315)));
    float far = 1 - 2 * fast_reciprocal(fast_exp2(x * 2.88539008177792681472F) + 1);

    return square < 0.05F ? near : far;
}

#include "kernels/score.h"

enum {
    PREFETCH = GENERAL && !SHAPE.no_prefetch
};

struct scoring {
    uint32_t features;
    float scale;           /* as score_rules has it */
    int32_t head;          /* of the queries, when they stream */
    struct range unmasked; /* the columns that the window hides from none of the wave's rows */
    bool dropout_in_place;
    struct mask_loader mask;
    struct bias_loader bias;
};

KERNEL_INLINE bool scoring_has(const struct scoring *scoring, enum feature feature)
{
    return GENERAL && (TAKES_DROPOUT || feature != FEATURE_DROPOUT) && (scoring->features & feature);
}

/* The first of this wave's columns in the step that is `count` ahead. */
KERNEL_INLINE int32_t wave_step_column(const struct block *block, const struct steps *steps, int count)
{
    return steps_column(steps, (uint32_t)count) + (int32_t)wave_first_column(block);
}

KERNEL_INLINE void scoring_prefetch(struct scoring *scoring, const struct block *block,
                                    const struct steps *steps, int count)
{
    if (PREFETCH && steps_has(steps, count, MASK_HAS_BITS))
        mask_load(&scoring->mask, block, wave_step_column(block, steps, count));
    if (PREFETCH && steps_has(steps, count, MASK_HAS_BIAS))
        bias_load(&scoring->bias, block, wave_step_column(block, steps, count));
}

/* AMD's loads complete in order, so a wait for these must come before the stream starts its next ones. */
KERNEL_INLINE void scoring_await(struct scoring *scoring)
{
    if (!PREFETCH)
        return;
    FOR_EACH_ROW (t, r)
        scoring->mask.bits[t][r] = lane_pinned(scoring->mask.bits[t][r]);
    FOR_EACH_SCORE (t, c, e)
        scoring->bias.words[t][c][e] = lane_pinned(scoring->bias.words[t][c][e]);
}

/* Each lane fills a row. In decode, the waves hold the same rows and share a table. */
KERNEL_INLINE void row_table_fill(const struct block *block, const struct scoring *scoring)
{
    const struct job *job = block->job;
    const uint32_t own = PASS == PASS_DECODE ? thread_index() : lane_index();
    const struct mask_place at =
        score_place(block, scoring->head, block_tile_row(block, wave_first_row(block) + own), 0);
    SHARED struct row_table *table = wave_row_table(block);

    wave_barrier();
    if (own < WAVE_ROWS && scoring_has(scoring, FEATURE_MASK))
        table->mask[own] = (uintptr_t)mask_map_word(&block->entry->mask_table.mask, at, KEYS_RESIDENT);
    if (own < WAVE_ROWS && scoring_has(scoring, FEATURE_BIAS))
        table->bias[own] =
            job->bias.address + (uint64_t)view_index(&job->bias, at.sequence, at.head, at.query, at.key) *
                                    (bias_is_fp32(&scoring->bias) ? 4 : 2);
    if (own < WAVE_ROWS && scoring_has(scoring, FEATURE_DROPOUT))
        table->dropout[own] = dropout_key(job, at.sequence, at.head);
    if (PASS == PASS_DECODE)
        shared_barrier();
    else
        wave_barrier();
}

/* A wave that is not `active` applies no rule, and loads nothing for them. */
KERNEL_INLINE void scoring_open(struct scoring *scoring, const struct block *block, const struct steps *steps,
                                bool active)
{
    const struct job *job = block->job;

    *scoring =
        (struct scoring){.scale = job->scale, .head = steps->head, .unmasked = wave_unmasked_columns(block)};
    if (!GENERAL)
        return;
    scoring->features = wave_uniform(job->features);
    if (!active || (scoring->features & ~FEATURES_PLAIN) == 0)
        return;
    if (scoring_has(scoring, FEATURE_SOFTCAP))
        scoring->scale = score_rules_of(job, &block->block_tile->span, block->block_tile->heads.begin).scale;
    scoring->bias.runs_end = bias_runs_end(block);
    scoring->bias.fp16 = QUANTIZED && uniform(job->bias.type == TYPE_FP16);
    scoring->dropout_in_place = dropout_is_in_place(block);
    row_table_fill(block, scoring);
    scoring_prefetch(scoring, block, steps, 0);
}

KERNEL_INLINE struct score_rules scoring_cap(const struct block *block, const struct scoring *scoring)
{
    struct score_rules rules = {.scale = scoring->scale, .softcap = block->job->softcap};

    __builtin_assume(rules.softcap != 0);
    return rules;
}

/* With a softcap, the scale is applied here too. */
KERNEL_INLINE void scores_cap(const struct block *block, const struct scoring *scoring, struct scores *scores)
{
    if (scoring_has(scoring, FEATURE_SOFTCAP)) {
        struct score_rules rules = scoring_cap(block, scoring);

        FOR_EACH_SCORE (t, c, e)
            scores->tile[t][c][e] = score_scaled(&rules, scores->tile[t][c][e]);
    }
}

KERNEL_INLINE void scores_scale_and_bias(const struct block *block, const struct scoring *scoring,
                                         const struct steps *steps, struct scores *scores)
{
    const float factor = scoring_has(scoring, FEATURE_SOFTCAP) ? 1 : scoring->scale;
    const int32_t first = wave_step_column(block, steps, 0);
    struct bias_loader loader = scoring->bias;

    if (!steps_has(steps, 0, MASK_HAS_BIAS)) {
        FOR_EACH_TILE (t, c)
            scores->tile[t][c] *= factor;
        return;
    }
    if (!PREFETCH)
        bias_load(&loader, block, first);
    bias_apply(&loader, first, factor, scores);
}

KERNEL_INLINE void scores_add_alibi(const struct block *block, const struct scoring *scoring, int32_t first,
                                    struct scores *scores)
{
    FOR_EACH (t, ROW_TILES) {
        FOR_EACH (r, LANE_ROWS) {
            struct row row = resident_row(block, t, r);
            struct score_rules rules = score_rules_of(block->job, &block->block_tile->span,
                                                      KEYS_RESIDENT ? scoring->head : row.head);

            FOR_EACH (c, COLUMN_TILES) {
                FOR_EACH (e, TILE_ELEMENTS) {
                    float past = (float)(score_column(first, c, e) - row.index);

                    if (element_row(e) == r)
                        scores->tile[t][c][e] =
                            score_biased(&rules, scores->tile[t][c][e], KEYS_RESIDENT ? -past : past, -0.0F);
                }
            }
        }
    }
}

KERNEL_INLINE void scores_mask(const struct block *block, const struct scoring *scoring,
                               const struct steps *steps, struct scores *scores)
{
    const bool has_bits = steps_has(steps, 0, MASK_HAS_BITS), has_block = steps_has(steps, 0, MASK_HAS_BLOCK);
    const int32_t first = wave_step_column(block, steps, 0);
    struct mask_loader loader = scoring->mask;

    if (!has_bits && !has_block)
        return;
    if (!PREFETCH && has_bits)
        mask_load(&loader, block, first);
    mask_apply(&loader, block, scoring->head, first, has_bits, has_block, scores);
}

KERNEL_INLINE void scores_hide_outside_window(const struct block *block, int32_t first, struct scores *scores)
{
    FOR_EACH (t, ROW_TILES) {
        uint32_t offset[LANE_ROWS], length[LANE_ROWS];

        FOR_EACH (r, LANE_ROWS) {
            struct range seen = row_visible(block->block_tile, resident_row(block, t, r));

            offset[r] = (uint32_t)score_column(first, 0, 0) - (uint32_t)seen.begin;
            length[r] = seen.end > seen.begin ? (uint32_t)(seen.end - seen.begin) : 0;
        }
        FOR_EACH (c, COLUMN_TILES) {
            FOR_EACH (e, TILE_ELEMENTS) {
                bool seen = offset[element_row(e)] + (uint32_t)(c * TILE + element_column(e)) <
                            length[element_row(e)];

                scores->tile[t][c][e] = seen ? scores->tile[t][c][e] : -INFINITE;
            }
        }
    }
}

/* All that follows scores_cap(). The plain variants leave the scale to the exponential. */
KERNEL_INLINE void scores_finish(const struct block *block, struct scoring *scoring,
                                 const struct steps *steps, struct scores *scores)
{
    const int32_t first = wave_step_column(block, steps, 0);

    if (GENERAL)
        scores_scale_and_bias(block, scoring, steps, scores);
    if (scoring_has(scoring, FEATURE_ALIBI))
        scores_add_alibi(block, scoring, first, scores);
    scores_mask(block, scoring, steps, scores);
    scoring_prefetch(scoring, block, steps, 1);
    if (UNLIKELY(first < scoring->unmasked.begin || first + WAVE_COLUMNS > scoring->unmasked.end))
        scores_hide_outside_window(block, first, scores);
}

/* Replaces each dropped weight with its negative, or else with zero. */
KERNEL_INLINE void weights_drop(const struct block *block, const struct scoring *scoring, int32_t first,
                                bool negate, struct scores *weights)
{
    if (!scoring_has(scoring, FEATURE_DROPOUT))
        return;
    if (scoring->dropout_in_place)
        dropout_apply_in_place(block, first, negate, weights);
    else
        dropout_apply_bits(block, first, negate, weights);
}
