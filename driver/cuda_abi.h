/* What cuda.c takes from CUDA's header, beyond the numbers in driver.h. A test compares both with the header
 * where it is installed. */
#pragma once

/* What cuDriverGetVersion() gives. */
#define CUDA_RELEASE(major, minor) ((major) * 1000 + (minor) * 10)

enum {
    CUDA_ABI_PROCESSORS = 16,
    CUDA_ABI_INTEGRATED = 18,
    CUDA_ABI_MAJOR = 75,
    CUDA_ABI_MINOR = 76,
    CUDA_ABI_SHARED_BYTES = 97,
    CUDA_ABI_EXPORTS_FDS = 103,

    CUDA_ABI_FUNCTION_SHARED_BYTES = 8,

    CUDA_ABI_MAP_FP16 = 6,
    CUDA_ABI_MAP_FP32 = 7,
    CUDA_ABI_MAP_BF16 = 9,
    CUDA_ABI_MAP_SWIZZLE_32 = 1,
    CUDA_ABI_MAP_SWIZZLE_64 = 2,
    CUDA_ABI_MAP_SWIZZLE_128 = 3,
    CUDA_ABI_MAP_PROMOTE_128 = 2,
};

/* Each field of struct driver with its function, which the library MUST or MAY have. */
#define CUDA_ABI_CALLS(MUST, MAY)                                  \
    MUST(init, cuInit)                                             \
    MUST(get_version, cuDriverGetVersion)                          \
    MUST(get_count, cuDeviceGetCount)                              \
    MUST(get_name, cuDeviceGetName)                                \
    MUST(get_pci_address, cuDeviceGetPCIBusId)                     \
    MUST(get_memory, cuDeviceTotalMem_v2)                          \
    MUST(get_attribute, cuDeviceGetAttribute)                      \
    MUST(get_priorities, cuCtxGetStreamPriorityRange)              \
    MUST(allocate, cuMemAlloc_v2)                                  \
    MUST(free, cuMemFree_v2)                                       \
    MUST(host_allocate, cuMemHostAlloc)                            \
    MUST(host_free, cuMemFreeHost)                                 \
    MUST(host_register, cuMemHostRegister_v2)                      \
    MUST(host_unregister, cuMemHostUnregister)                     \
    MUST(host_address, cuMemHostGetDevicePointer_v2)               \
    MUST(stream_create, cuStreamCreateWithPriority)                \
    MUST(stream_destroy, cuStreamDestroy_v2)                       \
    MUST(stream_query, cuStreamQuery)                              \
    MUST(stream_synchronize, cuStreamSynchronize)                  \
    MUST(stream_wait, cuStreamWaitEvent)                           \
    MUST(copy_in, cuMemcpyHtoDAsync_v2)                            \
    MUST(copy_out, cuMemcpyDtoHAsync_v2)                           \
    MUST(fill, cuMemsetD8Async)                                    \
    MUST(event_create, cuEventCreate)                              \
    MUST(event_destroy, cuEventDestroy_v2)                         \
    MUST(event_record, cuEventRecord)                              \
    MUST(event_query, cuEventQuery)                                \
    MUST(event_elapsed, cuEventElapsedTime)                        \
    MUST(module_load, cuModuleLoadData)                            \
    MUST(module_unload, cuModuleUnload)                            \
    MUST(module_function, cuModuleGetFunction)                     \
    MUST(launch, cuLaunchKernel)                                   \
    MUST(ipc_open, cuIpcOpenMemHandle_v2)                          \
    MUST(ipc_close, cuIpcCloseMemHandle)                           \
    MUST(get_range, cuMemGetAddressRange_v2)                       \
    MUST(exchange_capture_mode, cuThreadExchangeStreamCaptureMode) \
    MAY(stream_write, cuStreamWriteValue32_v2)                     \
    MAY(handle_create, cuMemCreate)                                \
    MAY(handle_export, cuMemExportToShareableHandle)               \
    MUST(handle_import, cuMemImportFromShareableHandle)            \
    MUST(handle_release, cuMemRelease)                             \
    MUST(range_reserve, cuMemAddressReserve)                       \
    MUST(range_free, cuMemAddressFree)                             \
    MUST(range_map, cuMemMap)                                      \
    MUST(range_unmap, cuMemUnmap)                                  \
    MUST(range_allow, cuMemSetAccess)                              \
    MUST(cuda.error_text, cuGetErrorString)                        \
    MUST(cuda.context_retain, cuDevicePrimaryCtxRetain)            \
    MUST(cuda.context_release, cuDevicePrimaryCtxRelease_v2)       \
    MUST(cuda.context_get, cuCtxGetCurrent)                        \
    MUST(cuda.context_set, cuCtxSetCurrent)                        \
    MUST(cuda.context_device, cuCtxGetDevice)                      \
    MUST(cuda.set_function_attribute, cuFuncSetAttribute)          \
    MAY(cuda.encode_tensor_map, cuTensorMapEncodeTiled)
