/* The device interface on a GPU. Each slice runs in a slot. Memory comes from the pool, or is a client's and
 * mapped. */
#include <assert.h>
#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "base/cleanup.h"
#include "daemon/device/gpu/copier.h"
#include "daemon/device/gpu/mapping.h"
#include "daemon/device/gpu/work.h"
#include "proto/op/error.h"

#define SLOTS (GPU_DEPTH + 1)

/* Below this, pinning a buffer takes longer than copying it many times over. */
#define PIN_FROM_BYTES MIB

/* More than any card's last cache, and what Triton's do_bench writes. */
#define FLUSH_BYTES (256 * MIB)

/* Unmapping is deferred until the card is idle. A deferred mapping counts towards no quota, so they are
 * bounded. */
#define MOST_DEFERRED_MAPPINGS 64
#define MOST_DEFERRED_BYTES GIB

struct gpu {
    struct device device;
    struct card card;
    struct pool pool;
    struct copier copier;
    struct gpu_slot slots[SLOTS];
    unsigned in_flight;

    struct list deferred; /* of mappings */
    unsigned deferred_count;
    uint64_t deferred_bytes;
};

static struct gpu *gpu_of(struct device *device)
{
    return CONTAINER_OF(device, struct gpu, device);
}

static void unmap_deferred(struct gpu *gpu)
{
    list_for_each_safe (struct mapping, mapping, &gpu->deferred, link)
        mapping_free(&gpu->card, mapping);
    list_init(&gpu->deferred);
    gpu->deferred_count = 0;
    gpu->deferred_bytes = 0;
}

static attnd_status gpu_allocate(struct device *device, uint64_t bytes, struct memory **memory,
                                 attnd_error *error)
{
    struct block *block = NULL;

    TRY(pool_take_zeroed(&gpu_of(device)->pool, bytes, &block, error));
    *memory = &block->memory;
    return ATTND_OK;
}

static attnd_status gpu_allocate_exported(struct device *device, uint64_t bytes, struct memory **memory,
                                          os_handle *fd, attnd_error *error)
{
    struct gpu *gpu = gpu_of(device);
    struct mapping *mapping = NULL;
    attnd_status status = mapping_export(&gpu->card, bytes, &mapping, fd, error);

    if (status == ATTND_NO_MEMORY && gpu->pool.idle_bytes > 0) {
        pool_trim(&gpu->pool, 0);
        status = mapping_export(&gpu->card, bytes, &mapping, fd, error);
    }
    TRY(status);
    status = copier_zero(&gpu->copier, mapping->card_address, bytes, error);
    if (status == ATTND_OK) {
        *memory = &mapping->memory;
    } else {
        os_close(fd);
        mapping_free(&gpu->card, mapping);
    }
    return status;
}

static attnd_status gpu_pin(struct device *device, void *host, uint64_t bytes, struct memory **memory,
                            attnd_error *error)
{
    return mapping_pin(&gpu_of(device)->card, host, bytes, memory, error);
}

static attnd_status gpu_import(struct device *device, const struct import *import, struct memory **memory,
                               attnd_error *error)
{
    struct context previous;

    TRY(card_enter(&gpu_of(device)->card, &previous, error));
    return mapping_import(&gpu_of(device)->card, import, memory, error);
}

static void gpu_free(struct device *device, struct memory *memory)
{
    struct gpu *gpu = gpu_of(device);

    if (memory->kind == MEMORY_DEVICE) {
        pool_give(&gpu->pool, CONTAINER_OF(memory, struct block, memory));
        return;
    }
    /* A slab is freed at once: the allocation that evicted its pages is waiting for the memory. */
    if (memory->kind == MEMORY_EXPORTED) {
        mapping_free(&gpu->card, mapping_of(memory));
        return;
    }
    list_append(&gpu->deferred, &mapping_of(memory)->link);
    gpu->deferred_count++;
    gpu->deferred_bytes += memory->bytes;
    if (gpu->in_flight == 0 || gpu->deferred_count > MOST_DEFERRED_MAPPINGS ||
        gpu->deferred_bytes > MOST_DEFERRED_BYTES)
        unmap_deferred(gpu);
}

