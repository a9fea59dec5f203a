/* One handle for an event loop to wait on. It is ready while its socket has a packet, and while it is
 * signalled. */
#pragma once

#include "os/socket.h"

struct poller {
    os_handle handle; /* OS_NO_HANDLE while it is closed; the calls below then do nothing */
    os_handle event;
    bool is_signalled;
};

#define POLLER_CLOSED ((struct poller){OS_NO_HANDLE, OS_NO_HANDLE, false})

/* `socket` may be OS_NO_SOCKET. */
attnd_status poller_open(struct poller *poller, os_socket socket, attnd_error *error);
void poller_close(struct poller *poller);

attnd_status poller_add(struct poller *poller, os_socket socket, attnd_error *error);

/* Call it before the socket is closed. */
void poller_remove(struct poller *poller, os_socket socket);

void poller_set_signalled(struct poller *poller, bool is_signalled);
