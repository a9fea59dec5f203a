/* One step of the backward passes, up to the gradient of the scores.
 *
 * No wave has registers for two resident tensors and two results, so two waves hold the same rows:
 *
 *                      holds        first product    then
 *     side 0           q, or k      S  = Q K^T       P, from the statistics; sends it to side 1
 *     side 1           dout, or v   dP = dO V^T      dS = P * (dP - delta)
 *
 * Only side 0 deals with options. What it sends has the softcap's slope in it, and is negative if dropped. */
#pragma once

#include "kernels/gpu/attention/scoring.h"
#include "kernels/gpu/attention/stream.h"

enum {
    PAIRS = WAVES / 2
};

struct pair_memory {
    struct stream_memory stream;
    struct exchange_tile exchange_tiles[STREAM_PARITIES][PAIRS][ROW_TILES][COLUMN_TILES];
};

struct pair {
    SHARED struct pair_memory *memory;
    struct resident resident;
    struct stream stream;
    struct scoring scoring;
    /* Of resident queries: side 0 has the max and the shift, side 1 the delta. */
    float bwd_stats[2][ROW_TILES][LANE_ROWS];
};

KERNEL_INLINE bool wave_has_p(const struct block *block)
{
    return own_side(block) == 0;
}

KERNEL_INLINE void pair_load_resident(struct pair *pair, const struct block *block,
                                      SHARED struct pair_memory *memory)
{
    const struct job *job = block->job;
    const struct span *span = &block->block_tile->span;
    const struct view *view =
        KEYS_RESIDENT ? (own_side(block) ? &job->v : &job->k) : (own_side(block) ? &job->dout : &job->q);

    pair->memory = memory;
    resident_load(&pair->resident, block, view, side_dims(job, own_side(block)));
    FOR_EACH (t, KEYS_RESIDENT ? 0 : ROW_TILES) {
        FOR_EACH (r, LANE_ROWS) {
            struct row row = resident_row(block, t, r);
            const GLOBAL float *stat =
                bwd_stat_at(job, block->entry->workspace, span->index, row.head, span->q_first + row.index);

            pair->bwd_stats[0][t][r] = stat[wave_has_p(block) ? BWD_STAT_MAX : BWD_STAT_DELTA];
            pair->bwd_stats[1][t][r] = stat[BWD_STAT_SHIFT] + EXCESS_LOG2;
        }
    }
}

/* Starts on the columns of one head: a query head if queries stream, else the KV head. */
KERNEL_INLINE void pair_open(struct pair *pair, const struct block *block, SHARED struct pair_memory *memory,
                             int32_t head, struct range columns)
{
    const struct steps steps = steps_of(block, head, columns);

    stream_open(&pair->stream, block, &memory->stream, head, &steps);
    scoring_open(&pair->scoring, block, &steps, wave_has_p(block));
}

KERNEL_INLINE tile_t pair_bwd_stat(const struct pair *pair, enum bwd_stat_field field, int row_tile,
                                   int column_tile)
{
    if (KEYS_RESIDENT)
        return tile_of_columns((const SHARED float *)stream_bwd_stats(&pair->stream)->field + field * STEP +
                               column_tile * TILE);
    return tile_of_rows(pair->bwd_stats[field == BWD_STAT_SHIFT][row_tile]);
}

/* Turns dot products into probabilities, sends them, and leaves those that dropout keeps. */
KERNEL_INLINE void pair_probabilities(struct pair *pair, const struct block *block,
                                      SHARED struct exchange_tile (*exchange_tiles)[COLUMN_TILES],
                                      struct scores *scores)
{
    struct scoring *scoring = &pair->scoring;

    scores_cap(block, scoring, scores);
    if (PASS != PASS_BIAS && scoring_has(scoring, FEATURE_SOFTCAP)) {
        struct score_rules rules = scoring_cap(block, scoring);

        /* The slopes wait in LDS, so that other jobs need no registers for them. */
        FOR_EACH_TILE (t, c) {
            tile_t slopes;

            FOR_EACH (e, TILE_ELEMENTS)
                slopes[e] = score_abs(score_softcap_slope(&rules, scores->tile[t][c][e]));
            exchange_tile_store(&exchange_tiles[t][c], slopes);
        }
    }
    scores_finish(block, scoring, &pair->stream.steps, scores);

    FOR_EACH_TILE (t, c) {
        tile_t below = scores->tile[t][c] - pair_bwd_stat(pair, BWD_STAT_MAX, t, c);

        scores->tile[t][c] = tile_exp2(below * SCORE_LOG2E + pair_bwd_stat(pair, BWD_STAT_SHIFT, t, c));
    }
    if (scoring_has(scoring, FEATURE_DROPOUT))
        dropout_apply(block, steps_column(&pair->stream.steps, 0), true, scores);
    if (PASS != PASS_BIAS && scoring_has(scoring, FEATURE_SOFTCAP)) {
        FOR_EACH_TILE (t, c)
            exchange_tile_store(&exchange_tiles[t][c],
                                scores->tile[t][c] * exchange_tile_load(&exchange_tiles[t][c]));
    } else {
        FOR_EACH_TILE (t, c)
            exchange_tile_store(&exchange_tiles[t][c], scores->tile[t][c]);
    }
    if (KEYS_RESIDENT && scoring_has(scoring, FEATURE_DROPOUT)) {
        FOR_EACH_SCORE (t, c, e)
            scores->tile[t][c][e] = scores->tile[t][c][e] < 0 ? 0 : scores->tile[t][c][e];
    }
}

/* Turns dP into dS. */
KERNEL_INLINE void pair_differentiate(const struct pair *pair, const struct block *block,
                                      const SHARED struct exchange_tile (*exchange_tiles)[COLUMN_TILES],
                                      struct scores *scores)
{
    struct scores weights;

    FOR_EACH_TILE (t, c)
        weights.tile[t][c] = exchange_tile_load(&exchange_tiles[t][c]);
    if (scoring_has(&pair->scoring, FEATURE_DROPOUT)) {
        FOR_EACH_SCORE (t, c, e)
            scores->tile[t][c][e] *= weights.tile[t][c][e] < 0 ? 0 : block->job->dropout_scale;
    }
    FOR_EACH_TILE (t, c)
        scores->tile[t][c] = (GENERAL ? __builtin_elementwise_abs(weights.tile[t][c]) : weights.tile[t][c]) *
                             (scores->tile[t][c] - pair_bwd_stat(pair, BWD_STAT_DELTA, t, c));
}

/* Leaves P in side 0's scores and dS in side 1's, both 2^BWD_P_EXPONENT too large. */
KERNEL_INLINE void pair_step(struct pair *pair, const struct block *block, struct scores *scores)
{
    SHARED struct exchange_tile(*exchange_tiles)[COLUMN_TILES] =
        pair->memory->exchange_tiles[stream_parity(&pair->stream)][block->wave % PAIRS];

    steps_look_ahead(&pair->stream.steps, block, 0);
    scoring_await(&pair->scoring);
    stream_mma_abt(&pair->stream, block, &pair->resident, own_side(block), scores);
    if (wave_has_p(block))
        pair_probabilities(pair, block, exchange_tiles, scores);
    stream_barrier(&pair->stream, block);
    if (!wave_has_p(block))
        pair_differentiate(pair, block, exchange_tiles, scores);
}
