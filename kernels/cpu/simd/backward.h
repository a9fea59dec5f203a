/* dq, dk and dv. No two units add to one element, so there are no atomics, and every run gives the same bits.
 *
 * Where there are KV heads enough for all threads, a unit owns a whole one and computes each tile once.
 * Otherwise one pass owns blocks of rows and another blocks of keys, and both compute each tile. */
#pragma once

#include "kernels/cpu/simd/gradient.h"

struct backward {
    const struct cpu_tiling *tiling;
    int32_t kv_head;
    struct range others; /* the keys that the unit's rows have yet to see, or the queries that see its keys */
    struct operand k;    /* for dq */
    struct matrix dq, dk, dv;
    struct gradient gradient;

    CACHE_ALIGNED float left_words[OPERAND_WORDS(CPU_TILE_ROWS * CPU_BLOCK_KEYS)];
    float right_words[OPERAND_WORDS(CPU_TILE_ROWS * CPU_MAX_DIM)];
    float k_words[OPERAND_WORDS(CPU_BLOCK_KEY_ELEMENTS)];
    float dk_sums[CPU_BLOCK_KEY_ELEMENTS], dv_sums[CPU_BLOCK_KEY_ELEMENTS];
    float dq_sums[]; /* of a block of rows, or with the plan's extra bytes of a KV head's */
};

_Static_assert(sizeof(struct backward) + CPU_BLOCK_ROW_ELEMENTS * sizeof(float) <= CPU_STATE_BYTES,
               "a unit's state holds the backward pass");

static struct matrix matrix_zeroed(float *floats, int rows, int64_t columns)
{
    struct matrix matrix = {floats, ROUND_UP(columns, LANES)};

    memset(floats, 0, rows * matrix.stride * sizeof(float));
    return matrix;
}

static struct backward *backward_start(void *state, const struct cpu_tiling *tiling)
{
    struct backward *backward = state;

    backward->tiling = tiling;
    gradient_start(&backward->gradient, tiling->job);
    return backward;
}

/* Returns what is left of the unit's number. */
static int64_t backward_select_head(struct backward *backward, int64_t unit)
{
    const struct job *job = backward->gradient.job;

    backward->kv_head = (int32_t)index_take(&unit, job->kv_heads);
    backward->gradient.span = span_of(job, (int32_t)index_take(&unit, job->count));
    return unit;
}

/* Tile `index` of the rows of these queries. */
static void backward_select_rows(struct backward *backward, struct range queries, int64_t index)
{
    row_block_select(&backward->gradient.rows, queries, heads_of_group(backward->tiling, backward->kv_head),
                     backward->tiling->tile_rows, index);
}

static int64_t backward_row_tiles(const struct backward *backward, struct range queries)
{
    return DIV_UP((int64_t)range_length(queries) * backward->tiling->group, backward->tiling->tile_rows);
}

/* After the keys are loaded. */
static void dq_pack_keys(struct backward *backward)
{
    const struct gradient *gradient = &backward->gradient;

    backward->k = pack_right(backward->k_words, key_block_k(&gradient->keys, gradient->job), gradient->terms);
}

/* dq += dS K */
static void dq_add(struct backward *backward, const struct tile *tile)
{
    struct gradient *gradient = &backward->gradient;
    struct lines lines = gradient_tile_lines(gradient, tile, gradient->dscores);
    struct operand dscores = WORD_VALUES == 1
                                 ? operand_of_floats((struct matrix){gradient->dscores, SCORE_STRIDE})
                                 : pack_left(backward->left_words, lines, gradient->terms);

    multiply(matrix_from(backward->dq, tile->rows.begin, 0), dscores,
             operand_right_from(backward->k, tile->column, 0),
             (struct product){lines.count, (int)gradient->job->dim, lines.length, true});
}

static void dq_write(void *state)
{
    const struct backward *backward = state;
    const struct gradient *gradient = &backward->gradient;
    const struct job *job = gradient->job;

    for (int i = 0; i < gradient->rows.count; i++)
        line_write(row_line(&job->dq, &gradient->span, gradient->rows.rows[i]), matrix_row(backward->dq, i),
                   (int)job->dim, job->scale);
}

/* Loads block `index` of the sequence's keys. */
static void dkv_start(struct backward *backward, int64_t index)
{
    struct gradient *gradient = &backward->gradient;
    struct range keys =
        range_block((struct range){0, gradient->span.keys}, backward->tiling->block_keys, index);

    backward->dk = matrix_zeroed(backward->dk_sums, range_length(keys), gradient->job->dim);
    backward->dv = matrix_zeroed(backward->dv_sums, range_length(keys), gradient->job->dim_v);
    gradient_load_keys(gradient, backward->kv_head, keys);
}

/* sums += floats' rows */
static void dkv_add_product(struct backward *backward, struct matrix sums, const struct tile *tile,
                            float *floats, struct lines rows)
{
    struct gradient *gradient = &backward->gradient;
    struct lines lines = gradient_tile_lines(gradient, tile, floats);

    multiply(matrix_from(sums, tile->column, 0),
             pack_left_transposed(backward->left_words, lines, gradient->terms),
             pack_right(backward->right_words, rows, gradient->terms),
             (struct product){lines.length, rows.length, rows.count, true});
}

