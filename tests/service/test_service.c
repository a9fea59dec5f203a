/* The daemon as a service manager and an administrator see it. */
#include <dirent.h>
#include <sched.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "base/macros.h"
#include "tests/service/scenario.h"
#include "tests/service/supervisor.h"
#include "tests/support/raw.h"
#include "tests/support/sample.h"

static struct supervisor supervisor;
static struct daemon *const server = &supervisor.daemon;
static struct raw raw;

static void signal_daemon(int number)
{
    ck_assert_int_eq(kill(server->pid, number), 0);
}

static int run_to_exit(const struct daemon *place, const char *const arguments[])
{
    struct daemon other = *place;

    other.pid = process_fork((uid_t)-1);
    if (other.pid == 0)
        daemon_exec(&other, arguments);
    return daemon_wait(&other);
}

START_TEST(a_managers_socket_outlives_the_daemon)
{
    supervisor_open(&supervisor, SOCK_SEQPACKET);
    for (unsigned life = 0; life < 2; life++) {
        raw_open(&raw, server->socket);
        raw_send(&raw, "hello", "{'version': 1}");
        ck_assert(supervisor_spawn(&supervisor, NULL));
        ASSERT_OK(raw_receive(&raw, &error));
        raw_close(&raw);
        signal_daemon(SIGTERM);
        ck_assert(supervisor_await(&supervisor, "STOPPING=1"));
        ck_assert_int_eq(daemon_wait(server), 0);
    }
    ck_assert_int_eq(run_to_exit(server, NULL), 1);
    ck_assert(daemon_has_logged(server, "in use by another daemon"));
    daemon_remove_folder(server);
}
END_TEST

START_TEST(a_stream_socket_is_refused)
{
    supervisor_open(&supervisor, SOCK_STREAM);
    ck_assert(!supervisor_spawn(&supervisor, NULL));
    ck_assert_int_eq(daemon_wait(server), 1);
    ck_assert(daemon_has_logged(server, "must be a ListenSequentialPacket="));
    daemon_remove_folder(server);
}
END_TEST

START_TEST(only_a_stale_socket_is_replaced)
{
    daemon_start(server, NULL);
    ck_assert_int_eq(run_to_exit(server, NULL), 1);
    ck_assert(daemon_has_logged(server, "in use by another daemon"));
    scenario_complete(server->socket);

    ck_assert_int_eq(run_to_exit(server, ARGUMENTS("--socket", server->log)), 1);
    ck_assert(daemon_has_logged(server, "exists and is not a socket"));

    daemon_kill(server);
    ck_assert_int_eq(access(server->socket, F_OK), 0);
    daemon_restart(server, NULL);
    scenario_complete(server->socket);
    daemon_stop(server);
}
END_TEST

static attnd_client *start_endless_op(attnd_request **request)
{
    attnd_client *client = daemon_connect(server);
    struct sample sample;

    sample_init_endless(&sample, client);
    ASSERT_OK(attnd_submit(client, &sample.op, request, &error));
    ASSERT_EVENTUALLY(status_number(client, "devices.0.device_ns") > 0);
    return client;
}

START_TEST(neither_long_work_nor_a_freeze_is_a_hang)
{
    attnd_request *request;

    setenv("WATCHDOG_USEC", "200000", true);
    supervisor_start(&supervisor, ARGUMENTS("--hang-timeout", "2", "--cpu-threads", "1"));
    ck_assert(supervisor_await(&supervisor, "WATCHDOG=1"));

    attnd_client *client = start_endless_op(&request);
    process_freeze(server->pid);
    usleep(2200000);
    signal_daemon(SIGCONT);
    for (unsigned feeds = 0; feeds < 20; feeds++)
        ck_assert(supervisor_await(&supervisor, "WATCHDOG=1"));
    ASSERT_FAILS(attnd_wait(request, 0, NULL, &error), ATTND_PENDING, "");
    attnd_disconnect(client);
    daemon_stop(server);
}
END_TEST

