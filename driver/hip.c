/* AMD's runtime, from ROCm 5, 6 or 7. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "driver/driver.h"
#include "driver/hip_abi.h"
#include "kernels/gpu/modules.h"
#include "os/gpu.h"
#include "os/process.h"
#include "proto/op/error.h"

static const struct driver_symbol symbols[] = {HIP_ABI_CALLS(DRIVER_MUST, DRIVER_MAY){0}};

static const char *error_text(const struct driver *driver, int code)
{
    return driver->hip.error_text(code);
}

static bool hides_gpus(void)
{
    return getenv("HIP_VISIBLE_DEVICES") || getenv("ROCR_VISIBLE_DEVICES") ||
           getenv("CUDA_VISIBLE_DEVICES") || getenv("GPU_DEVICE_ORDINAL");
}

static const char *why_no_gpu(void)
{
    const char *obstacle = os_amd_obstacle("");

    if (obstacle)
        return obstacle;
    if (hides_gpus())
        return "check HIP_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES and CUDA_VISIBLE_DEVICES, which hide GPUs";
    return os_hip_library.no_gpu_advice;
}

/* During a reset the kernel still lists the card, but /dev/kfd does not open, and HIP reports no device. The
 * RDNA2 GPU in a Ryzen does not count, since a build of ROCm need not support it. */
static bool misses_gpu(int code)
{
    struct os_amd_gpu gpus[OS_MAX_AMD_GPUS];
    unsigned count = os_amd_obstacle("") || hides_gpus() ? 0 : os_amd_gpus("", gpus);

    (void)code;
    while (count-- > 0) {
        const struct gpu_chip *known = gpu_chip_find(gpus[count].arch);

        if (known && gpu_modules_include(known->code_arch) &&
            !(known->family == GPU_RDNA2 && known->integrated))
            return true;
    }
    return false;
}

/* A second hardware queue keeps an idle RDNA3 or RDNA4 chip at full load. */
static bool wants_one_queue(const char *arch)
{
    return strncmp(arch, "gfx11", strlen("gfx11")) == 0 || strncmp(arch, "gfx12", strlen("gfx12")) == 0;
}

void hip_tune_environment(void)
{
    struct os_amd_gpu gpus[OS_MAX_AMD_GPUS];
    unsigned count = os_amd_gpus("", gpus);
    bool one_queue = count == 0;

    /* Before ROCm 7.13, HIP under WSL2 looks for /dev/kfd alone without this. The rest is for that driver. */
    if (os_gpus_are_wddm("")) {
        process_default_variable("HSA_ENABLE_DXG_DETECTION", "1");
        return;
    }
    while (count-- > 0)
        one_queue |= wants_one_queue(gpus[count].arch);
    /* The limit is for each priority. */
    if (one_queue)
        process_default_variable("GPU_MAX_HW_QUEUES", "1");
    /* Before MI300, kernels otherwise read their arguments from uncached host memory. */
    process_default_variable("HIP_FORCE_DEV_KERNARG", "1");
}

