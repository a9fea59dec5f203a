#include "driver/shareable.h"

#include "os/system.h"

bool shareable_can_be_made(const struct card *card)
{
    const struct driver *driver = &card->driver;

    return OS_SHARES_BY_DESCRIPTOR && !card->is_wddm && driver->handle_create && driver->handle_export &&
           driver->runtime->can_export(driver, card->context.ordinal);
}

static int map_range(const struct card *card, const struct shareable *shareable)
{
    const struct driver *driver = &card->driver;
    const struct driver_access access = {DRIVER_LOCATION_DEVICE, card->context.ordinal,
                                         DRIVER_ACCESS_READ_WRITE};
    int code = driver->range_map(shareable->address, shareable->bytes, 0, shareable->handle, 0);

    if (code != DRIVER_OK)
        return code;
    code = driver->range_allow(shareable->address, shareable->bytes, &access, 1);
    if (code != DRIVER_OK)
        driver->runtime->undo_map(driver, shareable->address, shareable->bytes);
    return code;
}

/* A failure releases the handle. */
static int map_handle(const struct card *card, struct shareable *shareable)
{
    const struct driver *driver = &card->driver;
    int code = driver->range_reserve(&shareable->address, shareable->bytes, 0, 0, 0);

    if (code == DRIVER_OK) {
        code = map_range(card, shareable);
        if (code != DRIVER_OK)
            driver->range_free(shareable->address, shareable->bytes);
    }
    if (code != DRIVER_OK)
        driver->handle_release(shareable->handle);
    return code;
}

/* It is exported once, here, since some releases of ROCm answer a second export with a dead descriptor. */
int shareable_new(const struct card *card, uint64_t bytes, struct shareable *shareable, os_handle *fd)
{
    const struct driver_allocation allocation = {
        DRIVER_ALLOCATION_PINNED, DRIVER_HANDLE_FD, DRIVER_LOCATION_DEVICE, card->context.ordinal, {0}};

    *shareable = (struct shareable){.bytes = bytes};
    int code = card->driver.handle_create(&shareable->handle, bytes, &allocation, 0);
    if (code == DRIVER_OK)
        code = map_handle(card, shareable);
    if (code != DRIVER_OK)
        return code;
    code = card->driver.handle_export(fd, shareable->handle, DRIVER_HANDLE_FD, 0);
    if (code != DRIVER_OK)
        shareable_free(card, shareable);
    return code;
}

int shareable_import(const struct card *card, os_handle fd, uint64_t bytes, struct shareable *shareable)
{
    const struct driver *driver = &card->driver;

    *shareable = (struct shareable){.bytes = bytes};
    if (!driver->handle_import)
        return DRIVER_NOT_SUPPORTED;

    int code = driver->runtime->import_fd(driver, card->context.ordinal, fd, bytes, &shareable->handle);
    return code == DRIVER_OK ? map_handle(card, shareable) : code;
}

void shareable_free(const struct card *card, const struct shareable *shareable)
{
    card->driver.range_unmap(shareable->address, shareable->bytes);
    card->driver.range_free(shareable->address, shareable->bytes);
    card->driver.handle_release(shareable->handle);
}
