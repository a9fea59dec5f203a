#include "driver/zluda.h"

#include <string.h>

#include "driver/driver.h"
#include "os/library.h"
#include "proto/op/error.h"

#define NAME_SUFFIX "[ZLUDA]"
#define OBJECT_STREAM 1

/* The streams that are numbers. HIP has the same one for the thread's, and before 6.2 none for the legacy. */
#define STREAM_LEGACY 1
#define STREAM_PER_THREAD 2

bool zluda_provides_cuda(unsigned ordinal)
{
    struct library *cuda = driver_find_library(&cuda_runtime);
    int (*init)(unsigned flags) = cuda ? library_symbol(cuda, "cuInit") : NULL;
    int (*get_name)(char *name, int capacity, int device) =
        cuda ? library_symbol(cuda, "cuDeviceGetName") : NULL;
    char name[256] = "";

    return init && get_name && init(0) == DRIVER_OK &&
           get_name(name, sizeof name - 1, (int)ordinal) == DRIVER_OK && strstr(name, NAME_SUFFIX);
}

void zluda_init(struct zluda *zluda)
{
    const char *const symbol = "zluda_get_hip_object";
    struct library *cuda = library_find_loaded(symbol, os_cuda_library.name);

    *zluda = (struct zluda){.is_active = true, .get_hip_object = cuda ? library_symbol(cuda, symbol) : NULL};
}

attnd_status zluda_unwrap_stream(const struct zluda *zluda, void **stream, attnd_error *error)
{
    if (zluda->is_active && (uintptr_t)*stream == STREAM_LEGACY)
        *stream = NULL;
    if (!zluda->get_hip_object || (uintptr_t)*stream <= STREAM_PER_THREAD)
        return ATTND_OK;

    const struct zluda_object object = zluda->get_hip_object(*stream, OBJECT_STREAM);
    if (object.status != DRIVER_OK)
        return error_set(error, ATTND_INVALID, "stream: ZLUDA has no HIP stream for it (error %d)",
                         object.status);
    *stream = object.hip;
    return ATTND_OK;
}
