#include "base/cleanup.h"
#include "client/lib/proxy.h"
#include "os/shm.h"
#include "proto/op/error.h"

struct slab {
    attnd_slab public;
    struct proxy proxy;
    uint64_t handle;
};

static void slab_release(attnd_slab *slab)
{
    if (slab->data)
        shm_unmap(TAKE(slab->data), slab->bytes);
    os_close(&slab->fd);
}

static void slab_destroy(struct proxy *proxy)
{
    struct slab *slab = CONTAINER_OF(proxy, struct slab, proxy);

    slab_release(&slab->public);
    free(slab);
}

static const struct proxy_type slab_type = {.destroy = slab_destroy};

/* Needs the lock. */
static attnd_status slab_create(attnd_client *client, struct slab *slab, const struct outgoing *outgoing,
                                attnd_device *device, attnd_error *error)
{
    struct results results;

    TRY(proxy_create(client, &slab->proxy, outgoing, &results, error));
    slab->public =
        (attnd_slab){sizeof slab->public, results.fd, outgoing->arguments->slab, results.bytes, NULL};

    attnd_status status = client_get_device(client, results.device, device, error);
    if (status != ATTND_OK) {
        list_remove(&slab->proxy.link);
        slab_release(&slab->public);
    }
    return status;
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
    attnd_client *client = source->proxy.client;
    AUTO_FREE struct slab *made = malloc(sizeof *made);
    struct arguments arguments = {.slab = id};
    struct outgoing outgoing = {VERB_SLAB_OPEN, &arguments, .sequence = &source->proxy};
    attnd_device device = {0};

    *slab = NULL;
    if (!made)
        return error_no_memory(error);
    *made = (struct slab){.proxy = {.type = &slab_type, .id = &made->handle}};
    TRY(client_enter(client, error));
    TRY(client_leave(client, slab_create(client, made, &outgoing, &device, error)));

    *slab = &TAKE(made)->public;

    attnd_status status = slab_map(*slab, strcmp(device.name, "cpu") == 0, error);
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
