/* A poller never opens on Windows, so the other calls have nothing to do. */
#include "os/poller.h"

#include "proto/op/error.h"

attnd_status poller_open(struct poller *poller, os_socket socket, attnd_error *error)
{
    (void)poller, (void)socket;
    return error_set(
        error, ATTND_UNSUPPORTED,
        "attnd_poll_fd: Windows has no descriptor to poll; call attnd_finished(), or attnd_wait() "
        "with a timeout");
}

void poller_close(struct poller *poller)
{
    (void)poller;
}

attnd_status poller_add(struct poller *poller, os_socket socket, attnd_error *error)
{
    (void)poller, (void)socket, (void)error;
    return ATTND_OK;
}

void poller_remove(struct poller *poller, os_socket socket)
{
    (void)poller, (void)socket;
}

void poller_set_signalled(struct poller *poller, bool is_signalled)
{
    (void)poller, (void)is_signalled;
}
