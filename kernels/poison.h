/* NaN for the results of wrong tables, written once for every device.
 *
 * The host cannot refuse an offset, a length or an entry that lies in device memory, and kernels clamp it. So
 * after such a job has run, this pass checks the tables and overwrites the rows concerned with NaN.
 *
 * The output rows are divided into equal parts, and each part finds the sequences that own its rows. No
 * table, however wrong, can then make a row be written by more than one part.
 *
 * The includer supplies
 *
 *     bool poison_any(bool)    whether it is true in any lane of the wave */
#pragma once

#include "kernels/span.h"

#define POISON_LOADS 8 /* of a page table, that a thread has in flight */

/* The threads of a part share its reading. A wave that finds a fault then writes the NaNs by itself. */
struct poison_thread {
    int32_t part, parts;
    int32_t index, count; /* among the threads of the part */
    int32_t lane, lanes;
};

/* The rows of q and its like, or of dk and dv. */
enum poison_side {
    POISON_QUERIES,
    POISON_KEYS,
};

/* Neighbouring rows of one sequence, within one block of a block_mask. */
struct poison_run {
    int32_t sequence;     /* -1 or `count`: the rows belong to none */
    int64_t first;        /* the sequence's first row, counted over the whole batch */
    int64_t end;          /* of the run, likewise */
    int64_t sequence_end; /* of the sequence */
};

/* True in the threads that come upon a wrong entry. */
KERNEL_INLINE bool poison_pages_are_wrong(const struct job *job, const struct span *span,
                                          struct poison_thread thread)
{
    struct range keys = span_keys_seen(span, (struct range){0, span->queries});
    bool wrong = false;

    if (span->appended > 0)
        keys = (struct range){MIN(keys.begin, span->keys - span->appended), span->keys};
    if (keys.end <= keys.begin)
        return false;

    int32_t end = DIV_UP(span->k_first + keys.end, job->page_size);
    for (int32_t entry = (span->k_first + keys.begin) / job->page_size + thread.index; entry < end;
         entry += POISON_LOADS * thread.count) {
        int64_t pages[POISON_LOADS];

        for (int i = 0; i < POISON_LOADS; i++)
            pages[i] = span_page_entry(job, span->index, MIN(entry + i * thread.count, end - 1));
        for (int i = 0; i < POISON_LOADS; i++)
            wrong |= !span_page_is_valid(job, pages[i]);
    }
    return wrong;
}

KERNEL_INLINE bool poison_offsets_are_wrong(const struct view *offsets, int32_t index, int32_t total,
                                            int64_t longest)
{
    if (!view_is_present(offsets))
        return false;

    int32_t first = span_entry(offsets, index), end = span_entry(offsets, index + 1);
    return first < 0 || end < first || end > total || end - first > longest;
}

KERNEL_INLINE bool poison_lengths_are_wrong(const struct job *job, const struct span *span)
{
    int32_t length =
        view_is_present(&job->k_lengths) ? span_entry(&job->k_lengths, span->index) : (int32_t)job->seq_k;
    int32_t padding = view_is_present(&job->k_first) ? span_entry(&job->k_first, span->index) : 0;
    int32_t new_rows = view_is_present(&job->q_offsets) ? span->queries : job->new_rows;

    return padding < 0 || padding > length ||
           length > job->seq_k - (view_is_present(&job->k_new) ? new_rows : 0);
}

/* Checks, in every head, the entries that the window leaves of the row or column of blocks at `index`. */
KERNEL_INLINE bool poison_blocks_are_wrong(const struct job *job, const struct span *span,
                                           enum poison_side side, int32_t index, struct poison_thread thread)
{
    bool by_key = side == POISON_KEYS, wrong = false;
    int32_t length = by_key ? job->block_k : job->block_q,
            other_length = by_key ? job->block_q : job->block_k;
    int32_t block = index / length;
    struct range own = {block * length, MIN((block + 1) * length, by_key ? span->keys : span->queries)};
    struct range others = by_key ? span_queries_seeing(span, own) : span_keys_seen(span, own);

    if (own.end <= own.begin || others.end <= others.begin)
        return false;
    for (int32_t head = 0; head < (job->block_mask.head ? job->heads : 1); head++)
        for (int32_t other = others.begin / other_length + thread.index;
             other < DIV_UP(others.end, other_length); other += thread.count)
            wrong |= !span_block_is_valid(job, *VIEW_AT(const int32_t, &job->block_mask, span->index, head,
                                                        by_key ? other : block, by_key ? block : other));
    return wrong;
}

KERNEL_INLINE bool poison_run_is_wrong(const struct job *job, enum poison_side side, struct poison_run run,
                                       struct poison_thread thread)
{
    if (run.sequence < 0 || run.sequence == job->count)
        return false;

    struct span span = span_of(job, run.sequence);
    return poison_offsets_are_wrong(&job->q_offsets, span.index, job->total_q, job->seq_q) ||
           poison_offsets_are_wrong(&job->k_offsets, span.index, job->total_k, job->seq_k) ||
           poison_lengths_are_wrong(job, &span) ||
           (view_is_present(&job->pages) && poison_pages_are_wrong(job, &span, thread)) ||
           (job->block_mask.type == TYPE_INT32 &&
            poison_blocks_are_wrong(job, &span, side, (int32_t)(run.end - 1 - run.first), thread));
}

/* Where offsets fall, sequences may overlap from the lower one on. Returns the lowest that this thread finds.
 */
