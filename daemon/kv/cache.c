#include "daemon/kv/cache.h"

#include <stdlib.h>

#include "proto/op/error.h"

#define ROW_ALIGNMENT 8

_Static_assert((ROW_ALIGNMENT * PAGE_ROWS) % PAGE_ALIGNMENT == 0, "every page must start aligned");

void kv_cache_init(struct kv_cache *cache, struct device *device, struct account *account,
                   const struct sequence_shape *shape, struct kv_layer *layers)
{
    const uint64_t column_bytes = (uint64_t)shape->kv_heads * PAGE_ROWS * type_size(shape->dtype);
    const int64_t k_row = ROUND_UP((int64_t)shape->head_dim, ROW_ALIGNMENT);
    const int64_t v_row = ROUND_UP((int64_t)shape->head_dim_v, ROW_ALIGNMENT);

    *cache = (struct kv_cache){
        .device = device, .account = account, .layer_count = shape->layers, .layers = layers};
    cache->layout = (struct page_layout){.type = shape->dtype,
                                         .k_row = k_row,
                                         .v_row = v_row,
                                         .v_offset = column_bytes * (uint64_t)k_row,
                                         .bytes = column_bytes * (uint64_t)(k_row + v_row)};
    if (type_is_quantized(shape->dtype)) {
        const uint64_t scale_bytes = (uint64_t)shape->kv_heads * PAGE_ROWS * sizeof(float);

        cache->layout.k_scale_offset = cache->layout.bytes;
        cache->layout.v_scale_offset = cache->layout.bytes + scale_bytes;
        cache->layout.bytes += 2 * scale_bytes;
    }
}

void kv_cache_destroy(struct kv_cache *cache)
{
    for (uint32_t i = 0; i < cache->layer_count; i++)
        free((void *)cache->layers[i].pages);
    charge_repay(&cache->table_bytes);
}

static attnd_status layer_grow_table(struct kv_cache *cache, struct kv_layer *layer, size_t count,
                                     attnd_error *error)
{
    if (count <= layer->capacity)
        return ATTND_OK;

    size_t capacity = MAX(count, 2 * layer->capacity);
    TRY(charge_add(&cache->table_bytes, cache->account, RESOURCE_HOST_BYTES,
                   (capacity - layer->capacity) * sizeof(struct page *), error));

    void *pages = realloc((void *)layer->pages, capacity * sizeof(struct page *));
    if (!pages)
        return error_no_memory(error);
    layer->pages = (struct page **)pages;
    layer->capacity = capacity;
    return ATTND_OK;
}

attnd_status kv_cache_fork(struct kv_cache *cache, const struct kv_cache *source, attnd_error *error)
{
    for (uint32_t i = 0; i < source->layer_count; i++) {
        const struct kv_layer *from = &source->layers[i];
        struct kv_layer *to = &cache->layers[i];

        TRY(layer_grow_table(cache, to, from->page_count, error));
        for (; to->page_count < from->page_count; to->page_count++) {
            to->pages[to->page_count] = from->pages[to->page_count];
            to->pages[to->page_count]->refs++;
        }
        to->length = from->length;
        counter_add(&cache->pages_held, to->page_count);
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
    TRY(pages_new(cache->device, cache->account, cache->layout.bytes, count - layer->page_count,
                  layer->pages + layer->page_count, error));
    counter_add(&cache->pages_held, count - layer->page_count);
    layer->page_count = count;
    return ATTND_OK;
}

void kv_cache_set_length(struct kv_cache *cache, struct kv_layer *layer, int64_t length)
{
    layer->length = length;
    while (layer->page_count > (size_t)DIV_UP(length, PAGE_ROWS)) {
        page_unref(layer->pages[--layer->page_count]);
        counter_add(&cache->pages_held, (uint64_t)-1);
    }
}

void kv_cache_truncate(struct kv_cache *cache, int64_t length)
{
    for (uint32_t i = 0; i < cache->layer_count; i++)
        kv_cache_set_length(cache, &cache->layers[i], MIN(cache->layers[i].length, length));
}
