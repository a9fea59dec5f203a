#include "os/process.h"

#include <pthread.h>
#include <stdio.h>

#include "base/macros.h"
#include "os/windows/win32.h"

#define MAX_HANDLES (1 << 24) /* in one process */

static struct utf8 own_name;

os_pid process_id(void)
{
    return (os_pid)GetCurrentProcessId();
}

static void find_own_name(void)
{
    wchar_t path[WIN32_TEXT_LENGTH] = L"";

    GetModuleFileNameW(NULL, path, ARRAY_SIZE(path));

    wchar_t *separator = wcsrchr(path, L'\\'), *name = separator ? separator + 1 : path;
    wchar_t *extension = wcsrchr(name, L'.');
    if (extension)
        *extension = L'\0';
    own_name = win32_utf8(name);
}

const char *process_name(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, find_own_name);
    return own_name.string;
}

/* Not getenv(): each C runtime in a process has its own copy of the environment, which misses what the others
 * have set. */
const char *process_variable(const char *name)
{
    static _Thread_local struct utf8 value;
    wchar_t wide[WIN32_TEXT_LENGTH];
    const DWORD length = GetEnvironmentVariableW(win32_utf16(name).string, wide, ARRAY_SIZE(wide));

    if (length == 0 || length >= ARRAY_SIZE(wide))
        return NULL;
    value = win32_utf8(wide);
    return value.string;
}

void process_on_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void))
{
    (void)before, (void)in_parent, (void)in_child;
}

void process_default_variable(const char *name, const char *value)
{
    if (!process_variable(name))
        _putenv_s(name, value);
}

uint64_t process_handle_limit(void)
{
    return MAX_HANDLES;
}

/* Windows gives a thread the registers when it first uses them, and the caller has checked XCR0. */
bool process_enable_amx(void)
{
    return true;
}
