/* The listening socket, and who is on the other end of each connection to it. One thread at a time. */
#pragma once

#include "os/process.h"
#include "os/socket.h"
#include "os/user.h"

struct listener {
    os_handle fd;      /* is readable, or signalled, while a client waits */
    os_handle lock_fd; /* held for as long as the path is ours; none if the socket was handed to us */
    struct socket_address address;
    struct backlog *backlog; /* on Windows, where the kernel keeps none */
};

/* Replaces a socket that a dead daemon left, and never one that is in use. It makes the directory if need be.
 */
attnd_status listener_open(struct listener *listener, const char *path, unsigned mode, attnd_error *error);

/* Takes over a socket that a service manager has bound. */
attnd_status listener_adopt(struct listener *listener, os_handle fd, attnd_error *error);

/* Gives the path up for another daemon, and leaves those who already wait to be accepted. Returns false,
 * having done nothing, if the path is not ours. */
bool listener_shut(struct listener *listener);

/* Removes a socket that it made. It may be called twice. */
void listener_close(struct listener *listener);

struct accepted {
    os_socket fd; /* OS_NO_SOCKET: nobody was waiting after all */
    os_pid pid;
    os_user uid;
};

attnd_status listener_accept(struct listener *listener, struct accepted *accepted, attnd_error *error);

/* A handle that becomes readable, or signalled, once the process that connected has ended. OS_NO_HANDLE if
 * there is none to be had, as before Linux 5.3. */
os_handle listener_watch_process(const struct accepted *accepted);
