#include "os/windows/address.h"

#include <stdio.h>

#include "os/process.h"
#include "os/windows/sid.h"

#define PIPE_FOLDER "\\\\.\\pipe\\"
#define LOCK_FOLDER L"Global\\attnd-"
#define MAX_PIPE_NAME 244 /* so that the lock's name is within MAX_PATH */

attnd_status socket_address_init(struct socket_address *address, const char *path, attnd_error *error)
{
    const size_t length = strlen(path);

    if (length == 0 || length >= sizeof address->path)
        return error_set(error, ATTND_INVALID,
                         "socket: its name must have 1 to %zu bytes, and \"%s\" has %zu",
                         sizeof address->path - 1, path, length);
    *address = (struct socket_address){0};
    memcpy(address->path, path, length);
    return ATTND_OK;
}

attnd_status socket_default_path(bool must_exist, char *path, size_t capacity, attnd_error *error)
{
    const char *named = process_variable("ATTND_SOCKET");
    struct sid_text user;

    (void)must_exist;
    TRY(sid_own_text(&user, error));

    const int length = named ? snprintf(path, capacity, "%s", named)
                             : snprintf(path, capacity, PIPE_FOLDER "attnd-%s", user.string);
    return (size_t)length < capacity ? ATTND_OK
                                     : error_set(error, ATTND_INVALID, "socket: its name is too long");
}

static void replace_separators(wchar_t *name)
{
    while ((name = wcspbrk(name, L"/\\:")))
        *name = L'-';
}

attnd_status address_to_pipe_name(const struct socket_address *address, struct utf16 *name,
                                  attnd_error *error)
{
    if (_strnicmp(address->path, PIPE_FOLDER, strlen(PIPE_FOLDER)) == 0) {
        *name = win32_utf16(address->path);
    } else {
        struct sid_text user;
        struct utf8 text;

        TRY(sid_own_text(&user, error));
        snprintf(text.string, sizeof text.string, PIPE_FOLDER "attnd-%s-%s", user.string, address->path);
        *name = win32_utf16(text.string);
        replace_separators(name->string + strlen(PIPE_FOLDER));
    }
    if (wcslen(name->string) > MAX_PIPE_NAME)
        return error_set(error, ATTND_INVALID, "socket: \"%s\" is too long for a pipe's name", address->path);
    return ATTND_OK;
}

/* Case matters in a mutex's name, but not in a pipe's. */
struct utf16 address_lock_name(const struct utf16 *pipe_name)
{
    struct utf16 name = {LOCK_FOLDER};
    wchar_t *rest = name.string + wcslen(LOCK_FOLDER);

    LCMapStringEx(LOCALE_NAME_INVARIANT, LCMAP_UPPERCASE, pipe_name->string + strlen(PIPE_FOLDER), -1, rest,
                  MAX_PIPE_NAME, NULL, NULL, 0);
    replace_separators(rest);
    return name;
}
