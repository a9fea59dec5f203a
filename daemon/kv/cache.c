#include "daemon/kv/cache.h"

#include <stdlib.h>

#include "base/cleanup.h"
#include "daemon/kv/disk_lookup.h"
#include "daemon/kv/tier.h"
#include "proto/op/error.h"

/* Rows are padded to a multiple of this many elements, so that kernels can load them in whole vectors. */
#define ROW_ALIGNMENT 8

_Static_assert((ROW_ALIGNMENT * PAGE_ROWS) % PAGE_ALIGNMENT == 0, "every page must start aligned");

void kv_cache_init(struct kv_cache *cache, struct prefix_cache *prefixes, struct account *account,
                   const struct sequence_shape *shape, bool is_mappable, struct kv_layer *layers)
{
    const uint64_t column_bytes = (uint64_t)shape->kv_heads * PAGE_ROWS * type_size(shape->dtype);
    const int64_t k_row = ROUND_UP((int64_t)shape->head_dim, ROW_ALIGNMENT);
    const int64_t v_row = ROUND_UP((int64_t)shape->head_dim_v, ROW_ALIGNMENT);

    *cache = (struct kv_cache){
        .prefixes = prefixes, .type = shape->dtype, .layer_count = shape->layers, .layers = layers};
    cache->layout = (attnd_page_layout){.k_row = k_row,
                                        .v_row = v_row,
                                        .v_offset = column_bytes * (uint64_t)k_row,
                                        .bytes = column_bytes * (uint64_t)(k_row + v_row)};
    if (type_is_quantized(shape->dtype)) {
        const uint64_t scale_bytes = (uint64_t)shape->kv_heads * PAGE_ROWS * sizeof(float);

        cache->layout.k_scale_offset = cache->layout.bytes;
        cache->layout.v_scale_offset = cache->layout.bytes + scale_bytes;
        cache->layout.bytes += 2 * scale_bytes;
    }
    cache->pages = (struct page_kind){prefixes->device, account, cache->layout.bytes, is_mappable};
}

void kv_cache_clear(struct kv_cache *cache)
{
    disk_lookup_end(TAKE(cache->lookup));
    kv_cache_truncate(cache, 0);
    cache->replaced.outdated = cache->replaced.count;
    kv_cache_release_replaced(cache);
    if (cache->model)
        TAKE(cache->model)->sequences--;
}

void kv_cache_destroy(struct kv_cache *cache)
{
    for (uint32_t i = 0; i < cache->layer_count; i++)
        free((void *)cache->layers[i].pages);
    free((void *)cache->blocks);
    free((void *)cache->replaced.list);
    charge_repay(&cache->table_bytes);
}

/* `table` is the address of an array of pointers. */
static attnd_status grow_table(struct kv_cache *cache, void *table, size_t *capacity, size_t count,
                               attnd_error *error)
{
    if (count <= *capacity)
        return ATTND_OK;

    const size_t wanted = MAX(count, 2 * *capacity);
    TRY(charge_add(&cache->table_bytes, cache->pages.account, RESOURCE_HOST_BYTES,
                   (wanted - *capacity) * sizeof(void *), error));

    void *old;
    memcpy((void *)&old, table, sizeof old);

    void *list = realloc(old, wanted * sizeof(void *));
    if (!list)
        return error_no_memory(error);
    memcpy(table, (void *)&list, sizeof list);
    *capacity = wanted;
    return ATTND_OK;
}

static attnd_status layer_grow_table(struct kv_cache *cache, struct kv_layer *layer, size_t count,
                                     attnd_error *error)
{
    return grow_table(cache, (void *)&layer->pages, &layer->capacity, count, error);
}

attnd_status kv_cache_grow_tables(struct kv_cache *cache, size_t count, attnd_error *error)
{
    for (uint32_t i = 0; i < cache->layer_count; i++)
        TRY(layer_grow_table(cache, &cache->layers[i], count, error));
    return grow_table(cache, (void *)&cache->blocks, &cache->block_capacity, count, error);
}

static attnd_status fork_blocks(struct kv_cache *cache, const struct kv_cache *source, attnd_error *error)
{
    TRY(kv_cache_grow_tables(cache, source->block_count, error));
    cache->model = source->model;
    cache->model->sequences++;
    cache->window = source->window;
    kv_cache_start_at(cache, source->first_page);
    for (; cache->block_count < source->block_count; cache->block_count++)
        cache->blocks[cache->block_count] = prefix_block_hold(source->blocks[cache->block_count]);
    return ATTND_OK;
}

