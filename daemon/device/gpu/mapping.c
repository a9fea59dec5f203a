#include "daemon/device/gpu/mapping.h"

#include <inttypes.h>
#include <string.h>

#include "base/cleanup.h"
#include "os/shm.h"
#include "proto/op/error.h"

static int register_alias(const struct driver *driver, struct mapping *mapping)
{
    int code = driver->host_register(mapping->alias, mapping->memory.bytes, DRIVER_HOST_MAPPED);

    if (code != DRIVER_OK)
        return code;
    code = driver->host_address(&mapping->card_address, mapping->alias, 0);
    if (code != DRIVER_OK)
        driver->host_unregister(mapping->alias);
    return code;
}

attnd_status mapping_pin(const struct card *card, void *host, uint64_t bytes, struct memory **pinned,
                         attnd_error *error)
{
    AUTO_FREE struct mapping *mapping = malloc(sizeof *mapping);

    if (!mapping)
        return error_no_memory(error);
    /* A second mapping also lets several cards pin one buffer. */
    *mapping = (struct mapping){
        .memory = {MEMORY_HOST, (uintptr_t)host, bytes},
        .kind = MAPPING_PINNED,
        .alias = shm_map_again(host, bytes),
    };
    if (!mapping->alias)
        return error_from_errno(error, "cannot map a buffer for the GPU");

    int code = register_alias(&card->driver, mapping);
    if (code != DRIVER_OK) {
        shm_unmap(mapping->alias, bytes);
        return driver_fail(&card->driver, code, "pin a buffer", error);
    }
    if (card->driver.runtime->mirrors_pinned_pages)
        shm_lock(mapping->alias, bytes);
    *pinned = &TAKE(mapping)->memory;
    return ATTND_OK;
}

/* A runtime answers a bad handle with almost any code, and none of them may pass for a lost GPU. */
static attnd_status refuse_import(const struct driver *driver, int code, const char *field,
                                  const char *advice, attnd_error *error)
{
    return error_set(error, code == DRIVER_OUT_OF_MEMORY ? ATTND_NO_MEMORY : ATTND_INVALID,
                     "%s: %s cannot import it (%s); %s", field, driver->runtime->title,
                     driver->runtime->error_text(driver, code), advice);
}

static attnd_status import_fd(const struct card *card, os_handle fd, struct mapping *mapping,
                              attnd_error *error)
{
    const struct driver *driver = &card->driver;
    int code = shareable_import(card, fd, mapping->memory.bytes, &mapping->shareable);

    if (code == DRIVER_NOT_SUPPORTED)
        return error_set(
            error, ATTND_UNSUPPORTED,
            "fd: this %s library, or the kernel's driver, is too old to import by fd; use an IPC handle",
            driver->runtime->title);
    if (code != DRIVER_OK)
        return refuse_import(driver, code, "fd",
                             "it must be an allocation exported from this card, and bytes its whole size",
                             error);
    mapping->card_address = mapping->shareable.address;
    return ATTND_OK;
}

static attnd_status import_ipc(const struct driver *driver, const struct import *import,
                               struct mapping *mapping, attnd_error *error)
{
    struct driver_ipc_handle handle;
    uint64_t base = 0;
    size_t bytes = 0;

    memcpy(handle.bytes, import->ipc_handle, sizeof handle.bytes);
    int code = driver->runtime->import_ipc(driver, handle, &mapping->card_address);
    if (code != DRIVER_OK)
        return refuse_import(driver, code, "ipc_handle", driver->runtime->ipc_advice, error);

    code = driver->get_range(&base, &bytes, mapping->card_address);
    const uint64_t held = base + bytes - mapping->card_address;
    if (code == DRIVER_OK && import->bytes <= held)
        return ATTND_OK;
    driver->ipc_close(mapping->card_address);
    TRY(driver_check(driver, code, "find the size of an imported allocation", error));
    return error_set(error, ATTND_INVALID, "bytes: is %" PRIu64 " but the allocation has %" PRIu64,
                     import->bytes, held);
}

attnd_status mapping_import(const struct card *card, const struct import *import, struct memory **imported,
                            attnd_error *error)
{
    AUTO_FREE struct mapping *mapping = malloc(sizeof *mapping);

    if (!mapping)
        return error_no_memory(error);
    *mapping = (struct mapping){
        .memory = {.kind = MEMORY_IMPORTED, .bytes = import->bytes},
        .kind = import->fd != OS_NO_HANDLE ? MAPPING_FD : MAPPING_IPC,
    };
    if (mapping->kind == MAPPING_FD)
        TRY(import_fd(card, import->fd, mapping, error));
    else
        TRY(import_ipc(&card->driver, import, mapping, error));
    mapping->memory.address = mapping->card_address;
    *imported = &TAKE(mapping)->memory;
    return ATTND_OK;
}

attnd_status mapping_export(const struct card *card, uint64_t bytes, struct mapping **exported, os_handle *fd,
                            attnd_error *error)
{
    AUTO_FREE struct mapping *mapping = malloc(sizeof *mapping);
    struct shareable shareable;

    if (!mapping)
        return error_no_memory(error);
    TRY(driver_check(&card->driver, shareable_new(card, bytes, &shareable, fd),
                     "allocate GPU memory for export", error));
    *mapping = (struct mapping){
        .memory = {MEMORY_EXPORTED, shareable.address, bytes},
        .card_address = shareable.address,
        .kind = MAPPING_FD,
        .shareable = shareable,
    };
    *exported = TAKE(mapping);
    return ATTND_OK;
}

void mapping_free(const struct card *card, struct mapping *mapping)
{
    const struct driver *driver = &card->driver;

    switch (mapping->kind) {
    case MAPPING_PINNED:
        driver->host_unregister(mapping->alias);
        shm_unmap(mapping->alias, mapping->memory.bytes);
        break;
    case MAPPING_FD:
        shareable_free(card, &mapping->shareable);
        break;
    case MAPPING_IPC:
        driver->ipc_close(mapping->card_address);
        break;
    }
    free(mapping);
}
