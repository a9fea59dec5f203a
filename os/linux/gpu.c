#include "os/gpu.h"

#include <errno.h>
#include <glob.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const struct os_gpu_library os_hip_library = {
    .name = "libamdhip64.so",
    .places = (const char *const[]){"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5",
                                    "/opt/rocm/lib/libamdhip64.so.7", "/opt/rocm/lib/libamdhip64.so.6",
                                    "/opt/rocm/lib/libamdhip64.so.5", NULL},
    .root_variable = "ROCM_PATH",
    .root_folder = "lib",
    /* HIP 7 opens it by its soname, and PyTorch's wheels hold it under this name alone. */
    .companion = "libamd_comgr.so",
    .remedy =
        "install the HIP runtime of ROCm 5, 6 or 7, set ROCM_PATH, or name the library with --hip-library",
    .no_gpu_advice = "see whether rocminfo lists the card",
};

const struct os_gpu_library os_cuda_library = {
    .name = "libcuda.so",
    .places = (const char *const[]){"libcuda.so.1", NULL},
    .remedy = "install NVIDIA's driver, release 515 or later",
    .no_gpu_advice = "see whether nvidia-smi lists the card",
};

static bool can_access(const char *root, const char *device, int mode)
{
    char path[PATH_MAX];

    snprintf(path, sizeof path, "%s%s", root, device);
    return access(path, mode) == 0;
}

bool os_gpus_are_wddm(const char *root)
{
    return can_access(root, "/dev/dxg", F_OK);
}

/* WSL2 has this one device for every vendor's GPUs. */
static const char *wsl_obstacle(const char *root)
{
    return can_access(root, "/dev/dxg", R_OK | W_OK) ? NULL
                                                     : "this user may not open /dev/dxg; see attnctl doctor";
}

const char *os_amd_obstacle(const char *root)
{
    if (os_gpus_are_wddm(root))
        return wsl_obstacle(root);
    if (can_access(root, "/dev/kfd", R_OK | W_OK))
        return NULL;
    return errno == ENOENT
               ? "there is no /dev/kfd; load the amdgpu driver, or in a container pass /dev/kfd and /dev/dri"
               : "this user may not open /dev/kfd; join the render group and log in again";
}

const char *os_nvidia_obstacle(void)
{
    if (os_gpus_are_wddm(""))
        return wsl_obstacle("");
    if (can_access("", "/dev/nvidiactl", R_OK | W_OK))
        return NULL;
    return "this process cannot open /dev/nvidiactl; load the nvidia driver, or in a container pass the GPU";
}

static void read_property(const char *line, const char *key, unsigned long *value)
{
    if (strncmp(line, key, strlen(key)) == 0)
        *value = strtoul(line + strlen(key), NULL, 10);
}

/* False for a CPU's node, and for a GPU that the process's control group denies it. */
static bool read_node(const char *path, struct os_amd_gpu *gpu)
{
    unsigned long version = 0, domain = 0, location = 0;
    FILE *file = fopen(path, "re");
    char line[128];

    if (!file)
        return false;
    while (fgets(line, sizeof line, file)) {
        read_property(line, "gfx_target_version ", &version);
        read_property(line, "domain ", &domain);
        read_property(line, "location_id ", &location);
    }
    fclose(file);

    /* The version is 10000 * major + 100 * minor + stepping, and the location is the bus, device and
     * function. */
    snprintf(gpu->arch, sizeof gpu->arch, "gfx%lu%lx%lx", version / 10000, version / 100 % 100,
             version % 100);
    snprintf(gpu->pci_address, sizeof gpu->pci_address, "%04lx:%02lx:%02lx.0", domain, location >> 8 & 0xFF,
             location >> 3 & 0x1F);
    return version != 0;
}

static int compare_paths(const void *a, const void *b)
{
    return strverscmp(*(char *const *)a, *(char *const *)b);
}

unsigned os_amd_gpus(const char *root, struct os_amd_gpu gpus[OS_MAX_AMD_GPUS])
{
    char pattern[PATH_MAX];
    unsigned count = 0;
    glob_t nodes = {0};

    snprintf(pattern, sizeof pattern, "%s/sys/class/kfd/kfd/topology/nodes/*/properties", root);
    if (glob(pattern, GLOB_NOSORT, NULL, &nodes) == 0)
        qsort((void *)nodes.gl_pathv, nodes.gl_pathc, sizeof *nodes.gl_pathv, compare_paths);
    for (size_t i = 0; i < nodes.gl_pathc && count < OS_MAX_AMD_GPUS; i++)
        count += read_node(nodes.gl_pathv[i], &gpus[count]);
    globfree(&nodes);
    return count;
}
