/* What every part of the backward pass starts from: for a tile, the softmax's weights P, recomputed from the
 * rows' denominators, and the gradient of the scores, dS = P (dout V' - dout . out). */
#pragma once

#include "kernels/cpu/simd/denominator.h"
#include "kernels/cpu/simd/keep.h"
#include "kernels/cpu/simd/product.h"

enum gradient_of {
    GRADIENT_OF_SCORES, /* which is the bias's too */
    GRADIENT_OF_DOTS,   /* through the softcap, but not yet times the scale */
};

struct gradient {
    const struct job *job;
    struct span span;
    int terms;
    struct operand q, dout, k, v;
    struct row_block rows;
    struct key_block keys;
    struct denominator denominators[CPU_BLOCK_ROWS];
    float deltas[CPU_BLOCK_ROWS]; /* dout . out */
    char *tile_lines[CPU_TILE_ROWS];

    CACHE_ALIGNED float weights[CPU_TILE_ROWS * SCORE_STRIDE]; /* P, after dropout */
    float dscores[CPU_TILE_ROWS * SCORE_STRIDE];               /* dS */
    float q_words[OPERAND_WORDS(CPU_BLOCK_ROW_ELEMENTS)];
    float dout_words[OPERAND_WORDS(CPU_BLOCK_ROW_ELEMENTS)];
    float k_words[OPERAND_WORDS(CPU_BLOCK_KEY_ELEMENTS)];
    float v_words[OPERAND_WORDS(CPU_BLOCK_KEY_ELEMENTS)];
};

KERNEL_INLINE void gradient_start(struct gradient *gradient, const struct job *job)
{
    gradient->job = job;
    gradient->terms = operand_terms(job->k.type);
}

KERNEL_INLINE float row_delta(const struct job *job, const struct span *span, struct row row)
{
    return line_dot(row_line(&job->dout, span, row), row_line(&job->out, span, row), (int)job->dim_v);
}

KERNEL_INLINE struct lines gradient_q(struct gradient *gradient)
{
    return row_block_lines(&gradient->rows, &gradient->job->q, &gradient->span, gradient->job->dim);
}

KERNEL_INLINE struct lines gradient_dout(struct gradient *gradient)
{
    return row_block_lines(&gradient->rows, &gradient->job->dout, &gradient->span, gradient->job->dim_v);
}

/* After the span and the rows are selected. */
static void gradient_load_rows(struct gradient *gradient)
{
    const struct job *job = gradient->job;

    lines_prefetch(gradient_q(gradient), 0, gradient->rows.count);
    lines_prefetch(gradient_dout(gradient), 0, gradient->rows.count);
    lines_prefetch(row_block_lines(&gradient->rows, &job->out, &gradient->span, job->dim_v), 0,
                   gradient->rows.count);
    gradient->q = pack_left(gradient->q_words, gradient_q(gradient), gradient->terms);
    gradient->dout = pack_left(gradient->dout_words, gradient_dout(gradient), gradient->terms);
    for (int i = 0; i < gradient->rows.count; i++) {
        gradient->denominators[i] = denominator_load(&job->stats, &gradient->span, gradient->rows.rows[i]);
        gradient->deltas[i] = row_delta(job, &gradient->span, gradient->rows.rows[i]);
    }
}

static void gradient_load_keys(struct gradient *gradient, int32_t kv_head, struct range keys)
{
    const struct job *job = gradient->job;

    key_block_select(&gradient->keys, job, &gradient->span, kv_head, keys);
    gradient->k =
        pack_right_transposed(gradient->k_words, key_block_k(&gradient->keys, job), gradient->terms);
    gradient->v =
        pack_right_transposed(gradient->v_words, key_block_v(&gradient->keys, job), gradient->terms);
}

/* From one row of Q K' and of dout V' to P and dS, in place. */
static void gradient_row(const struct gradient *gradient, const struct tile *tile, int row, float *weights,
                         float *dscores, enum gradient_of of)
{
    const struct job *job = gradient->job;
    struct denominator denominator = gradient->denominators[row];
    bool empty = denominator_is_empty(denominator), capped = of == GRADIENT_OF_DOTS && job->softcap != 0;
    bool drops = job->dropout_threshold != 0;
    float max = empty ? 0 : denominator.max, share = empty ? 0 : 1 / denominator.sum;
    float delta = gradient->deltas[row], slopes[CPU_BLOCK_KEYS];
    struct keep_bits keep = {0};

    scores_apply_rules(weights, capped ? slopes : NULL, job, &gradient->span, tile, gradient->rows.rows[row]);
    if (drops)
        keep = keep_bits_of(job, &gradient->span, gradient->rows.rows[row], tile->keys);
    for (int i = 0; i < range_length(tile->keys); i += LANES) {
        vec weight = vec_exp2((vec_load(weights + i) - max) * SCORE_LOG2E, false) * share;
        vec kept = drops ? keep_bits_apply(&keep, i, weight * job->dropout_scale) : weight;
        vec dscore =
            drops ? kept * vec_load(dscores + i) - weight * delta : weight * (vec_load(dscores + i) - delta);

        vec_store(weights + i, kept);
        vec_store(dscores + i, capped ? dscore * vec_load(slopes + i) : dscore);
    }
}

/* Of some of the selected rows. */
KERNEL_INLINE struct tiles gradient_tiles(const struct gradient *gradient, const struct cpu_tiling *tiling,
                                          struct range rows, struct range keys)
{
    return tiles_of(tiling, &gradient->span, &gradient->rows, rows, keys);
}

/* Takes the next tile, of up to CPU_TILE_ROWS of the loaded rows, and fills `weights` and `dscores`. */
static struct tile gradient_take_tile(struct gradient *gradient, struct tiles *tiles, enum gradient_of of)
{
    struct tile tile = tiles_take(tiles);
    struct matrix weights = {gradient->weights, SCORE_STRIDE}, dscores = {gradient->dscores, SCORE_STRIDE};
    struct range rows = tile.rows;
    int count = range_length(rows), keys = range_length(tile.keys);

    scores_prefetch_mask(gradient->job, &gradient->span, &tile, gradient->rows.rows + rows.begin);
    multiply(weights, operand_left_from(gradient->q, rows.begin, 0),
             operand_right_from(gradient->k, 0, tile.column),
             (struct product){count, keys, (int)gradient->job->dim, false});
    multiply(dscores, operand_left_from(gradient->dout, rows.begin, 0),
             operand_right_from(gradient->v, 0, tile.column),
             (struct product){count, keys, (int)gradient->job->dim_v, false});
    for (int i = 0; i < count; i++)
        gradient_row(gradient, &tile, rows.begin + i, matrix_row(weights, i), matrix_row(dscores, i), of);
    return tile;
}

/* `weights` or `dscores`, ready to be packed. Valid until the next call. */
static struct lines gradient_tile_lines(struct gradient *gradient, const struct tile *tile, float *floats)
{
    for (int i = 0; i < range_length(tile->rows); i++)
        gradient->tile_lines[i] = (char *)matrix_row((struct matrix){floats, SCORE_STRIDE}, i);
    return (struct lines){gradient->tile_lines, 1, TYPE_FP32, range_length(tile->rows),
                          range_length(tile->keys)};
}
