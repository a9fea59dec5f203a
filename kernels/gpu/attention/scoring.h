/* The score rules of score.h and dropout.h, applied to a wave's tiles. Either queries or keys may be the
 * rows. Each option is one uniform branch around all the tiles of a step. */
#pragma once

#include "kernels/dropout.h"
#include "kernels/gpu/attention/source.h"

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

#define FOR_EACH_TILE(t, c) \
    FOR_EACH (t, ROW_TILES) \
        FOR_EACH (c, COLUMN_TILES)
#define FOR_EACH_SCORE(t, c, e) \
    FOR_EACH_TILE (t, c)        \
        FOR_EACH (e, TILE_ELEMENTS)

enum option {
    OPTION_SOFTCAP = 1 << 0,
    OPTION_ALIBI = 1 << 1,
    OPTION_BIAS = 1 << 2,
    OPTION_MASK = 1 << 3,
    OPTION_DROPOUT = 1 << 4,
};

struct scoring {
    uint32_t options;
    float scale;                          /* as score_rules has it */
    int32_t head;                         /* of the queries, when they stream */
    struct range unmasked;                /* the columns that the window hides from none of the wave's rows */
    struct philox_key dropout[ROW_TILES]; /* of the query that this lane draws for */
};

KERNEL_INLINE bool scoring_has(const struct scoring *scoring, enum option option)
{
    return GENERAL && (scoring->options & option);
}

KERNEL_INLINE int32_t scoring_head(const struct scoring *scoring, struct row row)
{
    return KEYS_RESIDENT ? scoring->head : row.head;
}

KERNEL_INLINE struct row drawing_row(const struct block *block, int row_tile)
{
    return block_tile_row(block, wave_first_row(block) + row_tile * TILE + lane_index() % TILE);
}

KERNEL_INLINE struct scoring scoring_of(const struct block *block, int32_t head)
{
    const struct job *job = block->job;
    struct scoring scoring = {.scale = job->scale, .head = head, .unmasked = wave_unmasked_columns(block)};

    if (!GENERAL)
        return scoring;
    scoring.options =
        wave_uniform((job->softcap != 0) * OPTION_SOFTCAP | view_is_present(&job->alibi) * OPTION_ALIBI |
                     view_is_present(&job->bias) * OPTION_BIAS | view_is_present(&job->mask) * OPTION_MASK |
                     (job->dropout_threshold != 0) * OPTION_DROPOUT);
    if (scoring_has(&scoring, OPTION_SOFTCAP))
        scoring.scale = score_rules_of(job, &block->block_tile->span, head).scale;
    if (scoring_has(&scoring, OPTION_DROPOUT)) {
        FOR_EACH (t, ROW_TILES)
            scoring.dropout[t] = dropout_key(job, block->block_tile->span.index,
                                             scoring_head(&scoring, drawing_row(block, t)));
    }
    return scoring;
}

/* The column of an element, given the first of the wave's step. */
KERNEL_INLINE int32_t score_column(int32_t first, int column_tile, int e)
{
    return first + (int32_t)lane_column() + column_tile * TILE + element_column(e);
}

KERNEL_INLINE struct score_rules scoring_cap(const struct block *block, const struct scoring *scoring)
{
    struct score_rules rules = {.scale = scoring->scale, .softcap = block->job->softcap};

    __builtin_assume(rules.softcap != 0);
    return rules;
}

KERNEL_INLINE void scores_scale(const struct block *block, const struct scoring *scoring,
                                struct scores *scores)
{
    if (scoring_has(scoring, OPTION_SOFTCAP)) {
        struct score_rules rules = scoring_cap(block, scoring);

        FOR_EACH_SCORE (t, c, e)
            scores->tile[t][c][e] = score_scaled(&rules, scores->tile[t][c][e]);
    } else {
        FOR_EACH_TILE (t, c)
            scores->tile[t][c] *= scoring->scale;
    }
}

