/* As much of HIP's interface as the examples use, so that they build against the stand-in. */
#pragma once

#include <stddef.h>

typedef enum {
    hipSuccess
} hipError_t;
typedef struct hip_stream *hipStream_t;

const char *hipGetErrorString(hipError_t code);
hipError_t hipMalloc(void **address, size_t bytes);
hipError_t hipMemcpyDtoHAsync(void *host, void *address, size_t bytes, hipStream_t stream);
hipError_t hipMemcpyHtoDAsync(void *address, void *host, size_t bytes, hipStream_t stream);
hipError_t hipMemsetD8Async(void *address, unsigned char value, size_t bytes, hipStream_t stream);
hipError_t hipStreamCreateWithPriority(hipStream_t *stream, unsigned flags, int priority);
hipError_t hipStreamSynchronize(hipStream_t stream);
