#include "os/library.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

#define OPEN_FLAGS (RTLD_NOW | RTLD_LOCAL)

struct search {
    const char *name;
    char path[PATH_MAX];
};

struct library *library_open(const char *name)
{
    return dlopen(name, OPEN_FLAGS);
}

struct library *library_open_beside(const char *path, const char *name)
{
    const char *slash = strrchr(path, '/');
    char beside[PATH_MAX];

    if (!slash)
        return NULL;
    snprintf(beside, sizeof beside, "%.*s/%s", (int)(slash - path), path, name);
    return library_open(beside);
}

const char *library_failure(void)
{
    return dlerror();
}

static int match_loaded(struct dl_phdr_info *object, size_t size, void *data)
{
    struct search *search = data;
    const char *file = basename(object->dlpi_name);
    size_t stem = strcspn(search->name, ".");

    (void)size;
    if (strncmp(file, search->name, stem) != 0 || (file[stem] != '.' && file[stem] != '-'))
        return 0;
    snprintf(search->path, sizeof search->path, "%s", object->dlpi_name);
    return 1;
}

struct library *library_find_loaded(const char *symbol, const char *name)
{
    const void *linked = dlsym(RTLD_DEFAULT, symbol);
    struct search search = {.name = name};
    Dl_info object;

    if (linked && dladdr(linked, &object))
        return dlopen(object.dli_fname, OPEN_FLAGS | RTLD_NOLOAD);
    return dl_iterate_phdr(match_loaded, &search) ? dlopen(search.path, OPEN_FLAGS | RTLD_NOLOAD) : NULL;
}

void *library_symbol(struct library *library, const char *symbol)
{
    return dlsym(library, symbol);
}
