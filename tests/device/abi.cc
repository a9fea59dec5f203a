/* Compiles only if the driver table agrees with a runtime's real header. It is C++ for the sake of taking a
 * function's type apart. check-abi defines CHECK_HIP or CHECK_CUDA. */
#include <cstddef>
#include <type_traits>

#define _Static_assert static_assert
#include "driver/driver.h"

#define SAME(ours, theirs) static_assert((long)(ours) == (long)(theirs), #ours " is not " #theirs)

template <class T> constexpr size_t pointee_bytes()
{
    using U = std::remove_pointer_t<T>;
    if constexpr (std::is_pointer_v<T> && std::is_scalar_v<U>)
        return sizeof(U);
    return 0;
}

/* Alike to the calling convention, and in how much is read or written through a pointer to a number. */
template <class A, class B>
constexpr bool alike =
    sizeof(A) == sizeof(B) && std::is_floating_point_v<A> == std::is_floating_point_v<B> &&
    (!pointee_bytes<A>() || !pointee_bytes<B>() || pointee_bytes<A>() == pointee_bytes<B>());

template <class R, class... A, class S, class... B> constexpr bool callable_as(R (*)(A...), S (*)(B...))
{
    return alike<R, S> && (alike<A, B> && ...);
}

#define CHECK_CALL(field, name) static_assert(callable_as(driver{}.field, name), #name " differs");

#ifdef CHECK_HIP
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>

#include "driver/hip_abi.h"

#if HIP_VERSION_MAJOR >= 6
SAME(HIP_ABI_PROPERTIES_BYTES, sizeof(hipDeviceProp_t));
SAME(HIP_ABI_ARCH_OFFSET, offsetof(hipDeviceProp_t, gcnArchName));
SAME(DRIVER_IPC_LAZY_PEER_ACCESS, hipIpcMemLazyEnablePeerAccess);
SAME(sizeof(driver_allocation), sizeof(hipMemAllocationProp));
SAME(offsetof(driver_allocation, location), offsetof(hipMemAllocationProp, location));
SAME(HIP_ABI_VIRTUAL_MEMORY, hipDeviceAttributeVirtualMemoryManagementSupported);
#else
#define hipGetDevicePropertiesR0600 hipGetDeviceProperties
SAME(HIP_ABI_PROPERTIES_BYTES_BEFORE_6, sizeof(hipDeviceProp_t));
SAME(HIP_ABI_ARCH_OFFSET_BEFORE_6, offsetof(hipDeviceProp_t, gcnArchName));
#endif
HIP_ABI_CALLS(CHECK_CALL, CHECK_CALL)
SAME(HIP_RELEASE(HIP_VERSION_MAJOR, HIP_VERSION_MINOR) + HIP_VERSION_PATCH, HIP_VERSION);
SAME(HIP_ABI_INTEGRATED, hipDeviceAttributeIntegrated);
SAME(HIP_ABI_PROCESSORS, hipDeviceAttributeMultiprocessorCount);
SAME(HIP_ABI_SHARED_BYTES, hipDeviceAttributeMaxSharedMemoryPerBlock);
SAME(HIP_ABI_HOST_COHERENT, hipHostMallocCoherent);
#define BOTH(ours, hip, cuda) SAME(ours, hip)
#else
#include <cuda.h>

#include "driver/cuda_abi.h"

