#include "os/library.h"

#include "base/macros.h"
#include "os/windows/win32.h"

#include <psapi.h>
#include <stdio.h>

#define MAX_MODULES 4096

static _Thread_local char failure[512];

static bool has_folder(const char *name)
{
    return strpbrk(name, "/\\:") != NULL;
}

static HMODULE load_by_path(const wchar_t *path)
{
    wchar_t whole[WIN32_TEXT_LENGTH];
    const DWORD length = GetFullPathNameW(path, ARRAY_SIZE(whole), whole, NULL);

    if (length == 0 || length >= ARRAY_SIZE(whole))
        return NULL;
    return LoadLibraryExW(whole, NULL, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_SYSTEM32);
}

/* Neither the library nor what it needs is looked for in the current folder or on PATH. */
struct library *library_open(const char *name)
{
    const struct utf16 wide = win32_utf16(name);
    HMODULE module = has_folder(name) ? load_by_path(wide.string)
                                      : LoadLibraryExW(wide.string, NULL, LOAD_LIBRARY_SEARCH_SYSTEM32);

    if (!module)
        snprintf(failure, sizeof failure, "%s: %s", name, win32_error_text(GetLastError()).string);
    return (struct library *)module;
}

struct library *library_open_beside(const char *path, const char *name)
{
    struct utf8 beside;

    if (!has_folder(path))
        return NULL;
    snprintf(beside.string, sizeof beside.string, "%s\\..\\%s", path, name);
    return library_open(beside.string);
}

const char *library_failure(void)
{
    return failure;
}

/* As in amdhip64.dll, amdhip64_6.dll and amdhip64-0a1b2c.dll. */
static bool module_has_stem(HMODULE module, const char *name)
{
    const size_t stem = strcspn(name, ".");
    char file[MAX_PATH];

    return GetModuleBaseNameA(GetCurrentProcess(), module, file, sizeof file) > stem &&
           _strnicmp(file, name, stem) == 0 && strchr("._-", file[stem]);
}

struct library *library_find_loaded(const char *symbol, const char *name)
{
    HMODULE modules[MAX_MODULES], pinned;
    DWORD bytes;

    if (!EnumProcessModules(GetCurrentProcess(), modules, sizeof modules, &bytes))
        return NULL;
    for (size_t i = 0; i < MIN(bytes / sizeof(HMODULE), MAX_MODULES); i++)
        if (module_has_stem(modules[i], name) && GetProcAddress(modules[i], symbol) &&
            GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                               (const void *)modules[i], &pinned))
            return (struct library *)pinned;
    return NULL;
}

void *library_symbol(struct library *library, const char *symbol)
{
    return (void *)GetProcAddress((HMODULE)library, symbol);
}
