#include "kernels/gpu/modules.h"

#include <stdlib.h>
#include <string.h>
#define ZLIB_CONST
#include <zlib.h>

#include "base/cleanup.h"
#include "os/system.h"

#define GZIP_WINDOW_BITS (16 + MAX_WBITS)
#define ELF_FLAGS_OFFSET 48
#define TARGET_PREFIX "amdhsa--"

#define LABEL(symbol) ".globl " symbol "\n" OS_ASM_HIDE(symbol) symbol ":\n"

/* The assembler reads the files, which is far quicker than compiling them as arrays. */
#define MODULE(number, arch, name, path)                                                         \
    __asm__(OS_ASM_BEGIN_CONSTANTS LABEL("gpu_code_" #number) ".incbin \"" path ".gz\"\n" LABEL( \
        "gpu_end_" #number) OS_ASM_END_CONSTANTS);                                               \
    extern const unsigned char gpu_code_##number[], gpu_end_##number[];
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
#define CHIP(name, kfd, family, target, units, machine, integrated, ...) \
    {#name, #target, GPU_##family, units, machine, integrated},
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
static void relabel(char *code, size_t bytes, const struct gpu_chip *chip)
{
    const size_t prefix = strlen(TARGET_PREFIX), length = strlen(chip->name);

    code[ELF_FLAGS_OFFSET] = (char)chip->elf_machine;
    for (size_t at = prefix; at + length <= bytes; at++)
        if (memcmp(code + at - prefix, TARGET_PREFIX, prefix) == 0 &&
            memcmp(code + at, chip->code_arch, length) == 0)
            memcpy(code + at, chip->name, length);
}

char *gpu_module_unpack(const struct gpu_module *module, const struct gpu_chip *chip, size_t *bytes)
{
    /* A gzip file ends with the size of its content, and every host is little-endian. */
    uint32_t size;
    memcpy(&size, module->end - sizeof size, sizeof size);

    AUTO_FREE char *code = calloc(1, (size_t)size + 1);
    z_stream stream = {.next_in = module->packed,
                       .avail_in = (uInt)(module->end - module->packed),
                       .next_out = (Bytef *)code,
                       .avail_out = size};
    if (!code || inflateInit2(&stream, GZIP_WINDOW_BITS) != Z_OK)
        return NULL;

    const int result = inflate(&stream, Z_FINISH);
    inflateEnd(&stream);
    if (result != Z_STREAM_END)
        return NULL;
    if (chip)
        relabel(code, size, chip);
    *bytes = size;
    return TAKE(code);
}
