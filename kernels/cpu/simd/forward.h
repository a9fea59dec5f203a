/* The forward pass. A unit packs its rows of Q once. It then packs each block of K and V in turn, and
 * computes its rows against that block a tile at a time: dot products, softmax, weighted sums.
 *
 * The codes of an 8-bit K enter the products exactly, and their scales multiply the scores. */
#pragma once

#include "kernels/cpu/simd/decode.h"
#include "kernels/cpu/simd/lookahead.h"
#include "kernels/cpu/simd/runs.h"
#include "kernels/cpu/simd/softmax.h"

#if defined(__AMX_BF16__)
#include "kernels/cpu/simd/fused.h"
#endif

/* Where a mask hides different keys from different rows, tiles are this short, so that they follow its edges
 * closely and do not straddle its blocks. */
#define FORWARD_MASKED_TILE_ROWS 32
#define FORWARD_TILES DIV_UP(CPU_BLOCK_ROWS, FORWARD_MASKED_TILE_ROWS)

struct forward {
    const struct cpu_tiling *tiling;
    struct span span;
    int32_t kv_head;
    struct range keys; /* that are yet to be selected */
    float *partials;   /* this unit's, if the keys are split */
    int tile_rows, step_rows, steps_per_block;
    struct operand q, k, v;
    struct lookahead lookahead;
    bool has_values[FORWARD_TILES];
    struct row_block rows;
    struct key_block blocks[2]; /* the current one, and the next while it is prefetched */
    struct softmax softmax;
    bool quantized;
    struct key_scales scales; /* of the current block */

    CACHE_ALIGNED float scores[FORWARD_TILE_ROWS * SCORE_STRIDE];
    float weight_words[OPERAND_WORDS(ROUND_UP(FORWARD_TILE_ROWS, CPU_BLOCK_ALIGN) * CPU_BLOCK_KEYS)];
    float q_words[OPERAND_WORDS(CPU_BLOCK_ROW_ELEMENTS)];
    float k_words[OPERAND_WORDS(CPU_BLOCK_KEY_ELEMENTS)];
    float v_words[OPERAND_WORDS(CPU_BLOCK_KEY_ELEMENTS)];
    float values[CPU_BLOCK_ROW_ELEMENTS];
    struct widened widened;
};

_Static_assert(sizeof(struct forward) <= CPU_STATE_BYTES, "a unit's state holds the forward pass");

static float *partial_at(const struct cpu_tiling *tiling, int64_t rows_unit, int64_t split, int row)
{
    int64_t index = (rows_unit * tiling->splits + split) * tiling->block_rows + row;

    return (float *)(void *)tiling->scratch + index * (PARTIAL_VALUES + tiling->job->dim_v);
}

/* To fp16's 11 significant bits, whatever its size. */
static void line_round_digits(struct line to, struct line from, int length)
{
    for (int i = 0; i < length; i += LANES) {
        vec x = line_load(from, i, length);
        uvec rounded = ((uvec)x + 0xFFF + ((uvec)x >> 13 & 1)) & ~0x1FFFU;

        line_store(to, i, length, vec_select(vec_abs(x) < INFINITY, (vec)rounded, x));
    }
}

/* An fp32 query of a narrower cache is rounded, in memory that is not yet in use. */
static void forward_pack_queries(struct forward *forward)
{
    const struct job *job = forward->tiling->job;
    struct lines q = row_block_lines(&forward->rows, &job->q, &forward->span, job->dim);

    if (q.type != cpu_working_type(job)) {
        uint32_t type = forward->quantized ? TYPE_FP32 : job->k.type;

        for (int row = 0; row < q.count; row++) {
            struct line rounded = {(char *)(forward->values + row * job->dim), 1, type};

            (forward->quantized ? line_round_digits : line_copy)(rounded, lines_at(q, row), q.length);
            forward->rows.lines[row] = rounded.at;
        }
        q.type = type;
        q.stride = 1;
    }
    forward->q = pack_left(forward->q_words, q, operand_terms(cpu_working_type(job)));
}

