/* One step of the backward passes, up to the gradient of the scores.
 *
 * No wave has registers for two resident tensors and two results, so two waves hold the same rows:
 *
 *                      holds        first product    then
 *     side 0           q, or k      S  = Q K^T       P = softmax, from the statistics; sends it to its
 * partner side 1           dout, or v   dP = dO V^T      dS = P * (dP - delta)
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
    float bwd_stats[2][ROW_TILES]
                   [LANE_ROWS]; /* of resident queries: side 0 has the max and shift, side 1 the delta */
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
    stream_open(&pair->stream, block, &memory->stream, head, columns);
    pair->scoring = scoring_of(block, head);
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
KERNEL_INLINE void pair_probabilities(const struct pair *pair, const struct block *block, int32_t first,
                                      SHARED struct exchange_tile (*exchange_tiles)[COLUMN_TILES],
                                      struct scores *scores)
{
    const struct scoring *scoring = &pair->scoring;
    struct scores slopes;

    scores_scale(block, scoring, scores);
    FOR_EACH_TILE (t, c)
        slopes.tile[t][c] = 1;
    if (PASS != PASS_BIAS && scoring_has(scoring, OPTION_SOFTCAP)) {
        struct score_rules rules = scoring_cap(block, scoring);

        FOR_EACH_SCORE (t, c, e)
            slopes.tile[t][c][e] = score_abs(score_softcap_slope(&rules, scores->tile[t][c][e]));
    }
    scores_bias_and_hide(block, scoring, first, scores);

    FOR_EACH_TILE (t, c) {
        tile_t below = scores->tile[t][c] - pair_bwd_stat(pair, BWD_STAT_MAX, t, c);

        scores->tile[t][c] = tile_exp2(below * SCORE_LOG2E + pair_bwd_stat(pair, BWD_STAT_SHIFT, t, c));
    }
    if (scoring_has(scoring, OPTION_DROPOUT))
        weights_drop(block, scoring, first, -1, scores);
    FOR_EACH_TILE (t, c)
        exchange_tile_store(&exchange_tiles[t][c], scores->tile[t][c] * slopes.tile[t][c]);
    if (KEYS_RESIDENT && scoring_has(scoring, OPTION_DROPOUT)) {
        FOR_EACH_SCORE (t, c, e)
            scores->tile[t][c][e] = scores->tile[t][c][e] < 0 ? 0 : scores->tile[t][c][e];
    }
}

/* Turns dP into dS. */
KERNEL_INLINE void pair_differentiate(const struct pair *pair, const struct block *block,
                                      const SHARED struct exchange_tile (*exchange_tiles)[COLUMN_TILES],
                                      struct scores *scores)
{
    float kept = scoring_has(&pair->scoring, OPTION_DROPOUT) ? block->job->dropout_scale : 1;

    FOR_EACH_TILE (t, c) {
        tile_t weights = exchange_tile_load(&exchange_tiles[t][c]), gradient = scores->tile[t][c];

        FOR_EACH (e, GENERAL ? TILE_ELEMENTS : 0) {
            gradient[e] *= weights[e] < 0 ? 0 : kept;
            weights[e] = score_abs(weights[e]);
        }
        scores->tile[t][c] = weights * (gradient - pair_bwd_stat(pair, BWD_STAT_DELTA, t, c));
    }
}

/* Leaves P in side 0's scores and dS in side 1's, both 2^BWD_P_EXPONENT too large. */
KERNEL_INLINE void pair_step(struct pair *pair, const struct block *block, int32_t first,
                             struct scores *scores)
{
    SHARED struct exchange_tile(*exchange_tiles)[COLUMN_TILES] =
        pair->memory->exchange_tiles[stream_parity(&pair->stream)][block->wave % PAIRS];

    stream_mma_abt(&pair->stream, block, &pair->resident, own_side(block), scores);
    if (wave_has_p(block))
        pair_probabilities(pair, block, first, exchange_tiles, scores);
    stream_barrier(&pair->stream, block);
    if (!wave_has_p(block))
        pair_differentiate(pair, block, exchange_tiles, scores);
}
