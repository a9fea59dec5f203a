#include "daemon/engine/steering.h"

#include <inttypes.h>

#include "proto/op/error.h"

static const struct extent *extent_of(const struct op_task *task, const struct view *view)
{
    return &task->work.extents[job_view_number(&task->work.job, view)];
}

/* The copy of a vector, after capture; NULL if it is absent or on the device. */
static const int32_t *captured(const struct op_task *task, const struct view *view)
{
    return extent_of(task, view)->on_host ? (const int32_t *)(uintptr_t)view->address : NULL;
}

static attnd_status copy_table(struct op_task *task, struct view *view, int64_t rows, int64_t columns)
{
    struct view shared = *view;
    int32_t *copy;

    if (!extent_of(task, view)->on_host)
        return ATTND_OK;
    TRY(op_task_add_table(task, view, TYPE_INT32, rows, columns, (void **)&copy));
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            *copy++ = *VIEW_AT(const volatile int32_t, &shared, row, 0, 0, column);
    return ATTND_OK;
}

/* `longest` is lowered unless `is_fixed`. */
static attnd_status capture_offsets(struct op_task *task, const char *name, struct view *view, int32_t total,
                                    int64_t *longest, bool is_fixed)
{
    attnd_error *error = &task->task.error;
    int32_t count = task->work.job.count;
    int64_t found = 0;

    TRY(copy_table(task, view, count + 1, 1));

    const int32_t *offsets = captured(task, view);
    if (!offsets)
        return ATTND_OK;
    for (int32_t i = 0, previous = 0; i <= count; previous = offsets[i++]) {
        if (offsets[i] < previous || offsets[i] > total)
            return error_set(
                error, ATTND_INVALID,
                "%s: entry %d is %d, but offsets must rise from 0 to at most the %d rows there are", name, i,
                offsets[i], total);
        found = i > 0 ? MAX(found, offsets[i] - previous) : 0;
        if (found > *longest)
            return error_set(error, ATTND_INVALID,
                             "%s: sequence %d has %" PRId64
                             " rows, but max_seqlen, bias or mask allows %" PRId64,
                             name, i - 1, found, *longest);
    }
    if (!is_fixed)
        *longest = found;
    return ATTND_OK;
}

int64_t steering_new_rows(const struct op_task *task, int32_t index)
{
    const struct job *job = &task->work.job;
    const int32_t *offsets = captured(task, &job->q_offsets);

    if (!view_is_present(&job->k_new))
        return 0;
    if (!view_is_present(&job->q_offsets))
        return job->new_rows;
    return offsets ? offsets[index + 1] - offsets[index] : job->seq_q;
}

static attnd_status capture_lengths(struct op_task *task)
{
    struct job *job = &task->work.job;
    attnd_error *error = &task->task.error;
    bool knows_new_rows = !view_is_present(&job->q_offsets) || captured(task, &job->q_offsets);
    int64_t longest = 0;

    TRY(copy_table(task, &job->k_lengths, job->count, 1));

    const int32_t *lengths = captured(task, &job->k_lengths);
    if (!lengths)
        return ATTND_OK;
    for (int32_t i = 0; i < job->count; i++) {
        int64_t added = steering_new_rows(task, i), room = job->seq_k - (knows_new_rows ? added : 0);

        if (lengths[i] < 0 || lengths[i] > room)
            return error_set(error, ATTND_INVALID,
                             "k_lengths: entry %d is %d and %" PRId64
                             " rows are new, but the cache, max_seqlen_k, "
                             "bias or mask allows from 0 to %" PRId64 " in all",
                             i, lengths[i], added, job->seq_k);
        longest = MAX(longest, lengths[i] + added);
    }
    job->seq_k = MIN(job->seq_k, longest);
    return ATTND_OK;
}

static int64_t length_before_append(const struct op_task *task, int32_t index)
{
    const int32_t *lengths = captured(task, &task->work.job.k_lengths);

    return lengths ? lengths[index] : task->work.job.seq_k;
}

static attnd_status capture_padding(struct op_task *task)
{
    struct job *job = &task->work.job;

    TRY(copy_table(task, &job->k_first, job->count, 1));

    const int32_t *first = captured(task, &job->k_first);
    for (int32_t i = 0; first && i < job->count; i++)
        if (first[i] < 0 || first[i] > length_before_append(task, i))
            return error_set(&task->task.error, ATTND_INVALID,
                             "k_first: entry %d is %d, but the sequence has %" PRId64 " rows", i, first[i],
                             length_before_append(task, i));
    return ATTND_OK;
}

/* Entries that a sequence does not reach may hold anything. */
static attnd_status capture_pages(struct op_task *task)
{
    struct job *job = &task->work.job;

    if (!view_is_present(&job->pages))
        return ATTND_OK;

    int64_t width = DIV_UP(job->seq_k, job->page_size);
    TRY(copy_table(task, &job->pages, job->count, width));

    const int32_t *pages = captured(task, &job->pages), *lengths = captured(task, &job->k_lengths);
    for (int32_t i = 0; pages && lengths && i < job->count; i++, pages += width) {
        int64_t used = MIN(DIV_UP(lengths[i] + steering_new_rows(task, i), job->page_size), width);

        for (int64_t entry = 0; entry < used; entry++)
            if (pages[entry] < 0 || pages[entry] >= job->page_count)
                return error_set(&task->task.error, ATTND_INVALID,
                                 "block_table: entry [%d, %" PRId64 "] is page %d, but k has %" PRId64
                                 " pages",
                                 i, entry, pages[entry], job->page_count);
    }
    return ATTND_OK;
}

attnd_status steering_capture(struct op_task *task)
{
    struct job *job = &task->work.job;
    bool has_dbias = job->kind == JOB_BACKWARD && view_is_present(&job->dbias);

    /* dbias is filled as far as the longest lengths, so along its own axes they stay as they are. */
    TRY(capture_offsets(task, "cu_seqlens_q", &job->q_offsets, job->total_q, &job->seq_q,
                        has_dbias && job->dbias.row));
    TRY(capture_offsets(task, "cu_seqlens_k", &job->k_offsets, job->total_k, &job->seq_k,
                        has_dbias && job->dbias.column));
    TRY(capture_lengths(task));
    TRY(capture_padding(task));
    return capture_pages(task);
}
