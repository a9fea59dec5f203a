/* What it takes root to test of the disk tier: other users, and a file system that fills up or stalls. */
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#include "base/macros.h"
#include "os/handle.h"
#include "tests/disk/place.h"
#include "tests/disk/prompt.h"

enum {
    ALICE = 61001,
    BOB,
};

static struct place place;

static void as_user(uid_t uid, void (*act)(attnd_client *client, const struct prompt *prompt))
{
    pid_t pid = process_fork(uid);

    if (pid == 0) {
        act(daemon_connect(&place.supervisor.daemon),
            &(struct prompt){.model = 1, .blocks = 4, .author = uid});
        _exit(EXIT_SUCCESS);
    }
    process_join(pid);
}

static void miss_and_compute(attnd_client *client, const struct prompt *prompt)
{
    place_await_saves(client);
    ck_assert(status_count(client, "prefixes") == 0 && status_count(client, "stored_prefixes") == 0);
    ck_assert_uint_eq(status_number(client, "disk.used_bytes"), 0);
    ck_assert_int_lt(access(place.folder, R_OK), 0);
    ck_assert_int_eq(prompt_complete(client, prompt), 0);
}

static void hit_and_drop(attnd_client *client, const struct prompt *prompt)
{
    ck_assert_int_eq(prompt_look_up(client, prompt), prompt->blocks);
    ck_assert_uint_eq(status_count(client, "stored_prefixes"), 1);
    ASSERT_OK(attnd_cache_drop(client, NULL, &error));
    ck_assert_int_eq(prompt_look_up(client, prompt), 0);
}

START_TEST(users_with_the_same_prompt_share_nothing)
{
    place_open(&place);
    place_spawn(&place, NULL);
    as_user(ALICE, miss_and_compute);
    place_end(&place, SIGTERM);
    place_spawn(&place, NULL);
    as_user(BOB, miss_and_compute);
    place_end(&place, SIGTERM);
    ck_assert_uint_eq(place_count(&place), 8);
    place_spawn(&place, NULL);
    as_user(BOB, hit_and_drop);
    as_user(ALICE, hit_and_drop);
    place_finish(&place);
}
END_TEST

static void mount_small_disk(const char *options)
{
    place_open(&place);
    ck_assert_int_eq(mount("small", place.cache_dir, "tmpfs", 0, options), 0);
}

static void unmount_and_finish(attnd_client *client)
{
    attnd_disconnect(client);
    place_end(&place, SIGTERM);
    ck_assert_int_eq(umount(place.cache_dir), 0);
    daemon_remove_folder(&place.supervisor.daemon);
}

/* The space is free again once the descriptor is closed. */
static int fill_disk(void)
{
    static const char zeros[4096];
    int fd = open(place.cache_dir, O_WRONLY | O_TMPFILE | O_CLOEXEC, 0600);

    ck_assert_int_ge(fd, 0);
    while (write(fd, zeros, sizeof zeros) > 0)
        continue;
    return fd;
}

START_TEST(a_full_disk_costs_only_the_tier)
{
    const struct prompt early = {.model = 1, .blocks = 4}, late = {.model = 2, .blocks = 40};

    mount_small_disk("size=4m,mode=700");
    place_spawn(&place, NULL);

    attnd_client *client = daemon_connect(&place.supervisor.daemon);
    prompt_complete(client, &early);
    place_await_saves(client);
    place_end(&place, SIGTERM);

    int filler = fill_disk();
    place_spawn(&place, NULL);
    attnd_disconnect(client);
    client = daemon_connect(&place.supervisor.daemon);
    ck_assert_int_eq(prompt_look_up(client, &early), 4);
    ck_assert_int_eq(prompt_complete(client, &late), 0);
    ck_assert_int_eq(prompt_look_up(client, &late), 40);
    place_await_saves(client);
    ck_assert_uint_gt(status_number(client, "disk.failures"), 0);
    ASSERT_EVENTUALLY(daemon_has_logged(&place.supervisor.daemon, "full"));

    os_close(&filler);
    ASSERT_EVENTUALLY(prompt_look_up(client, &late) == 40 && place_count(&place) >= 40);
    unmount_and_finish(client);
}
END_TEST

