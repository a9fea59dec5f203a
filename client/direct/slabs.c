#include "client/direct/slabs.h"

#include <inttypes.h>

#include "driver/shareable.h"
#include "os/clock.h"
#include "os/system.h"
#include "os/thread.h"
#include "proto/op/error.h"
#include "proto/op/sized.h"

/* On gfx1201, a new mapping has been seen to read as zeros for 2 ms. */
#define CHECK_ATTEMPTS 8
#define CHECK_PAUSE_NS NS_PER_MS

struct mapped_slab {
    struct list link;
    struct shareable memory;
};

void slabs_init(struct slabs *slabs, struct card *card)
{
    slabs->card = card;
    pthread_mutex_init(&slabs->lock, NULL);
    list_init(&slabs->mapped);
}

static void unmap(struct card *card, struct mapped_slab *slab)
{
    struct context previous;

    if (card_enter(card, &previous, NULL) == ATTND_OK) {
        shareable_free(card, &slab->memory);
        card_leave(card, &previous);
    }
    free(slab);
}

void slabs_destroy(struct slabs *slabs)
{
    list_for_each_safe (struct mapped_slab, slab, &slabs->mapped, link)
        unmap(slabs->card, slab);
    pthread_mutex_destroy(&slabs->lock);
}

/* ROCm can report success for a mapping that shows nothing, or other memory. The copy goes on the default
 * stream, because a new one would keep an idle RDNA3 card at full load. */
static attnd_status check(const struct driver *driver, const struct shareable *memory, uint64_t id,
                          attnd_error *error)
{
    uint64_t seen = 0;

    for (unsigned attempt = 0; attempt < CHECK_ATTEMPTS; attempt++) {
        int code = driver->copy_out(&seen, memory->address + memory->bytes - sizeof seen, sizeof seen, NULL);

        TRY(driver_check(driver, code == DRIVER_OK ? driver->stream_synchronize(NULL) : code, "read a slab",
                         error));
        if (seen == id)
            return ATTND_OK;
        thread_sleep(CHECK_PAUSE_NS);
    }
    return error_set(error, ATTND_SYSTEM,
                     "slab: %s mapped it, but it ends in %" PRIu64 " and not in its id, %" PRIu64
                     "; copy its pages instead",
                     driver->runtime->title, seen, id);
}

static attnd_status map(const struct card *card, const attnd_slab *slab, struct shareable *memory,
                        attnd_error *error)
{
    const int code = shareable_import(card, slab->fd, slab->bytes, memory);

    if (code == DRIVER_NOT_SUPPORTED)
        return error_set(
            error, ATTND_UNSUPPORTED,
            "slab: this %s library, or the kernel's driver, is too old to map it; copy its pages instead",
            card->driver.runtime->title);
    TRY(driver_check(&card->driver, code, "map a slab", error));

    const attnd_status status = check(&card->driver, memory, slab->id, error);
    if (status != ATTND_OK)
        shareable_free(card, memory);
    return status;
}

attnd_status slabs_map(struct slabs *slabs, const attnd_slab *slab, void **address, attnd_error *error)
{
    AUTO_FREE struct mapped_slab *mapped = malloc(sizeof *mapped);
    struct context previous;
    attnd_slab own;

    *address = NULL;
    if (!mapped)
        return error_no_memory(error);
    if (!OS_SHARES_BY_DESCRIPTOR || slabs->card->is_wddm)
        return error_set(
            error, ATTND_UNSUPPORTED,
            "slab: the daemon's memory cannot be mapped on Windows or WSL2; copy its pages instead");
    TRY(sized_read("slab", &own, sizeof own, slab, SIZE_THROUGH(attnd_slab, data), error));
    if (own.data || own.bytes < sizeof own.id)
        return error_set(error, ATTND_INVALID, "slab: is not one of a GPU's; match on a queue of this card");
    TRY(card_enter(slabs->card, &previous, error));

    const attnd_status status = map(slabs->card, &own, &mapped->memory, error);
    card_leave(slabs->card, &previous);
    TRY(status);
    *address = (void *)(uintptr_t)mapped->memory.address;
    pthread_mutex_lock(&slabs->lock);
    list_append(&slabs->mapped, &TAKE(mapped)->link);
    pthread_mutex_unlock(&slabs->lock);
    return ATTND_OK;
}

void slabs_unmap(struct slabs *slabs, const void *address)
{
    pthread_mutex_lock(&slabs->lock);

    struct mapped_slab *slab = list_first(&slabs->mapped, struct mapped_slab, link);
    while (slab && slab->memory.address != (uintptr_t)address)
        slab = list_next(&slabs->mapped, slab, struct mapped_slab, link);
    if (slab)
        list_remove(&slab->link);
    pthread_mutex_unlock(&slabs->lock);
    if (slab)
        unmap(slabs->card, slab);
}
