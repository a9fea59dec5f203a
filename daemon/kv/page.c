#include "daemon/kv/page.h"

#include <stdlib.h>

#include "proto/op/error.h"

/* A pool doubles, between these sizes of slab: few allocations, and little held that is not used. */
#define SLAB_LEAST_BYTES (256 * KIB)
#define SLAB_MOST_BYTES (32 * MIB)

/* Pages that are not needed yet take at most this fraction of what a quota has left, since the op that asks
 * for a page may need scratch memory too. */
#define SPARE_DIVISOR 8

struct page_pool {
    struct list link; /* in its user's share */
    struct device *device;
    struct account *account;
    uint64_t page_bytes;
    size_t pages, free_pages;
    struct list open_slabs; /* those with a free page */
};

struct slab {
    struct list link;
    struct page_pool *pool;
    struct memory *memory;
    struct charge charge;
    size_t count, used;
    struct page *free;
    struct page pages[];
};

static struct page_pool *pool_get(struct device *device, struct account *account, uint64_t page_bytes)
{
    struct list *pools = &account->shares[device->index].pools;

    list_for_each (struct page_pool, pool, pools, link)
        if (pool->page_bytes == page_bytes)
            return pool;

    struct page_pool *pool = malloc(sizeof *pool);
    if (!pool)
        return NULL;
    *pool = (struct page_pool){.device = device, .account = account, .page_bytes = page_bytes};
    list_init(&pool->open_slabs);
    list_append(pools, &pool->link);
    return pool;
}

static unsigned pool_slot(const struct page_pool *pool)
{
    return RESOURCE_DEVICE_BYTES + pool->device->index;
}

static attnd_status slab_new(struct page_pool *pool, size_t count, attnd_error *error)
{
    struct device *device = pool->device;
    struct slab *slab = calloc(1, sizeof *slab + count * sizeof(struct page));

    if (!slab)
        return error_no_memory(error);

    attnd_status status =
        charge_add(&slab->charge, pool->account, pool_slot(pool), count * pool->page_bytes, error);
    if (status == ATTND_OK)
        status = device->ops->allocate(device, count * pool->page_bytes, &slab->memory, error);
    if (status != ATTND_OK) {
        charge_repay(&slab->charge);
        free(slab);
        return status;
    }

    slab->pool = pool;
    slab->count = count;
    for (size_t i = count; i-- > 0;) {
        slab->pages[i] = (struct page){slab->memory->address + i * pool->page_bytes, 0, slab, slab->free};
        slab->free = &slab->pages[i];
    }
    list_append(&pool->open_slabs, &slab->link);
    pool->pages += count;
    pool->free_pages += count;
    return ATTND_OK;
}

static void slab_free(struct slab *slab)
{
    struct page_pool *pool = slab->pool;

    pool->pages -= slab->count;
    pool->free_pages -= slab->count;
    list_remove(&slab->link);
    pool->device->ops->free(pool->device, slab->memory);
    charge_repay(&slab->charge);
    free(slab);
}

static void pool_free_if_empty(struct page_pool *pool)
{
    if (pool->pages == 0) {
        list_remove(&pool->link);
        free(pool);
    }
}

/* Near a quota or the end of the device's memory, it takes smaller slabs. */
static attnd_status pool_grow(struct page_pool *pool, size_t wanted, attnd_error *error)
{
    uint64_t bytes = CLAMP(MAX(pool->pages, wanted) * pool->page_bytes, SLAB_LEAST_BYTES, SLAB_MOST_BYTES);
    attnd_error refusal = ATTND_ERROR_INIT;

    for (size_t count = MAX(bytes / pool->page_bytes, 1); count > 0; count /= 2) {
        uint64_t spare_bytes = (count - MIN(count, wanted)) * pool->page_bytes;

        if (spare_bytes > 0 && account_has_capacity(pool->account, pool_slot(pool),
                                                    SPARE_DIVISOR * spare_bytes, NULL) != ATTND_OK)
            continue;
        if (slab_new(pool, count, &refusal) == ATTND_OK)
            return ATTND_OK;
        if (refusal.status == ATTND_DEVICE)
            break;
    }
    return error_set(error, refusal.status, "%s", refusal.message);
}

static attnd_status pool_reserve(struct page_pool *pool, size_t count, attnd_error *error)
{
    if (count > pool->free_pages)
        TRY(account_has_capacity(pool->account, pool_slot(pool),
                                 (count - pool->free_pages) * pool->page_bytes, error));
    while (count > pool->free_pages)
        TRY(pool_grow(pool, count - pool->free_pages, error));
    return ATTND_OK;
}

static struct page *pool_take(struct page_pool *pool)
{
    struct slab *slab = CONTAINER_OF(pool->open_slabs.next, struct slab, link);
    struct page *page = slab->free;

    slab->free = page->next_free;
    if (++slab->used == slab->count)
        list_remove(&slab->link);
    pool->free_pages--;
    page->refs = 1;
    return page;
}

attnd_status pages_new(struct device *device, struct account *account, uint64_t page_bytes, size_t count,
                       struct page **pages, attnd_error *error)
{
    struct page_pool *pool = pool_get(device, account, page_bytes);

    if (!pool)
        return error_no_memory(error);

    attnd_status status = pool_reserve(pool, count, error);
    if (status == ATTND_DEVICE)
        return status;
    for (size_t i = 0; status == ATTND_OK && i < count; i++)
        pages[i] = pool_take(pool);
    if (status != ATTND_OK)
        list_for_each_safe (struct slab, slab, &pool->open_slabs, link)
            if (slab->used == 0)
                slab_free(slab);
    pool_free_if_empty(pool);
    return status;
}

void page_unref(struct page *page)
{
    struct slab *slab = page->slab;
    struct page_pool *pool = slab->pool;

    if (--page->refs > 0)
        return;
    if (slab->used == slab->count)
        list_append(&pool->open_slabs, &slab->link);
    page->next_free = slab->free;
    slab->free = page;
    pool->free_pages++;
    if (--slab->used == 0)
        slab_free(slab);
    pool_free_if_empty(pool);
}
