#include "driver/card.h"

#include <string.h>

#include "base/cleanup.h"
#include "kernels/gpu/modules.h"
#include "proto/op/error.h"

struct loaded_module {
    struct loaded_module *next;
    const struct gpu_module *source;
    void *handle;
    char *code; /* HIP may read it until it is unloaded */
};

struct loaded_kernel {
    struct loaded_kernel *next;
    const struct loaded_module *module;
    void *function;
    uint32_t shared_bytes; /* the most that it has been allowed */
    char name[];
};

attnd_status card_open(struct card *card, const struct runtime *runtime, const char *library,
                       unsigned ordinal, bool portable, attnd_error *error)
{
    const struct driver *driver = &card->driver;
    unsigned gpus = 0;

    *card = (struct card){.is_wddm = os_gpus_are_wddm(""), .lock = PTHREAD_MUTEX_INITIALIZER};
    TRY(driver_open(&card->driver, runtime, library, &gpus, error));
    if (ordinal >= gpus)
        return error_set(error, ATTND_NOT_FOUND, "there is no %s:%u; the last GPU that %s shows is %s:%u",
                         runtime->name, ordinal, runtime->title, runtime->name, gpus - 1);

    TRY(runtime->describe(driver, (int)ordinal, portable, &card->chip, error));
    if (!gpu_modules_include(card->chip.code_arch))
        return error_set(
            error, ATTND_UNSUPPORTED,
            "this build has no kernels for %s; build with %s in -Dgpu_targets, and a clang that knows it",
            card->chip.arch, card->chip.code_arch);
    return driver_check(driver, runtime->context_open(driver, (int)ordinal, &card->context), "open the GPU",
                        error);
}

void card_close(struct card *card)
{
    struct context previous;
    const bool entered = card_enter(card, &previous, NULL) == ATTND_OK;

    for (unsigned i = 0; i < CARD_KERNEL_BUCKETS; i++) {
        for (struct loaded_kernel *kernel = card->kernels[i], *next; kernel; kernel = next) {
            next = kernel->next;
            free(kernel);
        }
    }
    for (struct loaded_module *module = card->modules, *next; module; module = next) {
        next = module->next;
        card->driver.module_unload(module->handle);
        free(module->code);
        free(module);
    }
    if (entered)
        card_leave(card, &previous);
    if (card->context.retained)
        card->driver.runtime->context_close(&card->driver, &card->context);
    pthread_mutex_destroy(&card->lock);
}

attnd_status card_enter(const struct card *card, struct context *previous, attnd_error *error)
{
    const struct driver *driver = &card->driver;

    return driver_check(driver, driver->runtime->context_swap(driver, &card->context, previous),
                        "select the GPU", error);
}

void card_leave(const struct card *card, const struct context *previous)
{
    struct context ours;

    card->driver.runtime->context_swap(&card->driver, previous, &ours);
}

static attnd_status find_module(struct card *card, const char *name, const struct loaded_module **found,
                                attnd_error *error)
{
    const struct gpu_module *source = gpu_module_find(card->chip.code_arch, name);

    if (!source)
        return error_set(error, ATTND_UNSUPPORTED, "this build has no module %s for %s", name,
                         card->chip.arch);
    for (*found = card->modules; *found; *found = (*found)->next)
        if ((*found)->source == source)
            return ATTND_OK;

    size_t bytes;
    AUTO_FREE char *code = gpu_module_unpack(source, gpu_chip_find(card->chip.arch), &bytes);
    AUTO_FREE struct loaded_module *module = calloc(1, sizeof *module);
    if (!code || !module)
        return error_no_memory(error);
    TRY(driver_check(&card->driver, card->driver.module_load(&module->handle, code), "load a module", error));
    module->next = card->modules;
    module->source = source;
    module->code = TAKE(code);
    *found = card->modules = TAKE(module);
    return ATTND_OK;
}

static attnd_status load_kernel(struct card *card, const struct gpu_launch *launch,
                                struct loaded_kernel **bucket, attnd_error *error)
{
    const size_t name_bytes = strlen(launch->kernel) + 1;
    AUTO_FREE struct loaded_kernel *kernel = calloc(1, sizeof *kernel + name_bytes);

    if (!kernel)
        return error_no_memory(error);
    memcpy(kernel->name, launch->kernel, name_bytes);
    if (launch->companion)
        TRY(find_module(card, launch->companion, &kernel->module, error));
    TRY(find_module(card, launch->module, &kernel->module, error));
    TRY(driver_check(&card->driver,
                     card->driver.module_function(&kernel->function, kernel->module->handle, kernel->name),
                     "find a kernel", error));
    kernel->next = *bucket;
    *bucket = TAKE(kernel);
    return ATTND_OK;
}

void card_exchange_capture_mode(const struct card *card, int *mode)
{
    if (card->driver.exchange_capture_mode)
        card->driver.exchange_capture_mode(mode);
}

static uint32_t hash_text(uint32_t hash, const char *text)
{
    for (; *text; text++)
        hash = hash * 33 + (unsigned char)*text;
    return hash;
}

static attnd_status find_kernel(struct card *card, const struct gpu_launch *launch, void **function,
                                attnd_error *error)
{
    const struct driver *driver = &card->driver;
    const uint32_t hash = hash_text(hash_text(0, launch->module), launch->kernel);
    struct loaded_kernel **bucket = &card->kernels[hash % CARD_KERNEL_BUCKETS], *kernel = *bucket;

    while (kernel && (strcmp(kernel->name, launch->kernel) != 0 ||
                      strcmp(kernel->module->source->name, launch->module) != 0))
        kernel = kernel->next;
    if (!kernel) {
        int mode = DRIVER_CAPTURE_RELAXED;

        card_exchange_capture_mode(card, &mode);
        attnd_status status = load_kernel(card, launch, bucket, error);
        card_exchange_capture_mode(card, &mode);
        TRY(status);
        kernel = *bucket;
    }
    if (launch->shared_bytes > kernel->shared_bytes && driver->runtime->allow_shared) {
        TRY(driver_check(driver,
                         driver->runtime->allow_shared(driver, kernel->function, launch->shared_bytes),
                         "give a kernel its shared memory", error));
        kernel->shared_bytes = launch->shared_bytes;
    }
    *function = kernel->function;
    return ATTND_OK;
}

attnd_status card_find_kernel(struct card *card, const struct gpu_launch *launch, void **function,
                              attnd_error *error)
{
    pthread_mutex_lock(&card->lock);
    attnd_status status = find_kernel(card, launch, function, error);
    pthread_mutex_unlock(&card->lock);
    return status;
}
