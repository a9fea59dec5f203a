/* A span is one sequence of a job, resolved: which rows are its own, and which keys each query sees.
 *
 * The index tables may lie in memory that a client can write. Each value is read once here and clamped to the
 * extents that the host validated, so that no value leads outside a tensor. What comes of a clamped value is
 * then overwritten with NaN: see poison.h. Two reads may disagree, so threads that must agree share one span.
 */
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

/* Not yet clamped. */
KERNEL_INLINE int32_t span_entry(const struct view *view, int32_t index)
{
    return *VIEW_AT(const volatile int32_t, view, index, 0, 0, 0);
}

KERNEL_INLINE int32_t span_read(const struct view *view, int32_t index, int32_t low, int32_t high)
{
    int32_t value = span_entry(view, index);

    return CLAMP(value, low, high);
}

KERNEL_INLINE int32_t span_entry_or_zero(const struct view *view, int32_t index)
{
    return view_is_present(view) ? span_entry(view, index) : 0;
}

KERNEL_INLINE void span_unpack(int32_t begin, int32_t end, int32_t total, int32_t *first, int32_t *length)
{
    *first = CLAMP(begin, 0, total);
    *length = CLAMP(end, *first, MIN(total, *first + *length)) - *first;
}

KERNEL_INLINE struct span span_of(const struct job *job, int32_t index)
{
    /* All are loaded before any is used, so that a GPU waits for its memory once. */
    const int32_t q_begin = span_entry_or_zero(&job->q_offsets, index),
                  q_end = span_entry_or_zero(&job->q_offsets, index + 1),
                  k_begin = span_entry_or_zero(&job->k_offsets, index),
                  k_end = span_entry_or_zero(&job->k_offsets, index + 1),
                  k_length = span_entry_or_zero(&job->k_lengths, index),
                  k_first = span_entry_or_zero(&job->k_first, index);
    struct span span = {.index = index, .queries = (int32_t)job->seq_q, .keys = (int32_t)job->seq_k};

    if (view_is_present(&job->q_offsets))
        span_unpack(q_begin, q_end, job->total_q, &span.q_first, &span.queries);
    if (view_is_present(&job->k_offsets))
        span_unpack(k_begin, k_end, job->total_k, &span.k_first, &span.keys);
    if (view_is_present(&job->k_new))
        span.appended = MIN(view_is_present(&job->q_offsets) ? span.queries : job->new_rows, span.keys);
    if (view_is_present(&job->k_lengths))
        span.keys = CLAMP(k_length, 0, span.keys - span.appended) + span.appended;
    if (view_is_present(&job->k_first)) {
        span.k_first = CLAMP(k_first, 0, span.keys - span.appended);
        span.keys -= span.k_first;
    }

    span.q_start = job->bottom_right ? span.keys - span.queries : job->q_start;
    span.k_start = job->k_start;
    int64_t diagonal = span.q_start - span.k_start;
    span.low = (int32_t)CLAMP(diagonal - job->left, -JOB_MAX_LENGTH, JOB_MAX_LENGTH);
    span.high = (int32_t)CLAMP(diagonal + job->right, -JOB_MAX_LENGTH, JOB_MAX_LENGTH);
    return span;
}

/* For a dropout mask, which may be smaller than a sequence. The positions then follow the true lengths. */
KERNEL_INLINE struct span span_of_dropout_mask(const struct job *job, int32_t index)
{
    struct span span = span_of(job, index);

    if (job->bottom_right && view_is_present(&job->q_offsets))
        span.q_start -= (int64_t)span_entry(&job->q_offsets, index + 1) - span.q_first - span.queries;
    if (job->bottom_right && view_is_present(&job->k_offsets))
        span.q_start += (int64_t)span_entry(&job->k_offsets, index + 1) - span.k_first - span.keys;
    return span;
}

/* The sequence that holds a packed row: -1 before the first, and `count` after the last. It is quickest if
 * `guess`, which is below `count`, is right. */
KERNEL_INLINE int32_t span_search(const struct view *offsets, int32_t count, int32_t row, int32_t guess)
{
    int32_t first = span_entry(offsets, guess), end = span_entry(offsets, guess + 1);
    int32_t low = row < first ? -1 : row < end ? guess : guess + 1;
    int32_t high = row < first ? guess : row < end ? guess + 1 : count + 1;

    while (high - low > 1) {
        int32_t middle = low + (high - low) / 2;

        if (span_entry(offsets, middle) <= row)
            low = middle;
        else
            high = middle;
    }
    return low;
}

/* Where a key lies in k and v. */
struct key_place {
    int64_t batch;
    int32_t row;
};

/* Not yet clamped. */
KERNEL_INLINE int64_t span_page_entry(const struct job *job, int32_t index, int32_t entry)
{
    return job->pages.type == TYPE_INT64 ? *VIEW_AT(const volatile int64_t, &job->pages, index, 0, 0, entry)
                                         : *VIEW_AT(const volatile int32_t, &job->pages, index, 0, 0, entry);
}

KERNEL_INLINE bool span_page_is_valid(const struct job *job, int64_t page)
{
    return page >= 0 && page < job->page_count;
}

KERNEL_INLINE int64_t span_page(const struct job *job, const struct span *span, int32_t entry)
{
    int64_t page = span_page_entry(job, span->index, entry);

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

/* A span's rows of q, for a kernel that needs nothing else of it. */
KERNEL_INLINE struct range span_query_rows(const struct job *job, int32_t index)
{
    int32_t first = 0, queries = (int32_t)job->seq_q;

    if (view_is_present(&job->q_offsets))
        span_unpack(span_entry(&job->q_offsets, index), span_entry(&job->q_offsets, index + 1), job->total_q,
                    &first, &queries);
    return (struct range){first, first + queries};
}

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

/* The rows of q, over all sequences. */
KERNEL_INLINE int64_t span_all_queries(const struct job *job)
{
    return view_is_present(&job->q_offsets) ? job->total_q : job->count * job->seq_q;
}

/* The same of k, if it is no cache. */
KERNEL_INLINE int64_t span_all_keys(const struct job *job)
{
    return view_is_present(&job->k_offsets) ? job->total_k : job->count * job->seq_k;
}

/* Into how many parts, up to `most`, poison.h's pass is cut. 0 if the job does not need it. */
KERNEL_INLINE int32_t span_poison_parts(const struct job *job, int32_t most)
{
    const int64_t part_rows = 4096;
    bool has_tables = view_is_present(&job->q_offsets) || view_is_present(&job->k_lengths) ||
                      view_is_present(&job->k_first) || job->block_mask.type == TYPE_INT32;

    if (job->tables_checked || !has_tables || (job->kind != JOB_FORWARD && job->kind != JOB_BACKWARD))
        return 0;
    return (int32_t)CLAMP(span_all_queries(job) * job->heads / part_rows, MIN(job->count, most), most);
}
