/* Many clients on one daemon: quotas, cancellation, priorities, and what an idle one costs. */
#include <signal.h>
#include <string.h>
#include <sys/resource.h>

#include "base/macros.h"
#include "tests/support/raw.h"
#include "tests/support/sample.h"

static struct daemon server;
static attnd_client *client;
static struct sample sample;

static void start(const char *const arguments[])
{
    daemon_start(&server, arguments);
    client = daemon_connect(&server);
    sample_init(&sample, client, 3, 40);
}

static void finish(void)
{
    sample_run(&sample, client);
    attnd_disconnect(client);
    daemon_stop(&server);
}

START_TEST(a_quota_names_its_limit_and_its_flag)
{
    attnd_options options = {.size = sizeof options, .socket = server.socket};
    attnd_buffer *buffer, *refused;
    attnd_client *second, *third;
    attnd_queue *queue;

    start(ARGUMENTS("--user-host-bytes=1M", "--total-device-bytes=2M", "--user-connections=2",
                    "--user-handles=8", "--user-interactive=no"));
    ASSERT_FAILS(attnd_buffer_new(client, MIB, &refused, &error), ATTND_QUOTA,
                 "limit of 1048576; attnd's --user-host-bytes");
    ASSERT_OK(attnd_buffer_new_device(client, NULL, 2 * MIB, &buffer, &error));
    ASSERT_FAILS(attnd_buffer_new_device(client, NULL, 1, &refused, &error), ATTND_QUOTA,
                 "--total-device-bytes");
    attnd_buffer_free(buffer);
    ASSERT_OK(attnd_buffer_new_device(client, NULL, MIB, &buffer, &error));
    ASSERT_FAILS(attnd_queue_new(client, NULL, ATTND_INTERACTIVE, &queue, &error), ATTND_DENIED,
                 "--user-interactive");

    second = daemon_connect(&server);
    ASSERT_FAILS(attnd_connect(&options, &third, &error), ATTND_QUOTA, "--user-connections");
    ASSERT_OK(attnd_queue_new(second, NULL, ATTND_BULK, &queue, &error));
    ASSERT_FAILS(attnd_queue_new(second, NULL, ATTND_BULK, &queue, &error), ATTND_QUOTA, "--user-handles");
    attnd_disconnect(second);
    finish();
}
END_TEST

START_TEST(reports_work_for_a_user_at_any_quota)
{
    static const char *const quotas[] = {"--user-connections=1", "--total-connections=1",
                                         "--user-handles=1",     "--total-handles=1",
                                         "--user-host-bytes=0",  "--total-host-bytes=0"};

    for (size_t i = 0; i < ARRAY_SIZE(quotas); i++) {
        attnd_options options = {.size = sizeof options, .socket = server.socket, .reports_only = true};
        attnd_client *reader;
        attnd_queue *queue;

        daemon_start(&server, ARGUMENTS(quotas[i]));
        client = daemon_connect(&server);
        ck_assert_uint_eq(status_number(client, "clients.0.pid"), getpid());
        ASSERT_OK(attnd_connect(&options, &reader, &error));
        ck_assert_uint_eq(status_number(reader, "users.0.held.handles"), 1);
        ASSERT_FAILS(attnd_queue_new(reader, NULL, ATTND_BULK, &queue, &error), ATTND_DENIED, "reports_only");
        attnd_disconnect(reader);

        const pid_t attnctl = process_fork((uid_t)-1);
        if (attnctl == 0)
            _exit(
                execlp(getenv("ATTNCTL") ?: "attnctl", "attnctl", "status", "--socket", server.socket, NULL));
        process_join(attnctl);
        attnd_disconnect(client);
        daemon_stop(&server);
    }
}
END_TEST

START_TEST(the_reserve_for_reports_is_bounded)
{
    attnd_options options = {.size = sizeof options, .socket = server.socket, .reports_only = true};
    static struct raw silent;
    attnd_client *readers[8], *refused;
    attnd_buffer *buffer;

    daemon_start(&server, ARGUMENTS("--user-connections=0"));
    raw_open(&silent, server.socket);
    ASSERT_FAILS(raw_receive(&silent, &error), ATTND_QUOTA, "--user-connections");
    raw_close(&silent);
    for (size_t i = 0; i < ARRAY_SIZE(readers); i++)
        ASSERT_EVENTUALLY(attnd_connect(&options, &readers[i], NULL) == ATTND_OK);
    ASSERT_FAILS(attnd_connect(&options, &refused, &error), ATTND_QUOTA, "--user-connections");
    ASSERT_FAILS(attnd_buffer_new(readers[0], 65 * MIB, &buffer, &error), ATTND_QUOTA, "reports_only");
    for (size_t i = 0; i < ARRAY_SIZE(readers); i++)
        attnd_disconnect(readers[i]);
    daemon_stop(&server);
}
END_TEST

