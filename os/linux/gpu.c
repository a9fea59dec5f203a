#include "os/gpu.h"

#include <errno.h>
#include <glob.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *os_amd_obstacle(const char *root)
{
    char path[PATH_MAX];

    snprintf(path, sizeof path, "%s/dev/kfd", root);
    if (access(path, R_OK | W_OK) == 0)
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

unsigned os_amd_gpus(const char *root, struct os_amd_gpu gpus[OS_MAX_AMD_GPUS])
{
    char pattern[PATH_MAX];
    unsigned count = 0;
    glob_t nodes = {0};

    snprintf(pattern, sizeof pattern, "%s/sys/class/kfd/kfd/topology/nodes/*/properties", root);
    glob(pattern, 0, NULL, &nodes);
    for (size_t i = 0; i < nodes.gl_pathc && count < OS_MAX_AMD_GPUS; i++)
        count += read_node(nodes.gl_pathv[i], &gpus[count]);
    globfree(&nodes);
    return count;
}
