#include "daemon/kv/tier.h"

#include <stdlib.h>

#include "base/cleanup.h"
#include "daemon/kv/page_copier.h"
#include "os/clock.h"
#include "proto/op/error.h"

/* With no limit set, a user's idle blocks may take this fraction of the device. Clients need the rest. */
#define DEVICE_DIVISOR 4

/* An allocation that the driver refuses is slow to try again, so this fraction of it is evicted at a time. */
#define RETRY_DIVISOR 8

/* An idle block that the disk has yet to save, and host memory has no room for, stays this long over a limit.
 */
#define SAVE_GRACE_NS (5 * NS_PER_S)

static struct prefix_block *next_to_evict(const struct prefix_index *index, enum tier tier)
{
    return list_first(&index->idle[tier], struct prefix_block, idle_link);
}

static attnd_status copy_pages(const struct prefix_block *block, enum copy_direction direction, char *copy,
                               attnd_error *error)
{
    const struct prefix_model *model = block->model;
    struct page_copier copier;

    page_copier_init(&copier, &model->pages, direction, NULL, error);
    for (uint32_t layer = 0; layer < model->layers; layer++)
        page_copier_add(&copier, block->pages[layer], (uintptr_t)(copy + layer * model->pages.bytes));
    return page_copier_finish(&copier);
}

attnd_status tier_read(const struct prefix_block *block, char *copy, attnd_error *error)
{
    if (!block->host)
        return copy_pages(block, COPY_TO_HOST, copy, error);
    memcpy(copy, block->host, prefix_model_block_bytes(block->model));
    return ATTND_OK;
}

attnd_status tier_promote(struct prefix_block *block, attnd_error *error)
{
    const struct prefix_model *model = block->model;

    if (!block->host)
        return ATTND_OK;
    TRY(tier_take_pages(model->index->cache, &model->pages, model->layers, block->pages, error));

    attnd_status status = copy_pages(block, COPY_TO_DEVICE, block->host, error);
    if (status == ATTND_OK)
        prefix_block_set_device(block);
    else if (status != ATTND_DEVICE)
        for (uint32_t layer = model->layers; layer-- > 0;)
            page_unref(TAKE(block->pages[layer]));
    return status;
}

/* The main thread cannot evict when a client shares a buffer, so the tier leaves half of the quota to those.
 */
static bool host_has_room(const struct prefix_index *index, uint64_t bytes)
{
    return counter_get(&index->account->prefix_host_bytes) + bytes <=
               counter_get(&index->cache->limits->host_bytes) &&
           account_stays_half_free(index->account, RESOURCE_HOST_BYTES, bytes);
}

static bool host_make_room(struct prefix_index *index, uint64_t bytes)
{
    while (!host_has_room(index, bytes)) {
        struct prefix_block *block = next_to_evict(index, TIER_HOST);

        if (!block)
            return false;
        prefix_block_drop(block);
    }
    return true;
}

/* The block leaves the device whatever happens, unless that is lost. */
static attnd_status demote(struct prefix_block *block, attnd_error *error)
{
    const uint64_t bytes = prefix_model_block_bytes(block->model);
    AUTO_FREE char *copy = host_make_room(block->model->index, bytes) ? malloc(bytes) : NULL;
    attnd_error failure = ATTND_ERROR_INIT;

    if (copy && tier_read(block, copy, &failure) == ATTND_OK)
        prefix_block_set_host(block, TAKE(copy));
    else if (failure.status == ATTND_DEVICE)
        return error_set(error, ATTND_DEVICE, "%s", failure.message);
    else
        prefix_block_drop(block);
    return ATTND_OK;
}

/* Only a user's own blocks count against that user's quota. For the device as a whole, the user with the
 * most idle pages loses them. */
static struct prefix_index *choose_index(struct prefix_cache *cache, const struct account *account,
                                         uint64_t bytes)
{
    const unsigned slot = RESOURCE_DEVICE_BYTES + cache->device->index;
    const uint64_t slack = MAX(cache->device->info.export_granule, 1) - 1;
    struct prefix_index *largest = NULL;

    if (counter_get(&account->used[slot]) + bytes + slack > counter_get(&account->limits[slot]))
        return prefix_cache_find(cache, account);
    list_for_each (struct prefix_index, index, &cache->indexes, link)
        if (!largest || index->idle_device_bytes > largest->idle_device_bytes)
            largest = index;
    return largest;
}

bool tier_make_room(struct prefix_cache *cache, const struct account *account, uint64_t bytes,
                    attnd_error *error)
{
    if ((error->status != ATTND_QUOTA && error->status != ATTND_NO_MEMORY) ||
        bytes > account_limit(account, RESOURCE_DEVICE_BYTES + cache->device->index))
        return false;

    struct prefix_index *index = choose_index(cache, account, bytes);
    if (!index || index->idle_device_bytes == 0)
        return false;

    const uint64_t wanted = error->status == ATTND_NO_MEMORY ? bytes / RETRY_DIVISOR : 0;
    const uint64_t left = index->idle_device_bytes - CLAMP(wanted, 1, index->idle_device_bytes);
    while (index->idle_device_bytes > left)
        if (demote(next_to_evict(index, TIER_DEVICE), error) != ATTND_OK)
            return false;
    error->status = ATTND_OK;
    return true;
}

attnd_status tier_take_pages(struct prefix_cache *cache, const struct page_kind *kind, size_t count,
                             struct page **pages, attnd_error *error)
{
    while (pages_new(kind, count, pages, error) != ATTND_OK)
        if (!tier_make_room(cache, kind->account, count * kind->bytes, error))
            return error->status;
    return ATTND_OK;
}

static uint64_t device_limit(const struct prefix_cache *cache)
{
    const uint64_t limit = counter_get(&cache->limits->device_bytes);

    return limit == UINT64_MAX ? cache->device->info.memory_bytes / DEVICE_DIVISOR : limit;
}

static uint64_t leaves_device_at(const struct prefix_index *index, const struct prefix_block *block)
{
    const bool is_over_limit = index->idle_device_bytes > device_limit(index->cache);
    uint64_t stay_ns = is_over_limit ? 0 : counter_get(&index->cache->limits->idle_ns);

    if (!list_is_empty(&block->unsaved_link) && !host_has_room(index, prefix_model_block_bytes(block->model)))
        stay_ns = MAX(stay_ns, SAVE_GRACE_NS);
    return stay_ns == 0 ? 0 : block->idle_since_ns + MIN(stay_ns, CLOCK_NEVER - block->idle_since_ns);
}

attnd_status tier_maintain(struct prefix_cache *cache, uint64_t now, uint64_t *due_ns, attnd_error *error)
{
    *due_ns = CLOCK_NEVER;
    list_for_each (struct prefix_index, index, &cache->indexes, link) {
        struct prefix_block *block = next_to_evict(index, TIER_HOST);

        if (block && !host_has_room(index, 0)) {
            prefix_block_drop(block);
            return ATTND_PENDING;
        }
        block = next_to_evict(index, TIER_DEVICE);
        if (!block)
            continue;

        const uint64_t leaves_ns = leaves_device_at(index, block);
        if (leaves_ns <= now) {
            TRY(demote(block, error));
            return ATTND_PENDING;
        }
        *due_ns = MIN(*due_ns, leaves_ns);
    }
    return ATTND_OK;
}
