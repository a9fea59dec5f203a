/* NVIDIA's driver library. Its handle for a device is the device's ordinal. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver/cuda_abi.h"
#include "driver/driver.h"
#include "kernels/gpu/modules.h"
#include "os/gpu.h"
#include "proto/op/error.h"

static const struct driver_symbol symbols[] = {CUDA_ABI_CALLS(DRIVER_MUST, DRIVER_MAY){0}};

static const char *error_text(const struct driver *driver, int code)
{
    const char *text = NULL;

    return driver->cuda.error_text(code, &text) == DRIVER_OK && text ? text : "unknown error";
}

static const char *why_no_gpu(void)
{
    const char *obstacle = os_nvidia_obstacle();

    if (obstacle)
        return obstacle;
    if (getenv("CUDA_VISIBLE_DEVICES"))
        return "check CUDA_VISIBLE_DEVICES, which hides GPUs";
    return os_cuda_library.no_gpu_advice;
}

/* Under WDDM no device file shows that the machine has an NVIDIA GPU. */
static bool misses_gpu(int code)
{
    return code != DRIVER_NO_DEVICE && !os_gpus_are_wddm("") && !os_nvidia_obstacle() &&
           !getenv("CUDA_VISIBLE_DEVICES");
}

static attnd_status describe(const struct driver *driver, int ordinal, bool portable, struct chip *chip,
                             attnd_error *error)
{
    int major = 0, minor = 0, integrated = 0, processors = 0, shared_bytes = 0;

    TRY(driver_attribute(driver, ordinal, CUDA_ABI_MAJOR, &major, error));
    TRY(driver_attribute(driver, ordinal, CUDA_ABI_MINOR, &minor, error));
    snprintf(chip->arch, sizeof chip->arch, "sm_%d%d", major, minor);
    if (major < 8)
        return error_set(error, ATTND_UNSUPPORTED,
                         "%s is not supported: attnd runs on sm_80 and later; start with --device cpu",
                         chip->arch);

    TRY(driver_attribute(driver, ordinal, CUDA_ABI_INTEGRATED, &integrated, error));
    TRY(driver_attribute(driver, ordinal, CUDA_ABI_PROCESSORS, &processors, error));
    TRY(driver_attribute(driver, ordinal, CUDA_ABI_SHARED_BYTES, &shared_bytes, error));

    /* Hopper's own instructions are on no other chip, not even a later one. */
    const bool hopper = major == 9 && minor == 0 && !portable && driver->cuda.encode_tensor_map &&
                        gpu_modules_include("sm_90a");
    chip->code_arch = hopper ? "sm_90a" : "sm_80";
    chip->target = (struct gpu_target){
        .family = hopper ? GPU_HOPPER : GPU_AMPERE,
        .processors = (uint32_t)processors,
        .shared_bytes = (uint32_t)shared_bytes,
    };
    chip->integrated = integrated != 0;
    return ATTND_OK;
}

static int context_open(const struct driver *driver, int ordinal, struct context *context)
{
    int current = -1;

    *context = (struct context){.ordinal = ordinal};
    if (driver->cuda.context_get(&context->handle) == DRIVER_OK && context->handle &&
        driver->cuda.context_device(&current) == DRIVER_OK && current == ordinal)
        return DRIVER_OK;

    int code = driver->cuda.context_retain(&context->handle, ordinal);
    context->retained = code == DRIVER_OK;
    return code;
}

static void context_close(const struct driver *driver, const struct context *context)
{
    driver->cuda.context_release(context->ordinal);
}

static int context_swap(const struct driver *driver, const struct context *next, struct context *previous)
{
    int code = driver->cuda.context_get(&previous->handle);

    return code != DRIVER_OK || previous->handle == next->handle ? code
                                                                 : driver->cuda.context_set(next->handle);
}

/* The driver must place the struct. It does not always start a kernel's parameters: one that holds a tensor
 * map is aligned to 64 bytes, which on Hopper puts it 48 bytes in. */
static int launch_kernel(const struct driver *driver, void *function, const struct gpu_launch *launch,
                         void *stream)
{
    void *arguments[] = {(void *)launch->arguments};

    return driver->launch(function, launch->blocks, 1, 1, launch->threads, 1, 1, launch->shared_bytes, stream,
                          arguments, NULL);
}

/* CUDA refuses to map more than the allocation holds. */
static int import_fd(const struct driver *driver, int ordinal, os_handle fd, uint64_t bytes, uint64_t *handle)
{
    (void)ordinal, (void)bytes;
    return driver->handle_import(handle, (void *)(intptr_t)fd, DRIVER_HANDLE_FD);
}

static bool can_export(const struct driver *driver, int ordinal)
{
    int is_supported = 0;

    return driver->get_attribute(&is_supported, CUDA_ABI_EXPORTS_FDS, ordinal) == DRIVER_OK && is_supported;
}

static void undo_map(const struct driver *driver, uint64_t address, uint64_t bytes)
{
    driver->range_unmap(address, bytes);
}

static int import_ipc(const struct driver *driver, struct driver_ipc_handle handle, uint64_t *address)
{
    return driver->ipc_open(address, handle, DRIVER_IPC_LAZY_PEER_ACCESS);
}

static int allow_shared(const struct driver *driver, void *function, uint32_t bytes)
{
    return driver->cuda.set_function_attribute(function, CUDA_ABI_FUNCTION_SHARED_BYTES, (int)bytes);
}

static int map_type(uint32_t type)
{
    if (type == TYPE_FP32)
        return CUDA_ABI_MAP_FP32;
    return type == TYPE_BF16 ? CUDA_ABI_MAP_BF16 : CUDA_ABI_MAP_FP16;
}

static int map_swizzle(uint32_t bytes)
{
    switch (bytes) {
    case 32:
        return CUDA_ABI_MAP_SWIZZLE_32;
    case 64:
        return CUDA_ABI_MAP_SWIZZLE_64;
    case 128:
        return CUDA_ABI_MAP_SWIZZLE_128;
    default:
        return 0;
    }
}

/* No interleaving, and zeros beyond the tensor's edge. */
static int encode_tensor_map(const struct driver *driver, const struct gpu_tensor_map *map,
                             unsigned char encoded[128])
{
    static const uint32_t every_element[] = {1, 1, 1, 1, 1};
    _Alignas(128) unsigned char aligned[128] = {0};
    int code = driver->cuda.encode_tensor_map(aligned, map_type(map->type), map->rank, map->address,
                                              map->shape, map->stride_bytes + 1, map->box, every_element, 0,
                                              map_swizzle(map->swizzle_bytes), CUDA_ABI_MAP_PROMOTE_128, 0);

    memcpy(encoded, aligned, sizeof aligned);
    return code;
}

const struct runtime cuda_runtime = {
    .name = "cuda",
    .title = "CUDA",
    .library = &os_cuda_library,
    .ipc_advice = "it must be of a live allocation on this card",
    .symbols = symbols,
    .oldest_version = CUDA_RELEASE(11, 7), /* the first that reads the kernels' PTX 7.7 */
    .minor_step = CUDA_RELEASE(0, 1),
    .bounce_flags = DRIVER_HOST_MAPPED,
    .error_text = error_text,
    .why_no_gpu = why_no_gpu,
    .misses_gpu = misses_gpu,
    .describe = describe,
    .context_open = context_open,
    .context_close = context_close,
    .context_swap = context_swap,
    .launch = launch_kernel,
    .import_fd = import_fd,
    .can_export = can_export,
    .undo_map = undo_map,
    .import_ipc = import_ipc,
    .allow_shared = allow_shared,
    .encode_tensor_map = encode_tensor_map,
};
