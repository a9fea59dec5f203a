/* What the system's GPU drivers say, apart from any runtime. `root` goes before the paths that are read, and
 * is "" for this machine. Any thread. */
#pragma once

/* Why this process cannot use the vendor's kernel driver, with the remedy; NULL if it can. */
const char *os_amd_obstacle(const char *root);
const char *os_nvidia_obstacle(void);

#define OS_MAX_AMD_GPUS 64

struct os_amd_gpu {
    char arch[32];        /* the chip that it really is, such as "gfx1100" */
    char pci_address[32]; /* of its first function, in lower case */
};

/* The AMD GPUs that the kernel offers this process for compute. A kernel too old to name the chips lists
 * none. */
unsigned os_amd_gpus(const char *root, struct os_amd_gpu gpus[OS_MAX_AMD_GPUS]);
