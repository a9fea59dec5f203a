#include "daemon/kv/page.h"

#include <inttypes.h>
#include <stdlib.h>

#include "os/clock.h"
#include "os/process.h"
#include "os/sha256.h"
#include "proto/op/error.h"

/* A pool doubles, between these sizes of slab: few allocations, and little held that is not used. */
#define SLAB_LEAST_BYTES (256 * KIB)
#define SLAB_MOST_BYTES (32 * MIB)

/* A slab that clients map costs each of them a mapping and the daemon a descriptor, so it may be larger. */
#define MAPPABLE_MOST_BYTES (256 * MIB)
#define MAPPABLE_DOUBLINGS 8
#define MAPPABLE_STEP 8 /* a slab takes all but 1 / MAPPABLE_STEP of what a request still needs */

/* Pages that are not needed yet take at most this fraction of what a quota has left, since the op that asks
 * for a page may need scratch memory too. */
#define SPARE_DIVISOR 8

struct page_pool {
    struct list link; /* in its user's share */
    struct page_kind kind;
    size_t pages, free_pages;
    struct list slabs, unfilled_slabs; /* the second are those with a free page */
};

struct slab {
    struct list link, unfilled_link;
    struct page_pool *pool;
    struct memory *memory;
    struct charge charge, fd_charge;
    /* Set in a mappable pool. An exported slab ends with it, so that a client can check its mapping. */
    uint64_t id;
    os_handle fd; /* if it is exported */
    unsigned opens;
    size_t count, used;
    struct page *free;
    struct page pages[];
};

static struct list *pools_of(const struct page_kind *kind)
{
    return &kind->account->shares[kind->device->index].pools;
}

static struct page_pool *pool_find(const struct page_kind *kind)
{
    list_for_each (struct page_pool, pool, pools_of(kind), link)
        if (pool->kind.bytes == kind->bytes && pool->kind.is_mappable == kind->is_mappable)
            return pool;
    return NULL;
}

static struct page_pool *pool_get(const struct page_kind *kind)
{
    struct page_pool *pool = pool_find(kind);

    if (pool)
        return pool;
    pool = malloc(sizeof *pool);
    if (!pool)
        return NULL;
    *pool = (struct page_pool){.kind = *kind};
    list_init(&pool->slabs);
    list_init(&pool->unfilled_slabs);
    list_append(pools_of(kind), &pool->link);
    return pool;
}

static unsigned pool_slot(const struct page_pool *pool)
{
    return RESOURCE_DEVICE_BYTES + pool->kind.device->index;
}

/* A client may still have an earlier daemon's slabs mapped, so a count would not do. */
static uint64_t slab_id_new(void)
{
    static _Atomic uint64_t made;
    const uint64_t seed[] = {++made, (uint64_t)process_id(), clock_ns()};
    uint8_t digest[SHA256_BYTES];
    uint64_t id;

    sha256(seed, sizeof seed, digest);
    memcpy(&id, digest, sizeof id);
    return id >> 1 | 1;
}

static void slab_release_memory(struct slab *slab)
{
    struct device *device = slab->pool->kind.device;

    os_close(&slab->fd);
    if (slab->memory)
        device->ops->free(device, TAKE(slab->memory));
    charge_repay(&slab->charge);
    charge_repay(&slab->fd_charge);
}

static attnd_status slab_allocate_exported(struct slab *slab, uint64_t bytes, attnd_error *error)
{
    const struct page_kind *kind = &slab->pool->kind;
    struct device *device = kind->device;

    TRY(charge_add(&slab->charge, kind->account, pool_slot(slab->pool), bytes, error));
    TRY(device->ops->allocate_exported(device, bytes, &slab->memory, &slab->fd, error));
    charge_force(&slab->fd_charge, kind->account, RESOURCE_FDS, 1);

    const struct byte_copy stamp = {slab->memory->address + bytes - sizeof slab->id, (uintptr_t)&slab->id,
                                    sizeof slab->id};
    return device->ops->copy(device, &(struct byte_copies){COPY_TO_DEVICE, &stamp, 1, NULL}, error);
}