START_TEST(a_prepared_op_that_a_stop_cuts_off_may_be_retried)
{
    daemon_start(server, ARGUMENTS("--stop-timeout", "0.05"));

    pid_t runner = process_fork((uid_t)-1);
    attnd_client *client = daemon_connect(server);
    if (runner == 0) {
        attnd_prepared *prepared;
        struct sample sample;

        sample_init_endless(&sample, client);
        ASSERT_OK(attnd_prepare(client, &sample.op, &prepared, &error));
        ASSERT_FAILS(attnd_prepared_run(prepared, NULL, &error), ATTND_INTERRUPTED, "try it again");
        _exit(EXIT_SUCCESS);
    }
    ASSERT_EVENTUALLY(status_number(client, "devices.0.device_ns") > 0);
    attnd_disconnect(client);
    daemon_stop(server);
    process_join(runner);
}
END_TEST

START_TEST(a_stop_lets_a_prepared_op_finish)
{
    daemon_start(server, ARGUMENTS("--stop-timeout", "300", "--cpu-threads", "1"));

    pid_t runner = process_fork((uid_t)-1);
    attnd_client *client = daemon_connect(server);
    if (runner == 0) {
        attnd_prepared *prepared;
        struct sample sample;

        sample_init_endless(&sample, client);
        sample.q.shape[1] = sample.out.shape[1] = 128;
        ASSERT_OK(attnd_prepare(client, &sample.op, &prepared, &error));
        ASSERT_OK(attnd_prepared_run(prepared, NULL, &error));
        _exit(EXIT_SUCCESS);
    }
    ASSERT_EVENTUALLY(status_number(client, "devices.0.device_ns") > 0);
    attnd_disconnect(client);
    daemon_stop(server);
    process_join(runner);
}
END_TEST

START_TEST(an_op_that_a_stop_cuts_off_writes_no_more)
{
    attnd_request *request;
    struct sample sample;

    daemon_start(server, ARGUMENTS("--stop-timeout", "0.05", "--cpu-threads", "1"));

    /* With one key it does little but write, from the first page to the last, over and over. */
    attnd_client *client = daemon_connect(server);
    sample_init(&sample, client, 1 << 13, 1);
    for (unsigned i = 0; i < 2000; i++)
        ASSERT_OK(attnd_submit(client, &sample.op, &request, &error));
    signal_daemon(SIGTERM);
    attnd_wait(request, -1, NULL, NULL);
    memset(sample.out.data, 0, sample_bytes(&sample.out));
    ck_assert_int_eq(daemon_wait(server), 0);

    const char *out = sample.out.data;
    ck_assert(out[0] == 0 && memcmp(out, out + 1, sample_bytes(&sample.out) - 1) == 0);
    attnd_disconnect(client);
    daemon_remove_folder(server);
}
END_TEST

/* The daemon wakes to find both that its time is up and that clients are waiting. */
START_TEST(an_idle_exit_loses_no_client)
{
    static struct raw second;

    daemon_start(server, ARGUMENTS("--idle-exit", "1"));
    process_freeze(server->pid);
    usleep(1100000);
    raw_open(&raw, server->socket);
    raw_open(&second, server->socket);
    signal_daemon(SIGCONT);
    ASSERT_OK(raw_call(&raw, &error, "hello", "{'version': 1}"));
    ASSERT_OK(raw_call(&second, &error, "hello", "{'version': 1}"));
    raw_close(&second);

    usleep(1100000);
    ASSERT_OK(raw_call(&raw, &error, "sync", "{}"));
    raw_close(&raw);
    ck_assert_int_eq(daemon_wait(server), 0);
    ck_assert_int_ne(access(server->socket, F_OK), 0);
    daemon_remove_folder(server);
}
END_TEST

static const char *write_config(const char *text)
{
    static char path[128];

    snprintf(path, sizeof path, "%s/attnd.conf", server->folder);

    FILE *file = fopen(path, "we");
    ck_assert(file && fputs(text, file) >= 0 && fclose(file) == 0);
    return path;
}