static void forward_select_keys(struct forward *forward, int64_t index)
{
    key_block_select(&forward->blocks[index % 2], forward->tiling->job, &forward->span, forward->kv_head,
                     visible_take_keys(forward->tiling, &forward->span, &forward->rows, &forward->keys));
}

static int64_t forward_begin(const struct cpu_tiling *tiling, void *state, int64_t unit)
{
    struct forward *forward = state;
    int64_t split = index_take(&unit, tiling->splits);

    forward->tiling = tiling;
    forward->quantized = type_is_quantized(tiling->job->k.type);
    forward->kv_head = row_block_of_unit(&forward->rows, &forward->span, tiling, unit);

    struct visible visible = visible_to(tiling, &forward->span, &forward->rows);
    forward->keys = visible.keys;
    forward->partials = NULL;
    if (tiling->splits > 1) {
        int share = DIV_UP(range_length(forward->keys), tiling->splits);

        forward->keys = range_block(forward->keys, ROUND_UP(share, CPU_BLOCK_ALIGN), split);
        forward->partials = partial_at(tiling, unit, split, 0);
    }
    softmax_start(&forward->softmax, tiling->job, forward->rows.count, visible.biased, forward->values);
    memset(forward->has_values, 0, sizeof(forward->has_values));
    forward_pack_queries(forward);
    forward->tile_rows = FORWARD_TILE_ROWS;
    if (visible.hides && tiling->mask_rows < JOB_MAX_LENGTH)
        forward->tile_rows = FORWARD_MASKED_TILE_ROWS;
    forward->step_rows = FORWARD_STEP_ROWS / forward->tile_rows * forward->tile_rows;
    forward->steps_per_block = DIV_UP(forward->rows.count, forward->step_rows);

    /* Each block that is skipped leaves the steps of one at the end with nothing to do. */
    int64_t blocks = DIV_UP(range_length(forward->keys), tiling->block_keys);
    forward_select_keys(forward, 0);
    return blocks * forward->steps_per_block;
}

static void forward_decode_tile(struct forward *forward, struct tile tile, const struct key_block *block,
                                const struct key_block *next)
{
    const struct job *job = forward->tiling->job;
    struct matrix scores = {forward->scores, SCORE_STRIDE}, values = forward->softmax.values;
    struct operand weights = operand_of_floats(scores);
    struct lines k = lines_part(key_block_k(block, job), tile.column, range_length(tile.keys));
    struct lines v = lines_part(key_block_v(block, job), tile.column, range_length(tile.keys));
    int rows = forward->rows.count, run = job->v.type == TYPE_FP32 ? RUN_DEPTH : CPU_BLOCK_KEYS;

    if (!forward->has_values[0])
        memset(values.at, 0, rows * values.stride * sizeof(float));
    forward->has_values[0] = true;
    decode_multiply(DECODE_DOT, scores, forward->q, k, v, rows);
    if (forward->quantized)
        matrix_scale_columns(scores, rows, tile.width, forward->scales.k + tile.column);
    softmax_tile(&forward->softmax, job, &forward->span, &forward->rows, tile, scores, weights);
    if (forward->quantized)
        matrix_scale_columns(scores, rows, tile.width, forward->scales.v + tile.column);
    for (int first = 0; first < v.count; first += run)
        decode_multiply(DECODE_ADD, values, operand_left_from(weights, 0, first), lines_part(v, first, run),
                        lines_part(key_block_k(next, job), tile.column + first, run), rows);
}

static void forward_decode(struct forward *forward, const struct key_block *block,
                           const struct key_block *next)
{
    struct tiles tiles = tiles_of(forward->tiling, &forward->span, &forward->rows,
                                  (struct range){0, forward->rows.count}, block->keys);

    while (tiles_remain(&tiles))
        forward_decode_tile(forward, tiles_take(&tiles), block, next);
}

