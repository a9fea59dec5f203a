#include "os/windows/pipe.h"

#include <errno.h>

#include "base/macros.h"
#include "os/clock.h"

/* The reading or the writing half. */
struct direction {
    OVERLAPPED overlapped;
    bool is_pending;
    DWORD result; /* of the last call that ended */
    DWORD length; /* of the bytes that were read, or are to be written */
    unsigned char bytes[PIPE_MESSAGE_BYTES];
};

struct pipe {
    HANDLE handle, peer;
    SRWLOCK lock;   /* over the rest */
    size_t skipped; /* the bytes read so far of a message that is too long */
    struct direction in, out;
};

static void direction_begin(struct direction *direction, BOOL has_ended)
{
    direction->result = has_ended ? ERROR_SUCCESS : GetLastError();
    direction->is_pending =
        has_ended || direction->result == ERROR_IO_PENDING || direction->result == ERROR_MORE_DATA;
    if (!direction->is_pending)
        SetEvent(direction->overlapped.hEvent);
}

/* Returns whether a call has ended just now. */
static bool direction_collect(struct direction *direction, HANDLE handle, DWORD *length)
{
    if (!direction->is_pending)
        return false;
    direction->result =
        GetOverlappedResult(handle, &direction->overlapped, length, FALSE) ? ERROR_SUCCESS : GetLastError();
    direction->is_pending = direction->result == ERROR_IO_INCOMPLETE;
    return !direction->is_pending;
}

static void direction_cancel(struct direction *direction, HANDLE handle)
{
    DWORD length;

    if (direction->is_pending) {
        CancelIoEx(handle, &direction->overlapped);
        GetOverlappedResult(handle, &direction->overlapped, &length, TRUE);
    }
    direction->is_pending = false;
    direction->result = ERROR_BROKEN_PIPE;
}

static void pipe_begin_read(struct pipe *pipe)
{
    struct direction *in = &pipe->in;

    direction_begin(in, ReadFile(pipe->handle, in->bytes, sizeof in->bytes, NULL, &in->overlapped));
}

static void pipe_begin_write(struct pipe *pipe)
{
    struct direction *out = &pipe->out;

    direction_begin(out, WriteFile(pipe->handle, out->bytes, out->length, NULL, &out->overlapped));
}

/* Needs the lock. Windows cancels a call when the thread that made it ends, so such a call is made again. */
static void pipe_update(struct pipe *pipe)
{
    struct direction *in = &pipe->in, *out = &pipe->out;
    DWORD written;

    while (direction_collect(in, pipe->handle, &in->length) &&
           (in->result == ERROR_OPERATION_ABORTED || in->result == ERROR_MORE_DATA)) {
        pipe->skipped += in->result == ERROR_MORE_DATA ? in->length : 0;
        pipe_begin_read(pipe);
    }
    while (direction_collect(out, pipe->handle, &written) && out->result == ERROR_OPERATION_ABORTED)
        pipe_begin_write(pipe);
}

static void pipe_free(struct pipe *pipe)
{
    win32_close(&pipe->peer);
    win32_close(&pipe->in.overlapped.hEvent);
    win32_close(&pipe->out.overlapped.hEvent);
    free(pipe);
}

attnd_status pipe_new(HANDLE handle, HANDLE peer, os_socket *pipe, attnd_error *error)
{
    AUTO_CLOSE_WIN32 HANDLE own = handle, own_peer = peer;
    struct pipe *made = calloc(1, sizeof *made);

    if (!made)
        return error_no_memory(error);
    made->in.overlapped.hEvent = CreateEventW(NULL, TRUE, FALSE, NULL);
    made->out.overlapped.hEvent = CreateEventW(NULL, TRUE, TRUE, NULL);
    if (!made->in.overlapped.hEvent || !made->out.overlapped.hEvent) {
        pipe_free(made);
        return error_no_memory(error);
    }
    made->handle = TAKE(own);
    made->peer = TAKE(own_peer);
    InitializeSRWLock(&made->lock);
    pipe_begin_read(made);
    *pipe = made;
    return ATTND_OK;
}

struct pipe_state pipe_poll(os_socket pipe)
{
    AcquireSRWLockExclusive(&pipe->lock);
    pipe_update(pipe);

    const struct pipe_state state = {
        .is_readable = !pipe->in.is_pending,
        .is_writable = !pipe->out.is_pending,
        .has_ended = !pipe->in.is_pending && pipe->in.result != ERROR_SUCCESS,
        .read_event = pipe->in.overlapped.hEvent,
        .write_event = pipe->out.overlapped.hEvent,
    };
    ReleaseSRWLockExclusive(&pipe->lock);
    return state;
}

/* A write that Windows has cancelled must be made again before its reply can come. Another thread may begin
 * one during the wait, so the wait is never long. */
