/* The passes that need no matrix product: append, poison, merge, the dropout mask and copy. */
#pragma once

#include "kernels/append.h"
#include "kernels/cpu/simd/codes.h"
#include "kernels/cpu/simd/denominator.h"
#include "kernels/cpu/simd/keep.h"

#define poison_any(condition) (condition)
#include "kernels/poison.h"

/* The scale of a new row, which is stored if the row has its own. */
static float append_scale(const struct job *job, const struct view *scales, int32_t head, struct key_place to,
                          struct line row, int length)
{
    float *scale = VIEW_AT(float, scales, to.batch, head, to.row, 0);

    if (!(job->features & FEATURE_ROW_SCALES))
        return *scale;
    return *scale = line_row_scale(row, length, job->k.type);
}

static void append_head(const struct job *job, int32_t head, struct key_place from, struct key_place to)
{
    struct line k = line_of(&job->k, to.batch, head, to.row), v = line_of(&job->v, to.batch, head, to.row);
    struct line k_new = line_of(&job->k_new, from.batch, head, from.row);
    struct line v_new = line_of(&job->v_new, from.batch, head, from.row);
    int dim = (int)job->dim, dim_v = (int)job->dim_v;

    if (!type_is_quantized(k.type)) {
        line_copy(k, k_new, dim);
        line_copy(v, v_new, dim_v);
        return;
    }

    float scale = append_scale(job, &job->k_scale, head, to, k_new, dim);
    line_quantize(job, k, k_new, dim, scale);
    if (view_is_present(&job->v_scale))
        scale = append_scale(job, &job->v_scale, head, to, v_new, dim_v);
    line_quantize(job, v, v_new, dim_v, scale);
}

static int64_t append_block(const struct cpu_tiling *tiling, void *state, int64_t unit)
{
    const struct job *job = tiling->job;
    struct key_place from, to;

    (void)state;
    for (int64_t row = unit * CPU_APPEND_ROWS; row < MIN((unit + 1) * CPU_APPEND_ROWS, append_rows(job));
         row++) {
        if (!append_locate(job, row, &from, &to))
            continue;
        for (int32_t head = 0; head < job->kv_heads; head++)
            append_head(job, head, from, to);
    }
    return 0;
}

static int64_t poison_block(const struct cpu_tiling *tiling, void *state, int64_t unit)
{
    (void)state;
    poison_part(
        tiling->job,
        (struct poison_thread){.part = (int32_t)unit, .parts = tiling->poison_parts, .count = 1, .lanes = 1});
    return 0;
}

/* Some queries of one head. */
struct query_block {
    const struct job *job;
    struct span span;
    int32_t head;
    struct range queries;
};

static struct query_block query_block_of(const struct job *job, int64_t unit)
{
    struct query_block block = {.job = job, .head = (int32_t)index_take(&unit, job->heads)};

    block.span = span_of(job, (int32_t)index_take(&unit, job->count));
    block.queries = range_block((struct range){0, block.span.queries}, CPU_TILE_ROWS, unit);
    return block;
}

/* Each element is read before it is written, since the result may lie over a part. The values of a part
 * that saw no key are not read. */
static void merge_row(const struct job *job, const struct span *span, struct row row)
{
    struct denominator parts[] = {denominator_load(&job->parts[0].stats, span, row),
                                  denominator_load(&job->parts[1].stats, span, row)};
    struct denominator whole = denominator_add(parts[0], parts[1]);
    struct line out = row_line(&job->out, span, row), outs[ARRAY_SIZE(parts)];
    float shares[ARRAY_SIZE(parts)];
    int dim = (int)job->dim_v;

    for (size_t n = 0; n < ARRAY_SIZE(parts); n++) {
        outs[n] = row_line(&job->parts[n].out, span, row);
        shares[n] = denominator_weight(parts[n], whole) * parts[n].sum;
    }
    for (int i = 0; i < dim; i += LANES) {
        vec sum = {0};

        for (size_t n = 0; n < ARRAY_SIZE(parts); n++)
            if (shares[n] != 0)
                sum += shares[n] * line_load(outs[n], i, dim);
        line_store(out, i, dim, sum);
    }
    denominator_store(whole, job, span, row);
}

static int64_t merge_block(const struct cpu_tiling *tiling, void *state, int64_t unit)
{
    struct query_block block = query_block_of(tiling->job, unit);

    (void)state;
    for (struct row row = {block.queries.begin, block.head}; row.query < block.queries.end; row.query++)
        merge_row(block.job, &block.span, row);
    return 0;
}

static int64_t dropout_mask_begin(const struct cpu_tiling *tiling, void *state, int64_t unit)
{
    struct query_block *block = state;

    *block = query_block_of(tiling->job, unit);
    block->span = span_of_dropout_mask(tiling->job, block->span.index);
    return range_length(block->queries) > 0 ? DIV_UP(block->span.keys, CPU_BLOCK_KEYS) : 0;
}

static void dropout_mask_step(void *state, int64_t step)
{
    const struct query_block *block = state;
    struct range keys = range_block((struct range){0, block->span.keys}, CPU_BLOCK_KEYS, step);
    byte_vec bools[CPU_BLOCK_KEYS / LANES];

    for (struct row row = {block->queries.begin, block->head}; row.query < block->queries.end; row.query++) {
        struct keep_bits bits = keep_bits_of(block->job, &block->span, row, keys);
        struct line keep = line_of(&block->job->keep, block->span.index, row.head, row.query);

        for (int i = 0; i < range_length(keys); i += LANES)
            bools[i / LANES] = __builtin_convertvector(keep_bits_lanes(&bits, i) & 1, byte_vec);
        line_move(line_after(keep, keys.begin), (struct line){(char *)bools, 1, TYPE_BOOL},
                  range_length(keys));
    }
}

static int64_t copy_block(const struct cpu_tiling *tiling, void *state, int64_t unit)
{
    const struct job *job = tiling->job;
    struct strided copy =
        strided_of(VIEW_AT(char, &job->dst, 0, 0, 0, 0), VIEW_STRIDES(&job->dst),
                   VIEW_AT(const char, &job->src, 0, 0, 0, 0), VIEW_STRIDES(&job->src),
                   (int64_t[]){job->count, job->heads, job->seq_q, job->dim}, 4, type_size(job->dst.type));

    (void)state;
    strided_copy(&copy, unit * CPU_COPY_ELEMENTS, MIN((unit + 1) * CPU_COPY_ELEMENTS, copy.elements));
    return 0;
}
