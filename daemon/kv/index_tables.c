#include "daemon/kv/index_tables.h"

#include <inttypes.h>
#include <stdlib.h>

#include "kernels/span.h"
#include "proto/op/error.h"
#include "proto/op/limit.h"

attnd_status index_tables_add(struct index_tables *tables, struct view *view, enum element_type type,
                              int64_t rows, int64_t columns, void **table, attnd_error *error)
{
    uint64_t bytes = (uint64_t)(rows * columns * type_size(type));

    TRY(charge_add(&tables->bytes, tables->account, RESOURCE_HOST_BYTES, bytes, error));
    *table = calloc(1, MAX(bytes, 1));
    if (!*table)
        return error_no_memory(error);
    tables->list[tables->count++] = *table;

    *view = (struct view){
        .address = (uintptr_t)*table,
        .batch = rows > 1 ? columns : 0,
        .column = columns > 1,
        .type = type,
    };

    const unsigned number = job_view_number(&tables->work->job, view);
    tables->work->extents[number] =
        (struct extent){.on_host = true, .access = ACCESS_READ, .shape = {rows, 1, 1, columns}};
    tables->work->pinned[number] = NULL; /* the view has left the client's buffer */
    return ATTND_OK;
}

void index_tables_clear(struct index_tables *tables)
{
    while (tables->count > 0)
        free(tables->list[--tables->count]);
    charge_repay(&tables->bytes);
}

static const struct extent *extent_of(const struct index_tables *tables, const struct view *view)
{
    return &tables->work->extents[job_view_number(&tables->work->job, view)];
}

/* The copy of a vector, after capture; NULL if it is absent or on the device. */
static const int32_t *captured(const struct index_tables *tables, const struct view *view)
{
    return extent_of(tables, view)->on_host ? (const int32_t *)(uintptr_t)view->address : NULL;
}

static attnd_status copy_table(struct index_tables *tables, struct view *view, int64_t rows, int64_t columns,
                               attnd_error *error)
{
    struct view shared = *view;
    int32_t *copy;

    if (!extent_of(tables, view)->on_host)
        return ATTND_OK;
    TRY(index_tables_add(tables, view, TYPE_INT32, rows, columns, (void **)&copy, error));
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            *copy++ = *VIEW_AT(const volatile int32_t, &shared, row, 0, 0, column);
    return ATTND_OK;
}

