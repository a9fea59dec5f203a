/* Turns the daemon into one whose GPU faults on a small copy. The linker puts this in front of
 * gpu_module_find(), and $ATTND_TRAP names the folder that trap_kernel.c was compiled into. */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/macros.h"
#include "kernels/gpu/modules.h"
#include "os/handle.h"

const struct gpu_module *find_embedded(const char *arch, const char *name) __asm__("__real_gpu_module_find");
const struct gpu_module *find_trapping(const char *arch, const char *name) __asm__("__wrap_gpu_module_find");

const struct gpu_module *find_trapping(const char *arch, const char *name)
{
    static unsigned char code[64 * KIB];
    static struct gpu_module module;
    const struct gpu_module *embedded = find_embedded(arch, name);
    const char *folder = getenv("ATTND_TRAP");
    char path[PATH_MAX];

    if (!embedded || !folder || strcmp(name, "small") != 0)
        return embedded;
    snprintf(path, sizeof path, "%s/trap.%s.gz", folder, embedded->arch);

    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    const ssize_t bytes = fd < 0 ? -1 : read(fd, code, sizeof code);
    if (bytes <= 0)
        return NULL;
    module = (struct gpu_module){embedded->arch, embedded->name, code, code + bytes};
    return &module;
}
