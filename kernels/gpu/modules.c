#include "kernels/gpu/modules.h"

#include <string.h>

#include "os/system.h"

#define ELF_FLAGS_OFFSET 48
#define TARGET_PREFIX "amdhsa--"

#define LABEL(symbol) ".globl " symbol "\n" OS_ASM_HIDE(symbol) symbol ":\n"

/* The assembler reads the files, which is far quicker than compiling them as arrays. */
#define MODULE(number, arch, name, path)                                                                     \
    __asm__(OS_ASM_BEGIN_CONSTANTS ".balign 64\n" LABEL("gpu_code_" #number) ".incbin \"" path "\"\n" LABEL( \
        "gpu_end_" #number) ".byte 0\n" OS_ASM_END_CONSTANTS);                                               \
    extern const char gpu_code_##number[], gpu_end_##number[];
#include "kernels/gpu/embed/embedded.h"
#undef MODULE

static const struct gpu_module modules[] = {
#define MODULE(number, arch, name, path) {arch, name, gpu_code_##number, gpu_end_##number},
#include "kernels/gpu/embed/embedded.h"
#undef MODULE
    {0},
};

const struct gpu_module *gpu_module_find(const char *arch, const char *name)
{
    bool hopper = strcmp(arch, "sm_90a") == 0;
    const struct gpu_module *portable = NULL;

    for (const struct gpu_module *module = modules; module->name; module++) {
        if (strcmp(module->name, name) != 0)
            continue;
        if (strcmp(module->arch, arch) == 0)
            return module;
        if (hopper && strcmp(module->arch, "sm_80") == 0)
            portable = module;
    }
    return portable;
}

bool gpu_modules_include(const char *arch)
{
    for (const struct gpu_module *module = modules; module->name; module++)
        if (strcmp(module->arch, arch) == 0)
            return true;
    return false;
}

const struct gpu_chip *gpu_chip_find(const char *name)
{
    static const struct gpu_chip chips[] = {
#define CHIP(name, kfd, family, target, units, machine, ...) {#name, #target, GPU_##family, units, machine},
#include "kernels/gpu/chips.def"
        {0},
    };

    for (const struct gpu_chip *chip = chips; chip->name; chip++)
        if (strcmp(chip->name, name) == 0)
            return chip;
    return NULL;
}

/* The target is named twice: by a number in the ELF header, and in the metadata. The names are of one length.
 */
void gpu_module_relabel(const struct gpu_module *module, const struct gpu_chip *chip, char *code)
{
    const size_t bytes = (size_t)(module->end - module->code), length = strlen(chip->name);
    const size_t prefix = strlen(TARGET_PREFIX);

    memcpy(code, module->code, bytes);
    code[ELF_FLAGS_OFFSET] = (char)chip->elf_machine;
    for (size_t at = prefix; at + length <= bytes; at++)
        if (memcmp(code + at - prefix, TARGET_PREFIX, prefix) == 0 &&
            memcmp(code + at, module->arch, length) == 0)
            memcpy(code + at, chip->name, length);
}
