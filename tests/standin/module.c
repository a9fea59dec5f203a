/* The HIP calls that load and launch kernels. A code object says which module it is and for which chip; what
 * runs is that module's source as built for the host, which lies beside this library. */
#include <dlfcn.h>
#include <elf.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "tests/standin/block.h"
#include "tests/standin/lds.h"
#include "tests/standin/stream.h"

#define EXTRA_POINTER ((void *)1)
#define EXTRA_SIZE ((void *)2)
#define EXTRA_END ((void *)3)
#define ELF_MACHINE_MASK 0xFF
#define ELF_CODE_OBJECT_V4 2

static const struct chip {
    const char *arch, *family;
    unsigned machine; /* in an ELF header's flags */
} chips[] = {
#define CHIP(name, kfd, family, target, units, machine, ...) {#name, #family, machine},
#include "kernels/gpu/chips.def"
};

struct module {
    void *library;
    struct kernel common; /* what all of its kernels have in common */
    struct list functions;
};

struct function {
    struct list link;
    struct kernel kernel;
};

static const struct chip *chip_of(const Elf64_Ehdr *elf)
{
    for (const struct chip *chip = chips; chip < chips + ARRAY_SIZE(chips); chip++)
        if (chip->machine == (elf->e_flags & ELF_MACHINE_MASK))
            return chip;
    return NULL;
}

/* The build gives a code object its module's name as a soname. */
static const char *soname_of(const Elf64_Ehdr *elf)
{
    const char *image = (const char *)elf;
    const Elf64_Shdr *sections = (const void *)(image + elf->e_shoff);

    for (const Elf64_Shdr *section = sections; section < sections + elf->e_shnum; section++) {
        if (section->sh_type != SHT_DYNAMIC)
            continue;
        for (const Elf64_Dyn *entry = (const void *)(image + section->sh_offset); entry->d_tag; entry++)
            if (entry->d_tag == DT_SONAME)
                return image + sections[section->sh_link].sh_offset + entry->d_un.d_val;
    }
    standin_abort("a code object has no soname");
}

static bool is_cdna(const struct chip *chip)
{
    return strncmp(chip->family, "CDNA", 4) == 0;
}

/* A tile layer has one host build, which is named for its first chip. */
static const char *built_as(const struct chip *chip)
{
    const struct chip *first = chips;

    while (is_cdna(chip) ? !is_cdna(first) : strcmp(first->family, chip->family) != 0)
        first++;
    return first->arch;
}

static void *open_host_build(const char *name, const struct chip *chip)
{
    char path[PATH_MAX];
    Dl_info self;

    /* The module needs this library's symbols, and the library must outlive the card's thread. */
    dladdr(chips, &self);
    dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
    snprintf(path, sizeof(path), "%.*s/%s.%s.so", (int)(strrchr(self.dli_fname, '/') - self.dli_fname),
             self.dli_fname, name, built_as(chip));
    void *library = dlopen(path, RTLD_NOW);
    if (!library)
        standin_abort("%s", dlerror());
    return library;
}

HIP_CALL(hipModuleLoadData, struct module **loaded, const Elf64_Ehdr *elf)
{
    CALL_BEGIN();
    if (memcmp(elf->e_ident, ELFMAG, SELFMAG) != 0 || elf->e_machine != EM_AMDGPU ||
        elf->e_ident[EI_ABIVERSION] != ELF_CODE_OBJECT_V4)
        return HIP_INVALID_IMAGE;
    const struct chip *chip = chip_of(elf);
    if (!chip || strcmp(chip->arch, standin.devices[call_device].arch) != 0)
        return HIP_NO_BINARY_FOR_GPU;
    struct module *module = calloc(1, sizeof(*module));
    if (!module)
        return HIP_OUT_OF_MEMORY;

    module->library = open_host_build(soname_of(elf), chip);
    module->common.wave_size = is_cdna(chip) ? 64 : 32;
    module->common.module = dlsym(module->library, "standin_module");
    snprintf(module->common.module_name, sizeof(module->common.module_name), "%s", soname_of(elf));
    list_init(&module->functions);
    standin.objects++;
    *loaded = module;
    return HIP_OK;
}

HIP_CALL(hipModuleUnload, struct module *module)
{
    CALL_BEGIN();
    stream_drain_all();
    list_for_each_safe (struct function, function, &module->functions, link)
        free(function);
    dlclose(module->library);
    free(module);
    standin.objects--;
    return HIP_OK;
}

HIP_CALL(hipModuleGetFunction, struct function **found, struct module *module, const char *name)
{
    CALL_BEGIN();
    void *entry = dlsym(module->library, name);

    if (!entry)
        return HIP_NOT_FOUND;
    struct function *function = malloc(sizeof(*function));
    if (!function)
        return HIP_OUT_OF_MEMORY;
    function->kernel = module->common;
    function->kernel.entry = entry;
    snprintf(function->kernel.name, sizeof(function->kernel.name), "%s", name);
    list_append(&module->functions, &function->link);
    *found = function;
    return HIP_OK;
}

struct launch_command {
    struct command command;
    struct launch launch;
};

static void launch_command_run(struct command *command)
{
    block_run_all(&CONTAINER_OF(command, struct launch_command, command)->launch);
}

HIP_CALL(hipModuleLaunchKernel, struct function *function, unsigned blocks, unsigned blocks_y,
         unsigned blocks_z, unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
         struct stream *stream, void **parameters, void **extra)
{
    CALL_BEGIN();
    if (blocks_y != 1 || blocks_z != 1 || threads_y != 1 || threads_z != 1)
        standin_abort("only launches in one dimension are modelled");
    if (parameters || !extra || extra[0] != EXTRA_POINTER || extra[2] != EXTRA_SIZE || extra[4] != EXTRA_END)
        standin_abort("only arguments that are passed as one struct are modelled");
    size_t argument_bytes = *(size_t *)extra[3];
    if (blocks == 0 || threads == 0 || threads > function->kernel.module->max_threads ||
        (uint64_t)blocks * threads > UINT32_MAX)
        return HIP_INVALID_CONFIGURATION;
    if (shared_bytes > lds_bytes_of(standin.devices[call_device].arch) ||
        argument_bytes > LAUNCH_MAX_ARGUMENT_BYTES)
        return HIP_INVALID_VALUE;

    struct launch_command *command = command_new(sizeof(*command), launch_command_run);
    command->command.is_kernel = true;
    command->launch = (struct launch){.kernel = &function->kernel,
                                      .blocks = blocks,
                                      .threads = threads,
                                      .shared_bytes = shared_bytes,
                                      .argument_bytes = argument_bytes};
    memcpy(command->launch.arguments, extra[1], argument_bytes);
    standin.launches++;
    standin_say("launch of %s %s\n", function->kernel.module_name, function->kernel.name);
    return stream_submit(stream, &command->command);
}
