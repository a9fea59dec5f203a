#include "driver/driver.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "os/library.h"
#include "os/process.h"
#include "proto/op/error.h"

/* A second copy in one process would know none of the first one's memory or streams. */
static struct library *find_loaded(const struct runtime *runtime)
{
    return library_find_loaded(runtime->symbols->name, runtime->library->name);
}

bool driver_is_loaded(const struct runtime *runtime)
{
    return find_loaded(runtime) != NULL;
}

struct library *driver_find_library(const struct runtime *runtime)
{
    const struct os_gpu_library *installed = runtime->library;
    struct library *library = find_loaded(runtime);
    const char *root = installed->root_variable ? process_variable(installed->root_variable) : NULL;

    for (const char *const *place = installed->places; root && *root && *place && !library; place++) {
        char path[4096];

        snprintf(path, sizeof path, "%s/%s/%s", root, installed->root_folder, *place);
        library = library_open(path);
    }
    for (const char *const *place = installed->places; *place && !library; place++)
        library = library_open(*place);
    return library;
}

static attnd_status bind_symbols(struct driver *driver, struct library *library, attnd_error *error)
{
    const struct runtime *runtime = driver->runtime;

    for (const struct driver_symbol *symbol = runtime->symbols; symbol->name; symbol++) {
        void *function = library_symbol(library, symbol->name);

        if (!function && !symbol->optional)
            return error_set(error, ATTND_UNSUPPORTED, "the %s library has no %s; %s", runtime->title,
                             symbol->name, runtime->library->remedy);
        memcpy((char *)driver + symbol->offset, &function, sizeof function);
    }
    if (!driver->handle_release || !driver->range_reserve || !driver->range_free || !driver->range_map ||
        !driver->range_unmap || !driver->range_allow)
        driver->handle_import = NULL;
    return ATTND_OK;
}

static attnd_status start(struct driver *driver, unsigned *gpus, attnd_error *error)
{
    const struct runtime *runtime = driver->runtime;
    int count = 0;
    int code = driver->init(0); // NOLINT(clang-analyzer-core.CallAndMessage): bind_symbols() has set it

    if (code == DRIVER_OK)
        code = driver->get_count(&count);
    if (code == DRIVER_OK && count < 1)
        code = DRIVER_NO_DEVICE;
    if (code != DRIVER_OK && runtime->misses_gpu(code))
        return error_set(error, ATTND_SYSTEM,
                         "%s finds no GPU (%s), though the kernel has one. The card may be in a reset, or "
                         "newer than the runtime",
                         runtime->title, runtime->error_text(driver, code));
    if (code != DRIVER_OK)
        return error_set(error, ATTND_NOT_FOUND, "%s finds no GPU (%s): %s", runtime->title,
                         runtime->error_text(driver, code), runtime->why_no_gpu());

    TRY(driver_check(driver, driver->get_version(&driver->version), "read its version", error));
    if (driver->version < runtime->oldest_version)
        return error_set(error, ATTND_UNSUPPORTED, "the %s library is too old (version %d); %s",
                         runtime->title, driver->version, runtime->library->remedy);

    const int minors = driver->version / runtime->minor_step;
    snprintf(driver->release, sizeof driver->release, "%s %d.%d", runtime->title, minors / 100, minors % 100);
    *gpus = (unsigned)count;
    return ATTND_OK;
}

attnd_status driver_open(struct driver *driver, const struct runtime *runtime, const char *library,
                         unsigned *gpus, attnd_error *error)
{
    if (library && runtime->library->companion)
        library_open_beside(library, runtime->library->companion);

    struct library *handle = library ? library_open(library) : driver_find_library(runtime);

    *driver = (struct driver){.runtime = runtime};
    if (!handle && library)
        return error_set(error, ATTND_NOT_FOUND, "cannot load the %s library: %s", runtime->title,
                         library_failure());
    if (!handle)
        return error_set(error, ATTND_NOT_FOUND, "cannot load %s; %s", runtime->library->name,
                         runtime->library->remedy);
    TRY(bind_symbols(driver, handle, error));
    return start(driver, gpus, error);
}

attnd_status driver_attribute(const struct driver *driver, int ordinal, int attribute, int *value,
                              attnd_error *error)
{
    return driver_check(driver, driver->get_attribute(value, attribute, ordinal), "describe the GPU", error);
}

/* After one of these, every call in the context fails. */
static bool is_fatal(int code)
{
    return code == DRIVER_UNCORRECTABLE || code == DRIVER_ILLEGAL_ADDRESS || code == DRIVER_LAUNCH_TIMEOUT ||
           code == DRIVER_CONTEXT_DESTROYED || code == DRIVER_ASSERT ||
           (code >= DRIVER_FIRST_EXCEPTION && code <= DRIVER_LAUNCH_FAILURE);
}

attnd_status driver_fail(const struct driver *driver, int code, const char *action, attnd_error *error)
{
    attnd_status status = ATTND_SYSTEM;

    /* From ROCm 7 the thread keeps the code, and the caller's next kernel launch would report it as its own.
     */
    if (driver->clear_error)
        driver->clear_error();
    if (code == DRIVER_OUT_OF_MEMORY)
        status = ATTND_NO_MEMORY;
    else if (is_fatal(code))
        status = ATTND_DEVICE;
    return error_set(error, status, "%s cannot %s: %s (error %d)", driver->runtime->title, action,
                     driver->runtime->error_text(driver, code), code);
}