attnd_status kv_cache_fork(struct kv_cache *cache, const struct kv_cache *source, attnd_error *error)
{
    if (source->model)
        TRY(fork_blocks(cache, source, error));
    for (uint32_t i = 0; i < source->layer_count; i++) {
        const struct kv_layer *from = &source->layers[i];
        const size_t count = (size_t)DIV_UP(from->length, PAGE_ROWS);
        struct kv_layer *to = &cache->layers[i];

        TRY(layer_grow_table(cache, to, count, error));
        counter_add(&cache->pages_held, count - to->page_count);
        for (; to->page_count < count; to->page_count++)
            to->pages[to->page_count] = page_ref(from->pages[to->page_count]);
        to->length = from->length;
    }
    return ATTND_OK;
}

attnd_status kv_cache_reserve(struct kv_cache *cache, struct kv_layer *layer, int64_t length,
                              attnd_error *error)
{
    size_t count = (size_t)DIV_UP(length, PAGE_ROWS);

    if (count <= layer->page_count)
        return ATTND_OK;
    TRY(layer_grow_table(cache, layer, count, error));
    TRY(tier_take_pages(cache->prefixes, &cache->pages, count - layer->page_count,
                        layer->pages + layer->page_count, error));
    counter_add(&cache->pages_held, count - layer->page_count);
    layer->page_count = count;
    return ATTND_OK;
}

static void release_page(struct kv_cache *cache, struct page **place)
{
    if (*place)
        counter_add(&cache->pages_held, (uint64_t)-1);
    page_unref(TAKE(*place));
}

void kv_cache_set_length(struct kv_cache *cache, struct kv_layer *layer, int64_t length)
{
    layer->length = length;
    while (layer->page_count > (size_t)DIV_UP(MAX(length, cache->reserved), PAGE_ROWS))
        release_page(cache, &layer->pages[--layer->page_count]);
}

void kv_cache_truncate(struct kv_cache *cache, int64_t length)
{
    cache->reserved = 0;
    for (uint32_t i = 0; i < cache->layer_count; i++)
        kv_cache_set_length(cache, &cache->layers[i], MIN(cache->layers[i].length, length));
    while (cache->block_count > (uint64_t)length / PAGE_ROWS)
        prefix_block_release(cache->blocks[--cache->block_count], true);
    if (length == 0)
        cache->first_page = 0;
}

/* A block behind a window is of use only to a prompt that branches off there, as one has if it was hit. */
void kv_cache_start_at(struct kv_cache *cache, size_t first_page)
{
    for (; cache->first_page < first_page; cache->first_page++) {
        const size_t page = cache->first_page;

        if (page < cache->block_count)
            prefix_block_release(cache->blocks[page], cache->blocks[page]->was_hit);
        cache->blocks[page] = NULL;
        cache->block_count = MAX(cache->block_count, page + 1);
        for (struct kv_layer *layer = cache->layers; layer < cache->layers + cache->layer_count; layer++) {
            if (page < layer->page_count)
                release_page(cache, &layer->pages[page]);
            layer->pages[page] = NULL;
            layer->page_count = MAX(layer->page_count, page + 1);
            layer->length = MAX(layer->length, (int64_t)(page + 1) * PAGE_ROWS);
        }
    }
}

attnd_status kv_cache_expect_replacements(struct kv_cache *cache, size_t count, attnd_error *error)
{
    struct replaced_pages *replaced = &cache->replaced;

    if (!cache->has_given_table)
        return ATTND_OK;
    return grow_table(cache, (void *)&replaced->list, &replaced->capacity, replaced->count + count, error);
}

void kv_cache_replace(struct kv_cache *cache, struct page **place, struct page *page)
{
    if (cache->has_given_table)
        cache->replaced.list[cache->replaced.count++] = *place;
    else
        page_unref(*place);
    *place = page;
}

void kv_cache_release_replaced(struct kv_cache *cache)
{
    struct replaced_pages *replaced = &cache->replaced;

    if (replaced->outdated == 0)
        return;
    for (size_t i = replaced->outdated; i-- > 0;)
        page_unref(replaced->list[i]);
    replaced->count -= replaced->outdated;
    memmove((void *)replaced->list, (void *)(replaced->list + replaced->outdated),
            replaced->count * sizeof(struct page *));
    replaced->outdated = 0;
}
