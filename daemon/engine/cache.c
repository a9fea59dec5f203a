#include "daemon/engine/cache.h"

#include <inttypes.h>
#include <stdlib.h>

#include "daemon/engine/sequence.h"
#include "daemon/engine/steering.h"
#include "proto/op/error.h"

struct page_copy {
    unsigned index;    /* of the sequence, in the op */
    struct page *page; /* the new one */
    struct work work;
};

static struct layer *layer_of(const struct op_task *task, unsigned index)
{
    return &task->sequences[index]->layers[task->layer];
}

static int64_t length_after(const struct op_task *task, unsigned index)
{
    return layer_of(task, index)->length + steering_new_rows(task, (int32_t)index);
}

/* The place in the sequence's table of the page that is partly full, if the op appends to it. */
static struct page **written_page(const struct op_task *task, unsigned index)
{
    struct layer *layer = layer_of(task, index);

    if (layer->length % PAGE_ROWS == 0 || length_after(task, index) == layer->length)
        return NULL;
    return &layer->pages[layer->length / PAGE_ROWS];
}

static void page_copy_fill(struct page_copy *copy, const struct page *from, uint64_t bytes)
{
    struct work *work = &copy->work;
    struct job *job = &work->job;
    int64_t words = (int64_t)(bytes / sizeof(int64_t));

    *work = (struct work){.job = {.kind = JOB_COPY, .count = 1, .heads = 1, .kv_heads = 1, .seq_q = 1}};
    work_init(work, false);
    job->dim = job->dim_v = words;
    job->src = (struct view){.address = from->address, .column = 1, .type = TYPE_INT64};
    job->dst = (struct view){.address = copy->page->address, .column = 1, .type = TYPE_INT64};
    work->extents[job_view_number(job, &job->src)] =
        (struct extent){.access = ACCESS_READ, .shape = {1, 1, 1, words}};
    work->extents[job_view_number(job, &job->dst)] =
        (struct extent){.access = ACCESS_WRITE, .shape = {1, 1, 1, words}};
}

static attnd_status cache_start_copy(struct op_task *task, unsigned index, struct work **work)
{
    struct sequence *sequence = task->sequences[index];
    struct page_copy *copy = malloc(sizeof *copy);

    if (!copy)
        return error_no_memory(&task->task.error);

    attnd_status status = pages_new(task->queue->worker, sequence->object.account, sequence->page_bytes, 1,
                                    &copy->page, &task->task.error);
    if (status != ATTND_OK) {
        free(copy);
        return status;
    }
    copy->index = index;
    page_copy_fill(copy, *written_page(task, index), sequence->page_bytes);
    task->page_copy = copy;
    *work = &copy->work;
    return ATTND_OK;
}

/* A copy that succeeded takes the shared page's place, which changes nothing that a client can see. */
static void cache_end_copy(struct op_task *task, bool succeeded)
{
    struct page_copy *copy = task->page_copy;
    struct page *unwanted = copy->page;

    if (succeeded) {
        struct page **place = written_page(task, copy->index);

        unwanted = *place;
        *place = copy->page;
    }
    page_unref(unwanted);
    free(copy);
    task->page_copy = NULL;
}

/* Pages lie anywhere in the device's memory. So the "pool" starts at address PAGE_ALIGNMENT, and has a page
 * every PAGE_ALIGNMENT bytes from there. */
static int64_t page_number(const struct page *page)
{
    return (int64_t)(page->address / PAGE_ALIGNMENT) - 1;
}

static void cache_point_at_pages(struct op_task *task, int64_t longest)
{
    const struct sequence *first = task->sequences[0];
    struct job *job = &task->work.job;
    uint32_t type = first->wire.shape.dtype;
    struct view view = {
        .address = PAGE_ALIGNMENT, .batch = PAGE_ALIGNMENT / type_size(type), .column = 1, .type = type};

    job->k = job->v = view;
    job->k.row = first->k_row;
    job->v.row = first->v_row;
    job->k.head = job->kv_heads > 1 ? PAGE_ROWS * first->k_row : 0;
    job->v.head = job->kv_heads > 1 ? PAGE_ROWS * first->v_row : 0;
    job->v.address += first->k_bytes;
    job->seq_k = longest;
    job->page_size = PAGE_ROWS;
    job->page_count = INT64_MAX;
}

void cache_describe(struct op_task *task)
{
    struct job *job = &task->work.job;

    cache_point_at_pages(task, MIN(job->seq_k, PAGE_ROWS));
    job->k_lengths.type = TYPE_INT32;
    job->pages.type = TYPE_INT64;
}

static attnd_status cache_reserve(struct op_task *task, int64_t *longest)
{
    attnd_error *error = &task->task.error;

    *longest = 0;
    for (unsigned i = 0; i < task->task.sequence_count; i++) {
        int64_t length = length_after(task, i);

        if (length > task->work.job.seq_k)
            return error_set(error, ATTND_INVALID,
                             "sequences: number %u would have %" PRId64
                             " tokens, but the limit, max_seqlen_k, "
                             "bias or mask allows %" PRId64,
                             i, length, task->work.job.seq_k);
        TRY(sequence_reserve(task->sequences[i], layer_of(task, i), length, error));
        *longest = MAX(*longest, length);
    }
    return ATTND_OK;
}

static attnd_status cache_bind(struct op_task *task)
{
    struct job *job = &task->work.job;
    int32_t *lengths;
    int64_t *pages, longest;

    TRY(cache_reserve(task, &longest));

    int64_t width = MAX(DIV_UP(longest, PAGE_ROWS), 1);
    TRY(op_task_add_table(task, &job->k_lengths, TYPE_INT32, job->count, 1, (void **)&lengths));
    TRY(op_task_add_table(task, &job->pages, TYPE_INT64, job->count, width, (void **)&pages));
    for (int32_t i = 0; i < job->count; i++) {
        const struct layer *layer = layer_of(task, (unsigned)i);

        lengths[i] = (int32_t)layer->length;
        for (size_t entry = 0; entry < layer->page_count; entry++)
            pages[i * width + (int64_t)entry] = page_number(layer->pages[entry]);
    }
    cache_point_at_pages(task, longest);
    return ATTND_OK;
}

attnd_status cache_next_work(struct op_task *task, struct work **work)
{
    unsigned index = task->page_copy ? task->page_copy->index : 0;

    if (task->page_copy)
        cache_end_copy(task, true);
    for (; index < task->task.sequence_count; index++) {
        struct page **page = written_page(task, index);

        if (page && (*page)->refs > 1)
            return cache_start_copy(task, index, work);
    }
    *work = &task->work;
    return cache_bind(task);
}

void cache_settle(struct op_task *task)
{
    bool succeeded = !task_has_failed(&task->task);

    if (task->page_copy)
        cache_end_copy(task, false);
    for (unsigned i = 0; i < task->task.sequence_count; i++)
        sequence_set_length(task->sequences[i], layer_of(task, i),
                            succeeded ? length_after(task, i) : layer_of(task, i)->length);
}