void socket_wait(os_socket socket, uint64_t until_ns)
{
    const uint64_t now = clock_ns(), longest_ns = 100 * NS_PER_MS;
    const struct pipe_state state = pipe_poll(socket);

    if (!state.is_readable && now < until_ns)
        WaitForMultipleObjects(state.is_writable ? 1 : 2, (HANDLE[]){state.read_event, state.write_event},
                               FALSE, win32_milliseconds(MIN(until_ns - now, longest_ns)));
}

/* The other end learns of it when the pipe is closed. DisconnectNamedPipe() would discard the last reply. */
void socket_hang_up(os_socket socket)
{
    AcquireSRWLockExclusive(&socket->lock);
    direction_cancel(&socket->in, socket->handle);
    direction_cancel(&socket->out, socket->handle);
    ReleaseSRWLockExclusive(&socket->lock);
}

os_handle socket_release(os_socket socket)
{
    const os_handle handle = handle_from_win32(socket->handle);

    socket_hang_up(socket);
    pipe_free(socket);
    return handle;
}

void socket_close(os_socket *socket)
{
    if (*socket != OS_NO_SOCKET)
        os_close(&(os_handle){socket_release(TAKE(*socket))});
}

static enum packet_result pipe_send(struct pipe *pipe, const void *data, size_t length, os_handle handle)
{
    const size_t start = handle == OS_NO_HANDLE ? 0 : PIPE_HANDLE_BYTES;
    struct direction *out = &pipe->out;

    pipe_update(pipe);
    if (out->is_pending)
        return PACKET_WOULD_BLOCK;
    if (out->result != ERROR_SUCCESS)
        return PACKET_CLOSED;
    if (length > sizeof out->bytes - start) {
        errno = E2BIG;
        return PACKET_FAILED;
    }
    out->bytes[0] = PIPE_HANDLE_MARK;
    memcpy(out->bytes + 1, &handle, sizeof handle);
    memcpy(out->bytes + start, data, length);
    out->length = (DWORD)(start + length);
    pipe_begin_write(pipe);
    return out->is_pending ? PACKET_DONE : PACKET_CLOSED;
}

enum packet_result packet_send(os_socket socket, const void *data, size_t length, os_handle handle)
{
    AcquireSRWLockExclusive(&socket->lock);

    const enum packet_result result = pipe_send(socket, data, length, handle);
    ReleaseSRWLockExclusive(&socket->lock);
    return result;
}

/* Needs the lock. */
static bool pipe_has_handle(const struct pipe *pipe)
{
    const struct direction *in = &pipe->in;

    return !in->is_pending && in->result == ERROR_SUCCESS && pipe->skipped == 0 &&
           in->length >= PIPE_HANDLE_BYTES && in->bytes[0] == PIPE_HANDLE_MARK;
}

static void pipe_copy_handle(const struct pipe *pipe, struct packet_handles *handles)
{
    os_handle theirs;
    HANDLE ours;

    memcpy(&theirs, pipe->in.bytes + 1, sizeof theirs);
    if (!pipe->peer)
        handles->why_lost =
            "the daemon may not read this process's handles; run both as administrator, or neither";
    else if (!DuplicateHandle(pipe->peer, handle_to_win32(theirs), GetCurrentProcess(), &ours, 0, FALSE,
                              DUPLICATE_SAME_ACCESS))
        handles->why_lost = "is not an open handle; keep it open until the reply comes";
    else
        handles->list[handles->count++] = handle_from_win32(ours);
}

static enum packet_result pipe_receive(struct pipe *pipe, void *data, size_t capacity, size_t *length,
                                       struct packet_handles *handles)
{
    const struct direction *in = &pipe->in;

    pipe_update(pipe);
    if (in->is_pending)
        return PACKET_WOULD_BLOCK;
    if (in->result != ERROR_SUCCESS)
        return PACKET_CLOSED;

    const size_t start = pipe_has_handle(pipe) ? PIPE_HANDLE_BYTES : 0;
    if (start && handles)
        pipe_copy_handle(pipe, handles);
    memcpy(data, in->bytes + start, MIN(in->length - start, capacity));
    *length = pipe->skipped + in->length - start;
    pipe->skipped = 0;
    pipe_begin_read(pipe);
    return PACKET_DONE;
}

enum packet_result packet_receive(os_socket socket, void *data, size_t capacity, size_t *length,
                                  struct packet_handles *handles)
{
    if (handles) {
        handles->count = 0;
        handles->why_lost = NULL;
    }
    AcquireSRWLockExclusive(&socket->lock);

    const enum packet_result result = pipe_receive(socket, data, capacity, length, handles);
    ReleaseSRWLockExclusive(&socket->lock);
    return result;
}

bool packet_next_has_handles(os_socket socket)
{
    AcquireSRWLockExclusive(&socket->lock);
    pipe_update(socket);

    const bool has_handle = pipe_has_handle(socket);
    ReleaseSRWLockExclusive(&socket->lock);
    return has_handle;
}
