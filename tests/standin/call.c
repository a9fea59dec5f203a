#include "tests/standin/call.h"

#include <string.h>

pthread_mutex_t call_lock = PTHREAD_MUTEX_INITIALIZER;
_Thread_local int call_device, call_capture_mode;

static _Thread_local enum hip_error last_error;

enum hip_error call_fail(enum hip_error error)
{
    return last_error = error;
}

HIP_CALL(hipGetLastError, void)
{
    const enum hip_error error = last_error;

    last_error = HIP_OK;
    return error;
}

/* During a capture, a thread may allocate, free or wait only if it has asked for the relaxed mode. */
static void check_capture(const char *name)
{
    const int relaxed = 2;

    if (standin.is_capturing && call_capture_mode != relaxed &&
        (strstr(name, "Malloc") || strstr(name, "Free") || strstr(name, "Query") ||
         strstr(name, "Synchronize") || strstr(name, "ModuleLoad")))
        standin_abort("%s spoils the graph that is being captured", name);
}

enum hip_error call_begin(const char *name)
{
    size_t length = strlen(standin.fail_name);
    /* HIP_CALL_SINCE adds a suffix to a function's name. */
    bool named = strncmp(name, standin.fail_name, length) == 0 && (!name[length] || name[length] == '_');

    pthread_mutex_lock(&call_lock);
    standin.calls++;
    check_capture(name);
    if (standin.version < standin_version(7, 0))
        last_error = HIP_OK;
    if (standin.lost)
        return HIP_ILLEGAL_ADDRESS;
    if ((length == 0 || named) && standin_strikes(&standin.fail_in))
        return call_fail((enum hip_error)standin.fail_error);
    return HIP_OK;
}

void call_end(const enum hip_error *verdict)
{
    (void)verdict;
    pthread_mutex_unlock(&call_lock);
}

STANDIN_EXPORT const char *hipGetErrorString(enum hip_error error);
const char *hipGetErrorString(enum hip_error error)
{
    switch (error) {
    case HIP_OK:
        return "no error";
    case HIP_INVALID_VALUE:
        return "invalid argument";
    case HIP_OUT_OF_MEMORY:
        return "out of memory";
    case HIP_INVALID_CONFIGURATION:
        return "invalid launch configuration";
    case HIP_NO_DEVICE:
        return "no device";
    case HIP_INVALID_DEVICE:
        return "invalid device ordinal";
    case HIP_INVALID_IMAGE:
        return "invalid code object";
    case HIP_NO_BINARY_FOR_GPU:
        return "the code object is for another chip";
    case HIP_INVALID_HANDLE:
        return "invalid handle";
    case HIP_NOT_FOUND:
        return "no such symbol";
    case HIP_NOT_READY:
        return "not ready";
    case HIP_ILLEGAL_ADDRESS:
        return "illegal memory access";
    case HIP_ALREADY_REGISTERED:
        return "the memory is registered already";
    case HIP_NOT_REGISTERED:
        return "the memory is not registered";
    case HIP_NOT_SUPPORTED:
        return "operation not supported";
    case HIP_CAPTURE_UNSUPPORTED:
    case HIP_CAPTURE_IMPLICIT:
        return "a stream is capturing";
    }
    return "unknown error";
}
