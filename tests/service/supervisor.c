#include "tests/service/supervisor.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "os/linux/address.h"

#define HANDED_FD 3
#define REPORT_BYTES (64 * KIB)

static int bind_to(const char *path, int type)
{
    int fd = socket(AF_UNIX, type | SOCK_CLOEXEC, 0);
    struct socket_address own;

    ASSERT_OK(socket_address_init(&own, path, &error));

    struct sockaddr_un address = address_to_linux(&own);
    ck_assert(fd >= 0 && bind(fd, (struct sockaddr *)&address, sizeof address) == 0 &&
              chmod(path, 0666) == 0);
    return fd;
}

static const char *notices_path(const struct daemon *daemon)
{
    static char path[sizeof daemon->socket];

    snprintf(path, sizeof path, "%s/notices", daemon->folder);
    return path;
}

void supervisor_open(struct supervisor *supervisor, int type)
{
    daemon_make_folder(&supervisor->daemon);
    supervisor->notices = bind_to(notices_path(&supervisor->daemon), SOCK_DGRAM);
    supervisor->socket = bind_to(supervisor->daemon.socket, type);
    ck_assert_int_eq(listen(supervisor->socket, SOMAXCONN), 0);
}

static size_t add_device(const char *argv[], size_t count)
{
    const char *device = getenv("ATTND_TEST_DEVICE"), *standin = "standin-";

    if (device && strncmp(device, standin, strlen(standin)) == 0) {
        setenv("STANDIN_ARCH", device + strlen(standin), true);
        argv[count++] = "--hip-library";
        argv[count++] = getenv("ATTND_STANDIN");
        device = "hip";
    }
    argv[count++] = "--device";
    argv[count++] = device ? device : "cpu";
    return count;
}

static _Noreturn void supervisor_exec(const struct supervisor *supervisor, const char *const arguments[])
{
    const char *argv[32] = {NULL};
    char pid[16];

    for (size_t count = add_device(argv, 0); arguments && *arguments; arguments++)
        argv[count++] = *arguments;
    snprintf(pid, sizeof pid, "%d", getpid());
    setenv("LISTEN_PID", pid, true);
    setenv("LISTEN_FDS", "1", true);
    setenv("NOTIFY_SOCKET", notices_path(&supervisor->daemon), true);
    if (dup2(supervisor->socket, HANDED_FD) < 0 || fcntl(HANDED_FD, F_SETFD, 0) < 0)
        _exit(EXIT_FAILURE);
    daemon_exec(&supervisor->daemon, argv);
}

bool supervisor_spawn(struct supervisor *supervisor, const char *const arguments[])
{
    supervisor->daemon.pid = process_fork((uid_t)-1);
    if (supervisor->daemon.pid == 0)
        supervisor_exec(supervisor, arguments);
    if (!supervisor_await(supervisor, "READY=1"))
        return false;
    supervisor->fds_at_rest = process_count_fds(supervisor->daemon.pid);
    return true;
}

void supervisor_start(struct supervisor *supervisor, const char *const arguments[])
{
    supervisor_open(supervisor, SOCK_SEQPACKET);
    ck_assert(supervisor_spawn(supervisor, arguments));
}

static bool has_exited(pid_t pid)
{
    siginfo_t child = {0};

    return waitid(P_PID, (id_t)pid, &child, WEXITED | WNOHANG | WNOWAIT) < 0 || child.si_pid != 0;
}

bool supervisor_await(struct supervisor *supervisor, const char *text)
{
    struct pollfd notices = {.fd = supervisor->notices, .events = POLLIN};

    for (;;) {
        bool is_last_look = has_exited(supervisor->daemon.pid);
        char notice[1024] = "";

        if (poll(&notices, 1, is_last_look ? 0 : 5) <= 0 && is_last_look)
            return false;
        if (recv(notices.fd, notice, sizeof notice - 1, MSG_DONTWAIT) > 0 && strstr(notice, text))
            return true;
    }
}

static bool maps_a_memfd(pid_t pid)
{
    AUTO_FREE char *maps = NULL;
    size_t capacity = 0;
    char path[64];

    snprintf(path, sizeof path, "/proc/%d/maps", pid);

    FILE *file = fopen(path, "re");
    ck_assert(file && getdelim(&maps, &capacity, '\0', file) > 0 && fclose(file) == 0);
    return strstr(maps, "/memfd:attnd");
}

static uint64_t held_by_all(attnd_client *client, const char *resource)
{
    uint64_t held = 0;
    char path[64];

    for (unsigned user = (unsigned)status_count(client, "users"); user-- > 0;) {
        snprintf(path, sizeof path, "users.%u.held.%s", user, resource);
        held += status_number(client, path);
    }
    return held;
}

void supervisor_await_rest(struct supervisor *supervisor)
{
    static const char *const unheld[] = {"fds", "requests", "pinned_bytes", "device_bytes"};
    attnd_client *client = daemon_connect(&supervisor->daemon);

    /* What is left is this client, its queue, and the buffer that takes the report. */
    ASSERT_EVENTUALLY(held_by_all(client, "connections") == 1 && held_by_all(client, "handles") == 2);
    for (size_t i = 0; i < ARRAY_SIZE(unheld); i++)
        ASSERT_EVENTUALLY(held_by_all(client, unheld[i]) == 0);
    ck_assert_uint_eq(held_by_all(client, "host_bytes"), REPORT_BYTES);
    attnd_disconnect(client);
    ASSERT_EVENTUALLY(process_count_fds(supervisor->daemon.pid) <= supervisor->fds_at_rest);
    ASSERT_EVENTUALLY(!maps_a_memfd(supervisor->daemon.pid));
}

void supervisor_finish(struct supervisor *supervisor)
{
    supervisor_await_rest(supervisor);
    daemon_stop(&supervisor->daemon);
    close(supervisor->socket);
    close(supervisor->notices);
}