START_TEST(on_a_small_disk_the_newest_prefixes_stay)
{
    struct prompt prompt = {.blocks = 40};

    mount_small_disk("size=3m,mode=700");
    place_spawn(&place, NULL);

    attnd_client *client = daemon_connect(&place.supervisor.daemon);
    for (prompt.model = 1; prompt.model <= 12; prompt.model++) {
        prompt_complete(client, &prompt);
        place_await_saves(client);
    }
    ck_assert_uint_eq(status_number(client, "disk.failures"), 0);
    attnd_disconnect(client);
    place_end(&place, SIGKILL);
    place_spawn(&place, NULL);
    client = daemon_connect(&place.supervisor.daemon);
    ck_assert_int_eq(prompt_look_up(client, &(struct prompt){.model = 12, .blocks = 40}), 40);
    ck_assert_int_eq(prompt_look_up(client, &(struct prompt){.model = 1, .blocks = 40}), 0);
    unmount_and_finish(client);
}
END_TEST

START_TEST(with_no_room_for_the_folder_the_daemon_still_serves)
{
    const struct prompt prompt = {.model = 1, .blocks = 4};

    mount_small_disk("nr_inodes=1,mode=700");
    place_spawn(&place, NULL);
    ck_assert(daemon_has_logged(&place.supervisor.daemon, "prefixes stay in memory"));

    attnd_client *client = daemon_connect(&place.supervisor.daemon);
    ck_assert(prompt_complete(client, &prompt) == 0 && prompt_look_up(client, &prompt) == 4);
    unmount_and_finish(client);
}
END_TEST

/* 0 unless it is asleep, and so holds no lock. */
static pid_t find_disk_thread(void)
{
    char pattern[64], line[128];
    pid_t thread = 0;
    glob_t files;

    snprintf(pattern, sizeof pattern, "/proc/%d/task/*/stat", place.supervisor.daemon.pid);
    ck_assert_int_eq(glob(pattern, 0, NULL, &files), 0);
    for (size_t i = 0; i < files.gl_pathc; i++) {
        AUTO_CLOSE int fd = open(files.gl_pathv[i], O_RDONLY | O_CLOEXEC);

        memset(line, 0, sizeof line);
        if (read(fd, line, sizeof line - 1) > 0 && strstr(line, "(attnd-disk) S"))
            thread = (pid_t)strtol(line, NULL, 10);
    }
    globfree(&files);
    return thread;
}

/* To the other threads, one that a debugger has stopped is like one that waits for a disk. */
START_TEST(a_stalled_disk_costs_only_the_tier)
{
    const struct prompt stored = {.model = 1, .blocks = 4}, late = {.model = 2, .blocks = 200};
    pid_t thread;

    place_open(&place);
    place_spawn(&place, NULL);

    attnd_client *client = daemon_connect(&place.supervisor.daemon);
    prompt_complete(client, &stored);
    place_await_saves(client);
    ASSERT_EVENTUALLY((thread = find_disk_thread()));
    ck_assert(ptrace(PTRACE_SEIZE, thread, 0, 0) == 0 && ptrace(PTRACE_INTERRUPT, thread, 0, 0) == 0);
    ck_assert_int_eq(waitpid(thread, NULL, __WALL), thread);

    const pid_t waiter = process_fork((uid_t)-1);
    if (waiter == 0)
        for (;;)
            prompt_look_up(daemon_connect(&place.supervisor.daemon), &late);
    ASSERT_EVENTUALLY(status_number(client, "disk.pending") > 0);
    ck_assert_int_eq(prompt_look_up(client, &stored), 4);
    ck_assert(kill(waiter, SIGKILL) == 0 && process_wait(waiter) == 128 + SIGKILL);
    ck_assert_int_eq(prompt_complete(client, &late), 0);
    ck_assert_uint_eq(place_count(&place), 4);

    ck_assert_int_eq(ptrace(PTRACE_DETACH, thread, 0, 0), 0);
    place_await_saves(client);
    ck_assert_uint_eq(place_count(&place), 204);
    attnd_disconnect(client);
    place_finish(&place);
}
END_TEST

/* The mounts are this process's own, so they end with it. */
int main(void)
{
    if (geteuid() != 0 || unshare(CLONE_NEWNS) < 0 || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) < 0) {
        puts("skipped: it needs root, and a mount namespace");
        return EXIT_SKIPPED;
    }
    return harness_run("root", (const TTest *[]){users_with_the_same_prompt_share_nothing,
                                                 a_full_disk_costs_only_the_tier,
                                                 on_a_small_disk_the_newest_prefixes_stay,
                                                 with_no_room_for_the_folder_the_daemon_still_serves,
                                                 a_stalled_disk_costs_only_the_tier, NULL});
}
