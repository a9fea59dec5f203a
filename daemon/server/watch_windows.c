/* The system's thread pool waits for the events, and wakes the loop, which looks again at what is ready. */
#include "daemon/server/watch.h"

#include "base/macros.h"
#include "os/windows/pipe.h"

struct watch_waits {
    os_socket socket; /* or else: */
    HANDLE handle;
    int events;
    PTP_WAIT reading, writing;
};

static struct pipe_state waits_poll(const struct watch_waits *waits)
{
    if (waits->socket != OS_NO_SOCKET)
        return pipe_poll(waits->socket);
    return (struct pipe_state){
        .is_readable = WaitForSingleObject(waits->handle, 0) == WAIT_OBJECT_0,
        .read_event = waits->handle,
    };
}

static int events_of(const struct pipe_state *state)
{
    return (state->is_readable ? UV_READABLE : 0) | (state->is_writable ? UV_WRITABLE : 0) |
           (state->has_ended ? UV_DISCONNECT : 0);
}

/* A pipe's end shows as a read that fails, so the read is waited for even if only the end is wanted. */
static void watch_arm(struct watch *watch)
{
    const struct watch_waits *waits = watch->waits;
    const struct pipe_state state = waits_poll(waits);

    if (events_of(&state) & waits->events) {
        uv_async_send(&watch->async);
        return;
    }
    if (waits->events && !state.is_readable)
        SetThreadpoolWait(waits->reading, state.read_event, NULL);
    if (waits->events & UV_WRITABLE)
        SetThreadpoolWait(waits->writing, state.write_event, NULL);
}

static void on_woken(uv_async_t *async)
{
    struct watch *watch = CONTAINER_OF(async, struct watch, async);
    const struct pipe_state state = waits_poll(watch->waits);
    const int events = events_of(&state) & watch->waits->events;

    if (events)
        watch->callback(watch, events);
    if (!uv_is_closing(&watch->handle))
        watch_arm(watch);
}

static void CALLBACK on_signalled(PTP_CALLBACK_INSTANCE instance, void *async, PTP_WAIT wait,
                                  TP_WAIT_RESULT result)
{
    (void)instance, (void)wait, (void)result;
    uv_async_send(async);
}

static void wait_close(PTP_WAIT wait)
{
    if (!wait)
        return;
    SetThreadpoolWait(wait, NULL, NULL);
    WaitForThreadpoolWaitCallbacks(wait, TRUE);
    CloseThreadpoolWait(wait);
}

static void waits_free(struct watch_waits *waits)
{
    wait_close(waits->reading);
    wait_close(waits->writing);
    free(waits);
}

static int watch_open(struct watch *watch, uv_loop_t *loop, os_socket socket, HANDLE handle,
                      watch_callback *callback)
{
    struct watch_waits *waits = malloc(sizeof *waits);

    if (!waits)
        return UV_ENOMEM;
    *waits = (struct watch_waits){
        .socket = socket,
        .handle = handle,
        .reading = CreateThreadpoolWait(on_signalled, &watch->async, NULL),
        .writing = CreateThreadpoolWait(on_signalled, &watch->async, NULL),
    };

    const int failure =
        waits->reading && waits->writing ? uv_async_init(loop, &watch->async, on_woken) : UV_ENOMEM;
    if (failure) {
        waits_free(waits);
        return failure;
    }
    watch->callback = callback;
    watch->waits = waits;
    return 0;
}

int watch_open_socket(struct watch *watch, uv_loop_t *loop, os_socket socket, watch_callback *callback)
{
    return watch_open(watch, loop, socket, NULL, callback);
}

int watch_open_handle(struct watch *watch, uv_loop_t *loop, os_handle handle, watch_callback *callback)
{
    return watch_open(watch, loop, OS_NO_SOCKET, handle_to_win32(handle), callback);
}

void watch_set(struct watch *watch, int events)
{
    watch->waits->events = events;
    watch_arm(watch);
}

void watch_close(struct watch *watch, uv_close_cb on_closed)
{
    waits_free(TAKE(watch->waits));
    uv_close(&watch->handle, on_closed);
}
