/* One step of the backward passes, up to the gradient of the scores.
 *
 * Most variants have no registers for two resident tensors and the results, so two waves hold the same rows:
 *
 *                      holds        first product    then
 *     side 0           q, or k      S  = Q K^T       P, from the statistics; sends it to side 1
 *     side 1           dout, or v   dP = dO V^T      dS = P * (dP - delta)
 *
 * Only side 0 deals with options. What it sends has the softcap's slope in it, and is negative if dropped.
 * But in a dropout class, each side drops from its own P or dP. An unpaired wave does the work of both sides.
 *
 * Where one pair has no registers for all the dims, several share them out. The waves of each side first add
 * up their parts of S or dP, and then every pair goes on as if it were alone. */
#pragma once

#include "kernels/gpu/attention/score_parts.h"
#include "kernels/gpu/attention/scoring.h"
#include "kernels/gpu/attention/step_draws.h"
#include "kernels/gpu/attention/stream.h"

enum {
    PAIRS = PAIRED ? WAVES / 2 : 0
};

_Static_assert(PAIRED || (!KEYS_RESIDENT && !FALLBACK && LDS_DEPTHS == 0 && DIM_WAVES == 1),
               "only resident queries, all in registers, can go unpaired");

struct pair_memory {
    struct stream_memory stream;
    struct draws_memory draws;
    struct exchange_tile exchange_tiles[STREAM_PARITIES][PAIRS][ROW_TILES][COLUMN_TILES];
    struct score_parts parts;
};

struct pair {
    SHARED struct pair_memory *memory;
    struct resident resident[PAIRED ? 1 : 2];
    struct stream stream;
    struct scoring scoring;
    struct draws draws;
    float bwd_stats[PAIRED ? 2 : BWD_STAT_FIELDS][ROW_TILES][LANE_ROWS]; /* of resident queries */
};

/* What side 0 sends to side 1: through LDS, or within an unpaired wave in registers. */
struct sent_weights {
    SHARED struct exchange_tile (*exchange_tiles)[COLUMN_TILES];
    struct scores kept;
};

KERNEL_INLINE void sent_store(struct sent_weights *sent, int row_tile, int column_tile, tile_t tile)
{
    if (PAIRED)
        exchange_tile_store(&sent->exchange_tiles[row_tile][column_tile], tile);
    else
        sent->kept.tile[row_tile][column_tile] = tile;
}

KERNEL_INLINE tile_t sent_load(const struct sent_weights *sent, int row_tile, int column_tile)
{
    return PAIRED ? exchange_tile_load(&sent->exchange_tiles[row_tile][column_tile])
                  : sent->kept.tile[row_tile][column_tile];
}

KERNEL_INLINE bool wave_has_p(const struct block *block)
{
    return !PAIRED || own_side(block) == 0;
}

KERNEL_INLINE bool wave_has_ds(const struct block *block)
{
    return !PAIRED || own_side(block) == 1;
}

/* In a pair, side 1 keeps the delta where side 0 keeps the max. */
KERNEL_INLINE int bwd_stat_slot(enum bwd_stat_field field)
{
    return PAIRED && field == BWD_STAT_DELTA ? BWD_STAT_MAX : (int)field;
}

