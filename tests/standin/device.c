/* The HIP calls that describe and choose devices. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "tests/standin/call.h"
#include "tests/standin/lds.h"

enum attribute {
    ATTRIBUTE_INTEGRATED = 16,
    ATTRIBUTE_PROCESSORS = 63,
    ATTRIBUTE_SHARED_BYTES = 74,
    ATTRIBUTE_VIRTUAL_MEMORY = 89,
};

#define CALL_BEGIN_ON(device)                       \
    CALL_BEGIN();                                   \
    if ((unsigned)(device) >= standin.device_count) \
    return HIP_INVALID_DEVICE

HIP_CALL(hipInit, unsigned flags)
{
    CALL_BEGIN();
    if (flags != 0)
        return HIP_INVALID_VALUE;
    if (standin.comgr && !dlopen(standin.comgr, RTLD_NOW))
        standin.device_count = 0;
    standin_say("kernel arguments in %s memory\n",
                standin_number("HIP_FORCE_DEV_KERNARG", 0) ? "device" : "host");
    return standin.device_count > 0 ? HIP_OK : HIP_NO_DEVICE;
}

HIP_CALL(hipRuntimeGetVersion, int *version)
{
    CALL_BEGIN();
    *version = standin.version;
    return HIP_OK;
}

HIP_CALL(hipGetDeviceCount, int *count)
{
    CALL_BEGIN();
    *count = (int)standin.device_count;
    return *count > 0 ? HIP_OK : HIP_NO_DEVICE;
}

HIP_CALL(hipSetDevice, int device)
{
    CALL_BEGIN_ON(device);
    call_device = device;
    return HIP_OK;
}

HIP_CALL(hipGetDevice, int *device)
{
    CALL_BEGIN();
    *device = call_device;
    return HIP_OK;
}

/* Fills the whole struct, so that a caller with too small a one is found out. */
static enum hip_error describe(char *properties, size_t bytes, size_t arch_offset, int device)
{
    const char *arch = standin.devices[device].arch;

    memset(properties, 0, bytes);
    snprintf(properties + arch_offset, 256, "%s%s", arch,
             strncmp(arch, "gfx9", 4) == 0 ? ":sramecc+:xnack-" : "");
    return HIP_OK;
}

HIP_CALL(hipGetDeviceProperties, void *properties, int device)
{
    CALL_BEGIN_ON(device);
    return describe(properties, 792, 396, device);
}

HIP_CALL_SINCE(6, 0, hipGetDevicePropertiesR0600, void *properties, int device)
{
    CALL_BEGIN_ON(device);
    return describe(properties, 1472, 1160, device);
}

HIP_CALL(hipDeviceGetName, char *name, int size, int device)
{
    CALL_BEGIN_ON(device);
    snprintf(name, (size_t)size, "Stand-in for %s", standin.devices[device].arch);
    return HIP_OK;
}

HIP_CALL(hipDeviceTotalMem, size_t *bytes, int device)
{
    CALL_BEGIN_ON(device);
    *bytes = standin.memory_bytes / standin.device_count;
    return HIP_OK;
}

HIP_CALL(hipDeviceGetPCIBusId, char *address, int size, int device)
{
    CALL_BEGIN_ON(device);
    snprintf(address, (size_t)size, "0000:%02x:00.0", 0xc1 + device);
    return HIP_OK;
}

HIP_CALL(hipDeviceGetAttribute, int *value, enum attribute attribute, int device)
{
    CALL_BEGIN_ON(device);
    bool counts_pairs = strncmp(standin.devices[device].arch, "gfx1", 4) == 0;

    switch (attribute) {
    case ATTRIBUTE_INTEGRATED:
        *value = standin.devices[device].integrated && standin.version >= standin_version(6, 2);
        return HIP_OK;
    case ATTRIBUTE_PROCESSORS:
        *value = (int)(counts_pairs ? standin.processors / 2 : standin.processors);
        return HIP_OK;
    case ATTRIBUTE_SHARED_BYTES:
        *value = (int)lds_bytes_of(standin.devices[device].arch);
        return HIP_OK;
    case ATTRIBUTE_VIRTUAL_MEMORY:
        *value = !standin.old_kernel;
        return HIP_OK;
    }
    return HIP_INVALID_VALUE;
}

HIP_CALL(hipDeviceGetStreamPriorityRange, int *least, int *greatest)
{
    CALL_BEGIN();
    *least = 1;
    *greatest = -1;
    return HIP_OK;
}

HIP_CALL(hipThreadExchangeStreamCaptureMode, int *mode)
{
    CALL_BEGIN();
    int previous = call_capture_mode;

    call_capture_mode = *mode;
    *mode = previous;
    return HIP_OK;
}
