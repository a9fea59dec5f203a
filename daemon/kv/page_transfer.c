#include "daemon/kv/page_transfer.h"

#include <inttypes.h>

#include "daemon/kv/page_copier.h"
#include "os/clock.h"
#include "proto/op/error.h"

/* The clock is read after this much, which is enough to keep the bus busy. */
#define PART_BYTES (8 * MIB)

static attnd_status check_layer(const struct page_transfer *transfer, const struct kv_cache *cache,
                                const struct kv_layer *layer, attnd_error *error)
{
    const bool writes = transfer->direction == COPY_TO_DEVICE;
    const int64_t length = writes ? cache->reserved : MAX(cache->reserved, layer->length);
    const size_t begin = writes ? (size_t)(layer->length / PAGE_ROWS) : cache->first_page;
    const size_t end = MAX((size_t)DIV_UP(length, PAGE_ROWS), begin);

    if (transfer->first < begin || transfer->first + transfer->count > end)
        return error_set(error, ATTND_INVALID, "first: pages [%zu, %zu) are not among those %s, [%zu, %zu)",
                         transfer->first, transfer->first + transfer->count,
                         writes ? "reserved and not sealed" : "that the sequence has", begin, end);
    if (writes && layer->pages[transfer->first]->refs > 1)
        return error_set(error, ATTND_INVALID, "first: a fork shares page %zu; seal, and reserve again",
                         transfer->first);
    return ATTND_OK;
}

attnd_status page_transfer_check(const struct page_transfer *transfer, const struct kv_cache *cache,
                                 attnd_error *error)
{
    for (uint32_t i = 0; transfer->count > 0 && i < cache->layer_count; i++)
        TRY(check_layer(transfer, cache, &cache->layers[i], error));
    return ATTND_OK;
}

attnd_status page_transfer_step(struct page_transfer *transfer, const struct kv_cache *cache,
                                uint64_t until_ns, attnd_error *error)
{
    struct page_copier copier;

    page_copier_init(&copier, &cache->pages, transfer->direction, transfer->pinned, error);
    do {
        for (const char *end = transfer->host + PART_BYTES; transfer->count > 0 && transfer->host < end;) {
            for (uint32_t i = 0; i < cache->layer_count; i++, transfer->host += cache->pages.bytes)
                page_copier_add(&copier, cache->layers[i].pages[transfer->first], (uintptr_t)transfer->host);
            transfer->first++;
            transfer->count--;
        }
        TRY(page_copier_finish(&copier));
    } while (transfer->count > 0 && clock_ns() < until_ns);
    return transfer->count > 0 ? ATTND_PENDING : ATTND_OK;
}
