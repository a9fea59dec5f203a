/* A watch calls back on the loop for as long as a socket or a handle is ready. On Linux it is libuv's poll,
 * which on Windows takes neither pipes nor events. Main thread. */
#pragma once

#include <uv.h>

#include "os/socket.h"

struct watch;

/* `events` has UV_READABLE, UV_WRITABLE or UV_DISCONNECT. */
typedef void watch_callback(struct watch *watch, int events);

struct watch {
    union {
        uv_handle_t handle; /* its data is the caller's */
        uv_poll_t poll;
        uv_async_t async;
    };
    watch_callback *callback;
    struct watch_waits *waits; /* on Windows */
};

/* These return libuv's codes. A handle is readable while it is signalled. */
int watch_open_socket(struct watch *watch, uv_loop_t *loop, os_socket socket, watch_callback *callback);
int watch_open_handle(struct watch *watch, uv_loop_t *loop, os_handle handle, watch_callback *callback);

/* Replaces the events that it waits for, which at first are none. */
void watch_set(struct watch *watch, int events);

/* As uv_close(). What it watched may be closed at once. */
void watch_close(struct watch *watch, uv_close_cb on_closed);