START_TEST(queued_work_is_limited_and_can_be_cancelled)
{
    attnd_request *requests[3], *refused;
    struct sample endless;

    start(ARGUMENTS("--user-requests=3"));
    sample_init_endless(&endless, client);
    for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
        ASSERT_OK(attnd_submit(client, &endless.op, &requests[i], &error));
    ASSERT_OK(attnd_submit(client, &sample.op, &refused, &error));
    ASSERT_FAILS(attnd_wait(refused, -1, NULL, &error), ATTND_QUOTA, "--user-requests");

    /* Status and cancel go past the queue, and past the quota: first a waiting op, then the running one. */
    ASSERT_EVENTUALLY(status_number(client, "devices.0.in_flight") == 3);
    for (size_t i = ARRAY_SIZE(requests); i-- > 0;) {
        ASSERT_FAILS(attnd_wait(requests[i], 1, NULL, &error), ATTND_PENDING, "has not ended");
        attnd_cancel(requests[i]);
        ASSERT_FAILS(attnd_wait(requests[i], -1, NULL, &error), ATTND_CANCELLED, "cancelled");
    }
    finish();
}
END_TEST

START_TEST(a_deadline_ends_an_op_that_runs_or_waits)
{
    attnd_request *ahead;
    struct sample endless;

    start(NULL);
    sample_init_endless(&endless, client);
    ASSERT_OK(attnd_submit(client, &endless.op, &ahead, &error));
    sample.op.deadline_us = 20000;
    ASSERT_FAILS(attnd_run(client, &sample.op, NULL, &error), ATTND_DEADLINE, "deadline_us");
    attnd_cancel(ahead);
    ASSERT_FAILS(attnd_wait(ahead, -1, NULL, &error), ATTND_CANCELLED, "");
    endless.op.deadline_us = 20000;
    ASSERT_FAILS(attnd_run(client, &endless.op, NULL, &error), ATTND_DEADLINE, "deadline_us");
    sample.op.deadline_us = UINT64_MAX;
    finish();
}
END_TEST

START_TEST(short_ops_pass_a_long_one)
{
    attnd_request *request;
    struct sample endless;

    start(NULL);
    sample_init_endless(&endless, client);
    ASSERT_OK(attnd_queue_new(client, NULL, ATTND_INTERACTIVE, &endless.op.queue, &error));
    ASSERT_OK(attnd_submit(client, &endless.op, &request, &error));
    for (int i = 0; i < 20; i++)
        sample_run(&sample, client);
    ASSERT_FAILS(attnd_wait(request, 0, NULL, &error), ATTND_PENDING, "");
    finish();
}
END_TEST

START_TEST(sigterm_finishes_accepted_work_within_a_bound)
{
    attnd_request *accepted, *too_long;
    struct sample endless, longer;

    start(ARGUMENTS("--stop-timeout=3"));
    sample_init(&longer, client, 300, 300);
    sample_init_endless(&endless, client);
    ASSERT_OK(attnd_queue_new(client, NULL, ATTND_BULK, &endless.op.queue, &error));
    ASSERT_OK(attnd_submit(client, &endless.op, &too_long, &error));
    ASSERT_OK(attnd_submit(client, &longer.op, &accepted, &error));
    status_number(client, "pid");
    kill(server.pid, SIGTERM);
    ASSERT_OK(attnd_wait(accepted, -1, NULL, &error));
    sample_verify_op(&longer.op);
    ASSERT_FAILS(attnd_wait(too_long, -1, NULL, &error), ATTND_INTERRUPTED, "");
    ck_assert_int_eq(daemon_wait(&server), 0);
    ck_assert_int_ne(access(server.socket, F_OK), 0);
    attnd_disconnect(client);
    daemon_remove_folder(&server);
}
END_TEST

