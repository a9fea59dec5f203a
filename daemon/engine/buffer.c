#include "daemon/engine/buffer.h"

#include <stdlib.h>

#include "daemon/engine/worker.h"
#include "os/shm.h"
#include "proto/op/error.h"

static struct buffer *buffer_releasing(struct task *release)
{
    return CONTAINER_OF(release, struct buffer, object.release);
}

static attnd_status buffer_release_hold(struct task *release, struct worker *worker)
{
    struct hold *hold = &buffer_releasing(release)->holds[worker->index];

    worker->device->ops->free(worker->device, hold->memory);
    hold->memory = NULL;
    return ATTND_OK;
}

/* The last unmapping frees every page, which takes about a tenth of a second for each GiB. */
static attnd_status buffer_unmap(struct task *release, struct worker *worker)
{
    struct buffer *buffer = buffer_releasing(release);

    (void)worker;
    shm_unmap(buffer->wire.data, buffer->wire.bytes);
    buffer->wire.data = NULL;
    return ATTND_OK;
}

static bool buffer_let_go(struct object *object)
{
    struct buffer *buffer = CONTAINER_OF(object, struct buffer, object);

    for (unsigned i = 0; i < object->engine->worker_count; i++) {
        if (buffer->holds[i].memory)
            return object_post_release(object, object->engine->workers[i], buffer_release_hold);
        charge_repay(&buffer->holds[i].charge);
    }
    if (buffer->wire.kind == BUFFER_HOST && buffer->wire.data)
        return object_post_release(object, NULL, buffer_unmap);
    return true;
}

static void buffer_free(struct object *object)
{
    struct buffer *buffer = CONTAINER_OF(object, struct buffer, object);

    charge_repay(&buffer->mapping);
    free(buffer);
}

static attnd_status buffer_new(struct engine *engine, struct account *account, enum buffer_kind kind,
                               uint64_t bytes, struct buffer **buffer, attnd_error *error)
{
    static const struct object_type type = {buffer_let_go, buffer_free};
    size_t size = sizeof **buffer + engine->worker_count * sizeof(struct hold);

    if (bytes == 0)
        return error_set(error, ATTND_INVALID, "bytes: a buffer cannot have 0");
    TRY(object_new(engine, account, &type, size, (void **)buffer, error));
    (*buffer)->wire = (attnd_buffer){.id = (*buffer)->object.id, .bytes = bytes, .kind = kind};
    return ATTND_OK;
}

attnd_status buffer_new_host(struct engine *engine, struct account *account, int fd, uint64_t bytes,
                             struct buffer **buffer, attnd_error *error)
{
    struct buffer *made;

    TRY(buffer_new(engine, account, BUFFER_HOST, bytes, &made, error));

    /* All of it counts, holes too: a hole that the daemon touches is the daemon's memory. */
    attnd_status status = charge_add(&made->mapping, account, RESOURCE_HOST_BYTES, bytes, error);
    if (status == ATTND_OK)
        status = shm_map(fd, bytes, &made->wire.data, error);
    if (status == ATTND_OK)
        *buffer = made;
    else
        object_unref(&made->object);
    return status;
}

attnd_status buffer_new_on_device(struct worker *home, struct account *account, enum buffer_kind kind,
                                  uint64_t bytes, struct buffer **buffer, attnd_error *error)
{
    if (kind == BUFFER_IMPORTED && !home->device->ops->import)
        return error_set(error, ATTND_UNSUPPORTED, "pci_address: %s cannot import", home->device->info.name);
    TRY(buffer_new(home->engine, account, kind, bytes, buffer, error));
    (*buffer)->home = home;
    return ATTND_OK;
}

/* An import counts too: the daemon keeps it alive after its exporter has let go. */
static attnd_status buffer_fill(struct buffer *buffer, const struct import *import, attnd_error *error)
{
    struct device *device = buffer->home->device;
    struct hold *hold = &buffer->holds[buffer->home->index];
    struct memory *memory;

    TRY(charge_add(&hold->charge, buffer->object.account, RESOURCE_DEVICE_BYTES + buffer->home->index,
                   buffer->wire.bytes, error));
    TRY(import ? device->ops->import(device, import, &memory, error)
               : device->ops->allocate(device, buffer->wire.bytes, &memory, error));
    hold->memory = memory;
    buffer->wire.data = (char *)(uintptr_t)memory->address;
    return ATTND_OK;
}

attnd_status buffer_allocate(struct buffer *buffer, attnd_error *error)
{
    return buffer_fill(buffer, NULL, error);
}

attnd_status buffer_import(struct buffer *buffer, const struct import *import, attnd_error *error)
{
    return buffer_fill(buffer, import, error);
}

static attnd_status buffer_attach(struct buffer *buffer, struct device *device, struct hold *hold,
                                  attnd_error *error)
{
    struct memory *memory;

    TRY(charge_add(&hold->charge, buffer->object.account, RESOURCE_PINNED_BYTES, buffer->wire.bytes, error));
    TRY(device->ops->attach(device, buffer->wire.data, buffer->wire.bytes, &memory, error));
    hold->memory = memory;
    return ATTND_OK;
}

attnd_status buffer_pin(struct buffer *buffer, struct worker *worker, uint64_t tensor_bytes,
                        struct memory **pinned, attnd_error *error)
{
    struct device *device = worker->device;
    struct hold *hold = &buffer->holds[worker->index];
    bool may = device->ops->attach &&
               (atomic_load(&buffer->object.account->is_trusted) || !device->info.pinning_needs_trust);

    if (may && !hold->is_decided && tensor_bytes >= device->info.pin_from_bytes) {
        attnd_error refusal = ATTND_ERROR_INIT;

        hold->is_decided = true;
        if (buffer_attach(buffer, device, hold, &refusal) != ATTND_OK)
            charge_repay(&hold->charge);
        if (refusal.status == ATTND_DEVICE)
            return error_set(error, ATTND_DEVICE, "%s", refusal.message);
    }
    *pinned = hold->memory;
    return ATTND_OK;
}