KERNEL_INLINE int64_t poison_first_overlap(const struct view *offsets, int32_t count,
                                           struct poison_thread thread)
{
    int64_t lowest = INT64_MAX;

    for (int32_t i = thread.index; view_is_present(offsets) && i < count; i += thread.count) {
        int32_t first = span_entry(offsets, i), end = span_entry(offsets, i + 1);

        lowest = end < first ? MIN(lowest, end) : lowest;
    }
    return lowest;
}

/* The run that starts at `row`. */
KERNEL_INLINE struct poison_run poison_run_at(const struct job *job, enum poison_side side, int64_t row,
                                              int32_t guess)
{
    const struct view *offsets = side == POISON_KEYS ? &job->k_offsets : &job->q_offsets;
    int32_t total = side == POISON_KEYS ? job->total_k : job->total_q;
    int32_t block = side == POISON_KEYS ? job->block_k : job->block_q;
    int64_t length = side == POISON_KEYS ? job->seq_k : job->seq_q;
    struct poison_run run;

    if (view_is_present(offsets)) {
        run.sequence = span_search(offsets, job->count, (int32_t)row, MIN(guess, job->count - 1));
        run.first = run.sequence < 0 ? 0 : span_read(offsets, run.sequence, 0, (int32_t)row);
        run.sequence_end = run.sequence == job->count
                               ? total
                               : span_read(offsets, run.sequence + 1, (int32_t)row + 1, total);
    } else {
        run.sequence = (int32_t)(row / length);
        run.first = run.sequence * length;
        run.sequence_end = run.first + length;
    }
    run.end = run.sequence_end;
    if (job->block_mask.type == TYPE_INT32)
        run.end = MIN(run.end, row + block - (int32_t)(row - run.first) % block);
    return run;
}

/* A row of one head of one sequence. */
struct poison_row {
    int32_t sequence, head, row;
};

KERNEL_INLINE void poison_line(const struct view *view, struct poison_row at, int64_t length,
                               struct poison_thread thread)
{
    for (int64_t i = thread.lane; view_is_present(view) && i < length; i += thread.lanes) {
        if (view->type == TYPE_FP32)
            *VIEW_AT(uint32_t, view, at.sequence, at.head, at.row, i) = 0x7FFFFFFF;
        else
            *VIEW_AT(uint16_t, view, at.sequence, at.head, at.row, i) = 0x7FFF; /* in fp16 and in bf16 */
    }
}

/* `query` counts from the sequence's first. Of the rows that add to one of dbias, only a few write it. */
KERNEL_INLINE void poison_sums(const struct job *job, struct poison_row at, int32_t query,
                               struct poison_thread thread)
{
    bool leads = job->block_mask.type == TYPE_INT32 ? query % job->block_q == 0 : query == 0;

    poison_line(&job->dsinks, at, 1, thread);
    at.row = query;
    if (at.sequence >= 0 && at.sequence < job->count && query < job->seq_q && (job->dbias.row || leads) &&
        (job->dbias.head || at.head == 0))
        poison_line(&job->dbias, at, job->dbias.column ? job->seq_k : MIN(job->seq_k, 1), thread);
}

KERNEL_INLINE void poison_write(const struct job *job, enum poison_side side, struct poison_run run,
                                int64_t row, int32_t head, struct poison_thread thread)
{
    bool packed = view_is_present(side == POISON_KEYS ? &job->k_offsets : &job->q_offsets);
    struct poison_row at = {run.sequence, head, (int32_t)(packed ? row : row - run.first)};

    if (side == POISON_KEYS) {
        poison_line(&job->dk, at, job->dim, thread);
        poison_line(&job->dv, at, job->dim_v, thread);
    } else if (job->kind == JOB_BACKWARD) {
        poison_line(&job->dq, at, job->dim, thread);
        poison_sums(job, at, (int32_t)(row - run.first), thread);
    } else {
        poison_line(&job->out, at, job->dim_v, thread);
        poison_line(&job->lse, at, 1, thread);
        poison_line(&job->stats.max, at, 1, thread);
        poison_line(&job->stats.sum, at, 1, thread);
    }
}

/* An item is one head of one row. */
KERNEL_INLINE void poison_rows(const struct job *job, enum poison_side side, int64_t items,
                               struct poison_thread thread)
{
    int32_t heads = side == POISON_KEYS ? job->kv_heads : job->heads;
    int64_t share = DIV_UP(items, thread.parts), item = thread.part * share, end = MIN(item + share, items);
    int64_t overlap =
        poison_first_overlap(side == POISON_KEYS ? &job->k_offsets : &job->q_offsets, job->count, thread);

    for (int32_t guess = thread.part; item < end;) {
        struct poison_run run = poison_run_at(job, side, item / heads, guess);
        int64_t run_end = MIN(run.end * heads, end);

        if (poison_any(overlap < run.sequence_end || poison_run_is_wrong(job, side, run, thread)))
            for (; item < run_end; item++)
                poison_write(job, side, run, item / heads, (int32_t)(item % heads), thread);
        item = run_end;
        guess = run.sequence + (run.end == run.sequence_end || run.sequence < 0);
    }
}

KERNEL_INLINE void poison_part(const struct job *job, struct poison_thread thread)
{
    poison_rows(job, POISON_QUERIES, span_all_queries(job) * job->heads, thread);
    if (job->kind == JOB_BACKWARD)
        poison_rows(job, POISON_KEYS, span_all_keys(job) * job->kv_heads, thread);
}