/* HSA_OVERRIDE_GFX_VERSION renames every GPU, so the kernel is asked. `arch` stays if it does not say. */
static attnd_status read_true_arch(const struct driver *driver, int ordinal, char arch[32],
                                   attnd_error *error)
{
    struct os_amd_gpu gpus[OS_MAX_AMD_GPUS];
    char address[32] = "";

    TRY(driver_check(driver, driver->get_pci_address(address, sizeof address - 1, ordinal), "locate the GPU",
                     error));
    for (unsigned i = os_amd_gpus("", gpus); i-- > 0;)
        if (strncasecmp(address, gpus[i].pci_address, strcspn(address, ".") + 1) == 0)
            memcpy(arch, gpus[i].arch, sizeof gpus[i].arch);
    return ATTND_OK;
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

static attnd_status describe(const struct driver *driver, int ordinal, bool portable, struct chip *chip,
                             attnd_error *error)
{
    int integrated = 0, processors = 0, shared_bytes = 0;

    (void)portable;
    TRY(read_arch(driver, ordinal, chip, error));

    const struct gpu_chip *known = gpu_chip_find(chip->arch);
    if (!known)
        return error_set(error, ATTND_UNSUPPORTED,
                         "%s is not supported: attnd runs on " GPU_CHIP_NAMES "; start with --device cpu",
                         chip->arch);
    chip->code_arch = known->code_arch;

    char true_arch[sizeof chip->arch];
    memcpy(true_arch, chip->arch, sizeof true_arch);
    TRY(read_true_arch(driver, ordinal, true_arch, error));

    const struct gpu_chip *true_chip = gpu_chip_find(true_arch);
    if (!true_chip || strcmp(true_chip->code_arch, known->code_arch) != 0)
        return error_set(
            error, ATTND_UNSUPPORTED,
            "%s cannot run the code of %s, which HIP takes it for; unset HSA_OVERRIDE_GFX_VERSION", true_arch,
            chip->arch);

    TRY(driver_attribute(driver, ordinal, HIP_ABI_INTEGRATED, &integrated, error));
    TRY(driver_attribute(driver, ordinal, HIP_ABI_PROCESSORS, &processors, error));
    TRY(driver_attribute(driver, ordinal, HIP_ABI_SHARED_BYTES, &shared_bytes, error));

    chip->target = (struct gpu_target){
        .family = known->family,
        .processors = (uint32_t)processors * known->processor_units,
        .shared_bytes = (uint32_t)shared_bytes,
    };
    /* Before ROCm 6.2, HIP does not mark these. */
    chip->integrated = integrated || true_chip->integrated;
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

static bool has_virtual_memory(const struct driver *driver, int ordinal)
{
    int is_supported;

    return driver->version >= HIP_RELEASE(6, 2) &&
           (driver->get_attribute(&is_supported, HIP_ABI_VIRTUAL_MEMORY, ordinal) != DRIVER_OK ||
            is_supported);
}

/* In ROCm 6.4 before 6.4.2, which is this build, hipMemRelease frees nothing. */
static bool can_export(const struct driver *driver, int ordinal)
{
    const bool leaks = driver->version >= HIP_RELEASE(6, 4) && driver->version < HIP_RELEASE(6, 4) + 43484;

    return has_virtual_memory(driver, ordinal) && !leaks;
}

/* HIP maps whatever length it is told, but the fd is a dma-buf, whose inode has the true one. A client may
 * send any file at all, so its file system must not be asked. */
static int import_fd(const struct driver *driver, int ordinal, os_handle fd, uint64_t bytes, uint64_t *handle)
{
    uint64_t size;

    if (!has_virtual_memory(driver, ordinal))
        return DRIVER_NOT_SUPPORTED;
    if (!os_cached_size(fd, &size) || size < bytes)
        return DRIVER_INVALID_VALUE;
    return driver->handle_import(handle, driver->version >= HIP_RELEASE(7, 1) ? (void *)(intptr_t)fd : &fd,
                                 DRIVER_HANDLE_FD);
}

/* hipMemMap reports success even if it mapped nothing, and before ROCm 7 hipMemUnmap then crashes. */
static void undo_map(const struct driver *driver, uint64_t address, uint64_t bytes)
{
    uint64_t base = 0;
    size_t mapped = 0;

    if (driver->version >= HIP_RELEASE(7, 0) ||
        (driver->get_range(&base, &mapped, address) == DRIVER_OK && base == address && mapped == bytes))
        driver->range_unmap(address, bytes);
}

/* In early ROCm 5, the flag's value was 0. */
static int import_ipc(const struct driver *driver, struct driver_ipc_handle handle, uint64_t *address)
{
    int code = driver->ipc_open(address, handle, DRIVER_IPC_LAZY_PEER_ACCESS);

    return code == DRIVER_INVALID_VALUE && driver->version < HIP_RELEASE(6, 0)
               ? driver->ipc_open(address, handle, 0)
               : code;
}

const struct runtime hip_runtime = {
    .name = "hip",
    .title = "HIP",
    .library = &os_hip_library,
    .ipc_advice = "it must be of a live allocation on this card; without AMD's DKMS driver, set "
                  "HSA_ENABLE_IPC_MODE_LEGACY=0 for both the client and attnd (ROCm 6.3 or later)",
    .symbols = symbols,
    .oldest_version = HIP_RELEASE(5, 0),
    .minor_step = HIP_RELEASE(0, 1),
    .bounce_flags = DRIVER_HOST_MAPPED | HIP_ABI_HOST_COHERENT,
    .mirrors_pinned_pages = true,
    .error_text = error_text,
    .why_no_gpu = why_no_gpu,
    .misses_gpu = misses_gpu,
    .describe = describe,
    .context_open = context_open,
    .context_swap = context_swap,
    .launch = launch_kernel,
    .import_fd = import_fd,
    .can_export = can_export,
    .undo_map = undo_map,
    .import_ipc = import_ipc,
};