CUDA_ABI_CALLS(CHECK_CALL, CHECK_CALL)
SAME(DRIVER_IPC_LAZY_PEER_ACCESS, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
SAME(CUDA_ABI_PROCESSORS, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
SAME(CUDA_ABI_INTEGRATED, CU_DEVICE_ATTRIBUTE_INTEGRATED);
SAME(CUDA_ABI_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
SAME(CUDA_ABI_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
SAME(CUDA_ABI_SHARED_BYTES, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
SAME(CUDA_ABI_EXPORTS_FDS, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
SAME(sizeof(driver_allocation), sizeof(CUmemAllocationProp));
SAME(offsetof(driver_allocation, location), offsetof(CUmemAllocationProp, location));
SAME(CUDA_ABI_FUNCTION_SHARED_BYTES, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
SAME(CUDA_ABI_MAP_FP16, CU_TENSOR_MAP_DATA_TYPE_FLOAT16);
SAME(CUDA_ABI_MAP_FP32, CU_TENSOR_MAP_DATA_TYPE_FLOAT32);
SAME(CUDA_ABI_MAP_BF16, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16);
SAME(CUDA_ABI_MAP_SWIZZLE_32, CU_TENSOR_MAP_SWIZZLE_32B);
SAME(CUDA_ABI_MAP_SWIZZLE_64, CU_TENSOR_MAP_SWIZZLE_64B);
SAME(CUDA_ABI_MAP_SWIZZLE_128, CU_TENSOR_MAP_SWIZZLE_128B);
SAME(CUDA_ABI_MAP_PROMOTE_128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
#define BOTH(ours, hip, cuda) SAME(ours, cuda)
#endif

BOTH(DRIVER_INVALID_VALUE, hipErrorInvalidValue, CUDA_ERROR_INVALID_VALUE);
BOTH(DRIVER_OUT_OF_MEMORY, hipErrorOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY);
BOTH(DRIVER_NO_DEVICE, hipErrorNoDevice, CUDA_ERROR_NO_DEVICE);
BOTH(DRIVER_UNCORRECTABLE, hipErrorECCNotCorrectable, CUDA_ERROR_ECC_UNCORRECTABLE);
BOTH(DRIVER_NOT_READY, hipErrorNotReady, CUDA_ERROR_NOT_READY);
BOTH(DRIVER_ILLEGAL_ADDRESS, hipErrorIllegalAddress, CUDA_ERROR_ILLEGAL_ADDRESS);
BOTH(DRIVER_LAUNCH_TIMEOUT, hipErrorLaunchTimeOut, CUDA_ERROR_LAUNCH_TIMEOUT);
BOTH(DRIVER_CONTEXT_DESTROYED, hipErrorContextIsDestroyed, CUDA_ERROR_CONTEXT_IS_DESTROYED);
BOTH(DRIVER_ASSERT, hipErrorAssert, CUDA_ERROR_ASSERT);
BOTH(DRIVER_FIRST_EXCEPTION, DRIVER_FIRST_EXCEPTION, CUDA_ERROR_HARDWARE_STACK_ERROR);
BOTH(DRIVER_LAUNCH_FAILURE, hipErrorLaunchFailure, CUDA_ERROR_LAUNCH_FAILED);
BOTH(DRIVER_NOT_SUPPORTED, hipErrorNotSupported, CUDA_ERROR_NOT_SUPPORTED);
BOTH(DRIVER_STREAM_NON_BLOCKING, hipStreamNonBlocking, CU_STREAM_NON_BLOCKING);
BOTH(DRIVER_EVENT_UNTIMED, hipEventDisableTiming, CU_EVENT_DISABLE_TIMING);
BOTH(DRIVER_HOST_MAPPED, hipHostMallocMapped, CU_MEMHOSTALLOC_DEVICEMAP);
BOTH(DRIVER_HOST_MAPPED, hipHostRegisterMapped, CU_MEMHOSTREGISTER_DEVICEMAP);
BOTH(DRIVER_ALLOCATION_PINNED, hipMemAllocationTypePinned, CU_MEM_ALLOCATION_TYPE_PINNED);
BOTH(DRIVER_HANDLE_FD, hipMemHandleTypePosixFileDescriptor, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
BOTH(DRIVER_LOCATION_DEVICE, hipMemLocationTypeDevice, CU_MEM_LOCATION_TYPE_DEVICE);
BOTH(DRIVER_ACCESS_READ_WRITE, hipMemAccessFlagsProtReadWrite, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
BOTH(DRIVER_CAPTURE_UNSUPPORTED, hipErrorStreamCaptureUnsupported, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
BOTH(DRIVER_CAPTURE_RELAXED, hipStreamCaptureModeRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
BOTH(sizeof(driver_access), sizeof(hipMemAccessDesc), sizeof(CUmemAccessDesc));
BOTH(offsetof(driver_access, flags), offsetof(hipMemAccessDesc, flags), offsetof(CUmemAccessDesc, flags));

int main()
{
#ifdef CHECK_HIP
    /* These are pointers, which no constant expression may look into. */
    return (uintptr_t)HIP_LAUNCH_PARAM_BUFFER_POINTER != HIP_ABI_LAUNCH_BUFFER ||
           (uintptr_t)HIP_LAUNCH_PARAM_BUFFER_SIZE != HIP_ABI_LAUNCH_BUFFER_SIZE ||
           (uintptr_t)HIP_LAUNCH_PARAM_END != HIP_ABI_LAUNCH_END;
#endif
}