/* `longest` is lowered unless `is_fixed`. */
static attnd_status capture_offsets(struct index_tables *tables, const char *name, struct view *view,
                                    int32_t total, int64_t *longest, bool is_fixed, attnd_error *error)
{
    int32_t count = tables->work->job.count;
    int64_t found = 0;

    TRY(copy_table(tables, view, count + 1, 1, error));

    const int32_t *offsets = captured(tables, view);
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

int64_t index_tables_new_rows(const struct index_tables *tables, int32_t index)
{
    const struct job *job = &tables->work->job;
    const int32_t *offsets = captured(tables, &job->q_offsets);

    if (!view_is_present(&job->k_new))
        return 0;
    if (!view_is_present(&job->q_offsets))
        return job->new_rows;
    return offsets ? offsets[index + 1] - offsets[index] : job->seq_q;
}

static attnd_status capture_lengths(struct index_tables *tables, attnd_error *error)
{
    struct job *job = &tables->work->job;
    bool knows_new_rows = !view_is_present(&job->q_offsets) || captured(tables, &job->q_offsets);
    int64_t longest = 0;

    TRY(copy_table(tables, &job->k_lengths, job->count, 1, error));

    const int32_t *lengths = captured(tables, &job->k_lengths);
    if (!lengths)
        return ATTND_OK;
    for (int32_t i = 0; i < job->count; i++) {
        int64_t added = index_tables_new_rows(tables, i),
                capacity = job->seq_k - (knows_new_rows ? added : 0);

        if (lengths[i] < 0 || lengths[i] > capacity)
            return error_set(error, ATTND_INVALID,
                             "k_lengths: entry %d is %d and %" PRId64
                             " rows are new, but the cache, max_seqlen_k, "
                             "bias or mask allows from 0 to %" PRId64 " in all",
                             i, lengths[i], added, job->seq_k);
        longest = MAX(longest, lengths[i] + added);
    }
    if (knows_new_rows || !view_is_present(&job->k_new))
        job->seq_k = MIN(job->seq_k, longest);
    return ATTND_OK;
}

static int64_t length_before_append(const struct index_tables *tables, int32_t index)
{
    const int32_t *lengths = captured(tables, &tables->work->job.k_lengths);

    return lengths ? lengths[index] : tables->work->job.seq_k;
}

static attnd_status capture_padding(struct index_tables *tables, attnd_error *error)
{
    struct job *job = &tables->work->job;

    TRY(copy_table(tables, &job->k_first, job->count, 1, error));

    const int32_t *first = captured(tables, &job->k_first);
    for (int32_t i = 0; first && i < job->count; i++)
        if (first[i] < 0 || first[i] > length_before_append(tables, i))
            return error_set(error, ATTND_INVALID,
                             "k_first: entry %d is %d, but the sequence has %" PRId64 " rows", i, first[i],
                             length_before_append(tables, i));
    return ATTND_OK;
}

/* Entries that a sequence does not reach may hold anything. */
static attnd_status capture_pages(struct index_tables *tables, attnd_error *error)
{
    struct job *job = &tables->work->job;

    if (!view_is_present(&job->pages))
        return ATTND_OK;

    int64_t width = DIV_UP(job->seq_k, job->page_size);
    TRY(copy_table(tables, &job->pages, job->count, width, error));

    const int32_t *pages = captured(tables, &job->pages), *lengths = captured(tables, &job->k_lengths);
    for (int32_t i = 0; pages && lengths && i < job->count; i++, pages += width) {
        int64_t used = MIN(DIV_UP(lengths[i] + index_tables_new_rows(tables, i), job->page_size), width);

        for (int64_t entry = 0; entry < used; entry++)
            if (pages[entry] < 0 || pages[entry] >= job->page_count)
                return error_set(error, ATTND_INVALID,
                                 "block_table: entry [%d, %" PRId64 "] is page %d, but k has %" PRId64
                                 " pages",
                                 i, entry, pages[entry], job->page_count);
    }
    return ATTND_OK;
}

/* No entry leads outside a tensor, so there is no need for a copy. A large table is left to the device. */
static attnd_status check_block_mask(const struct index_tables *tables, attnd_error *error)
{
    struct job *job = &tables->work->job;
    const struct extent *extent = extent_of(tables, &job->block_mask);
    const int64_t *shape = extent->shape;
    double entries = (double)shape[0] * (double)shape[1] * (double)shape[2] * (double)shape[3];

    if (job->block_mask.type != TYPE_INT32 || entries == 0)
        return ATTND_OK;
    if (!extent->on_host || entries > LIMIT_TABLE_ENTRIES) {
        job->tables_checked = false;
        return ATTND_OK;
    }
    for (int64_t line = 0; line < shape[0] * shape[1] * shape[2]; line++) {
        int64_t batch = line / shape[2] / shape[1], head = line / shape[2] % shape[1], row = line % shape[2];

        for (int64_t column = 0; column < shape[3]; column++) {
            int32_t entry = *VIEW_AT(const volatile int32_t, &job->block_mask, batch, head, row, column);

            if (!span_block_is_valid(job, entry))
                return error_set(error, ATTND_INVALID,
                                 "block_mask: entry [%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64
                                 "] is %d, but with %d partial_blocks it must be from 0 to %d",
                                 batch, head, row, column, entry, job->partial_count, job->partial_count + 1);
        }
    }
    return ATTND_OK;
}

static bool all_are_on_host(const struct index_tables *tables)
{
    const struct job *job = &tables->work->job;
    const struct view *views[] = {&job->q_offsets, &job->k_offsets, &job->k_lengths, &job->k_first,
                                  &job->pages};

    for (size_t i = 0; i < ARRAY_SIZE(views); i++)
        if (view_is_present(views[i]) && !extent_of(tables, views[i])->on_host)
            return false;
    return true;
}

attnd_status index_tables_capture(struct index_tables *tables, attnd_error *error)
{
    struct job *job = &tables->work->job;
    bool has_dbias = job->kind == JOB_BACKWARD && view_is_present(&job->dbias);

    job->tables_checked |= all_are_on_host(tables);
    TRY(check_block_mask(tables, error));

    /* dbias is filled as far as the longest lengths, so along its own axes they stay as they are. */
    TRY(capture_offsets(tables, "cu_seqlens_q", &job->q_offsets, job->total_q, &job->seq_q,
                        has_dbias && job->dbias.row, error));
    TRY(capture_offsets(tables, "cu_seqlens_k", &job->k_offsets, job->total_k, &job->seq_k,
                        has_dbias && job->dbias.column, error));
    TRY(capture_lengths(tables, error));
    TRY(capture_padding(tables, error));
    return capture_pages(tables, error);
}