static void gpu_trim(struct device *device)
{
    unmap_deferred(gpu_of(device));
    pool_trim(&gpu_of(device)->pool, 0);
    copier_trim(&gpu_of(device)->copier);
}

static attnd_status gpu_copy(struct device *device, const struct byte_copies *copies, attnd_error *error)
{
    return copier_copy(&gpu_of(device)->copier, copies, error);
}

static attnd_status gpu_prepare(struct device *device, struct work *work, attnd_error *error)
{
    return gpu_work_prepare(&gpu_of(device)->card, work, error);
}

static attnd_status gpu_take_scratch(struct device *device, struct work *work, attnd_error *error)
{
    return gpu_work_take_scratch(&gpu_of(device)->pool, work, error);
}

static void gpu_launch(struct device *device, struct slice *slice)
{
    struct gpu *gpu = gpu_of(device);
    struct gpu_slot *slot = gpu->slots;

    assert(gpu->in_flight < SLOTS);
    while (slot->busy)
        slot++;
    slot_begin(slot, slice->urgent);
    gpu_work_launch(slot, slice, MIN(FLUSH_BYTES, device->info.memory_bytes / 16));
    slot_commit(slot);
    slice->state = slot;
    gpu->in_flight++;
}

static bool gpu_reap(struct device *device, struct slice *slice)
{
    struct gpu_slot *slot = slice->state;

    if (!slot_poll(slot))
        return false;
    gpu_work_complete(slot, slice);
    gpu_of(device)->in_flight--;
    return true;
}

static void gpu_release(struct device *device, struct work *work)
{
    gpu_work_release(&gpu_of(device)->pool, work);
}

static void gpu_close(struct device *device)
{
    struct gpu *gpu = gpu_of(device);

    for (unsigned i = 0; i < SLOTS; i++)
        slot_close(&gpu->slots[i]);
    unmap_deferred(gpu);
    copier_trim(&gpu->copier);
    pool_close(&gpu->pool);
    card_close(&gpu->card);
    free(gpu);
}

static const struct device_ops gpu_ops = {
    .allocate = gpu_allocate,
    .allocate_exported = gpu_allocate_exported,
    .pin = gpu_pin,
    .import = gpu_import,
    .free = gpu_free,
    .trim = gpu_trim,
    .copy = gpu_copy,
    .prepare = gpu_prepare,
    .take_scratch = gpu_take_scratch,
    .launch = gpu_launch,
    .reap = gpu_reap,
    .release = gpu_release,
    .close = gpu_close,
};

static const struct runtime *runtime_of(enum device_backend backend)
{
    return backend == BACKEND_HIP ? &hip_runtime : &cuda_runtime;
}

static const char *library_of(enum device_backend backend, const struct device_options *options)
{
    return backend == BACKEND_HIP ? options->hip_library : NULL;
}

