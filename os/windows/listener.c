#include "os/listener.h"

#include "os/windows/address.h"
#include "os/windows/pipe.h"
#include "os/windows/sid.h"

#include <sddl.h>
#include <stdio.h>

#define PIPE_BUFFER_BYTES (4 * PIPE_MESSAGE_BYTES)

/* The instance of the pipe that the next client will open. The listener's `fd` is its event. */
struct backlog {
    struct utf16 name;
    PSECURITY_DESCRIPTOR security;
    HANDLE instance; /* NULL once the listener is shut and nobody waits */
    OVERLAPPED overlapped;
    bool is_pending;
};

static attnd_status refuse_live(const char *path, attnd_error *error)
{
    return error_set(error, ATTND_EXISTS, "%s is in use by another daemon; stop that one, or pass --socket",
                     path);
}

/* This user owns the object, and nobody else may open it. */
static attnd_status make_security(PSECURITY_DESCRIPTOR *security, attnd_error *error)
{
    struct sid_text user;
    char rules[sizeof "O:D:P(A;;GA;;;)" + 2 * sizeof user];

    TRY(sid_own_text(&user, error));
    snprintf(rules, sizeof rules, "O:%sD:P(A;;GA;;;%s)", user.string, user.string);
    if (!ConvertStringSecurityDescriptorToSecurityDescriptorA(rules, SDDL_REVISION_1, security, NULL))
        return error_from_win32(error, "cannot make the pipe's access rules");
    return ATTND_OK;
}

static HANDLE backlog_new_instance(const struct backlog *backlog, DWORD flags)
{
    SECURITY_ATTRIBUTES attributes = {sizeof attributes, backlog->security, FALSE};

    return CreateNamedPipeW(backlog->name.string, PIPE_ACCESS_DUPLEX | FILE_FLAG_OVERLAPPED | flags,
                            PIPE_TYPE_MESSAGE | PIPE_READMODE_MESSAGE | PIPE_REJECT_REMOTE_CLIENTS,
                            PIPE_UNLIMITED_INSTANCES, PIPE_BUFFER_BYTES, PIPE_BUFFER_BYTES, 0, &attributes);
}

/* A client may have come, and even gone, before this call. */
static void backlog_await(struct backlog *backlog, HANDLE instance)
{
    backlog->instance = instance;
    backlog->is_pending =
        !ConnectNamedPipe(instance, &backlog->overlapped) && GetLastError() == ERROR_IO_PENDING;
    if (!backlog->is_pending)
        SetEvent(backlog->overlapped.hEvent);
}

/* Returns whether a client has opened the instance. */
static bool backlog_collect(struct backlog *backlog, BOOL waits)
{
    DWORD length;

    if (!backlog->is_pending)
        return backlog->instance != NULL;

    const bool has_client = GetOverlappedResult(backlog->instance, &backlog->overlapped, &length, waits);
    backlog->is_pending = !has_client && GetLastError() == ERROR_IO_INCOMPLETE;
    return has_client;
}

/* The lock's existence is what counts. It also tells a client that a busy pipe will have room again. */
static attnd_status listener_lock(struct listener *listener, attnd_error *error)
{
    SECURITY_ATTRIBUTES attributes = {sizeof attributes, listener->backlog->security, FALSE};
    const struct utf16 name = address_lock_name(&listener->backlog->name);

    listener->lock_fd = handle_from_win32(CreateMutexW(&attributes, FALSE, name.string));
    if (GetLastError() == ERROR_ALREADY_EXISTS || GetLastError() == ERROR_ACCESS_DENIED)
        return refuse_live(listener->address.path, error);
    if (listener->lock_fd == OS_NO_HANDLE)
        return error_from_win32(error, "cannot listen on %s", listener->address.path);
    return ATTND_OK;
}

