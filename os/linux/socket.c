#include "os/socket.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "os/clock.h"
#include "os/linux/address.h"
#include "proto/op/error.h"

#define SOCKET_NAME "attnd/attnd.sock"

static enum packet_result result_of_errno(void)
{
    if (errno == EAGAIN || errno == EINTR)
        return PACKET_WOULD_BLOCK;
    return errno == EPIPE || errno == ECONNRESET || errno == ENOTCONN ? PACKET_CLOSED : PACKET_FAILED;
}

enum packet_result packet_send(os_socket socket, const void *data, size_t length, os_handle handle)
{
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof handle)];
    } control = {.bytes = {0}};
    struct iovec part = {(void *)data, length};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};

    if (handle >= 0) {
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
        control.header.cmsg_len = CMSG_LEN(sizeof handle);
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(control.bytes + CMSG_LEN(0), &handle, sizeof handle);
    }
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? result_of_errno() : PACKET_DONE;
}

static void take_handles(struct msghdr *message, struct packet_handles *handles)
{
    if (message->msg_flags & MSG_CTRUNC)
        handles->why_lost = "the daemon has no room for more descriptors; try again";
    for (struct cmsghdr *part = CMSG_FIRSTHDR(message); part; part = CMSG_NXTHDR(message, part)) {
        if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS)
            continue;
        handles->count = (unsigned)((part->cmsg_len - CMSG_LEN(0)) / sizeof(int));
        memcpy(handles->list, CMSG_DATA(part), handles->count * sizeof(int));
    }
}

/* recvmsg() returns 0 both for an empty packet and at the end of the stream. */
static bool has_hung_up(os_socket socket)
{
    struct pollfd state = {.fd = socket, .events = POLLRDHUP};

    return poll(&state, 1, 0) > 0;
}

enum packet_result packet_receive(os_socket socket, void *data, size_t capacity, size_t *length,
                                  struct packet_handles *handles)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof handles->list)];
    struct iovec part = {data, capacity};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    ssize_t received;

    if (handles) {
        handles->count = 0;
        handles->why_lost = NULL;
        message.msg_control = control;
        message.msg_controllen = CMSG_LEN(sizeof handles->list);
    }
    /* A peer that closed with our packets unread is reported once, ahead of the packets that it left us. */
    do
        received = recvmsg(socket, &message, MSG_DONTWAIT | MSG_TRUNC | MSG_CMSG_CLOEXEC);
    while (received < 0 && errno == ECONNRESET);
    if (received < 0)
        return result_of_errno();
    if (handles)
        take_handles(&message, handles);
    *length = (size_t)received;
    return received == 0 && has_hung_up(socket) ? PACKET_CLOSED : PACKET_DONE;
}

bool packet_next_has_handles(os_socket socket)
{
    struct msghdr message = {0};

    return recvmsg(socket, &message, MSG_DONTWAIT | MSG_PEEK) >= 0 && message.msg_flags & MSG_CTRUNC;
}

attnd_status socket_address_init(struct socket_address *address, const char *path, attnd_error *error)
{
    size_t length = strlen(path);

    if (length == 0 || length >= sizeof address->path)
        return error_set(error, ATTND_INVALID,
                         "socket: its path must have 1 to %zu bytes, and \"%s\" has %zu",
                         sizeof address->path - 1, path, length);
    *address = (struct socket_address){0};
    memcpy(address->path, path, length);
    return ATTND_OK;
}

static attnd_status join_path(char *path, size_t capacity, const char *start, const char *end,
                              attnd_error *error)
{
    if ((size_t)snprintf(path, capacity, "%s%s", start, end) >= capacity)
        return error_set(error, ATTND_INVALID, "socket: the path %s%s is too long", start, end);
    return ATTND_OK;
}

attnd_status socket_default_path(bool must_exist, char *path, size_t capacity, attnd_error *error)
{
    const char *named = secure_getenv("ATTND_SOCKET"), *runtime = secure_getenv("XDG_RUNTIME_DIR");

    if (named && *named)
        return join_path(path, capacity, named, "", error);
    if (runtime && *runtime) {
        TRY(join_path(path, capacity, runtime, "/" SOCKET_NAME, error));
        if (!must_exist || access(path, F_OK) == 0 || (errno != ENOENT && errno != ENOTDIR))
            return ATTND_OK;
    }
    return join_path(path, capacity, "/run/", SOCKET_NAME, error);
}

static attnd_status explain_connect_failure(const char *path, attnd_error *error)
{
    if (errno == ENOENT || errno == ECONNREFUSED || errno == ENOTDIR)
        return error_set(error, ATTND_NO_DAEMON,
                         "no daemon listens on %s; run attnd, or `systemctl start attnd.socket`, or set "
                         "ATTND_SOCKET to where one does",
                         path);
    if (errno == EACCES || errno == EPERM)
        return error_set(error, ATTND_DENIED,
                         "this user may not use %s; join the group that owns it, and log in again", path);
    return error_from_errno(error, "cannot connect to %s", path);
}

attnd_status socket_connect(const struct socket_address *address, os_socket *connected, attnd_error *error)
{
    struct sockaddr_un native = address_to_linux(address);
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

    if (fd < 0)
        return error_from_errno(error, "cannot make a socket");
    if (connect(fd, (const struct sockaddr *)&native, sizeof native) < 0)
        return errno == EAGAIN ? ATTND_PENDING : explain_connect_failure(address->path, error);
    *connected = os_take(&fd);
    return ATTND_OK;
}

void socket_wait(os_socket socket, uint64_t until_ns)
{
    uint64_t now = until_ns == CLOCK_NEVER ? 0 : clock_ns();
    struct timespec timeout = clock_timespec(until_ns - now);

    if (until_ns > now)
        ppoll(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, until_ns == CLOCK_NEVER ? NULL : &timeout,
              NULL);
}

void socket_hang_up(os_socket socket)
{
    shutdown(socket, SHUT_RDWR);
}

os_handle socket_release(os_socket socket)
{
    return socket;
}

void socket_close(os_socket *socket)
{
    os_close(socket);
}
