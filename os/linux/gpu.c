#include "os/gpu.h"

#include <errno.h>
#include <unistd.h>

const char *os_amd_obstacle(void)
{
    if (access("/dev/kfd", R_OK | W_OK) == 0)
        return NULL;
    return errno == ENOENT
               ? "there is no /dev/kfd; load the amdgpu driver, or in a container pass /dev/kfd and /dev/dri"
               : "this user may not open /dev/kfd; join the render group and log in again";
}

const char *os_nvidia_obstacle(void)
{
    if (access("/dev/nvidiactl", R_OK | W_OK) == 0)
        return NULL;
    return "this process cannot open /dev/nvidiactl; load the nvidia driver, or in a container pass the GPU";
}