/* CUDA writes it in capitals, and sysfs does not. */
static attnd_status read_pci_address(const struct driver *driver, int ordinal, char address[32],
                                     attnd_error *error)
{
    memset(address, 0, 32);
    TRY(driver_check(driver, driver->get_pci_address(address, 31, ordinal), "locate the GPU", error));
    for (char *letter = address; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    return ATTND_OK;
}

static attnd_status describe(const struct card *card, struct device_info *info, attnd_error *error)
{
    const struct driver *driver = &card->driver;
    const int ordinal = card->context.ordinal;
    size_t memory_bytes = 0;

    *info = (struct device_info){
        .shares_host_memory = card->chip.integrated,
        .is_integrated = card->chip.integrated,
        .pinning_needs_trust = driver->runtime->mirrors_pinned_pages,
        .pin_from_bytes = card->chip.integrated ? 0 : PIN_FROM_BYTES,
        .slice_ns = GPU_SLICE_NS,
        .depth = GPU_DEPTH,
    };
    snprintf(info->name, sizeof info->name, "%s:%d", driver->runtime->name, ordinal);
    snprintf(info->arch, sizeof info->arch, "%s", card->chip.arch);
    snprintf(info->runtime, sizeof info->runtime, "%s", driver->release);
    TRY(driver_check(driver, driver->get_name(info->model, sizeof info->model - 1, ordinal), "name the GPU",
                     error));
    TRY(driver_check(driver, driver->get_memory(&memory_bytes, ordinal), "measure the GPU's memory", error));
    info->memory_bytes = memory_bytes;
    return read_pci_address(driver, ordinal, info->pci_address, error);
}

/* The card stays entered for as long as the thread lives. */
static attnd_status start(struct gpu *gpu, const struct device_options *options, attnd_error *error)
{
    const struct driver *driver = &gpu->card.driver;
    struct context previous;
    int priorities[2];

    TRY(card_enter(&gpu->card, &previous, error));
    TRY(describe(&gpu->card, &gpu->device.info, error));
    if (!options->exports_nothing && shareable_can_be_made(&gpu->card))
        gpu->device.info.export_granule = SHAREABLE_GRANULE;
    TRY(driver_check(driver, driver->get_priorities(&priorities[false], &priorities[true]), "rank streams",
                     error));
    /* HIP has a level below the usual one, at which other processes' kernels would starve ours. */
    priorities[false] = MIN(priorities[false], 0);

    /* Urgent slices wait for zeroing too. */
    TRY(pool_open(&gpu->pool, &gpu->card, gpu->device.info.memory_bytes / 8, priorities[true], error));
    for (unsigned i = 0; i < SLOTS; i++)
        TRY(slot_open(&gpu->slots[i], &gpu->pool, priorities, error));
    return ATTND_OK;
}

attnd_status gpu_device_open(enum device_backend backend, unsigned ordinal,
                             const struct device_options *options, struct device **device, attnd_error *error)
{
    AUTO_FREE struct gpu *gpu = calloc(1, sizeof *gpu);

    if (!gpu)
        return error_no_memory(error);
    gpu->device.ops = &gpu_ops;
    gpu->copier.pool = &gpu->pool;
    list_init(&gpu->deferred);
    TRY(card_open(&gpu->card, runtime_of(backend), library_of(backend, options), ordinal, options->portable,
                  error));

    const attnd_status status = start(gpu, options, error);
    *device = &TAKE(gpu)->device;
    if (status != ATTND_OK)
        gpu_close(TAKE(*device));
    return status;
}

attnd_status gpu_device_count(enum device_backend backend, const struct device_options *options,
                              unsigned *count, attnd_error *error)
{
    struct driver driver;

    return driver_open(&driver, runtime_of(backend), library_of(backend, options), count, error);
}

attnd_status gpu_device_is_integrated(enum device_backend backend, unsigned ordinal,
                                      const struct device_options *options, bool *is_integrated,
                                      attnd_error *error)
{
    struct driver driver;
    struct chip chip = {0};
    unsigned count;

    TRY(driver_open(&driver, runtime_of(backend), library_of(backend, options), &count, error));
    TRY(driver.runtime->describe(&driver, (int)ordinal, options->portable, &chip, error));
    *is_integrated = chip.integrated;
    return ATTND_OK;
}

attnd_status gpu_device_find(enum device_backend backend, const struct device_options *options,
                             const char *pci_address, unsigned *ordinal, attnd_error *error)
{
    struct driver driver;
    unsigned count = 0;
    char address[32];

    TRY(driver_open(&driver, runtime_of(backend), library_of(backend, options), &count, error));
    for (*ordinal = 0; *ordinal < count; ++*ordinal) {
        TRY(read_pci_address(&driver, (int)*ordinal, address, error));
        if (strcasecmp(address, pci_address) == 0)
            return ATTND_OK;
    }
    return error_set(error, ATTND_NOT_FOUND, "%s shows no GPU at %s", driver.runtime->title, pci_address);
}