KERNEL_INLINE void scores_add_alibi(const struct block *block, const struct scoring *scoring, int32_t first,
                                    struct scores *scores)
{
    FOR_EACH (t, ROW_TILES) {
        FOR_EACH (r, LANE_ROWS) {
            struct row row = resident_row(block, t, r);
            struct score_rules rules =
                score_rules_of(block->job, &block->block_tile->span, scoring_head(scoring, row));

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

/* Adds a bias, or hides what a mask hides, according to `type`, which is a constant. */
KERNEL_INLINE void scores_apply_view(const struct block *block, const struct scoring *scoring, int32_t first,
                                     const struct view *view, uint32_t type, struct scores *scores)
{
    int64_t stride = KEYS_RESIDENT ? view->row : view->column;
    int32_t last = source_length(block) - 1;

    FOR_EACH (t, ROW_TILES) {
        int64_t starts[LANE_ROWS];

        FOR_EACH (r, LANE_ROWS) {
            struct row row = resident_row(block, t, r);

            starts[r] = view_index(view, block->block_tile->span.index, scoring_head(scoring, row),
                                   KEYS_RESIDENT ? 0 : row.index, KEYS_RESIDENT ? row.index : 0);
        }
        FOR_EACH (c, COLUMN_TILES) {
            FOR_EACH (e, TILE_ELEMENTS) {
                int64_t index =
                    starts[element_row(e)] + (uint32_t)MIN(score_column(first, c, e), last) * stride;
                struct view typed = {.address = view->address, .type = type};

                if (type != TYPE_BOOL)
                    scores->tile[t][c][e] += view_load(&typed, index);
                else
                    scores->tile[t][c][e] = ((const GLOBAL uint8_t *)(uintptr_t)view->address)[index]
                                                ? scores->tile[t][c][e]
                                                : -INFINITE;
            }
        }
    }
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

/* All that follows the scale and the softcap. `first` is the first column of the wave's step. */
KERNEL_INLINE void scores_bias_and_hide(const struct block *block, const struct scoring *scoring,
                                        int32_t first, struct scores *scores)
{
    const struct job *job = block->job;

    if (scoring_has(scoring, OPTION_ALIBI))
        scores_add_alibi(block, scoring, first, scores);
    if (scoring_has(scoring, OPTION_BIAS)) {
        if (TYPE == TYPE_FP32 || job->bias.type == TYPE_FP32)
            scores_apply_view(block, scoring, first, &job->bias, TYPE_FP32, scores);
        else
            scores_apply_view(block, scoring, first, &job->bias, TYPE, scores);
    }
    if (scoring_has(scoring, OPTION_MASK))
        scores_apply_view(block, scoring, first, &job->mask, TYPE_BOOL, scores);
    if (UNLIKELY(first < scoring->unmasked.begin || first + WAVE_COLUMNS > scoring->unmasked.end))
        scores_hide_outside_window(block, first, scores);
}

/* Bit k is set if query lane_index() % 16 of a tile keeps its key k. Each lane draws for eight keys, which
 * take two Philox blocks when k_start puts them astride a group. */
KERNEL_INLINE uint32_t tile_draw(const struct block *block, const struct scoring *scoring, int row_tile,
                                 int32_t column)
{
    const struct block_tile *block_tile = block->block_tile;
    uint32_t half = lane_index() / TILE % 2 * DROPOUT_GROUP, kept = 0;
    int32_t query =
        KEYS_RESIDENT ? column + (int32_t)(lane_index() % TILE) : drawing_row(block, row_tile).index;
    int32_t key =
        KEYS_RESIDENT ? block_tile->indexes.begin + (int32_t)wave_first_row(block) + row_tile * TILE : column;
    int64_t position = block_tile->span.k_start + key + half;
    uint32_t skipped = (uint32_t)position % DROPOUT_GROUP;

    NO_UNROLL for (uint32_t i = 0; i < (skipped ? 2 : 1); i++) kept |=
        dropout_keep_group(scoring->dropout[row_tile], block->job->dropout_threshold,
                           block_tile->span.q_start + query, (position >> DROPOUT_GROUP_BITS) + i)
        << i * DROPOUT_GROUP;
    kept = (kept >> skipped & 0xFF) << half;
    return kept | wave_read(kept, lane_index() ^ TILE);
}

/* Multiplies each dropped weight by `factor`. */
KERNEL_INLINE void weights_drop(const struct block *block, const struct scoring *scoring, int32_t first,
                                float factor, struct scores *weights)
{
    FOR_EACH_TILE (t, c) {
        uint32_t kept = tile_draw(block, scoring, t, first + c * TILE);

        FOR_EACH (e, TILE_ELEMENTS) {
            uint32_t row = lane_row(element_row(e)), column = (uint32_t)score_column(0, 0, e);
            uint32_t bits = wave_read(kept, KEYS_RESIDENT ? column : row);

            weights->tile[t][c][e] *= bits >> (KEYS_RESIDENT ? row : column) & 1 ? 1 : factor;
        }
    }
}