/* dk += dS' Q, and dv += P' dout, for the selected rows. */
static void dkv_add(struct backward *backward, bool with_dq)
{
    struct gradient *gradient = &backward->gradient;
    struct tiles tiles = gradient_tiles(gradient, backward->tiling, (struct range){0, gradient->rows.count},
                                        gradient->keys.keys);

    if (tiles_remain(&tiles))
        gradient_load_rows(gradient);
    while (tiles_remain(&tiles)) {
        struct tile tile = gradient_take_tile(gradient, &tiles, GRADIENT_OF_DOTS);

        dkv_add_product(backward, backward->dk, &tile, gradient->dscores, gradient_q(gradient));
        dkv_add_product(backward, backward->dv, &tile, gradient->weights, gradient_dout(gradient));
        if (with_dq)
            dq_add(backward, &tile);
    }
}

static void dkv_write(void *state)
{
    const struct backward *backward = state;
    const struct job *job = backward->gradient.job;
    const struct span *span = &backward->gradient.span;
    struct range keys = backward->gradient.keys.keys;

    for (int i = 0; i < range_length(keys); i++) {
        int32_t row = span->k_first + keys.begin + i;

        line_write(line_of(&job->dk, span->index, backward->kv_head, row), matrix_row(backward->dk, i),
                   (int)job->dim, job->scale);
        line_write(line_of(&job->dv, span->index, backward->kv_head, row), matrix_row(backward->dv, i),
                   (int)job->dim_v, 1);
    }
}

static int64_t query_gradient_begin(const struct cpu_tiling *tiling, void *state, int64_t unit)
{
    struct backward *backward = backward_start(state, tiling);
    struct gradient *gradient = &backward->gradient;

    backward->kv_head = row_block_of_unit(&gradient->rows, &gradient->span, tiling, unit);
    backward->others = visible_to(tiling, &gradient->span, &gradient->rows).keys;
    backward->dq = matrix_zeroed(backward->dq_sums, gradient->rows.count, tiling->job->dim);
    gradient_load_rows(gradient);
    return (int64_t)DIV_UP(range_length(backward->others), tiling->block_keys) *
           DIV_UP(gradient->rows.count, tiling->tile_rows);
}

static void query_gradient_step(void *state, int64_t step)
{
    struct backward *backward = state;
    struct gradient *gradient = &backward->gradient;
    const struct cpu_tiling *tiling = backward->tiling;
    struct range all = {0, gradient->rows.count};
    struct range rows = range_block(all, tiling->tile_rows, step % DIV_UP(all.end, tiling->tile_rows));

    if (rows.begin == 0) {
        gradient_load_keys(gradient, backward->kv_head,
                           visible_take_keys(tiling, &gradient->span, &gradient->rows, &backward->others));
        dq_pack_keys(backward);
    }
    for (struct tiles tiles = gradient_tiles(gradient, tiling, rows, gradient->keys.keys);
         tiles_remain(&tiles);) {
        struct tile tile = gradient_take_tile(gradient, &tiles, GRADIENT_OF_DOTS);

        dq_add(backward, &tile);
    }
}

static int64_t key_gradient_begin(const struct cpu_tiling *tiling, void *state, int64_t unit)
{
    struct backward *backward = backward_start(state, tiling);
    const struct gradient *gradient = &backward->gradient;

    dkv_start(backward, backward_select_head(backward, unit));
    if (range_length(gradient->keys.keys) == 0)
        return 0;
    backward->others = span_queries_seeing(&gradient->span, gradient->keys.keys);
    return backward_row_tiles(backward, backward->others);
}

static void key_gradient_step(void *state, int64_t step)
{
    struct backward *backward = state;

    backward_select_rows(backward, backward->others, step);
    dkv_add(backward, false);
}

/* Steps go through each tile of rows for each block of keys. Even with no rows or no keys there is one of
 * each, so that the other's gradients are zeroed. */
static int64_t head_gradient_tiles(const struct backward *backward)
{
    return MAX(backward_row_tiles(backward, (struct range){0, backward->gradient.span.queries}), 1);
}

static int64_t head_gradient_blocks(const struct backward *backward)
{
    return MAX(DIV_UP(backward->gradient.span.keys, backward->tiling->block_keys), 1);
}

static int64_t head_gradient_begin(const struct cpu_tiling *tiling, void *state, int64_t unit)
{
    struct backward *backward = backward_start(state, tiling);

    backward_select_head(backward, unit);
    return head_gradient_tiles(backward) * head_gradient_blocks(backward);
}

static void head_gradient_step(void *state, int64_t step)
{
    struct backward *backward = state;
    const struct gradient *gradient = &backward->gradient;
    int64_t tiles = head_gradient_tiles(backward), index = step % tiles, block = step / tiles;

    if (index == 0) {
        dkv_start(backward, block);
        dq_pack_keys(backward);
    }
    backward_select_rows(backward, (struct range){0, gradient->span.queries}, index);
    backward->dq = (struct matrix){backward->dq_sums, ROUND_UP(gradient->job->dim, LANES)};
    backward->dq = matrix_from(backward->dq, (int)index * backward->tiling->tile_rows, 0);
    if (block == 0)
        matrix_zeroed(backward->dq.at, gradient->rows.count, gradient->job->dim);
    dkv_add(backward, true);
    if (block == head_gradient_blocks(backward) - 1)
        dq_write(backward);
    if (index == tiles - 1)
        dkv_write(backward);
}
