/* A pipe is a connection on Windows: one end of a named pipe in message mode, with a packet in each message.
 * A read is always under way, and at most one write, each with a buffer of the pipe's own, so no call blocks.
 * Any thread.
 *
 * A message that starts with PIPE_HANDLE_MARK, a byte that msgpack never uses, has the 32-bit value of one of
 * the client's handles next, and the packet after that. The daemon copies the handle out of the client. */
#pragma once

#include "os/socket.h"
#include "os/windows/win32.h"
#include "proto/op/limit.h"

#define PIPE_HANDLE_MARK 0xC1
#define PIPE_HANDLE_BYTES (1 + sizeof(os_handle))
#define PIPE_MESSAGE_BYTES (PIPE_HANDLE_BYTES + LIMIT_PACKET_BYTES)

/* Takes `handle`, which was opened for overlapped I/O, and `peer`: the process whose handles it may copy, or
 * NULL. */
attnd_status pipe_new(HANDLE handle, HANDLE peer, os_socket *pipe, attnd_error *error);

struct pipe_state {
    bool is_readable; /* packet_receive() will not return PACKET_WOULD_BLOCK */
    bool is_writable; /* likewise packet_send() */
    bool has_ended;   /* the other end has closed, and nothing is left to receive */

    /* Events that are set when it stops being unreadable, and unwritable. They last as long as the pipe. */
    HANDLE read_event, write_event;
};

struct pipe_state pipe_poll(os_socket pipe);
