#include "daemon/devices.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/log.h"
#include "os/thread.h"
#include "proto/op/error.h"

static const char *const backend_names[] = {
    [BACKEND_CPU] = "cpu", [BACKEND_HIP] = "hip", [BACKEND_CUDA] = "cuda"};

/* A device that is named twice, as by "auto" and "hip:0", is served once. */
static attnd_status devices_add_one(struct engine *engine, enum device_backend backend, unsigned ordinal,
                                    const struct device_options *options, attnd_error *error)
{
    struct worker *worker;
    char name[32] = "cpu";

    if (backend != BACKEND_CPU)
        snprintf(name, sizeof name, "%s:%u", backend_names[backend], ordinal);
    if (engine_find_device(engine, "device", name, &worker, NULL) == ATTND_OK)
        return ATTND_OK;
    TRY(engine_add_device(engine, backend, ordinal, options, error));
    worker = engine->workers[engine->worker_count - 1];

    const struct device_info *info = &worker->device->info;
    if (backend != BACKEND_CPU)
        thread_confine_near(worker->thread, info->pci_address);
    log_line(LOG_INFO, "serving %s: %s (%s)", info->name, info->model, info->arch);
    return ATTND_OK;
}

/* Whether a GPU that attnd is made for is there, and failed. */
static bool is_gpu_failure(const attnd_error *error)
{
    return error->status != ATTND_OK && error->status != ATTND_NOT_FOUND &&
           error->status != ATTND_UNSUPPORTED;
}

/* Whether a runtime shows a supported GPU that is not integrated. */
static bool has_card(enum device_backend backend, const struct device_options *options)
{
    unsigned count = 0;
    bool is_integrated;

    gpu_device_count(backend, options, &count, NULL);
    while (count-- > 0)
        if (gpu_device_is_integrated(backend, count, options, &is_integrated, NULL) == ATTND_OK &&
            !is_integrated)
            return true;
    return false;
}

/* Every GPU of a runtime that can start. If none can, it fails with the reason of one that has failed,
 * or else the last one's. */
static attnd_status devices_add_all(struct engine *engine, enum device_backend backend, bool cards_only,
                                    const struct device_options *options, attnd_error *error)
{
    unsigned count, started = 0;

    TRY(gpu_device_count(backend, options, &count, error));
    error_set(error, ATTND_NOT_FOUND, "%s shows no GPU; attnctl doctor finds out why",
              backend_names[backend]);
    for (unsigned ordinal = 0; ordinal < count; ordinal++) {
        attnd_error reason = ATTND_ERROR_INIT;
        bool is_integrated = false;

        if (cards_only &&
            gpu_device_is_integrated(backend, ordinal, options, &is_integrated, NULL) == ATTND_OK &&
            is_integrated) {
            log_line(LOG_INFO, "leaving out %s:%u, which is integrated; --device adds it",
                     backend_names[backend], ordinal);
            continue;
        }
        if (devices_add_one(engine, backend, ordinal, options, &reason) == ATTND_OK) {
            started++;
            continue;
        }
        if (count > 1)
            log_line(LOG_WARNING, "leaving out %s:%u: %s", backend_names[backend], ordinal, reason.message);
        if (!is_gpu_failure(error))
            *error = reason;
    }
    return started > 0 ? ATTND_OK : error->status;
}

/* Neither the CPU nor an integrated GPU replaces a card that has failed. A daemon that is restarted while its
 * card is still being reset would stay there for good. */
static attnd_status devices_add_best(struct engine *engine, const struct device_options *options,
                                     attnd_error *error)
{
    attnd_error hip = ATTND_ERROR_INIT, cuda = ATTND_ERROR_INIT;
    bool cards_only = has_card(BACKEND_HIP, options) || has_card(BACKEND_CUDA, options);
    bool has_hip = devices_add_all(engine, BACKEND_HIP, cards_only, options, &hip) == ATTND_OK;
    bool has_cuda = devices_add_all(engine, BACKEND_CUDA, cards_only, options, &cuda) == ATTND_OK;
    const attnd_error *failure = is_gpu_failure(&hip) ? &hip : &cuda;

    if (has_hip || has_cuda)
        return ATTND_OK;
    if (is_gpu_failure(failure))
        return error_set(error, failure->status, "%s; to do without the GPU, start with --device cpu",
                         failure->message);
    log_line(LOG_INFO, "no AMD GPU: %s", hip.message);
    log_line(LOG_INFO, "no NVIDIA GPU: %s", cuda.message);
    return devices_add_one(engine, BACKEND_CPU, 0, options, error);
}

static attnd_status devices_add_at(struct engine *engine, const char *pci_address,
                                   const struct device_options *options, attnd_error *error)
{
    attnd_error hip = ATTND_ERROR_INIT, cuda = ATTND_ERROR_INIT;
    unsigned ordinal;

    if (gpu_device_find(BACKEND_HIP, options, pci_address, &ordinal, &hip) == ATTND_OK)
        return devices_add_one(engine, BACKEND_HIP, ordinal, options, error);
    if (gpu_device_find(BACKEND_CUDA, options, pci_address, &ordinal, &cuda) == ATTND_OK)
        return devices_add_one(engine, BACKEND_CUDA, ordinal, options, error);
    return error_set(error, ATTND_NOT_FOUND, "no GPU is at %s. AMD: %s. NVIDIA: %s", pci_address, hip.message,
                     cuda.message);
}

attnd_status devices_add(struct engine *engine, const char *name, const struct device_options *options,
                         attnd_error *error)
{
    if (strcmp(name, "auto") == 0)
        return devices_add_best(engine, options, error);
    if (strcmp(name, "cpu") == 0)
        return devices_add_one(engine, BACKEND_CPU, 0, options, error);

    for (enum device_backend backend = BACKEND_HIP; backend <= BACKEND_CUDA; backend++) {
        size_t length = strlen(backend_names[backend]);
        char *end;

        if (strcmp(name, backend_names[backend]) == 0)
            return devices_add_all(engine, backend, false, options, error);
        if (strncmp(name, backend_names[backend], length) != 0 || name[length] != ':')
            continue;

        unsigned long ordinal = strtoul(name + length + 1, &end, 10);
        if (end > name + length + 1 && !*end && ordinal <= UINT16_MAX)
            return devices_add_one(engine, backend, (unsigned)ordinal, options, error);
    }
    if (strchr(name, '.') && strchr(name, ':'))
        return devices_add_at(engine, name, options, error);
    return error_set(error, ATTND_INVALID,
                     "--device: is \"%s\" but must be auto, cpu, hip[:N], cuda[:N] or a PCI address", name);
}
