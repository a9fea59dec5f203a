/* The GPU code that is embedded in this program, as listed in meson.build. It is constant, so any thread may
 * call these. */
#pragma once

#include "kernels/gpu/plan.h"

/* chips.def in short, for messages. */
#define GPU_CHIP_NAMES "gfx90a, gfx942, gfx950, and RDNA2 to RDNA4"

/* A row of chips.def. */
struct gpu_chip {
    const char *name, *code_arch;
    enum gpu_family family;
    uint32_t processor_units;
    uint8_t elf_machine;
    bool integrated;
};

struct gpu_module {
    const char *arch; /* a code target of chips.def, "sm_80" or "sm_90a" */
    const char *name;
    const unsigned char *packed, *end; /* a gzip file */
};

/* NULL if there is no such module. sm_80's serve every later NVIDIA card, so "sm_90a" finds them too. */
const struct gpu_module *gpu_module_find(const char *arch, const char *name);

/* Whether any module was built for exactly this architecture. */
bool gpu_modules_include(const char *arch);

/* NULL if it is no AMD chip that attnd runs on. */
const struct gpu_chip *gpu_chip_find(const char *name);

/* Gives a bare ELF for AMD, or PTX, and a NUL after either. The caller frees it; NULL if memory is short. If
 * `chip` is not NULL, the code is given that chip's name, which HIP insists on. */
char *gpu_module_unpack(const struct gpu_module *module, const struct gpu_chip *chip, size_t *bytes);
