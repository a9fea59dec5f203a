/* The score rules, applied to one row of a tile. */
#pragma once

#include "kernels/cpu/simd/tile.h"

typedef vec score_t;
#define score_tanh vec_tanh
#define score_abs vec_abs
#include "kernels/score.h"

/* Sets to -inf the scores that the window hides, and those that only fill the tile's last vectors. */
KERNEL_INLINE void scores_hide(float *scores, const struct span *span, const struct tile *tile, int32_t query)
{
    struct range seen = span_keys_seen(span, (struct range){query, query + 1});
    int begin = CLAMP(seen.begin, tile->keys.begin, tile->keys.end) - tile->keys.begin;
    int end = CLAMP(seen.end, tile->keys.begin, tile->keys.end) - tile->keys.begin;
    vec hidden = vec_splat(-INFINITY);

    for (int i = 0; i < begin; i += LANES)
        vec_store(scores + i, vec_select(vec_lanes() < begin - i, hidden, vec_load(scores + i)));
    for (int i = end / LANES * LANES; i < tile->width; i += LANES)
        vec_store(scores + i, vec_select(vec_lanes() < end - i, vec_load(scores + i), hidden));
}

/* Sets to -inf the scores of one cell where `line` holds `hiding`. */
KERNEL_INLINE void scores_hide_cell(float *scores, struct line line, int first, int length, float hiding)
{
    UNROLLED
    for (int i = 0; i < CPU_CELL; i += LANES) {
        ivec hidden = line_load(line, first + i, length) == hiding;

        vec_store(scores + i, vec_select(hidden, vec_splat(-INFINITY), vec_load(scores + i)));
    }
}

KERNEL_INLINE void scores_hide_cells(float *scores, struct line line, const struct tile *tile, float hiding)
{
    for (uint32_t cells = tile->hides; cells; cells &= cells - 1) {
        int at = __builtin_ctz(cells) * CPU_CELL;

        scores_hide_cell(scores + at, line, tile->keys.begin + at, tile->keys.end, hiding);
    }
}

static void scores_hide_blocks(float *scores, const struct job *job, const struct span *span,
                               const struct tile *tile, struct row row)
{
    int32_t block_row = row.query / job->block_q, block_key = -job->block_k, entry = BLOCK_SHOWN;

    for (uint32_t cells = tile->hides; cells; cells &= cells - 1) {
        int at = __builtin_ctz(cells) * CPU_CELL;
        int32_t key = tile->keys.begin + at;

        if (key >= block_key + job->block_k) {
            entry = span_block(job, span, row.head, block_row, key / job->block_k);
            block_key = key - key % job->block_k;
        }
        if (entry >= BLOCK_PARTIAL)
            scores_hide_cell(
                scores + at,
                line_of(&job->partial_blocks, entry - BLOCK_PARTIAL, 0, row.query - block_row * job->block_q),
                key - block_key, job->block_k, false);
        for (int i = 0; entry == BLOCK_HIDDEN && i < CPU_CELL; i += LANES)
            vec_store(scores + at + i, vec_splat(-INFINITY));
    }
}

/* Sets to -inf the scores that the mask or the block_mask hides, and the bias unless it has been added. */
static void scores_hide_masked(float *scores, const struct job *job, const struct span *span,
                               const struct tile *tile, struct row row, bool bias_added)
{
    if (view_is_present(&job->mask)) {
        struct line mask = line_of(&job->mask, span->index, row.head, row.query);

        mask.type = TYPE_BOOL;
        scores_hide_cells(scores, mask, tile, false);
    }
    if (view_is_present(&job->bias) && !bias_added)
        scores_hide_cells(scores, line_of(&job->bias, span->index, row.head, row.query), tile, -INFINITY);
    if (view_is_present(&job->block_mask))
        scores_hide_blocks(scores, job, span, tile, row);
}

/* Each row of a mask is in another page, so its misses are best taken during the tile's products. */
KERNEL_INLINE void scores_prefetch_mask(const struct job *job, const struct span *span,
                                        const struct tile *tile, const struct row *rows)
{
    const struct view *view = view_is_present(&job->mask) ? &job->mask : &job->bias;

    for (int i = 0; tile->hides && view->row && i < range_length(tile->rows); i++) {
        struct line line =
            line_after(line_of(view, span->index, rows[i].head, rows[i].query), tile->keys.begin);

        for (uint32_t cells = tile->hides; cells; cells &= cells - 1)
            __builtin_prefetch(line_after(line, (int64_t)__builtin_ctz(cells) * CPU_CELL).at, 0, 2);
    }
}

/* Both, for a whole tile, if any of it needs it. `rows` start where the tile does. */
KERNEL_INLINE void scores_hide_tile(struct matrix scores, const struct job *job, const struct span *span,
                                    const struct tile *tile, const struct row *rows)
{
    int count = range_length(tile->rows);
    struct range queries = {rows[0].query, rows[count - 1].query + 1};

    for (int i = 0; tile->hides && i < count; i++)
        scores_hide_masked(matrix_row(scores, i), job, span, tile, rows[i], false);
    if (range_length(tile->keys) < tile->width || !span_sees_all(span, queries, tile->keys))
        for (int i = 0; i < count; i++)
            scores_hide(matrix_row(scores, i), span, tile, rows[i].query);
}

/* Turns dot products into scores. `slopes`, unless NULL, gets the softcap's derivatives. */
static void scores_apply_rules(float *scores, float *slopes, const struct job *job, const struct span *span,
                               const struct tile *tile, struct row row)
{
    struct score_rules rules = score_rules_of(job, span, row.head);
    struct line bias = {0};
    int length = range_length(tile->keys);

    if (tile->biased)
        bias = line_after(line_of(&job->bias, span->index, row.head, row.query), tile->keys.begin);
    for (int i = 0; i < tile->width; i += LANES) {
        vec score = score_scaled(&rules, vec_load(scores + i));
        vec distance = vec_from_ints(vec_lanes() + (tile->keys.begin + i - row.query));

        if (slopes)
            vec_store(slopes + i, score_softcap_slope(&rules, score));
        score = score_biased(&rules, score, distance, bias.at ? line_load(bias, i, length) : vec_splat(0));
        vec_store(scores + i, score);
    }
    if (tile->hides)
        scores_hide_masked(scores, job, span, tile, row, tile->biased);
    scores_hide(scores, span, tile, row.query);
}
