#include "daemon/engine/buffer.h"

#include "base/cleanup.h"
#include "daemon/kv/tier.h"
#include "os/shm.h"
#include "proto/op/error.h"

static struct buffer *buffer_releasing(struct task *release)
{
    return CONTAINER_OF(release, struct buffer, object.release);
}

/* NULL once no device holds memory of it. */
static struct hold *buffer_first_hold(struct buffer *buffer)
{
    for (unsigned i = 0; i < buffer->object.registry->device_count; i++)
        if (buffer->holds[i].memory)
            return &buffer->holds[i];
    return NULL;
}

static attnd_status buffer_release_hold(struct task *release)
{
    struct hold *hold = buffer_first_hold(buffer_releasing(release));

    hold->device->ops->free(hold->device, TAKE(hold->memory));
    return ATTND_OK;
}

/* The last unmapping frees every page, which takes about a tenth of a second for each GiB. */
static attnd_status buffer_unmap(struct task *release)
{
    struct buffer *buffer = buffer_releasing(release);

    shm_unmap(buffer->wire.data, buffer->wire.bytes);
    buffer->wire.data = NULL;
    return ATTND_OK;
}

static bool buffer_begin_release(struct object *object)
{
    struct buffer *buffer = CONTAINER_OF(object, struct buffer, object);
    const struct hold *hold = buffer_first_hold(buffer);

    if (hold)
        return object_post_release(object, hold->device, buffer_release_hold);
    for (unsigned i = 0; i < object->registry->device_count; i++)
        charge_repay(&buffer->holds[i].charge);
    if (buffer->wire.kind == BUFFER_HOST && buffer->wire.data)
        return object_post_release(object, NULL, buffer_unmap);
    return true;
}

static void buffer_destroy(struct object *object)
{
    charge_repay(&CONTAINER_OF(object, struct buffer, object)->mapping);
}

static attnd_status buffer_new(struct object_registry *registry, struct account *account,
                               enum buffer_kind kind, uint64_t bytes, struct buffer **buffer,
                               attnd_error *error)
{
    static const struct object_type type = {buffer_begin_release, buffer_destroy};
    size_t size = sizeof **buffer + registry->device_count * sizeof(struct hold);

    if (bytes == 0)
        return error_set(error, ATTND_INVALID, "bytes: a buffer cannot have 0");
    TRY(object_new(registry, account, &type, size, (void **)buffer, error));
    (*buffer)->wire = (attnd_buffer){.id = (*buffer)->object.id, .bytes = bytes, .kind = kind};
    return ATTND_OK;
}

attnd_status buffer_new_host(struct object_registry *registry, struct account *account, os_handle fd,
                             uint64_t bytes, struct buffer **buffer, attnd_error *error)
{
    struct buffer *made;

    TRY(buffer_new(registry, account, BUFFER_HOST, bytes, &made, error));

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

attnd_status buffer_new_on_device(struct object_registry *registry, struct device *home,
                                  struct account *account, enum buffer_kind kind, uint64_t bytes,
                                  struct buffer **buffer, attnd_error *error)
{
    if (kind == BUFFER_IMPORTED && !home->ops->import)
        return error_set(error, ATTND_UNSUPPORTED, "pci_address: %s cannot import", home->info.name);
    TRY(buffer_new(registry, account, kind, bytes, buffer, error));
    (*buffer)->home = home;
    return ATTND_OK;
}

/* An import counts too: the daemon keeps it alive after its exporter has freed it. */
static attnd_status buffer_fill(struct buffer *buffer, const struct import *import, attnd_error *error)
{
    struct device *device = buffer->home;
    struct hold *hold = &buffer->holds[buffer->home->index];
    struct memory *memory;

    TRY(charge_add(&hold->charge, buffer->object.account, RESOURCE_DEVICE_BYTES + buffer->home->index,
                   buffer->wire.bytes, error));
    TRY(import ? device->ops->import(device, import, &memory, error)
               : device->ops->allocate(device, buffer->wire.bytes, &memory, error));
    hold->device = device;
    hold->memory = memory;
    buffer->wire.data = (char *)(uintptr_t)memory->address;
    return ATTND_OK;
}

attnd_status buffer_allocate(struct buffer *buffer, struct prefix_cache *prefixes, attnd_error *error)
{
    while (buffer_fill(buffer, NULL, error) != ATTND_OK) {
        charge_repay(&buffer->holds[buffer->home->index].charge);
        if (!tier_make_room(prefixes, buffer->object.account, buffer->wire.bytes, error))
            return error->status;
    }
    return ATTND_OK;
}

attnd_status buffer_import(struct buffer *buffer, const struct import *import, attnd_error *error)
{
    return buffer_fill(buffer, import, error);
}

static attnd_status buffer_pin_whole(struct buffer *buffer, struct device *device, struct hold *hold,
                                     attnd_error *error)
{
    struct memory *memory;

    TRY(charge_add(&hold->charge, buffer->object.account, RESOURCE_PINNED_BYTES, buffer->wire.bytes, error));
    TRY(device->ops->pin(device, buffer->wire.data, buffer->wire.bytes, &memory, error));
    hold->device = device;
    hold->memory = memory;
    return ATTND_OK;
}

attnd_status buffer_pin(struct buffer *buffer, struct device *device, uint64_t tensor_bytes,
                        struct memory **pinned, attnd_error *error)
{
    struct hold *hold = &buffer->holds[device->index];
    bool may = device->ops->pin &&
               (atomic_load(&buffer->object.account->is_trusted) || !device->info.pinning_needs_trust);

    if (may && !hold->is_decided && tensor_bytes >= device->info.pin_from_bytes) {
        attnd_error refusal = ATTND_ERROR_INIT;

        hold->is_decided = true;
        if (buffer_pin_whole(buffer, device, hold, &refusal) != ATTND_OK)
            charge_repay(&hold->charge);
        if (refusal.status == ATTND_DEVICE)
            return error_set(error, ATTND_DEVICE, "%s", refusal.message);
    }
    *pinned = hold->memory;
    return ATTND_OK;
}
