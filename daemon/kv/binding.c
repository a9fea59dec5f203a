#include "daemon/kv/binding.h"

#include <inttypes.h>
#include <stdlib.h>

#include "daemon/kv/tier.h"
#include "proto/op/error.h"

struct page_copy {
    unsigned index;    /* of the sequence, in the op */
    struct page *page; /* the new one */
    struct work work;
};

static struct kv_layer *layer_of(const struct kv_binding *binding, unsigned index)
{
    return &binding->caches[index]->layers[binding->layer];
}

static int64_t length_after(const struct kv_binding *binding, unsigned index)
{
    return layer_of(binding, index)->length + index_tables_new_rows(binding->tables, (int32_t)index);
}

/* The place in the sequence's table of the page that is partly full, if the op appends to it. */
static struct page **written_page(const struct kv_binding *binding, unsigned index)
{
    struct kv_layer *layer = layer_of(binding, index);

    if (layer->length % PAGE_ROWS == 0 || length_after(binding, index) == layer->length)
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

static attnd_status start_copy(struct kv_binding *binding, unsigned index, struct work **work,
                               attnd_error *error)
{
    struct kv_cache *cache = binding->caches[index];
    struct page_copy *copy = malloc(sizeof *copy);

    if (!copy)
        return error_no_memory(error);

    attnd_status status = tier_take_pages(cache->prefixes, &cache->pages, 1, &copy->page, error);
    if (status != ATTND_OK) {
        free(copy);
        return status;
    }
    copy->index = index;
    page_copy_fill(copy, *written_page(binding, index), cache->layout.bytes);
    binding->copy = copy;
    *work = &copy->work;
    return ATTND_OK;
}

/* A copy that succeeded takes the shared page's place, which changes nothing that a client can see. */
static void end_copy(struct kv_binding *binding, bool succeeded)
{
    struct page_copy *copy = binding->copy;
    struct page *unwanted = copy->page;

    if (succeeded) {
        struct page **place = written_page(binding, copy->index);

        unwanted = *place;
        *place = copy->page;
    }
    page_unref(unwanted);
    free(copy);
    binding->copy = NULL;
}

/* Pages lie anywhere in the device's memory. So the "pool" starts at address PAGE_ALIGNMENT, and has a page
 * every PAGE_ALIGNMENT bytes from there. */
static int64_t page_number(const struct page *page)
{
    return (int64_t)(page->address / PAGE_ALIGNMENT) - 1;
}

static struct view scales_at(const struct job *job, uint64_t offset)
{
    return (struct view){.address = PAGE_ALIGNMENT + offset,
                         .batch = PAGE_ALIGNMENT / sizeof(float),
                         .head = job->kv_heads > 1 ? PAGE_ROWS : 0,
                         .row = 1,
                         .type = TYPE_FP32};
}

static void point_at_pages(struct kv_binding *binding, int64_t longest)
{
    const attnd_page_layout *layout = &binding->caches[0]->layout;
    struct job *job = &binding->tables->work->job;
    uint32_t type = binding->caches[0]->type;
    struct view view = {
        .address = PAGE_ALIGNMENT, .batch = PAGE_ALIGNMENT / type_size(type), .column = 1, .type = type};

    job->k = job->v = view;
    job->k.row = layout->k_row;
    job->v.row = layout->v_row;
    job->k.head = job->kv_heads > 1 ? PAGE_ROWS * layout->k_row : 0;
    job->v.head = job->kv_heads > 1 ? PAGE_ROWS * layout->v_row : 0;
    job->v.address += layout->v_offset;
    if (type_is_quantized(type)) {
        job->k_scale = scales_at(job, layout->k_scale_offset);
        job->v_scale = scales_at(job, layout->v_scale_offset);
    }
    job->seq_k = longest;
    job->page_size = PAGE_ROWS;
    job->page_count = INT64_MAX;
}

void kv_describe(struct kv_binding *binding)
{
    struct job *job = &binding->tables->work->job;

    point_at_pages(binding, MIN(job->seq_k, PAGE_ROWS));
    job->k_lengths.type = TYPE_INT32;
    job->pages.type = TYPE_INT64;
}

static attnd_status check_window(const struct kv_binding *binding, unsigned index, attnd_error *error)
{
    const struct job *job = &binding->tables->work->job;
    const int64_t first_kept = (int64_t)binding->caches[index]->first_page * PAGE_ROWS;
    const bool appends_queries = view_is_present(&job->q_offsets) && view_is_present(&job->k_new);
    const int64_t queries =
        appends_queries ? index_tables_new_rows(binding->tables, (int32_t)index) : job->seq_q;
    const int64_t q_start = job->bottom_right ? length_after(binding, index) - queries : job->q_start;

    if (first_kept == 0 || job->kind == JOB_APPEND || q_start - job->k_start - job->left >= first_kept)
        return ATTND_OK;
    return error_set(error, ATTND_INVALID,
                     "window_left: sequence %u has kept only its tokens from %" PRId64
                     " on, and the op sees earlier ones",
                     index, first_kept);
}

attnd_status kv_reserve(struct kv_binding *binding, struct work **copy, attnd_error *error)
{
    const int64_t limit = binding->tables->work->job.seq_k;
    unsigned index = binding->copy ? binding->copy->index : 0;

    *copy = NULL;
    if (binding->copy)
        end_copy(binding, true);
    for (; index < binding->count; index++) {
        struct page **page = written_page(binding, index);

        TRY(check_window(binding, index, error));
        if (length_after(binding, index) > layer_of(binding, index)->length)
            binding->caches[index]->reserved = 0;
        if (page && (*page)->refs > 1)
            return start_copy(binding, index, copy, error);
    }
    for (unsigned i = 0; i < binding->count; i++) {
        int64_t length = length_after(binding, i);

        if (length > limit)
            return error_set(error, ATTND_INVALID,
                             "sequences: number %u would have %" PRId64
                             " tokens, but the limit, max_seqlen_k, "
                             "bias or mask allows %" PRId64,
                             i, length, limit);
        TRY(kv_cache_reserve(binding->caches[i], layer_of(binding, i), length, error));
    }
    return ATTND_OK;
}

attnd_status kv_bind(struct kv_binding *binding, attnd_error *error)
{
    struct job *job = &binding->tables->work->job;
    int32_t *lengths;
    int64_t *pages, longest = 0;

    for (unsigned i = 0; i < binding->count; i++)
        longest = MAX(longest, length_after(binding, i));

    int64_t width = MAX(DIV_UP(longest, PAGE_ROWS), 1);
    TRY(index_tables_add(binding->tables, &job->k_lengths, TYPE_INT32, job->count, 1, (void **)&lengths,
                         error));
    TRY(index_tables_add(binding->tables, &job->pages, TYPE_INT64, job->count, width, (void **)&pages,
                         error));
    for (int32_t i = 0; i < job->count; i++) {
        const struct kv_layer *layer = layer_of(binding, (unsigned)i);
        const size_t first = binding->caches[i]->first_page, count = MIN(layer->page_count, (size_t)width);

        /* A kernel's tile may start behind the window, where any page will do. */
        lengths[i] = (int32_t)layer->length;
        for (size_t entry = 0; entry < count; entry++)
            pages[i * width + (int64_t)entry] = page_number(layer->pages[MAX(entry, first)]);
    }
    point_at_pages(binding, longest);
    return ATTND_OK;
}

void kv_commit(struct kv_binding *binding)
{
    for (unsigned i = 0; i < binding->count; i++)
        kv_cache_set_length(binding->caches[i], layer_of(binding, i), length_after(binding, i));
}

void kv_abort(struct kv_binding *binding)
{
    if (binding->copy)
        end_copy(binding, false);
    for (unsigned i = 0; i < binding->count; i++)
        kv_cache_set_length(binding->caches[i], layer_of(binding, i), layer_of(binding, i)->length);
}
