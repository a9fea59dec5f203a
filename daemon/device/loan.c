#include "daemon/device/loan.h"

#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>

#include "base/cleanup.h"
#include "proto/op/error.h"

static int register_alias(const struct driver *driver, struct loan *loan)
{
    int code = driver->host_register(loan->alias, loan->memory.bytes, DRIVER_HOST_MAPPED);

    if (code != DRIVER_OK)
        return code;
    code = driver->host_address(&loan->card_address, loan->alias, 0);
    if (code != DRIVER_OK)
        driver->host_unregister(loan->alias);
    return code;
}

attnd_status loan_pin(const struct card *card, void *host, uint64_t bytes, struct loan **pinned,
                      attnd_error *error)
{
    AUTO_FREE struct loan *loan = malloc(sizeof *loan);

    if (!loan)
        return error_no_memory(error);
    /* An old size of 0 asks for a second mapping. It also lets several cards pin one buffer. */
    *loan = (struct loan){
        .memory = {MEMORY_HOST, (uintptr_t)host, bytes},
        .kind = LOAN_PINNED,
        .alias = mremap(host, 0, bytes, MREMAP_MAYMOVE),
    };
    if (loan->alias == MAP_FAILED)
        return error_from_errno(error, "cannot map a buffer for the GPU");

    int code = register_alias(&card->driver, loan);
    if (code != DRIVER_OK) {
        munmap(loan->alias, bytes);
        return driver_fail(&card->driver, code, "pin a buffer", error);
    }
    *pinned = TAKE(loan);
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

static int map_range(const struct card *card, const struct loan *loan)
{
    const struct driver *driver = &card->driver;
    const struct driver_access access = {DRIVER_LOCATION_DEVICE, card->context.ordinal,
                                         DRIVER_ACCESS_READ_WRITE};
    int code = driver->range_map(loan->card_address, loan->memory.bytes, 0, loan->handle, 0);

    if (code != DRIVER_OK)
        return code;
    code = driver->range_allow(loan->card_address, loan->memory.bytes, &access, 1);
    if (code != DRIVER_OK)
        driver->range_unmap(loan->card_address, loan->memory.bytes);
    return code;
}

static int map_handle(const struct card *card, struct loan *loan)
{
    int code = card->driver.range_reserve(&loan->card_address, loan->memory.bytes, 0, 0, 0);

    if (code != DRIVER_OK)
        return code;
    code = map_range(card, loan);
    if (code != DRIVER_OK)
        card->driver.range_free(loan->card_address, loan->memory.bytes);
    return code;
}

static attnd_status import_fd(const struct card *card, int fd, struct loan *loan, attnd_error *error)
{
    const struct driver *driver = &card->driver;

    if (!driver->handle_import)
        return error_set(error, ATTND_UNSUPPORTED,
                         "fd: this %s library cannot import by fd; use an IPC handle",
                         driver->runtime->title);

    int code = driver->runtime->import_fd(driver, fd, loan->memory.bytes, &loan->handle);
    if (code == DRIVER_OK) {
        code = map_handle(card, loan);
        if (code != DRIVER_OK)
            driver->handle_release(loan->handle);
    }
    if (code != DRIVER_OK)
        return refuse_import(driver, code, "fd",
                             "it must be an allocation exported from this card, and bytes its whole size",
                             error);
    return ATTND_OK;
}

static attnd_status import_ipc(const struct driver *driver, const struct import *import, struct loan *loan,
                               attnd_error *error)
{
    struct driver_ipc_handle handle;
    uint64_t base = 0;
    size_t bytes = 0;

    memcpy(handle.bytes, import->ipc_handle, sizeof handle.bytes);
    int code = driver->ipc_open(&loan->card_address, handle, DRIVER_IPC_LAZY_PEER_ACCESS);
    /* In early ROCm 5, that flag's value was 0. */
    if (code == DRIVER_INVALID_VALUE)
        code = driver->ipc_open(&loan->card_address, handle, 0);
    if (code != DRIVER_OK)
        return refuse_import(driver, code, "ipc_handle", "it must be of a live allocation on this card",
                             error);

    code = driver->get_range(&base, &bytes, loan->card_address);
    const uint64_t held = base + bytes - loan->card_address;
    if (code == DRIVER_OK && import->bytes <= held)
        return ATTND_OK;
    driver->ipc_close(loan->card_address);
    TRY(driver_check(driver, code, "find the size of an imported allocation", error));
    return error_set(error, ATTND_INVALID, "bytes: is %" PRIu64 " but the allocation has %" PRIu64,
                     import->bytes, held);
}

attnd_status loan_import(const struct card *card, const struct import *import, struct loan **imported,
                         attnd_error *error)
{
    AUTO_FREE struct loan *loan = malloc(sizeof *loan);

    if (!loan)
        return error_no_memory(error);
    *loan = (struct loan){
        .memory = {.kind = MEMORY_IMPORTED, .bytes = import->bytes},
        .kind = import->fd >= 0 ? LOAN_FD : LOAN_IPC,
    };
    if (loan->kind == LOAN_FD)
        TRY(import_fd(card, import->fd, loan, error));
    else
        TRY(import_ipc(&card->driver, import, loan, error));
    loan->memory.address = loan->card_address;
    *imported = TAKE(loan);
    return ATTND_OK;
}

void loan_end(const struct card *card, struct loan *loan)
{
    const struct driver *driver = &card->driver;

    switch (loan->kind) {
    case LOAN_PINNED:
        driver->host_unregister(loan->alias);
        munmap(loan->alias, loan->memory.bytes);
        break;
    case LOAN_FD:
        driver->range_unmap(loan->card_address, loan->memory.bytes);
        driver->range_free(loan->card_address, loan->memory.bytes);
        driver->handle_release(loan->handle);
        break;
    case LOAN_IPC:
        driver->ipc_close(loan->card_address);
        break;
    }
    free(loan);
}