/* Returns the tile's weights. */
static struct operand forward_weigh(struct forward *forward, struct tile tile, struct operand q,
                                    struct operand k)
{
    const struct job *job = forward->tiling->job;
    struct matrix scores = {forward->scores, SCORE_STRIDE};
    struct operand weights =
        WORD_VALUES == 1 ? operand_of_floats(scores)
                         : operand_left(forward->weight_words, FORWARD_TILE_ROWS, tile.width, k.terms);

    scores_prefetch_mask(job, &forward->span, &tile, forward->rows.rows + tile.rows.begin);
#if defined(__AMX_BF16__)
    if (!forward->quantized &&
        fused_tile(&forward->softmax, job, &forward->span, forward->rows.rows + tile.rows.begin, tile, q, k,
                   weights, &forward->lookahead))
        return weights;
#endif
    multiply(scores, q, k,
             (struct product){range_length(tile.rows), range_length(tile.keys), (int)job->dim, false});
    if (forward->quantized)
        matrix_scale_columns(scores, range_length(tile.rows), tile.width, forward->scales.k + tile.column);
    softmax_tile(&forward->softmax, job, &forward->span, &forward->rows, tile, scores, weights);
    return weights;
}

static void forward_tile(struct forward *forward, struct tile tile)
{
    struct operand weights = forward_weigh(forward, tile, operand_left_from(forward->q, tile.rows.begin, 0),
                                           operand_right_from(forward->k, 0, tile.column));
    bool *has_values = &forward->has_values[tile.rows.begin / forward->tile_rows];
    struct matrix values = matrix_from(forward->softmax.values, tile.rows.begin, 0);
    struct operand v = operand_right_from(forward->v, tile.column, 0);
    struct product product = {range_length(tile.rows), forward->softmax.dim, range_length(tile.keys),
                              *has_values};

    if (WORD_VALUES == 1 && forward->tiling->job->v.type == TYPE_FP32)
        multiply_in_runs(values, weights, v, product);
    else
        multiply(values, weights, v, product);
    *has_values = true;
}

/* Also says what to prefetch meanwhile: the next block, or after the last the rows of the output. */
static void forward_pack_keys(struct forward *forward, const struct key_block *block,
                              const struct key_block *next)
{
    const struct job *job = forward->tiling->job;
    struct lines k = key_block_k(block, job), v = key_block_v(block, job);

    if (forward->quantized)
        k = codes_widen(&forward->widened, k, NULL);
    forward->k = pack_right_transposed(forward->k_words, k, forward->q.terms);
    if (forward->quantized)
        v = codes_widen(&forward->widened, v, forward->scales.v);
    forward->v = pack_right(forward->v_words, v, forward->q.terms);
    forward->lookahead =
        (struct lookahead){.first = key_block_k(next, job), .second = key_block_v(next, job)};
    if (range_length(next->keys) == 0 && !forward->partials)
        forward->lookahead.first = row_block_lines(&forward->rows, &job->out, &forward->span, job->dim_v);
}

static void forward_rows(struct forward *forward, struct range rows, struct range keys)
{
    for (int i = 0; i < DIV_UP(range_length(rows), forward->tile_rows); i++) {
        struct range part = range_block(rows, forward->tile_rows, i);
        struct tiles tiles = tiles_of(forward->tiling, &forward->span, &forward->rows, part, keys);

        forward->lookahead.due = forward->lookahead.first.count * part.end / forward->rows.count;
        while (tiles_remain(&tiles))
            forward_tile(forward, tiles_take(&tiles));
        lookahead_advance(&forward->lookahead, 1);
    }
}

