#include "os/poller.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "proto/op/error.h"

static bool watch(int epoll, int fd)
{
    return epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}) == 0;
}

attnd_status poller_open(struct poller *poller, os_socket socket, attnd_error *error)
{
    AUTO_CLOSE int epoll = epoll_create1(EPOLL_CLOEXEC);
    AUTO_CLOSE int event = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

    if (epoll < 0 || event < 0 || !watch(epoll, event) || (socket >= 0 && !watch(epoll, socket)))
        return error_from_errno(error, "cannot make a descriptor to poll");
    *poller = (struct poller){os_take(&epoll), os_take(&event), false};
    return ATTND_OK;
}

void poller_close(struct poller *poller)
{
    os_close(&poller->handle);
    os_close(&poller->event);
}

attnd_status poller_add(struct poller *poller, os_socket socket, attnd_error *error)
{
    if (poller->handle >= 0 && !watch(poller->handle, socket))
        return error_from_errno(error, "cannot poll the socket");
    return ATTND_OK;
}

void poller_remove(struct poller *poller, os_socket socket)
{
    if (poller->handle >= 0)
        epoll_ctl(poller->handle, EPOLL_CTL_DEL, socket, NULL);
}

void poller_set_signalled(struct poller *poller, bool is_signalled)
{
    eventfd_t count;

    if (poller->handle < 0 || poller->is_signalled == is_signalled)
        return;
    poller->is_signalled = is_signalled;
    if (is_signalled)
        eventfd_write(poller->event, 1);
    else
        eventfd_read(poller->event, &count);
}