static uint64_t limit_now(const char *name)
{
    attnd_client *client = daemon_connect(server);
    uint64_t limit = 0;

    ASSERT_OK(attnd_get_limit(client, name, &limit, &error));
    attnd_disconnect(client);
    return limit;
}

static void reload(const char *text, const char *status)
{
    write_config(text);
    signal_daemon(SIGHUP);
    ck_assert(supervisor_await(&supervisor, status));
}

START_TEST(sighup_changes_the_settings_and_keeps_the_caches)
{
    attnd_sequence_shape shape = {sizeof shape, ATTND_BF16, 1, 2, 64, 0};
    attnd_sequence *sequence;
    struct sample sample;
    attnd_queue *queue;
    char own[128];

    supervisor_open(&supervisor, SOCK_SEQPACKET);
    setenv("CONFIGURATION_DIRECTORY", server->folder, true);
    ck_assert(supervisor_spawn(&supervisor, ARGUMENTS("--user-requests", "77")));

    attnd_client *client = daemon_connect(server);
    sample_init(&sample, client, 2, 9);
    ASSERT_OK(attnd_sequence_new(client, NULL, &shape, &sequence, &error));
    attnd_op op = {sizeof op,           ATTND_APPEND,       .sequences = &sequence,
                   .sequence_count = 1, .k_new = &sample.k, .v_new = &sample.v};
    ASSERT_OK(attnd_run(client, &op, NULL, &error));

    snprintf(own, sizeof own, "[user]\nweight = 5\nrequests = 5\n[user %u]\nweight = 7\n  interactive = no",
             getuid());
    reload(own, "STATUS=Serving");
    ck_assert_uint_eq(status_number(client, "users.0.weight"), 7);
    ck_assert_uint_eq(limit_now("requests"), 77);
    ASSERT_FAILS(attnd_queue_new(client, NULL, ATTND_INTERACTIVE, &queue, &error), ATTND_DENIED,
                 "interactive");

    reload("[user]\nweight = 9\nhandles = many\n", "old settings");
    ck_assert(daemon_has_logged(server, "attnd.conf:3: handles: is \"many\""));
    ck_assert_uint_eq(status_number(client, "users.0.weight"), 7);

    reload("\xef\xbb\xbf# Below what is held.\r[total]\rdevice_bytes = 1K ; for all\r", "STATUS=Serving");
    ck_assert_uint_eq(status_number(client, "users.0.weight"), 100);
    ck_assert_uint_eq(limit_now("device_bytes"), 1024);

    op = (attnd_op){sizeof op, .q = &sample.q, .out = &sample.out, .sequences = &sequence,
                    .sequence_count = 1};
    reload("", "STATUS=Serving");
    ASSERT_OK(attnd_run(client, &op, NULL, &error));
    sample_verify_op(&sample.op);
    attnd_disconnect(client);
    supervisor_finish(&supervisor);
}
END_TEST

static void expect_bad_config(const char *path, const char *text)
{
    unlink(server->log);
    ck_assert_int_eq(run_to_exit(server, ARGUMENTS("--config", path)), 2);
    ck_assert_msg(daemon_has_logged(server, text), "the log lacks %s", text);
}