static void forward_step(void *state, int64_t step)
{
    struct forward *forward = state;
    int64_t part = step % forward->steps_per_block, index = step / forward->steps_per_block;
    const struct key_block *block = &forward->blocks[index % 2], *next = &forward->blocks[(index + 1) % 2];

    if (part == 0)
        forward_select_keys(forward, index + 1);
    if (range_length(block->keys) == 0)
        return;
    if (part == 0 && forward->quantized)
        key_scales_load(&forward->scales, forward->tiling->job, &forward->span, forward->kv_head,
                        block->keys);
    if (WORD_VALUES == 1 && forward->tiling->decode) {
        forward_decode(forward, block, next);
        return;
    }
    if (part == 0)
        forward_pack_keys(forward, block, next);
    forward_rows(forward, range_block((struct range){0, forward->rows.count}, forward->step_rows, part),
                 block->keys);
}

/* `values` are relative to the maximum of `seen`, and are not read if that is empty. */
static void forward_write_row(const struct job *job, const struct span *span, struct row row,
                              struct denominator seen, const float *values)
{
    struct denominator whole = seen;

    if (view_is_present(&job->sinks))
        whole = denominator_add(seen, denominator_of_sink(job, span, row.head));
    float weight = denominator_weight(seen, whole) * (job->dropout_threshold ? job->dropout_scale : 1);
    line_write(row_line(&job->out, span, row), values, (int)job->dim_v, weight);
    denominator_store(whole, job, span, row);
}

/* Every row that a block could have is written, since a client can make the join see a longer sequence. */
static void forward_write_partials(const struct forward *forward)
{
    int dim = forward->softmax.dim;
    float *partial = forward->partials;

    for (int row = 0; row < forward->tiling->block_rows; row++, partial += PARTIAL_VALUES + dim) {
        struct denominator seen = row < forward->rows.count ? softmax_denominator(&forward->softmax, row)
                                                            : (struct denominator){-INFINITY, 0};

        partial[PARTIAL_MAX] = seen.max;
        partial[PARTIAL_SUM] = seen.sum;
        if (!denominator_is_empty(seen))
            memcpy(partial + PARTIAL_VALUES, matrix_row(forward->softmax.values, row), dim * sizeof(float));
    }
}

static void forward_end(void *state)
{
    const struct forward *forward = state;

    if (forward->partials) {
        forward_write_partials(forward);
        return;
    }
    for (int row = 0; row < forward->rows.count; row++)
        forward_write_row(forward->tiling->job, &forward->span, forward->rows.rows[row],
                          softmax_denominator(&forward->softmax, row),
                          matrix_row(forward->softmax.values, row));
}

KERNEL_INLINE struct denominator partial_denominator(const float *partial)
{
    return (struct denominator){partial[PARTIAL_MAX], partial[PARTIAL_SUM]};
}

static struct denominator join_row(const struct cpu_tiling *tiling, int64_t unit, int row, float *values)
{
    struct denominator whole = {-INFINITY, 0};
    int dim = (int)tiling->job->dim_v;

    for (int split = 0; split < tiling->splits; split++)
        whole = denominator_add(whole, partial_denominator(partial_at(tiling, unit, split, row)));
    memset(values, 0, ROUND_UP(dim, LANES) * sizeof(float));
    for (int split = 0; split < tiling->splits; split++) {
        float *partial = partial_at(tiling, unit, split, row);
        float shift = denominator_shift(partial_denominator(partial), whole);

        for (int i = 0; shift != 0 && i < dim; i += LANES)
            vec_store(values + i, vec_load(values + i) +
                                      shift * line_load(line_of_floats(partial + PARTIAL_VALUES), i, dim));
    }
    return whole;
}

static int64_t join_splits(const struct cpu_tiling *tiling, void *state, int64_t unit)
{
    struct forward *forward = state;

    row_block_of_unit(&forward->rows, &forward->span, tiling, unit);
    for (int row = 0; row < forward->rows.count; row++) {
        struct denominator seen = join_row(tiling, unit, row, forward->values);

        forward_write_row(tiling->job, &forward->span, forward->rows.rows[row], seen, forward->values);
    }
    return 0;
}
