/* AMD's runtime, from ROCm 5, 6 or 7. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "driver/driver.h"
#include "driver/hip_abi.h"
#include "os/gpu.h"
#include "proto/op/error.h"

static const struct driver_symbol symbols[] = {HIP_ABI_CALLS(DRIVER_MUST, DRIVER_MAY){0}};

static const char *error_text(const struct driver *driver, int code)
{
    return driver->hip.error_text(code);
}

static const char *why_no_gpu(void)
{
    const char *obstacle = os_amd_obstacle();

    if (obstacle)
        return obstacle;
    if (getenv("HIP_VISIBLE_DEVICES") || getenv("ROCR_VISIBLE_DEVICES"))
        return "check HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES, which hide GPUs";
    return "see whether rocminfo lists the card";
}

static attnd_status read_arch(const struct driver *driver, int ordinal, struct chip *chip, attnd_error *error)
{
    _Alignas(8) char properties[HIP_ABI_PROPERTIES_BYTES] = {0};
    const bool recent = driver->hip.get_properties != NULL;
    const char *name = properties + (recent ? HIP_ABI_ARCH_OFFSET : HIP_ABI_ARCH_OFFSET_BEFORE_6);
    int (*get)(void *, int) = recent ? driver->hip.get_properties : driver->hip.get_properties_before_6;

    TRY(driver_check(driver, get ? get(properties, ordinal) : DRIVER_INVALID_VALUE, "describe the GPU",
                     error));
    /* Features follow the name, as in gfx90a:sramecc+:xnack-. */
    snprintf(chip->arch, sizeof chip->arch, "%.*s", (int)strcspn(name, ":"), name);
    return ATTND_OK;
}

static attnd_status refuse(const char *arch, attnd_error *error)
{
    const bool has_matrix_cores = strcmp(arch, "gfx908") == 0 || strcmp(arch, "gfx940") >= 0 ||
                                  strncmp(arch, "gfx11", 5) == 0 || strncmp(arch, "gfx12", 5) == 0;

    return error_set(error, ATTND_UNSUPPORTED,
                     "%s %s: attnd runs on gfx90a and gfx1100 to gfx1103; start with --device cpu", arch,
                     has_matrix_cores ? "is not supported" : "has no matrix cores");
}

static attnd_status describe(const struct driver *driver, int ordinal, bool portable, struct chip *chip,
                             attnd_error *error)
{
    static const char *const supported[] = {"gfx90a", "gfx1100", "gfx1101", "gfx1102", "gfx1103"};
    int integrated = 0, processors = 0, shared_bytes = 0;

    (void)portable;
    TRY(read_arch(driver, ordinal, chip, error));
    for (size_t i = 0; i < ARRAY_SIZE(supported); i++)
        if (strcmp(chip->arch, supported[i]) == 0)
            chip->code_arch = supported[i];
    if (!chip->code_arch)
        return refuse(chip->arch, error);

    TRY(driver_attribute(driver, ordinal, HIP_ABI_INTEGRATED, &integrated, error));
    TRY(driver_attribute(driver, ordinal, HIP_ABI_PROCESSORS, &processors, error));
    TRY(driver_attribute(driver, ordinal, HIP_ABI_SHARED_BYTES, &shared_bytes, error));

    /* On RDNA, HIP counts workgroup processors, which are two compute units each. */
    const bool cdna = strcmp(chip->arch, "gfx90a") == 0;
    chip->target = (struct gpu_target){
        .family = cdna ? GPU_CDNA2 : GPU_RDNA3,
        .processors = (uint32_t)processors * (cdna ? 1 : 2),
        .shared_bytes = (uint32_t)shared_bytes,
    };
    chip->integrated = integrated != 0;
    return ATTND_OK;
}

/* HIP has one context for each GPU, which is always there. */
static int context_open(const struct driver *driver, int ordinal, struct context *context)
{
    (void)driver;
    *context = (struct context){.ordinal = ordinal};
    return DRIVER_OK;
}

static int context_swap(const struct driver *driver, const struct context *next, struct context *previous)
{
    int code = driver->hip.get_device(&previous->ordinal);

    return code != DRIVER_OK || previous->ordinal == next->ordinal ? code
                                                                   : driver->hip.set_device(next->ordinal);
}

static int launch_kernel(const struct driver *driver, void *function, const struct gpu_launch *launch,
                         void *stream)
{
    size_t bytes = launch->argument_bytes;
    void *extra[] = {(void *)HIP_ABI_LAUNCH_BUFFER, (void *)launch->arguments,
                     (void *)HIP_ABI_LAUNCH_BUFFER_SIZE, &bytes, (void *)HIP_ABI_LAUNCH_END};

    return driver->launch(function, launch->blocks, 1, 1, launch->threads, 1, 1, launch->shared_bytes, stream,
                          NULL, extra);
}

/* HIP maps whatever length it is told, but the fd is a dma-buf, whose inode has the true one. A client may
 * send any file at all, so its file system must not be asked. */
static int import_fd(const struct driver *driver, os_handle fd, uint64_t bytes, uint64_t *handle)
{
    uint64_t size;

    if (!os_cached_size(fd, &size) || size < bytes)
        return DRIVER_INVALID_VALUE;
    return driver->handle_import(handle, driver->version >= HIP_RELEASE(7, 1) ? (void *)(intptr_t)fd : &fd,
                                 DRIVER_HANDLE_FD);
}

const struct runtime hip_runtime = {
    .name = "hip",
    .title = "HIP",
    .library = "libamdhip64.so",
    .places = (const char *const[]){"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5",
                                    "/opt/rocm/lib/libamdhip64.so.7", "/opt/rocm/lib/libamdhip64.so.6",
                                    "/opt/rocm/lib/libamdhip64.so.5", NULL},
    .root_variable = "ROCM_PATH",
    .remedy =
        "install the HIP runtime of ROCm 5, 6 or 7, set ROCM_PATH, or name the library with --hip-library",
    .symbols = symbols,
    .oldest_version = HIP_RELEASE(5, 0),
    .bounce_flags = DRIVER_HOST_MAPPED | HIP_ABI_HOST_COHERENT,
    .pinning_needs_trust = true,
    .error_text = error_text,
    .why_no_gpu = why_no_gpu,
    .describe = describe,
    .context_open = context_open,
    .context_swap = context_swap,
    .launch = launch_kernel,
    .import_fd = import_fd,
};
