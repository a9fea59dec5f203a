/* What the daemon does when a client goes away, and what that costs. */
#include <signal.h>
#include <time.h>

#include "base/macros.h"
#include "tests/support/raw.h"
#include "tests/support/sample.h"

#define NEW_SEQUENCE "{'dtype': 'fp32', 'layers': 1, 'kv_heads': 1, 'head_dim': 8}"
#define ROW "{'buffer': %llu, 'dtype': 'fp32', 'shape': [1, 1, 1, 8]}"
#define ENDLESS_KEYS \
    "{'buffer': %llu, 'dtype': 'fp32', 'shape': [1, 536870912, 1, 8], 'strides': [0, 0, 0, 1]}"

static struct daemon server;
static struct raw raw;

static unsigned long long new_sequence(void)
{
    ASSERT_OK(raw_call(&raw, &error, "sequence_new", NEW_SEQUENCE));
    return raw_result(&raw, "handle");
}

/* Returns a buffer, once the first queue is busy for good. */
static unsigned long long block_queue(void)
{
    const unsigned long long buffer = raw_share(&raw, 4 * KIB), out = raw_share(&raw, 4 * KIB);

    raw_send(&raw, "forward", "{'q': " ROW ", 'k': " ENDLESS_KEYS ", 'v': " ENDLESS_KEYS ", 'out': " ROW "}",
             buffer, buffer, buffer, out);
    return buffer;
}

static void publish_names(unsigned count)
{
    for (unsigned i = 0; i < count; i++)
        ASSERT_OK(raw_call(&raw, &error, "sequence_publish", "{'sequence': %llu, 'name': '%u'}",
                           new_sequence(), i));
}

static void queue_appends(unsigned count, bool to_one_sequence)
{
    const unsigned long long buffer = block_queue();
    unsigned long long sequence = new_sequence();

    for (unsigned i = 0; i < count; i++) {
        raw_send(&raw, "append", "{'sequences': [%llu], 'k_new': " ROW ", 'v_new': " ROW "}", sequence,
                 buffer, buffer);
        sequence = to_one_sequence ? sequence : new_sequence();
    }
    new_sequence();
}

static uint64_t daemon_cpu_ns(void)
{
    struct timespec time;
    clockid_t clock;

    ck_assert(clock_getcpuclockid(server.pid, &clock) == 0 && clock_gettime(clock, &time) == 0);
    return (uint64_t)time.tv_sec * NS_PER_S + (uint64_t)time.tv_nsec;
}

/* In CPU time, which a loaded machine does not stretch. Freeing takes a small part of what the requests did,
 * plus the rest of a slice that is running. With a walk over all the others for each thing, it takes about as
 * much. */
START_TEST(a_disconnect_costs_less_than_making_what_it_frees)
{
    const unsigned count = 8000;

    daemon_start(&server, ARGUMENTS("--cpu-threads=1"));
    attnd_client *observer = daemon_connect(&server);
    raw_connect(&raw, server.socket);

    const uint64_t start_ns = daemon_cpu_ns();
    if (_i == 0)
        publish_names(count);
    else
        queue_appends(count, _i == 1);

    const uint64_t made_ns = daemon_cpu_ns();
    raw_close(&raw);
    ASSERT_EVENTUALLY(status_number(observer, "users.0.held.connections") == 1);
    ck_assert_uint_lt(daemon_cpu_ns() - made_ns, (made_ns - start_ns) / 8 + 30 * NS_PER_MS);
    attnd_disconnect(observer);
    daemon_stop(&server);
}
END_TEST

/* The grandchild holds the socket until `release` is closed. */
static _Noreturn void publish_fork_and_die(const int release[2])
{
    char byte;

    close(release[1]);
    raw_connect(&raw, server.socket);
    publish_names(1);
    block_queue();
    new_sequence();
    if (fork() == 0)
        _exit((int)read(release[0], &byte, 1));
    raise(SIGKILL);
    abort();
}

START_TEST(a_dead_client_is_noticed_though_its_child_holds_the_socket)
{
    int release[2];

    daemon_start(&server, NULL);
    attnd_client *observer = daemon_connect(&server);
    ck_assert_int_eq(pipe(release), 0);

    const pid_t client = process_fork((uid_t)-1);
    if (client == 0)
        publish_fork_and_die(release);
    ck_assert_int_eq(process_wait(client), 128 + SIGKILL);
    ASSERT_EVENTUALLY(status_number(observer, "users.0.held.connections") == 1);
    ck_assert_uint_eq(status_number(observer, "devices.0.in_flight"), 0);

    raw_connect(&raw, server.socket);
    publish_names(1);
    raw_close(&raw);
    close(release[0]);
    close(release[1]);
    attnd_disconnect(observer);
    daemon_stop(&server);
}
END_TEST

int main(void)
{
    TCase *cases = tcase_create("disconnect");

    tcase_add_loop_test(cases, a_disconnect_costs_less_than_making_what_it_frees, 0, 3);
    tcase_add_test(cases, a_dead_client_is_noticed_though_its_child_holds_the_socket);
    return harness_run_case("disconnect", cases);
}
