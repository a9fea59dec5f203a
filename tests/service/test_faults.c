/* Calls that the daemon and the library depend on fail, or block. $ATTND must be the daemon built with
 * faults.c. */
#include <fcntl.h>
#include <signal.h>
#include <sys/socket.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "os/handle.h"
#include "tests/service/faults.h"
#include "tests/service/scenario.h"
#include "tests/service/supervisor.h"
#include "tests/support/raw.h"

static struct supervisor supervisor;
static struct faults *faults;

static void open_both(void)
{
    supervisor_open(&supervisor, SOCK_SEQPACKET);
    faults = faults_open(supervisor.daemon.folder);
}

/* Returns whether the fault was reached. */
static bool disarm(void)
{
    return atomic_exchange(&faults->fail_in, 0) <= 0;
}

static attnd_status run_everything(struct scenario *scenario, attnd_error *error)
{
    AUTO_FREE void *report = NULL;
    size_t bytes;

    atomic_store(&faults->includes_test, true);

    attnd_status status = scenario_open(scenario, supervisor.daemon.socket, 0, error);
    if (status == ATTND_OK)
        status = scenario_run(scenario, error);
    if (status == ATTND_OK)
        status = attnd_inspect(scenario->client, "trace", &report, &bytes, error);
    attnd_disconnect(scenario->client);
    atomic_store(&faults->includes_test, false);
    return status;
}

/* A daemon that cannot start says so and exits. One that has started fails at most the one call, and goes on.
 */
static bool survive_fault(int number)
{
    attnd_error error = ATTND_ERROR_INIT;
    struct scenario scenario;

    atomic_store(&faults->fail_in, number);
    if (!supervisor_spawn(&supervisor, ARGUMENTS("--user-weight", "root=50", "--cpu-threads", "2"))) {
        int code = daemon_wait(&supervisor.daemon);

        ck_assert_msg(disarm() && (code == 1 || code == 2), "fault %d: the daemon ended with %d", number,
                      code);
        return true;
    }

    attnd_status status = run_everything(&scenario, &error);
    bool was_reached = disarm();
    if (status != ATTND_OK && !(was_reached && (status == ATTND_NO_MEMORY || status == ATTND_INTERRUPTED)))
        ck_abort_msg("fault %d: %s: %s", number, attnd_status_name(status), error.message);
    scenario_verify(&scenario);

    scenario_complete(supervisor.daemon.socket);
    supervisor_await_rest(&supervisor);
    ck_assert_int_eq(kill(supervisor.daemon.pid, SIGTERM), 0);
    ck_assert_msg(daemon_wait(&supervisor.daemon) == 0, "fault %d: see %s", number, supervisor.daemon.log);
    return was_reached;
}

START_TEST(each_allocation_fails_in_turn)
{
    int number = 1;

    open_both();
    while (survive_fault(number))
        number++;
    ck_assert_int_gt(number, 50);
    printf("%d allocations failed in turn\n", number - 1);
    fflush(stdout);
    daemon_remove_folder(&supervisor.daemon);
}
END_TEST

#define FDS_IN_A_PACKET 20

static void send_folders(struct raw *raw)
{
    AUTO_CLOSE int folder = open(supervisor.daemon.folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int fds[FDS_IN_A_PACKET];

    for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
        fds[i] = folder;
    raw_send_bytes(raw, "", 0, fds, ARRAY_SIZE(fds));
}

START_TEST(descriptors_that_will_not_close_do_not_pile_up)
{
    static struct raw first, next;

    open_both();
    atomic_store(&faults->holds_folders, true);
    ck_assert(supervisor_spawn(&supervisor, ARGUMENTS("--user-fds", "8")));
    raw_connect(&first, supervisor.daemon.socket);
    send_folders(&first);
    ASSERT_FAILS(raw_receive(&first, &error), ATTND_PROTOCOL, "packet");

    for (unsigned i = 0; i < 50; i++) {
        raw_connect(&next, supervisor.daemon.socket);
        send_folders(&next);
        ASSERT_FAILS(raw_receive(&next, &error), ATTND_QUOTA, "--user-fds");
        raw_close(&next);
    }
    ASSERT_OK(raw_call(&first, &error, "sync", "{}"));
    raw_close(&first);
    ASSERT_EVENTUALLY(process_count_fds(supervisor.daemon.pid) <= supervisor.fds_at_rest + FDS_IN_A_PACKET);

    atomic_store(&faults->holds_folders, false);
    ASSERT_EVENTUALLY(process_count_fds(supervisor.daemon.pid) <= supervisor.fds_at_rest);
    supervisor_finish(&supervisor);
}
END_TEST

START_TEST(a_descriptor_that_will_not_close_does_not_hold_up_the_exit)
{
    static struct raw raw;

    open_both();
    atomic_store(&faults->holds_folders, true);
    ck_assert(supervisor_spawn(&supervisor, NULL));
    raw_connect(&raw, supervisor.daemon.socket);
    send_folders(&raw);
    ASSERT_FAILS(raw_receive(&raw, &error), ATTND_PROTOCOL, "packet");
    scenario_complete(supervisor.daemon.socket);
    raw_close(&raw);
    daemon_stop(&supervisor.daemon);
}
END_TEST

int main(void)
{
    return harness_run("faults",
                       (const TTest *[]){each_allocation_fails_in_turn,
                                         descriptors_that_will_not_close_do_not_pile_up,
                                         a_descriptor_that_will_not_close_does_not_hold_up_the_exit, NULL});
}
