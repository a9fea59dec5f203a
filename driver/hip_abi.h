/* What hip.c takes from HIP's headers, beyond the numbers in driver.h. A test compares both with the
 * headers where they are installed. */
#pragma once

/* hipRuntimeGetVersion() gives this, plus a build number. */
#define HIP_RELEASE(major, minor) ((major) * 10000000 + (minor) * 100000)

enum {
    HIP_ABI_INTEGRATED = 16,
    HIP_ABI_PROCESSORS = 63,
    HIP_ABI_SHARED_BYTES = 74,
    HIP_ABI_VIRTUAL_MEMORY = 89,

    HIP_ABI_HOST_COHERENT = 0x40000000,
    HIP_ABI_LAUNCH_BUFFER = 1,
    HIP_ABI_LAUNCH_BUFFER_SIZE = 2,
    HIP_ABI_LAUNCH_END = 3,

    /* hipDeviceProp_t, and where gcnArchName lies in it. */
    HIP_ABI_PROPERTIES_BYTES = 1472,
    HIP_ABI_ARCH_OFFSET = 1160,
    HIP_ABI_PROPERTIES_BYTES_BEFORE_6 = 792,
    HIP_ABI_ARCH_OFFSET_BEFORE_6 = 396,
};

/* Each field of struct driver with its function, which the library MUST or MAY have. */
#define HIP_ABI_CALLS(MUST, MAY)                                   \
    MUST(init, hipInit)                                            \
    MUST(get_version, hipRuntimeGetVersion)                        \
    MUST(get_count, hipGetDeviceCount)                             \
    MUST(get_name, hipDeviceGetName)                               \
    MUST(get_pci_address, hipDeviceGetPCIBusId)                    \
    MUST(get_memory, hipDeviceTotalMem)                            \
    MUST(get_attribute, hipDeviceGetAttribute)                     \
    MUST(get_priorities, hipDeviceGetStreamPriorityRange)          \
    MUST(allocate, hipMalloc)                                      \
    MUST(free, hipFree)                                            \
    MUST(host_allocate, hipHostMalloc)                             \
    MUST(host_free, hipHostFree)                                   \
    MUST(host_register, hipHostRegister)                           \
    MUST(host_unregister, hipHostUnregister)                       \
    MUST(host_address, hipHostGetDevicePointer)                    \
    MUST(stream_create, hipStreamCreateWithPriority)               \
    MUST(stream_destroy, hipStreamDestroy)                         \
    MUST(stream_query, hipStreamQuery)                             \
    MUST(stream_synchronize, hipStreamSynchronize)                 \
    MUST(stream_wait, hipStreamWaitEvent)                          \
    MUST(copy_in, hipMemcpyHtoDAsync)                              \
    MUST(copy_out, hipMemcpyDtoHAsync)                             \
    MUST(fill, hipMemsetD8Async)                                   \
    MUST(event_create, hipEventCreateWithFlags)                    \
    MUST(event_destroy, hipEventDestroy)                           \
    MUST(event_record, hipEventRecord)                             \
    MUST(event_query, hipEventQuery)                               \
    MUST(event_elapsed, hipEventElapsedTime)                       \
    MUST(module_load, hipModuleLoadData)                           \
    MUST(module_unload, hipModuleUnload)                           \
    MUST(module_function, hipModuleGetFunction)                    \
    MUST(launch, hipModuleLaunchKernel)                            \
    MUST(ipc_open, hipIpcOpenMemHandle)                            \
    MUST(ipc_close, hipIpcCloseMemHandle)                          \
    MUST(get_range, hipMemGetAddressRange)                         \
    MAY(clear_error, hipGetLastError)                              \
    MAY(exchange_capture_mode, hipThreadExchangeStreamCaptureMode) \
    MAY(handle_create, hipMemCreate)                               \
    MAY(handle_export, hipMemExportToShareableHandle)              \
    MAY(handle_import, hipMemImportFromShareableHandle)            \
    MAY(handle_release, hipMemRelease)                             \
    MAY(range_reserve, hipMemAddressReserve)                       \
    MAY(range_free, hipMemAddressFree)                             \
    MAY(range_map, hipMemMap)                                      \
    MAY(range_unmap, hipMemUnmap)                                  \
    MAY(range_allow, hipMemSetAccess)                              \
    MUST(hip.error_text, hipGetErrorString)                        \
    MUST(hip.get_device, hipGetDevice)                             \
    MUST(hip.set_device, hipSetDevice)                             \
    MAY(hip.is_capturing, hipStreamIsCapturing)                    \
    MAY(hip.get_properties, hipGetDevicePropertiesR0600)           \
    MAY(hip.get_properties_before_6, hipGetDeviceProperties)
