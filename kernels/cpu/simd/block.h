/* Blocks of rows and of keys: which they are, and where their lines lie. */
#pragma once

#include "kernels/cpu/simd/operand.h"
#include "kernels/span.h"

/* An odd number of cache lines, so that a tile's rows fall in different sets of the cache. */
#define SCORE_STRIDE (CPU_BLOCK_KEYS + 16)

struct row {
    int32_t query, head;
};

/* The rows of some neighbouring heads, numbered with the head changing fastest. Neighbouring rows then have
 * nearly the same query, and so a window hides nearly the same keys from them. */
struct row_block {
    int count;
    struct range heads;
    struct row rows[CPU_BLOCK_ROWS];
    char *lines[CPU_BLOCK_ROWS];
};

struct key_block {
    struct range keys;
    char *k[CPU_BLOCK_KEYS], *v[CPU_BLOCK_KEYS];
};

KERNEL_INLINE int range_length(struct range range)
{
    return range.end > range.begin ? range.end - range.begin : 0;
}

/* Block `index` of a range that is cut into blocks of `length`. */
KERNEL_INLINE struct range range_block(struct range range, int length, int64_t index)
{
    int64_t begin = MIN(range.begin + index * length, range.end);

    return (struct range){(int32_t)begin, (int32_t)MIN(begin + length, range.end)};
}

/* Takes the fastest-changing coordinate off a unit's or a step's number. */
KERNEL_INLINE int64_t index_take(int64_t *index, int64_t length)
{
    int64_t coordinate = *index % length;

    *index /= length;
    return coordinate;
}

/* Block `index` of the rows of these queries and heads, which may be empty. */
static void row_block_select(struct row_block *block, struct range queries, struct range heads, int length,
                             int64_t index)
{
    int64_t first = index * length, group = heads.end - heads.begin;

    block->heads = heads;
    block->count = (int)CLAMP(range_length(queries) * group - first, 0, length);
    struct row row = {queries.begin + (int32_t)(first / group), heads.begin + (int32_t)(first % group)};
    for (int i = 0; i < block->count; i++) {
        block->rows[i] = row;
        if (++row.head == heads.end)
            row = (struct row){row.query + 1, heads.begin};
    }
}

KERNEL_INLINE struct range heads_of_group(const struct cpu_tiling *tiling, int32_t kv_head)
{
    return (struct range){kv_head * tiling->group, (kv_head + 1) * tiling->group};
}

/* Selects the rows of a unit, and returns their KV head. A causal mask gives the last block of a sequence the
 * most work, so those units come first. */
static int32_t row_block_of_unit(struct row_block *block, struct span *span, const struct cpu_tiling *tiling,
                                 int64_t unit)
{
    int32_t kv_head = (int32_t)index_take(&unit, tiling->job->kv_heads);

    *span = span_of(tiling->job, (int32_t)index_take(&unit, tiling->job->count));
    row_block_select(block, (struct range){0, span->queries}, heads_of_group(tiling, kv_head),
                     tiling->block_rows, tiling->row_blocks - 1 - unit);
    return kv_head;
}

/* The keys that the window lets any of these rows see. */
KERNEL_INLINE struct range row_block_keys_seen(const struct row_block *block, const struct span *span,
                                               struct range rows)
{
    if (range_length(rows) == 0)
        return (struct range){0, 0};
    return span_keys_seen(span,
                          (struct range){block->rows[rows.begin].query, block->rows[rows.end - 1].query + 1});
}

/* A row of q, out, lse or their like. */
KERNEL_INLINE struct line row_line(const struct view *view, const struct span *span, struct row row)
{
    return line_of(view, span->index, row.head, span->q_first + row.query);
}

KERNEL_INLINE float *row_float(const struct view *view, const struct span *span, struct row row)
{
    return VIEW_AT(float, view, span->index, row.head, span->q_first + row.query, 0);
}

/* Valid until the next call for this block. */
static struct lines row_block_lines(struct row_block *block, const struct view *view, const struct span *span,
                                    int64_t length)
{
    for (int i = 0; i < block->count; i++)
        block->lines[i] = row_line(view, span, block->rows[i]).at;
    return (struct lines){block->lines, view->column, view->type, block->count, (int)length};
}

/* Looks each page up once. */
static void key_block_select(struct key_block *block, const struct job *job, const struct span *span,
                             int32_t kv_head, struct range keys)
{
    int64_t k_bytes = job->k.row * type_size(job->k.type), v_bytes = job->v.row * type_size(job->v.type);
    int count = range_length(keys);

    block->keys = keys;
    for (int i = 0; i < count;) {
        struct key_place place = span_key_place(job, span, keys.begin + i);
        char *k = line_of(&job->k, place.batch, kv_head, place.row).at;
        char *v = line_of(&job->v, place.batch, kv_head, place.row).at;
        int run = view_is_present(&job->pages) ? MIN(job->page_size - place.row, count - i) : count;

        for (int n = 0; n < run; n++, i++) {
            block->k[i] = k + n * k_bytes;
            block->v[i] = v + n * v_bytes;
        }
    }
}

KERNEL_INLINE struct lines key_block_k(const struct key_block *block, const struct job *job)
{
    return (struct lines){block->k, job->k.column, job->k.type, range_length(block->keys), (int)job->dim};
}

KERNEL_INLINE struct lines key_block_v(const struct key_block *block, const struct job *job)
{
    return (struct lines){block->v, job->v.column, job->v.type, range_length(block->keys), (int)job->dim_v};
}
