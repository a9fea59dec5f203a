/* A real daemon for one test: $ATTND, on a socket in a folder of its own. Whatever goes wrong fails the test.
 */
#pragma once

#include <stdlib.h>
#include <unistd.h>

#include "os/clock.h"
#include "tests/support/expect.h"

#define ARGUMENTS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* For what the daemon does in its own time. The patience is only there to end a test that has failed. */
#define ASSERT_EVENTUALLY(condition)                               \
    for (uint64_t start_ = clock_ns(); !(condition); usleep(2000)) \
    ck_assert_msg(clock_ns() - start_ < 60 * NS_PER_S, "it never came true that %s", #condition)

struct daemon {
    pid_t pid;
    char folder[64], socket[96], log[96];
};

/* Returns once it listens. It serves the CPU unless `arguments`, which may be NULL, has --device. */
void daemon_start(struct daemon *daemon, const char *const arguments[]);

/* The parts of daemon_start(), for a test that starts one in its own way. The second is for a forked child.
 */
void daemon_make_folder(struct daemon *daemon);
_Noreturn void daemon_exec(const struct daemon *daemon, const char *const arguments[]);

/* Starts a daemon on the same socket, after daemon_kill() or daemon_wait(). */
void daemon_restart(struct daemon *daemon, const char *const arguments[]);

/* Sends SIGTERM, expects a clean exit, and removes the folder. */
void daemon_stop(struct daemon *daemon);

void daemon_kill(struct daemon *daemon);

/* Waits for it to exit by itself, and returns its exit code. */
int daemon_wait(struct daemon *daemon);

void daemon_remove_folder(struct daemon *daemon);

attnd_client *daemon_connect(const struct daemon *daemon);

bool daemon_has_logged(const struct daemon *daemon, const char *text);

unsigned process_count_fds(pid_t pid);

/* A number from /proc/PID/status, such as "VmRSS", which is in KiB. */
uint64_t process_status(pid_t pid, const char *key);

/* Forks a child that ends with the test, as `uid` if that is not (uid_t)-1. It returns 0 in the child. */
pid_t process_fork(uid_t uid);

/* Waits for a child, and returns its exit code, or 128 plus the signal that ended it. */
int process_wait(pid_t pid);

/* Waits for a child, which must exit with 0. */
void process_join(pid_t pid);

/* Stops a child until it is sent SIGCONT. */
void process_freeze(pid_t pid);

/* A number from the status report by its path, such as "devices.0.used_bytes" or "users.0.held.handles". */
uint64_t status_number(attnd_client *client, const char *path);

/* The length of the array at such a path. */
uint64_t status_count(attnd_client *client, const char *path);
