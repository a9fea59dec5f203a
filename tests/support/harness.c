#include "tests/support/harness.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <grp.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "base/cleanup.h"
#include "os/handle.h"
#include "proto/wire/wire.h"

pid_t process_fork(uid_t uid)
{
    pid_t pid = fork();

    ck_assert_int_ge(pid, 0);
    if (pid > 0)
        return pid;
    if (uid != (uid_t)-1 && (setgroups(0, NULL) < 0 || setgid(uid) < 0 || setuid(uid) < 0))
        _exit(EXIT_FAILURE);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    return 0;
}

int process_wait(pid_t pid)
{
    int status;

    ck_assert_int_eq(waitpid(pid, &status, 0), pid);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

void process_join(pid_t pid)
{
    ck_assert_int_eq(process_wait(pid), 0);
}

void process_freeze(pid_t pid)
{
    ck_assert(kill(pid, SIGSTOP) == 0 && waitpid(pid, NULL, WUNTRACED) == pid);
}

static const char *read_text(const char *path)
{
    static char text[1 << 16];
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? 0 : read(fd, text, sizeof text - 1);

    text[length < 0 ? 0 : length] = '\0';
    return text;
}

bool daemon_has_logged(const struct daemon *daemon, const char *text)
{
    return strstr(read_text(daemon->log), text);
}

_Noreturn void daemon_exec(const struct daemon *daemon, const char *const arguments[])
{
    const char *program = getenv("ATTND"),
               *argv[64] = {program ? program : "attnd", "--socket", daemon->socket};
    bool has_device = false;
    size_t count = 3;

    for (; arguments && *arguments; arguments++) {
        has_device |= strcmp(*arguments, "--device") == 0;
        argv[count++] = *arguments;
    }
    if (!has_device)
        argv[count] = "--device=cpu";

    int log = open(daemon->log, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
    if (log >= 0 && dup2(log, STDERR_FILENO) >= 0)
        execvp(argv[0], (char *const *)argv);
    _exit(127);
}

void daemon_restart(struct daemon *daemon, const char *const arguments[])
{
    unlink(daemon->log);
    daemon->pid = process_fork((uid_t)-1);
    if (daemon->pid == 0)
        daemon_exec(daemon, arguments);
    for (; !daemon_has_logged(daemon, "listening on"); usleep(1000))
        if (waitpid(daemon->pid, NULL, WNOHANG) != 0)
            ck_abort_msg("the daemon did not start: %.2000s", read_text(daemon->log));
}

void daemon_make_folder(struct daemon *daemon)
{
    *daemon = (struct daemon){.folder = "/tmp/attnd-test-XXXXXX"};
    ck_assert_ptr_nonnull(mkdtemp(daemon->folder));
    ck_assert_int_eq(chmod(daemon->folder, 0755), 0);
    snprintf(daemon->socket, sizeof daemon->socket, "%s/attnd.sock", daemon->folder);
    snprintf(daemon->log, sizeof daemon->log, "%s/log", daemon->folder);
}

void daemon_start(struct daemon *daemon, const char *const arguments[])
{
    daemon_make_folder(daemon);
    daemon_restart(daemon, arguments);
}

int daemon_wait(struct daemon *daemon)
{
    return process_wait(daemon->pid);
}

void daemon_kill(struct daemon *daemon)
{
    ck_assert_int_eq(kill(daemon->pid, SIGKILL), 0);
    daemon_wait(daemon);
}

static int remove_entry(const char *path, const struct stat *file, int type, struct FTW *place)
{
    (void)file, (void)type, (void)place;
    return remove(path);
}

void daemon_remove_folder(struct daemon *daemon)
{
    ck_assert_int_eq(nftw(daemon->folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS), 0);
}

void daemon_stop(struct daemon *daemon)
{
    ck_assert_int_eq(kill(daemon->pid, SIGTERM), 0);

    int code = daemon_wait(daemon);
    ck_assert_msg(code == 0, "the daemon exited with %d: %.3000s", code, read_text(daemon->log));
    daemon_remove_folder(daemon);
}

attnd_client *daemon_connect(const struct daemon *daemon)
{
    attnd_options options = {.size = sizeof options, .socket = daemon->socket};
    attnd_client *client;

    ASSERT_OK(attnd_connect(&options, &client, &error));
    return client;
}

unsigned process_count_fds(pid_t pid)
{
    unsigned count = 0;
    char path[64];

    snprintf(path, sizeof path, "/proc/%d/fd", pid);

    DIR *folder = opendir(path);
    ck_assert_ptr_nonnull(folder);
    for (const struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

uint64_t process_status(pid_t pid, const char *key)
{
    char path[64];

    snprintf(path, sizeof path, "/proc/%d/status", pid);

    const char *line = strstr(read_text(path), key);
    ck_assert_ptr_nonnull(line);
    return strtoull(line + strlen(key) + 1, NULL, 10);
}

static const msgpack_object *follow(const msgpack_object *value, const char *path)
{
    AUTO_FREE char *steps = strdup(path);
    char *rest = steps;

    for (const char *step; value && (step = strsep(&rest, "."));) {
        unsigned long index = strtoul(step, NULL, 10);

        if (value->type == MSGPACK_OBJECT_ARRAY)
            value = index < value->via.array.size ? &value->via.array.ptr[index] : NULL;
        else
            value = wire_find(value, step);
    }
    return value;
}

static uint64_t status_read(attnd_client *client, const char *path, msgpack_object_type type)
{
    AUTO_FREE void *report = NULL;
    struct wire_parser parser;
    msgpack_object root;
    size_t bytes;

    ASSERT_OK(attnd_inspect(client, "status", &report, &bytes, &error));
    ASSERT_OK(wire_parser_init(&parser, &error));
    ASSERT_OK(wire_parse(&parser, report, bytes, &root, &error));

    const msgpack_object *value = follow(&root, path);
    ck_assert_msg(value && value->type == type, "the status has no %s", path);

    uint64_t number = type == MSGPACK_OBJECT_ARRAY ? value->via.array.size : value->via.u64;
    wire_parser_destroy(&parser);
    return number;
}

uint64_t status_number(attnd_client *client, const char *path)
{
    return status_read(client, path, MSGPACK_OBJECT_POSITIVE_INTEGER);
}

uint64_t status_count(attnd_client *client, const char *path)
{
    return status_read(client, path, MSGPACK_OBJECT_ARRAY);
}