/* A slab that cannot be exported still serves ops, and clients that copy. */
static attnd_status slab_allocate(struct slab *slab, uint64_t exported_bytes, attnd_error *error)
{
    const struct page_kind *kind = &slab->pool->kind;

    if (exported_bytes) {
        attnd_status status = slab_allocate_exported(slab, exported_bytes, error);

        if (status != ATTND_SYSTEM)
            return status;
        slab_release_memory(slab);
    }
    TRY(charge_add(&slab->charge, kind->account, pool_slot(slab->pool), slab->count * kind->bytes, error));
    return kind->device->ops->allocate(kind->device, slab->count * kind->bytes, &slab->memory, error);
}

/* Of a slab for at least `count` pages; 0 if it is not to be exported. */
static uint64_t pool_exported_bytes(const struct page_pool *pool, size_t count)
{
    const uint64_t granule = pool->kind.device->info.export_granule;

    if (!pool->kind.is_mappable || !granule || !account_stays_half_free(pool->kind.account, RESOURCE_FDS, 1))
        return 0;
    return ROUND_UP(count * pool->kind.bytes + sizeof(uint64_t), granule);
}

static attnd_status slab_new(struct page_pool *pool, size_t count, attnd_error *error)
{
    const uint64_t exported_bytes = pool_exported_bytes(pool, count);

    if (exported_bytes)
        count = (exported_bytes - sizeof(uint64_t)) / pool->kind.bytes;

    struct slab *slab = calloc(1, sizeof *slab + count * sizeof(struct page));
    if (!slab)
        return error_no_memory(error);
    slab->pool = pool;
    slab->count = count;
    slab->id = pool->kind.is_mappable ? slab_id_new() : 0;
    slab->fd = OS_NO_HANDLE;

    attnd_status status = slab_allocate(slab, exported_bytes, error);
    if (status != ATTND_OK) {
        if (status != ATTND_DEVICE)
            slab_release_memory(slab);
        free(slab);
        return status;
    }

    for (size_t i = count; i-- > 0;) {
        slab->pages[i] = (struct page){slab->memory->address + i * pool->kind.bytes, 0, slab, slab->free};
        slab->free = &slab->pages[i];
    }
    list_append(&pool->slabs, &slab->link);
    list_append(&pool->unfilled_slabs, &slab->unfilled_link);
    pool->pages += count;
    pool->free_pages += count;
    return ATTND_OK;
}

static void slab_free_if_unused(struct slab *slab)
{
    struct page_pool *pool = slab->pool;

    if (slab->used > 0 || slab->opens > 0)
        return;
    pool->pages -= slab->count;
    pool->free_pages -= slab->count;
    list_remove(&slab->link);
    list_remove(&slab->unfilled_link);
    slab_release_memory(slab);
    free(slab);
}

static void pool_free_if_empty(struct page_pool *pool)
{
    if (pool->pages == 0) {
        list_remove(&pool->link);
        free(pool);
    }
}

/* Slabs get smaller toward the end of a request, in few steps since a client maps each. A prompt's last page,
 * which is never shared, then keeps only a small slab alive when the others turn out to be duplicates. The
 * least size grows as the user's descriptors run out. */
static uint64_t pool_next_mappable_bytes(const struct page_pool *pool, size_t wanted)
{
    const struct account *account = pool->kind.account;
    const uint64_t fds_for_each = account_limit(account, RESOURCE_FDS) / 2 / MAPPABLE_DOUBLINGS;
    const uint64_t doublings = counter_get(&account->used[RESOURCE_FDS]) / MAX(fds_for_each, 1);
    const uint64_t least = MAX(pool->kind.device->info.export_granule, SLAB_LEAST_BYTES)
                           << MIN(doublings, MAPPABLE_DOUBLINGS);
    const uint64_t most = MIN(MAPPABLE_MOST_BYTES, account_limit(account, pool_slot(pool)) / SPARE_DIVISOR);
    const uint64_t bytes =
        MIN(MAX(wanted * pool->kind.bytes / MAPPABLE_STEP * (MAPPABLE_STEP - 1), least), most);

    return bytes - MIN(bytes, sizeof(uint64_t));
}

