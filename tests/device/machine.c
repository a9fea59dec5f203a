/* Linked into a copy of the daemon, which then looks for AMD's driver under $ATTND_TEST_ROOT, and finds no
 * NVIDIA driver. */
#include <stdlib.h>
#include <string.h>

#include "os/gpu.h"
#include "os/library.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
__typeof__(os_amd_obstacle) __wrap_os_amd_obstacle, __real_os_amd_obstacle;
__typeof__(os_amd_gpus) __wrap_os_amd_gpus, __real_os_amd_gpus;
__typeof__(os_gpus_are_wddm) __wrap_os_gpus_are_wddm, __real_os_gpus_are_wddm;
__typeof__(library_open) __wrap_library_open, __real_library_open;

const char *__wrap_os_amd_obstacle(const char *root)
{
    (void)root;
    return __real_os_amd_obstacle(getenv("ATTND_TEST_ROOT"));
}

unsigned __wrap_os_amd_gpus(const char *root, struct os_amd_gpu gpus[OS_MAX_AMD_GPUS])
{
    (void)root;
    return __real_os_amd_gpus(getenv("ATTND_TEST_ROOT"), gpus);
}

bool __wrap_os_gpus_are_wddm(const char *root)
{
    (void)root;
    return __real_os_gpus_are_wddm(getenv("ATTND_TEST_ROOT"));
}

struct library *__wrap_library_open(const char *name)
{
    return strstr(name, "libcuda") ? NULL : __real_library_open(name);
}
// NOLINTEND(bugprone-reserved-identifier)
