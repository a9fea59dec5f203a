/* A connection between a client and the daemon. It carries whole packets, in order, and handles with them. On
 * Linux it is a Unix SOCK_SEQPACKET socket, and on Windows a named pipe. Any thread, but one at a time
 * receives. */
#pragma once

#include "os/handle.h"
#include "os/system.h"

struct socket_address {
    char path[OS_SOCKET_PATH_BYTES];
};

attnd_status socket_address_init(struct socket_address *address, const char *path, attnd_error *error);

/* Where the socket is unless a flag or an option says otherwise. On Linux a client takes the one under
 * $XDG_RUNTIME_DIR only if it exists; the daemon, which is to make it, always does. */
attnd_status socket_default_path(bool must_exist, char *path, size_t capacity, attnd_error *error);

/* Never blocks: it returns ATTND_PENDING while too many others wait to be accepted. */
attnd_status socket_connect(const struct socket_address *address, os_socket *connected, attnd_error *error);

/* Returns once there is something to receive, or at that time by clock_ns(), or earlier. */
void socket_wait(os_socket socket, uint64_t until_ns);

/* Ends the connection, though other processes may have inherited the socket. It never blocks. */
void socket_hang_up(os_socket socket);

/* Frees all of the socket but its handle, for a caller that closes that on another thread. */
os_handle socket_release(os_socket socket);

/* Leaves OS_NO_SOCKET, for which it does nothing. */
void socket_close(os_socket *socket);

/* As many as the kernel lets one packet carry. With room for fewer, it would close the rest itself, in the
 * receiving thread, and closing a handle can block. */
#define PACKET_MAX_HANDLES 253

struct packet_handles {
    unsigned count;
    os_handle list[PACKET_MAX_HANDLES];
    const char *why_lost; /* not NULL if more were sent, but this process could not open them */
};

enum packet_result {
    PACKET_DONE,
    PACKET_WOULD_BLOCK,
    PACKET_CLOSED,
    PACKET_FAILED, /* see errno; the connection is still good */
};

/* Never blocks, and raises no signal. `handle` may be OS_NO_HANDLE. */
enum packet_result packet_send(os_socket socket, const void *data, size_t length, os_handle handle);

/* Never blocks. `length` is the packet's whole length, which may be more than `capacity`, or 0: an empty
 * packet. The caller owns what is in `handles`, whatever the result; with NULL, handles are refused. */
enum packet_result packet_receive(os_socket socket, void *data, size_t capacity, size_t *length,
                                  struct packet_handles *handles);

/* Whether handles travel in the next packet, which stays where it is. */
bool packet_next_has_handles(os_socket socket);