/* A sanitizer's own memory would swamp the daemon's. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define IS_SANITIZED true
#elif defined(__has_feature)
#define IS_SANITIZED (__has_feature(address_sanitizer) || __has_feature(thread_sanitizer))
#else
#define IS_SANITIZED false
#endif

START_TEST(a_thousand_connections_are_served_and_cost_little)
{
    enum {
        CONNECTIONS = 1000
    };
    static attnd_client *clients[CONNECTIONS];
    static attnd_request *requests[CONNECTIONS];
    static attnd_tensor values[CONNECTIONS];
    struct rlimit files;

    ck_assert_int_eq(getrlimit(RLIMIT_NOFILE, &files), 0);
    files.rlim_cur = files.rlim_max;
    ck_assert_int_eq(setrlimit(RLIMIT_NOFILE, &files), 0);
    start(NULL);
    sample_run(&sample, client);

    uint64_t idle_kib = process_status(server.pid, "VmRSS");
    for (int i = 0; i < CONNECTIONS; i++)
        clients[i] = daemon_connect(&server);
    ck_assert_uint_eq(status_count(client, "clients"), CONNECTIONS + 1);
    ck_assert_uint_eq(status_number(client, "devices.0.used_bytes"), 0);
    if (!IS_SANITIZED) {
        ck_assert_uint_lt(idle_kib, 16 * KIB);
        ck_assert_uint_lt(process_status(server.pid, "VmRSS"), idle_kib + CONNECTIONS * 64ULL);
    }

    /* With one key, the output is its value. */
    for (int i = 0; i < CONNECTIONS; i++) {
        values[i] = sample_tensor(clients[i], ATTND_FP16, 4, (int64_t[]){2, 1, 1, 32});

        attnd_tensor in = values[i], out;
        in.shape[0] = 1;
        out = in;
        out.offset = 64;
        ASSERT_OK(attnd_submit(clients[i],
                               &(attnd_op){sizeof(attnd_op), .q = &in, .k = &in, .v = &in, .out = &out},
                               &requests[i], &error));
    }
    for (int i = 0; i < CONNECTIONS; i++) {
        ASSERT_OK(attnd_wait(requests[i], -1, NULL, &error));
        ck_assert_mem_eq(values[i].data, (char *)values[i].data + 64, 64);
        attnd_disconnect(clients[i]);
    }
    finish();
}
END_TEST

static uint64_t cpu_time_ns(pid_t pid)
{
    struct timespec time;
    clockid_t clock;

    ck_assert(clock_getcpuclockid(pid, &clock) == 0 && clock_gettime(clock, &time) == 0);
    return (uint64_t)time.tv_sec * NS_PER_S + (uint64_t)time.tv_nsec;
}

static bool does_not_run_at_all(pid_t pid)
{
    uint64_t before = cpu_time_ns(pid);

    usleep(1200000);
    return cpu_time_ns(pid) == before;
}

START_TEST(an_idle_daemon_does_not_run_though_a_lane_is_open)
{
    attnd_prepared *prepared;

    start(NULL);
    ASSERT_OK(attnd_prepare(client, &sample.op, &prepared, &error));
    ASSERT_OK(attnd_prepared_run(prepared, NULL, &error));
    ASSERT_EVENTUALLY(IS_SANITIZED || does_not_run_at_all(server.pid));
    memset(sample.out.data, 0, sample_bytes(&sample.out));
    ASSERT_OK(attnd_prepared_run(prepared, NULL, &error));
    sample_verify_op(&sample.op);
    finish();
}
END_TEST

/* The CPU's output is the client's own page: the daemon has written it, and holds no second copy. */
START_TEST(the_cpu_computes_in_the_clients_memory)
{
    struct sample large;

    start(NULL);
    sample_init(&large, client, 1, 1 << 17);

    uint64_t private_kib = process_status(server.pid, "RssAnon");
    ASSERT_OK(attnd_run(client, &large.op, NULL, &error));
    ck_assert_uint_ge(process_status(server.pid, "RssShmem"), 2 * sample_bytes(&large.k) / KIB);
    if (!IS_SANITIZED)
        ck_assert_uint_lt(process_status(server.pid, "RssAnon"),
                          private_kib + sample_bytes(&large.k) / KIB / 8);
    finish();
}
END_TEST

int main(void)
{
    return harness_run(
        "sharing",
        (const TTest *[]){
            a_quota_names_its_limit_and_its_flag, reports_work_for_a_user_at_any_quota,
            the_reserve_for_reports_is_bounded, queued_work_is_limited_and_can_be_cancelled,
            a_deadline_ends_an_op_that_runs_or_waits, short_ops_pass_a_long_one,
            sigterm_finishes_accepted_work_within_a_bound, a_thousand_connections_are_served_and_cost_little,
            an_idle_daemon_does_not_run_though_a_lane_is_open, the_cpu_computes_in_the_clients_memory, NULL});
}
