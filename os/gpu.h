/* What the system's GPU drivers say, apart from any runtime. `root` goes before the paths that are read, and
 * is "" for this machine. Any thread. */
#pragma once

#include <stdbool.h>

/* Where a vendor's runtime is installed on this system. */
struct os_gpu_library {
    const char *name;          /* of its file, without a version */
    const char *const *places; /* names for library_open(), best first, up to a NULL */
    const char *root_variable; /* names a folder whose `root_folder` is tried first; may be NULL */
    const char *root_folder;
    const char *companion;     /* is loaded first if it lies beside a library that was named; may be NULL */
    const char *remedy;        /* for a library that is missing or too old */
    const char *no_gpu_advice; /* for one that finds no GPU, for no reason that is known */
};

extern const struct os_gpu_library os_hip_library, os_cuda_library;

/* Whether Windows drives the GPUs, as it also does under WSL2. It then resets one that is busy for 2 s, and
 * attnd shares no GPU memory between processes. */
bool os_gpus_are_wddm(const char *root);

/* Why this process cannot use the vendor's kernel driver, with the remedy; NULL if it can. */
const char *os_amd_obstacle(const char *root);
const char *os_nvidia_obstacle(void);

#define OS_MAX_AMD_GPUS 64

struct os_amd_gpu {
    char arch[32];        /* the chip that it really is, such as "gfx1100" */
    char pci_address[32]; /* of its first function, in lower case */
};

/* The AMD GPUs that the kernel offers this process for compute, in HIP's order. A kernel too old to name the
 * chips lists none. */
unsigned os_amd_gpus(const char *root, struct os_amd_gpu gpus[OS_MAX_AMD_GPUS]);
