#include "os/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "os/linux/address.h"
#include "proto/op/error.h"

#define SOCKET_FLAGS (SOCK_NONBLOCK | SOCK_CLOEXEC)

/* Older headers lack these. */
#ifndef SO_PEERPIDFD
#define SO_PEERPIDFD 77
#endif
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif

static attnd_status refuse_live(const char *path, attnd_error *error)
{
    return error_set(error, ATTND_EXISTS, "%s is in use by another daemon; stop that one, or pass --socket",
                     path);
}

/* The lock settles a race between two daemons that start together. Its file is never removed, since two
 * daemons could then lock different files. */
static attnd_status lock_path(const struct sockaddr_un *address, int *lock_fd, attnd_error *error)
{
    char name[sizeof address->sun_path + sizeof ".lock"];

    snprintf(name, sizeof name, "%s.lock", address->sun_path);
    *lock_fd = open(name, O_RDONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (*lock_fd < 0)
        return error_from_errno(error, "cannot listen on %s (--socket chooses another place)",
                                address->sun_path);
    if (flock(*lock_fd, LOCK_EX | LOCK_NB) < 0)
        return refuse_live(address->sun_path, error);
    return ATTND_OK;
}

static void make_directory_of(struct sockaddr_un address)
{
    mkdir(dirname(address.sun_path), 0755);
}

/* A service manager's socket is live though it holds no lock. */
static attnd_status remove_stale_socket(const struct sockaddr_un *address, attnd_error *error)
{
    struct stat file;

    if (lstat(address->sun_path, &file) < 0)
        return ATTND_OK;
    if (!S_ISSOCK(file.st_mode))
        return error_set(error, ATTND_EXISTS, "%s exists and is not a socket", address->sun_path);

    AUTO_CLOSE int probe = socket(AF_UNIX, SOCK_SEQPACKET | SOCKET_FLAGS, 0);
    if (probe < 0)
        return error_from_errno(error, "cannot make a socket");
    if (connect(probe, (const struct sockaddr *)address, sizeof *address) == 0 || errno != ECONNREFUSED)
        return refuse_live(address->sun_path, error);
    if (unlink(address->sun_path) < 0)
        return error_from_errno(error, "cannot remove the stale socket %s", address->sun_path);
    return ATTND_OK;
}

attnd_status listener_open(struct listener *listener, const char *path, unsigned mode, attnd_error *error)
{
    AUTO_CLOSE int lock_fd = -1;
    struct socket_address own;

    TRY(socket_address_init(&own, path, error));

    struct sockaddr_un address = address_to_linux(&own);
    make_directory_of(address);
    TRY(lock_path(&address, &lock_fd, error));
    TRY(remove_stale_socket(&address, error));

    /* Nobody can connect before listen(), so the mode is in force for the first who does. */
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCKET_FLAGS, 0);
    if (fd < 0 || bind(fd, (const struct sockaddr *)&address, sizeof address) < 0 || chmod(path, mode) < 0 ||
        listen(fd, SOMAXCONN) < 0)
        return error_from_errno(error, "cannot listen on %s", path);
    *listener = (struct listener){.fd = os_take(&fd), .lock_fd = os_take(&lock_fd), .address = own};
    return ATTND_OK;
}

attnd_status listener_adopt(struct listener *listener, os_handle fd, attnd_error *error)
{
    struct sockaddr_un address = {0};
    socklen_t type_size = sizeof(int), address_size = sizeof address;
    int type = 0;

    *listener = (struct listener){.fd = fd, .lock_fd = -1};
    if (getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &type_size) < 0 || type != SOCK_SEQPACKET ||
        getsockname(fd, (struct sockaddr *)&address, &address_size) < 0 || address.sun_family != AF_UNIX)
        return error_set(error, ATTND_INVALID,
                         "the socket handed to attnd must be a ListenSequentialPacket=");
    if (fcntl(fd, F_SETFL, O_NONBLOCK) < 0 || fcntl(fd, F_SETFD, FD_CLOEXEC) < 0)
        return error_from_errno(error, "cannot use the socket handed to attnd");
    memcpy(listener->address.path, address.sun_path, sizeof listener->address.path - 1);
    return ATTND_OK;
}

bool listener_shut(struct listener *listener)
{
    if (listener->lock_fd < 0)
        return false;
    shutdown(listener->fd, SHUT_RD);
    unlink(listener->address.path);
    os_close(&listener->lock_fd);
    return true;
}

void listener_close(struct listener *listener)
{
    listener_shut(listener);
    os_close(&listener->fd);
}

attnd_status listener_accept(struct listener *listener, struct accepted *accepted, attnd_error *error)
{
    AUTO_CLOSE int fd = accept4(listener->fd, NULL, NULL, SOCKET_FLAGS);
    struct ucred credentials;
    socklen_t size = sizeof credentials;

    accepted->fd = -1;
    if (fd < 0 && (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED))
        return ATTND_OK;
    if (fd < 0 || getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &size) < 0)
        return error_from_errno(error, "cannot accept a connection");
    *accepted = (struct accepted){os_take(&fd), credentials.pid, credentials.uid};
    return ATTND_OK;
}

/* The socket option, from Linux 6.5, also finds a process in a pid namespace that this one cannot see. */
os_handle listener_watch_process(const struct accepted *accepted)
{
    socklen_t size = sizeof(int);
    int process;

    if (getsockopt(accepted->fd, SOL_SOCKET, SO_PEERPIDFD, &process, &size) == 0)
        return process;
    return (int)syscall(SYS_pidfd_open, accepted->pid, 0);
}
