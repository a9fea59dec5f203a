#include "daemon/server/watch.h"

#include "base/macros.h"

int watch_open_handle(struct watch *watch, uv_loop_t *loop, os_handle handle, watch_callback *callback)
{
    watch->callback = callback;
    return uv_poll_init(loop, &watch->poll, handle);
}

int watch_open_socket(struct watch *watch, uv_loop_t *loop, os_socket socket, watch_callback *callback)
{
    return watch_open_handle(watch, loop, socket, callback);
}

static void on_poll(uv_poll_t *poll, int status, int events)
{
    struct watch *watch = CONTAINER_OF(poll, struct watch, poll);

    watch->callback(watch, status < 0 ? UV_DISCONNECT : events);
}

void watch_set(struct watch *watch, int events)
{
    uv_poll_start(&watch->poll, events, on_poll);
}

void watch_close(struct watch *watch, uv_close_cb on_closed)
{
    uv_close(&watch->handle, on_closed);
}
