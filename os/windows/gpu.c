#include "os/gpu.h"

#include <stddef.h>

/* The graphics driver puts a copy in System32, and the HIP SDK one under %HIP_PATH%. */
const struct os_gpu_library os_hip_library = {
    .name = "amdhip64.dll",
    .places = (const char *const[]){"amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll", NULL},
    .root_variable = "HIP_PATH",
    .root_folder = "bin",
    .remedy = "install AMD's graphics driver or HIP SDK 5, 6 or 7, set HIP_PATH, or name the library with "
              "--hip-library",
    .no_gpu_advice = "see whether the HIP SDK's hipInfo lists the card, and update AMD's graphics driver",
};

const struct os_gpu_library os_cuda_library = {
    .name = "nvcuda.dll",
    .places = (const char *const[]){"nvcuda.dll", NULL},
    .remedy = "install NVIDIA's driver, release 515 or later",
    .no_gpu_advice = "see whether nvidia-smi lists the card",
};

const char *os_amd_obstacle(const char *root)
{
    (void)root;
    return NULL;
}

const char *os_nvidia_obstacle(void)
{
    return NULL;
}

bool os_gpus_are_wddm(const char *root)
{
    (void)root;
    return true;
}

unsigned os_amd_gpus(const char *root, struct os_amd_gpu gpus[OS_MAX_AMD_GPUS])
{
    (void)root, (void)gpus;
    return 0;
}