/* Near a quota or the end of the device's memory, it takes smaller slabs. */
static attnd_status pool_grow(struct page_pool *pool, size_t wanted, attnd_error *error)
{
    const struct page_kind *kind = &pool->kind;
    const uint64_t bytes =
        kind->is_mappable ? pool_next_mappable_bytes(pool, wanted)
                          : CLAMP(MAX(pool->pages, wanted) * kind->bytes, SLAB_LEAST_BYTES, SLAB_MOST_BYTES);
    attnd_error refusal = ATTND_ERROR_INIT;

    for (size_t count = MAX(bytes / kind->bytes, 1); count > 0; count /= 2) {
        uint64_t spare_bytes = (count - MIN(count, wanted)) * kind->bytes;

        if (spare_bytes > 0 && account_has_capacity(kind->account, pool_slot(pool),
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
        TRY(account_has_capacity(pool->kind.account, pool_slot(pool),
                                 (count - pool->free_pages) * pool->kind.bytes, error));
    while (count > pool->free_pages)
        TRY(pool_grow(pool, count - pool->free_pages, error));
    return ATTND_OK;
}

static struct page *pool_take(struct page_pool *pool)
{
    struct slab *slab = CONTAINER_OF(pool->unfilled_slabs.next, struct slab, unfilled_link);
    struct page *page = slab->free;

    slab->free = page->next_free;
    if (++slab->used == slab->count)
        list_remove(&slab->unfilled_link);
    pool->free_pages--;
    page->refs = 1;
    return page;
}

attnd_status pages_new(const struct page_kind *kind, size_t count, struct page **pages, attnd_error *error)
{
    struct page_pool *pool = pool_get(kind);

    if (!pool)
        return error_no_memory(error);

    attnd_status status = pool_reserve(pool, count, error);
    if (status == ATTND_DEVICE)
        return status;
    for (size_t i = 0; status == ATTND_OK && i < count; i++)
        pages[i] = pool_take(pool);
    if (status != ATTND_OK)
        list_for_each_safe (struct slab, slab, &pool->unfilled_slabs, unfilled_link)
            slab_free_if_unused(slab);
    pool_free_if_empty(pool);
    return status;
}

void page_unref(struct page *page)
{
    if (!page || --page->refs > 0)
        return;

    struct slab *slab = page->slab;
    struct page_pool *pool = slab->pool;
    if (slab->used-- == slab->count)
        list_append(&pool->unfilled_slabs, &slab->unfilled_link);
    page->next_free = slab->free;
    slab->free = page;
    pool->free_pages++;
    slab_free_if_unused(slab);
    pool_free_if_empty(pool);
}

attnd_page page_place(const struct page *page)
{
    return (attnd_page){page->slab->id, page->address - page->slab->memory->address};
}

static struct slab *slab_find(const struct page_kind *kind, uint64_t id)
{
    struct page_pool *pool = pool_find(kind);

    if (pool)
        list_for_each (struct slab, slab, &pool->slabs, link)
            if (slab->id == id)
                return slab;
    return NULL;
}

attnd_status slab_open(const struct page_kind *kind, uint64_t id, struct open_slab *open, attnd_error *error)
{
    struct slab *slab = slab_find(kind, id);

    if (!slab)
        return error_set(error, ATTND_NOT_FOUND, "slab: this user has no %" PRIu64 " for such pages", id);
    if (slab->fd == OS_NO_HANDLE)
        return error_set(error, ATTND_UNSUPPORTED,
                         "slab: %s could not export it, or this user is short of --user-fds; copy its pages "
                         "with sequence_read and sequence_write",
                         kind->device->info.name);
    slab->opens++;
    *open = (struct open_slab){slab, slab->fd, slab->memory->bytes};
    return ATTND_OK;
}

void slab_close(struct slab *slab)
{
    struct page_pool *pool = slab->pool;

    slab->opens--;
    slab_free_if_unused(slab);
    pool_free_if_empty(pool);
}