START_TEST(a_bad_file_names_its_line)
{
    static const char *const cases[][2] = {
        {"weight = 5\n", ":1: weight: must follow [total]"},
        {"[user]\n\nweight 5\nweight = 0\n", ":3: is neither"},
        {"[total] ; all\r\n[user] weight = 4\n", ":2: a [SECTION] must have its line to itself"},
        {"\xef\xbb\xbf[user] weight = 4\n", ":1: a [SECTION] must have its line to itself"},
        {"# [all] users\r[user]\r\n\rweight = 0\r", ":4: weight: is \"0\""},
        {"\xef\xbb\xbf [user]\n\f\tweight = 0", ":2: weight: is \"0\""},
        {"[user\n", ":1: is neither"},
        {"[users]\nweight = 5\n", ":2: \"users\" is none of"},
        {"[user no such person]\nweight = 5\n", ":2: there is no user"},
        {"[total]\nweight = 5\n", ":2: weight: there is no such setting for total"},
        {"[user]\nweight = 0\nweight\n", ":2: weight: is \"0\" but must be from 1 to 10000"},
        {"[user]\nhost-bytes = 99999999T\n", ":2: host-bytes: is"},
        {"[user]\nfds = -1\n", ":2: fds: is"},
        {"[user]\nfds =\n", ":2: fds: is"},
        {"[user]\ntrusted = 1\n", ":2: trusted: is \"1\" but must be yes or no"},
    };
    char long_line[9000];

    daemon_make_folder(server);
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
        expect_bad_config(write_config(cases[i][0]), cases[i][1]);
    snprintf(long_line, sizeof long_line, "[user]\n#%8000s\n", "trusted = yes");
    expect_bad_config(write_config(long_line), ":2: a line must be text of at most");

    const char *utf16 = write_config("#");
    ck_assert_int_eq(truncate(utf16, 2), 0);
    expect_bad_config(utf16, ":1: has a NUL byte");
    expect_bad_config(server->socket, "No such file");
    expect_bad_config(server->folder, "Is a directory");
    daemon_remove_folder(server);
}
END_TEST

START_TEST(the_journal_gets_priorities_and_no_flood)
{
    struct stat log;
    char stream[64];

    supervisor_open(&supervisor, SOCK_SEQPACKET);
    ck_assert(mknod(server->log, S_IFREG | 0600, 0) == 0 && stat(server->log, &log) == 0);
    snprintf(stream, sizeof stream, "%llu:%llu", (unsigned long long)log.st_dev,
             (unsigned long long)log.st_ino);
    setenv("JOURNAL_STREAM", stream, true);
    ck_assert(supervisor_spawn(&supervisor, ARGUMENTS("--user-connections", "0")));
    for (unsigned i = 0; i < 500; i++) {
        raw_open(&raw, server->socket);
        ASSERT_FAILS(raw_receive(&raw, &error), ATTND_QUOTA, "--user-connections");
        raw_close(&raw);
    }
    ck_assert(daemon_has_logged(server, "<6>listening on") && daemon_has_logged(server, "\n<4>refusing pid"));
    ck_assert(stat(server->log, &log) == 0 && log.st_size < 20000);
    daemon_stop(server);
}
END_TEST

START_TEST(the_daemon_keeps_to_the_cores_of_its_job)
{
    cpu_set_t job, thread;
    char path[64];

    CPU_ZERO(&job);
    CPU_SET((size_t)sched_getcpu(), &job);
    ck_assert_int_eq(sched_setaffinity(0, sizeof job, &job), 0);
    daemon_start(server, NULL);
    scenario_complete(server->socket);

    snprintf(path, sizeof path, "/proc/%d/task", server->pid);
    DIR *threads = opendir(path);
    ck_assert_ptr_nonnull(threads);
    for (const struct dirent *entry; (entry = readdir(threads));)
        if (sched_getaffinity((pid_t)strtol(entry->d_name, NULL, 10), sizeof thread, &thread) == 0)
            ck_assert(CPU_EQUAL(&thread, &job));
    closedir(threads);
    daemon_stop(server);
}
END_TEST

int main(void)
{
    return harness_run(
        "service",
        (const TTest *[]){a_managers_socket_outlives_the_daemon, a_stream_socket_is_refused,
                          only_a_stale_socket_is_replaced, neither_long_work_nor_a_freeze_is_a_hang,
                          a_prepared_op_that_a_stop_cuts_off_may_be_retried, a_stop_lets_a_prepared_op_finish,
                          an_op_that_a_stop_cuts_off_writes_no_more, an_idle_exit_loses_no_client,
                          sighup_changes_the_settings_and_keeps_the_caches, a_bad_file_names_its_line,
                          the_journal_gets_priorities_and_no_flood, the_daemon_keeps_to_the_cores_of_its_job,
                          NULL});
}