KERNEL_INLINE void pair_load_resident(struct pair *pair, const struct block *block,
                                      SHARED struct pair_memory *memory)
{
    const struct job *job = block->job;
    const struct span *span = &block->block_tile->span;

    pair->memory = memory;
    FOR_EACH (i, PAIRED ? 1 : 2) {
        const uint32_t side = PAIRED ? own_side(block) : (uint32_t)i;
        const struct view *view = KEYS_RESIDENT ? (side ? &job->v : &job->k) : (side ? &job->dout : &job->q);

        resident_load(&pair->resident[i], block, view, side_dims(job, side));
    }
    FOR_EACH (t, KEYS_RESIDENT ? 0 : ROW_TILES) {
        FOR_EACH (r, LANE_ROWS) {
            struct row row = resident_row(block, t, r);
            const GLOBAL float *stat =
                bwd_stat_at(job, block->entry->workspace, span->index, row.head, span->q_first + row.index);

            pair->bwd_stats[BWD_STAT_MAX][t][r] = stat[wave_has_p(block) ? BWD_STAT_MAX : BWD_STAT_DELTA];
            pair->bwd_stats[BWD_STAT_SHIFT][t][r] = stat[BWD_STAT_SHIFT] + EXCESS_LOG2;
            if (!PAIRED)
                pair->bwd_stats[bwd_stat_slot(BWD_STAT_DELTA)][t][r] = stat[BWD_STAT_DELTA];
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
    pair->draws = draws_of_head(block, &memory->draws, KEYS_RESIDENT ? head : block->block_tile->heads.begin);
}

KERNEL_INLINE tile_t pair_bwd_stat(const struct pair *pair, enum bwd_stat_field field, int row_tile,
                                   int column_tile)
{
    if (KEYS_RESIDENT)
        return tile_of_columns((const SHARED float *)stream_bwd_stats(&pair->stream)->field + field * STEP +
                               column_tile * TILE);
    return tile_of_rows(pair->bwd_stats[bwd_stat_slot(field)][row_tile]);
}

/* Turns dot products into probabilities, sends them, and leaves those that dropout keeps. */
KERNEL_INLINE void pair_probabilities(struct pair *pair, const struct block *block, struct sent_weights *sent,
                                      struct scores *scores)
{
    struct scoring *scoring = &pair->scoring;

    scores_cap(block, scoring, scores);
    if (PASS != PASS_BIAS && scoring_has(scoring, FEATURE_SOFTCAP)) {
        struct score_rules rules = scoring_cap(block, scoring);

        /* The slopes wait where the weights will go, so that other jobs need no registers for them. */
        FOR_EACH_TILE (t, c) {
            tile_t slopes;

            FOR_EACH (e, TILE_ELEMENTS)
                slopes[e] = score_abs(score_softcap_slope(&rules, scores->tile[t][c][e]));
            sent_store(sent, t, c, slopes);
        }
    }
    scores_finish(block, scoring, &pair->stream.steps, scores);

    FOR_EACH_TILE (t, c) {
        tile_t below =
            scores->tile[t][c] * (GENERAL ? 1 : scoring->scale) - pair_bwd_stat(pair, BWD_STAT_MAX, t, c);

        scores->tile[t][c] = tile_exp2(below * SCORE_LOG2E + pair_bwd_stat(pair, BWD_STAT_SHIFT, t, c));
    }
    weights_drop(block, scoring, steps_column(&pair->stream.steps, 0), true, scores);
    if (PASS != PASS_BIAS && scoring_has(scoring, FEATURE_SOFTCAP)) {
        FOR_EACH_TILE (t, c)
            sent_store(sent, t, c, scores->tile[t][c] * sent_load(sent, t, c));
    } else {
        FOR_EACH_TILE (t, c)
            sent_store(sent, t, c, scores->tile[t][c]);
    }
    if (KEYS_RESIDENT && scoring_has(scoring, FEATURE_DROPOUT)) {
        FOR_EACH_SCORE (t, c, e)
            scores->tile[t][c][e] = scores->tile[t][c][e] < 0 ? 0 : scores->tile[t][c][e];
    }
}

/* Turns dP into dS. */
KERNEL_INLINE void pair_differentiate(const struct pair *pair, const struct block *block,
                                      const struct sent_weights *sent, struct scores *scores)
{
    const float kept_scale = DROPOUT_CLASS ? block->job->dropout_scale : 1;
    struct scores weights;

    FOR_EACH_TILE (t, c)
        weights.tile[t][c] = sent_load(sent, t, c);
    if (scoring_has(&pair->scoring, FEATURE_DROPOUT)) {
        /* On AMD, each score would otherwise branch around a scalar load of it. */
        const float loaded = SCALAR_LOADS ? block->job->dropout_scale : 0;
        const float *scale = SCALAR_LOADS ? &loaded : &block->job->dropout_scale;

        FOR_EACH_SCORE (t, c, e)
            scores->tile[t][c][e] *= weights.tile[t][c][e] < 0 ? 0 : *scale;
    }
    FOR_EACH_TILE (t, c)
        scores->tile[t][c] = (GENERAL ? __builtin_elementwise_abs(weights.tile[t][c]) : weights.tile[t][c]) *
                             (scores->tile[t][c] * kept_scale - pair_bwd_stat(pair, BWD_STAT_DELTA, t, c));
}

/* Leaves P in side 0's scores and dS in side 1's, both 2^BWD_P_EXPONENT too large. */
KERNEL_INLINE void pair_step(struct pair *pair, const struct block *block, struct scores *scores)
{
    struct sent_weights sent = {
        .exchange_tiles =
            pair->memory->exchange_tiles[stream_parity(&pair->stream)][block->wave % (WAVES / 2)]};

    steps_look_ahead(&pair->stream.steps, block, 0);
    scoring_await(&pair->scoring);
    stream_mma_abt(&pair->stream, block, &pair->resident[0], PAIRED ? own_side(block) : 0, scores);
    if (DIM_WAVES > 1) {
        score_parts_store(&pair->memory->parts, block, scores);
        shared_barrier();
        score_parts_add(&pair->memory->parts, block, scores);
    }
    draws_store(&pair->draws, block, &pair->stream);
    if (wave_has_p(block))
        pair_probabilities(pair, block, &sent, scores);
#if !FALLBACK
    if (!PAIRED)
        resident_mma_abt(block, &pair->resident[PAIRED ? 0 : 1], stream_b_tiles(&pair->stream, 1), 1, scores);
#endif
    stream_barrier(&pair->stream, block);
    draws_apply(&pair->draws, block, &pair->stream, scores);
    if (wave_has_ds(block))
        pair_differentiate(pair, block, &sent, scores);
}
