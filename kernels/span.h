/* A span is one sequence of a job, resolved: which rows are its own, and which keys each query sees.
 *
 * The steering views may lie in memory that a client can write. Each value is read once here and clamped to
 * the extents that the host validated, so that no value leads outside a tensor. Two reads may disagree, so
 * threads that must agree share one span. */
#pragma once

#include "base/macros.h"
#include "kernels/job.h"

struct span {
    int32_t index;            /* the batch index of every view; packed tensors ignore it */
    int32_t q_first, queries; /* query i is row q_first + i of q, out, lse and their like */
    int32_t k_first, keys;    /* key j is row k_first + j of k and v, before paging */
    int32_t appended;         /* the last keys are rows q_first onwards of k_new and v_new */
    int32_t low, high;        /* the window lets query i see key j if low <= j - i <= high */
    int64_t q_start, k_start;
};

KERNEL_INLINE int32_t span_read(const struct view *view, int32_t index, int32_t low, int32_t high)
{
    int32_t value = *VIEW_AT(const volatile int32_t, view, index, 0, 0, 0);

    return CLAMP(value, low, high);
}

KERNEL_INLINE void span_unpack(const struct view *offsets, int32_t index, int32_t total, int32_t *first,
                               int32_t *length)
{
    *first = span_read(offsets, index, 0, total);
    *length = span_read(offsets, index + 1, *first, MIN(total, *first + *length)) - *first;
}

KERNEL_INLINE struct span span_of(const struct job *job, int32_t index)
{
    struct span span = {.index = index, .queries = (int32_t)job->seq_q, .keys = (int32_t)job->seq_k};

    if (view_is_present(&job->q_offsets))
        span_unpack(&job->q_offsets, index, job->total_q, &span.q_first, &span.queries);
    if (view_is_present(&job->k_offsets))
        span_unpack(&job->k_offsets, index, job->total_k, &span.k_first, &span.keys);
    if (view_is_present(&job->k_new))
        span.appended = MIN(view_is_present(&job->q_offsets) ? span.queries : job->new_rows, span.keys);
    if (view_is_present(&job->k_lengths))
        span.keys = span_read(&job->k_lengths, index, 0, span.keys - span.appended) + span.appended;
    if (view_is_present(&job->k_first)) {
        span.k_first = span_read(&job->k_first, index, 0, span.keys - span.appended);
        span.keys -= span.k_first;
    }

    span.q_start = job->bottom_right ? span.keys - span.queries : job->q_start;
    span.k_start = job->k_start;
    int64_t diagonal = span.q_start - span.k_start;
    span.low = (int32_t)CLAMP(diagonal - job->left, -JOB_MAX_LENGTH, JOB_MAX_LENGTH);
    span.high = (int32_t)CLAMP(diagonal + job->right, -JOB_MAX_LENGTH, JOB_MAX_LENGTH);
    return span;
}

/* Where a key lies in k and v. */
struct key_place {
    int64_t batch;
    int32_t row;
};

KERNEL_INLINE int64_t span_page(const struct job *job, const struct span *span, int32_t entry)
{
    int64_t page = job->pages.type == TYPE_INT64
                       ? *VIEW_AT(const volatile int64_t, &job->pages, span->index, 0, 0, entry)
                       : *VIEW_AT(const volatile int32_t, &job->pages, span->index, 0, 0, entry);

    return CLAMP(page, 0, job->page_count - 1);
}

/* `key` must be below span->keys. */
KERNEL_INLINE struct key_place span_key_place(const struct job *job, const struct span *span, int32_t key)
{
    int32_t row = span->k_first + key;

    if (!view_is_present(&job->pages))
        return (struct key_place){span->index, row};
    return (struct key_place){span_page(job, span, row / job->page_size), row % job->page_size};
}

/* The entries of a block_mask. From BLOCK_PARTIAL on, they count through partial_blocks. */
enum {
    BLOCK_HIDDEN,
    BLOCK_SHOWN,
    BLOCK_PARTIAL,
};

KERNEL_INLINE bool span_block_is_valid(const struct job *job, int32_t entry)
{
    return entry >= 0 && entry < BLOCK_PARTIAL + job->partial_count;
}

/* The entry of the block with these numbers. One that is out of range hides its block. */
KERNEL_INLINE int32_t span_block(const struct job *job, const struct span *span, int32_t head, int32_t row,
                                 int32_t column)
{
    if (job->block_mask.type == TYPE_BOOL)
        return *VIEW_AT(const volatile uint8_t, &job->block_mask, span->index, head, row, column) != 0;

    int32_t entry = *VIEW_AT(const volatile int32_t, &job->block_mask, span->index, head, row, column);
    return span_block_is_valid(job, entry) ? entry : BLOCK_HIDDEN;
}

struct range {
    int32_t begin, end; /* empty if end <= begin */
};

/* The keys that the window lets any of these queries see. */
KERNEL_INLINE struct range span_keys_seen(const struct span *span, struct range queries)
{
    return (struct range){MAX(queries.begin + span->low, 0), MIN(queries.end + span->high, span->keys)};
}

/* The queries that the window lets see any of these keys. */
KERNEL_INLINE struct range span_queries_seeing(const struct span *span, struct range keys)
{
    return (struct range){MAX(keys.begin - span->high, 0), MIN(keys.end - span->low, span->queries)};
}

KERNEL_INLINE bool span_sees(const struct span *span, int32_t query, int32_t key)
{
    return key < span->keys && key - query >= span->low && key - query <= span->high;
}

/* Whether every one of these queries sees every one of these keys, so that a tile needs no masking. */
KERNEL_INLINE bool span_sees_all(const struct span *span, struct range queries, struct range keys)
{
    return span_sees(span, queries.begin, keys.end - 1) && span_sees(span, queries.end - 1, keys.begin);
}