static attnd_status listener_start(struct listener *listener, const char *path, attnd_error *error)
{
    struct backlog *backlog = listener->backlog = calloc(1, sizeof *backlog);

    if (!backlog || !(backlog->overlapped.hEvent = CreateEventW(NULL, TRUE, FALSE, NULL)))
        return error_no_memory(error);
    listener->fd = handle_from_win32(backlog->overlapped.hEvent);
    TRY(socket_address_init(&listener->address, path, error));
    TRY(address_to_pipe_name(&listener->address, &backlog->name, error));
    TRY(make_security(&backlog->security, error));
    TRY(listener_lock(listener, error));

    HANDLE instance = backlog_new_instance(backlog, FILE_FLAG_FIRST_PIPE_INSTANCE);
    if (instance == INVALID_HANDLE_VALUE)
        return GetLastError() == ERROR_ACCESS_DENIED ? refuse_live(path, error)
                                                     : error_from_win32(error, "cannot listen on %s", path);
    backlog_await(backlog, instance);
    return ATTND_OK;
}

attnd_status listener_open(struct listener *listener, const char *path, unsigned mode, attnd_error *error)
{
    if (mode != OS_SOCKET_DEFAULT_MODE)
        return error_set(error, ATTND_UNSUPPORTED,
                         "--socket-mode: on Windows only the daemon's own user may connect, which is 600");
    *listener = (struct listener){.fd = OS_NO_HANDLE, .lock_fd = OS_NO_HANDLE};

    const attnd_status status = listener_start(listener, path, error);
    if (status != ATTND_OK)
        listener_close(listener);
    return status;
}

attnd_status listener_adopt(struct listener *listener, os_handle fd, attnd_error *error)
{
    (void)listener, (void)fd;
    return error_set(error, ATTND_UNSUPPORTED, "Windows has no socket activation");
}

bool listener_shut(struct listener *listener)
{
    struct backlog *backlog = listener->backlog;

    if (listener->lock_fd == OS_NO_HANDLE)
        return false;
    os_close(&listener->lock_fd);
    if (backlog->is_pending)
        CancelIoEx(backlog->instance, &backlog->overlapped);
    if (!backlog_collect(backlog, TRUE))
        win32_close(&backlog->instance);
    return true;
}

void listener_close(struct listener *listener)
{
    listener_shut(listener);
    os_close(&listener->fd);
    if (listener->backlog) {
        win32_close(&listener->backlog->instance);
        LocalFree(listener->backlog->security);
        free(TAKE(listener->backlog));
    }
}

/* The pipe's access rules have let only this user in, so a process of another means that the pid was reused.
 * One that has gone is dropped. */
static attnd_status admit(HANDLE instance, struct accepted *accepted, attnd_error *error)
{
    AUTO_CLOSE_WIN32 HANDLE own = instance;
    struct sid user;
    ULONG pid = 0;

    GetNamedPipeClientProcessId(instance, &pid);

    AUTO_CLOSE_WIN32 HANDLE process = OpenProcess(PROCESS_QUERY_LIMITED_INFORMATION, FALSE, pid);
    if (!process || !sid_of_process(process, &user) || !sid_is_own(&user))
        return ATTND_OK;
    accepted->pid = (os_pid)pid;
    accepted->uid = sid_number(&user);
    return pipe_new(TAKE(own), OpenProcess(PROCESS_DUP_HANDLE, FALSE, pid), &accepted->fd, error);
}

/* The next instance is made first, or the pipe's name could vanish, for another to take. */
attnd_status listener_accept(struct listener *listener, struct accepted *accepted, attnd_error *error)
{
    struct backlog *backlog = listener->backlog;
    HANDLE instance = backlog->instance;

    accepted->fd = OS_NO_SOCKET;
    backlog_collect(backlog, FALSE);
    if (!instance || backlog->is_pending)
        return ATTND_OK;
    if (listener->lock_fd == OS_NO_HANDLE)
        return admit(TAKE(backlog->instance), accepted, error);

    HANDLE next = backlog_new_instance(backlog, 0);
    if (next == INVALID_HANDLE_VALUE)
        return error_from_win32(error, "cannot accept a connection");
    backlog_await(backlog, next);
    return admit(instance, accepted, error);
}

os_handle listener_watch_process(const struct accepted *accepted)
{
    return handle_from_win32(OpenProcess(SYNCHRONIZE, FALSE, (DWORD)accepted->pid));
}
