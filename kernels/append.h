/* Where the rows of k_new and v_new go. Nothing is clamped here: a row that has no valid place is left out,
 * so that it can never overwrite another. */
#pragma once

#include "kernels/span.h"

/* Over all sequences. Each has all its heads. */
KERNEL_INLINE int64_t append_rows(const struct job *job)
{
    if (!view_is_present(&job->k_new))
        return 0;
    return view_is_present(&job->q_offsets) ? job->total_q : (int64_t)job->count * job->new_rows;
}

/* A new row among those of its sequence. */
struct new_row {
    int32_t sequence;
    int32_t first, count; /* the sequence's rows of k_new; 0 of them if the row is in no valid sequence */
    int32_t row;
};

KERNEL_INLINE struct new_row append_find_row(const struct job *job, int64_t number)
{
    if (!view_is_present(&job->q_offsets))
        return (struct new_row){(int32_t)(number / job->new_rows), 0, job->new_rows,
                                (int32_t)(number % job->new_rows)};

    int32_t row = (int32_t)number;
    int32_t sequence = span_search(&job->q_offsets, job->count, row, MIN(row, job->count - 1));
    if (sequence < 0 || sequence == job->count)
        return (struct new_row){0};

    int32_t first = span_entry(&job->q_offsets, sequence), end = span_entry(&job->q_offsets, sequence + 1);
    bool valid = first >= 0 && first <= row && row < end && end <= job->total_q;
    return (struct new_row){sequence, first, valid ? end - first : 0, row};
}

/* Finds new row `number` in k_new, and its place in k. False if it has none. */
KERNEL_INLINE bool append_locate(const struct job *job, int64_t number, struct key_place *from,
                                 struct key_place *to)
{
    struct new_row row = append_find_row(job, number);
    int32_t length = span_entry(&job->k_lengths, row.sequence);

    if (row.count == 0 || length < 0 || length > job->seq_k - row.count)
        return false;

    int32_t slot = length + (row.row - row.first);
    *from = (struct key_place){row.sequence, row.row};
    *to = (struct key_place){row.sequence, slot};
    if (!view_is_present(&job->pages))
        return true;
    *to =
        (struct key_place){span_page_entry(job, row.sequence, slot / job->page_size), slot % job->page_size};
    return span_page_is_valid(job, to->batch);
}
