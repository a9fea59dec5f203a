/* The client's way to a pipe. */
#include "os/windows/address.h"
#include "os/windows/pipe.h"
#include "os/windows/sid.h"

#include <aclapi.h>

static attnd_status refuse_other_user(const char *path, attnd_error *error)
{
    return error_set(error, ATTND_DENIED, "%s is another user's; on Windows each user runs a daemon", path);
}

/* A pipe with no free instance may be that of a daemon which only serves its last clients. */
static bool has_listener(const struct utf16 *name)
{
    AUTO_CLOSE_WIN32 HANDLE lock = OpenMutexW(SYNCHRONIZE, FALSE, address_lock_name(name).string);

    return lock || GetLastError() != ERROR_FILE_NOT_FOUND;
}

static attnd_status explain_failure(const char *path, const struct utf16 *name, attnd_error *error)
{
    const DWORD code = GetLastError();

    if (code == ERROR_PIPE_BUSY && has_listener(name))
        return ATTND_PENDING;
    if (code == ERROR_PIPE_BUSY || code == ERROR_FILE_NOT_FOUND || code == ERROR_PATH_NOT_FOUND)
        return error_set(error, ATTND_NO_DAEMON,
                         "no daemon listens on %s; run attnd, or set ATTND_SOCKET to where one does", path);
    if (code == ERROR_ACCESS_DENIED)
        return refuse_other_user(path, error);
    return error_from_win32(error, "cannot connect to %s", path);
}

/* Any user may make a pipe of any name, but cannot make another user its owner. */
static attnd_status check_owner(HANDLE pipe, const char *path, attnd_error *error)
{
    PSECURITY_DESCRIPTOR descriptor;
    PSID owner;

    SetLastError(GetSecurityInfo(pipe, SE_KERNEL_OBJECT, OWNER_SECURITY_INFORMATION, &owner, NULL, NULL, NULL,
                                 &descriptor));
    if (GetLastError() != ERROR_SUCCESS)
        return error_from_win32(error, "cannot tell who owns %s", path);

    const bool is_own = owner && sid_is_own(owner);
    LocalFree(descriptor);
    return is_own ? ATTND_OK : refuse_other_user(path, error);
}

attnd_status socket_connect(const struct socket_address *address, os_socket *connected, attnd_error *error)
{
    /* The other end may learn who this is, but not act as this user. */
    const DWORD flags = FILE_FLAG_OVERLAPPED | SECURITY_SQOS_PRESENT | SECURITY_IDENTIFICATION;
    DWORD mode = PIPE_READMODE_MESSAGE;
    struct utf16 name;

    TRY(address_to_pipe_name(address, &name, error));

    AUTO_CLOSE_WIN32 HANDLE pipe =
        CreateFileW(name.string, GENERIC_READ | GENERIC_WRITE, 0, NULL, OPEN_EXISTING, flags, NULL);
    if (pipe == INVALID_HANDLE_VALUE)
        return explain_failure(address->path, &name, error);
    TRY(check_owner(pipe, address->path, error));
    if (!SetNamedPipeHandleState(pipe, &mode, NULL, NULL))
        return error_from_win32(error, "%s is not a daemon's pipe", address->path);
    return pipe_new(TAKE(pipe), NULL, connected, error);
}
