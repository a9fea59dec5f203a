#include "base/cleanup.h"
#include "client/lib/proxy.h"
#include "os/shm.h"
#include "proto/op/error.h"

struct slab {
    attnd_slab public;
    struct proxy proxy;
    uint64_t handle;
};

static void slab_release(void *object)
{
    attnd_slab *slab = object;

    if (slab->data)
        shm_unmap(TAKE(slab->data), slab->bytes);
    os_close(&slab->fd);
}

static attnd_status slab_map(attnd_slab *slab, bool is_on_cpu, attnd_error *error)
{
    char *data;

    if (slab->fd == OS_NO_HANDLE)
        return error_set(error, ATTND_SYSTEM,
                         "fd: the slab's did not arrive; this process may have too many open");
    if (!is_on_cpu)
        return ATTND_OK;
    TRY(shm_map(slab->fd, slab->bytes, &data, error));
    slab->data = data;
    return ATTND_OK;
}

attnd_status attnd_slab_open(attnd_sequence *sequence, uint64_t id, attnd_slab **slab, attnd_error *error)
{
    const struct sequence *source = sequence_of(sequence);
    AUTO_FREE struct slab *made = malloc(sizeof *made);
    struct outgoing outgoing = {VERB_SLAB_OPEN, {.slab = id}, .sequence = &source->proxy};
    struct results results = {.fd = OS_NO_HANDLE};
    attnd_device device = {0};

    *slab = NULL;
    if (!made)
        return error_no_memory(error);
    *made = (struct slab){.public.fd = OS_NO_HANDLE, .proxy = {made, &made->handle, .release = slab_release}};

    attnd_status status =
        proxy_create(source->proxy.client, &made->proxy, &outgoing, &results, &device, error);
    if (status != ATTND_OK) {
        os_close(&results.fd);
        return status;
    }
    made->public = (attnd_slab){sizeof made->public, results.fd, id, results.bytes, NULL};
    *slab = &TAKE(made)->public;
    status = slab_map(*slab, strcmp(device.name, "cpu") == 0, error);
    if (status != ATTND_OK)
        attnd_slab_close(TAKE(*slab));
    return status;
}

/* The daemon is told last, so that its memory is free once the daemon counts it as free. */
void attnd_slab_close(attnd_slab *slab)
{
    if (!slab)
        return;
    slab_release(slab);
    proxy_free(&CONTAINER_OF(slab, struct slab, public)->proxy);
}
