/* Clients and daemons die at random moments, and nobody else comes to harm. $ATTND_TEST_VICTIMS and
 * $ATTND_TEST_KILLS say how many of each, and $ATTND_TEST_SEED picks the moments. */
#include <signal.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "base/macros.h"
#include "tests/service/chaos.h"
#include "tests/service/scenario.h"
#include "tests/service/supervisor.h"
#include "tests/service/witnesses.h"
#include "tests/support/raw.h"
#include "tests/support/sample.h"

#define VICTIMS_AT_ONCE 4

static struct supervisor supervisor;
static unsigned seed;

static bool is_excusable(attnd_status status, enum way reached)
{
    return status == ATTND_INTERRUPTED || (status == ATTND_LOST && reached >= WAY_ON_DEVICE);
}

static void witness(unsigned index, bool expects_restarts)
{
    struct scenario scenario;

    ASSERT_OK(scenario_open(&scenario, supervisor.daemon.socket, (uint64_t)index << 24, &error));
    while (!atomic_load(&witnesses->may_leave)) {
        attnd_error error = ATTND_ERROR_INIT;
        attnd_status status = scenario_run(&scenario, &error);

        scenario_verify(&scenario);
        if (status != ATTND_OK && !(expects_restarts && is_excusable(status, scenario.reached)))
            ck_abort_msg("way %d: %s: %s", scenario.reached, attnd_status_name(status), error.message);
        atomic_fetch_add(status == ATTND_OK ? &witnesses->verified[index] : &witnesses->interruptions, 1);
    }
}

static void start(bool expects_restarts)
{
    seed = chaos_setting("ATTND_TEST_SEED", 1);
    supervisor_start(&supervisor, NULL);
    witnesses_start(witness, expects_restarts);
}

static void finish(void)
{
    const unsigned verified = witnesses_finish();

    printf("%u scenarios were verified, and %u cut short\n", verified, witnesses->interruptions);
    fflush(stdout);
    supervisor_finish(&supervisor);
}

/* Some leave requests in flight, whose replies they never collect. */
static _Noreturn void victim(unsigned draw)
{
    struct scenario scenario;
    attnd_request *request;

    chaos_kill_self_later(draw);
    ASSERT_OK(scenario_open(&scenario, supervisor.daemon.socket, draw, &error));
    for (;;) {
        for (unsigned i = 0; i < draw % 7; i++)
            ASSERT_OK(attnd_submit(scenario.client, &scenario.op, &request, &error));
        ASSERT_OK(scenario_run(&scenario, &error));
    }
}

static void expect_killed(pid_t pid)
{
    int status;

    ck_assert(waitpid(pid, &status, 0) == pid && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

START_TEST(clients_are_killed_beside_others)
{
    unsigned count = chaos_setting("ATTND_TEST_VICTIMS", 300);
    pid_t pids[VICTIMS_AT_ONCE] = {0};

    start(false);
    for (unsigned i = 0; i < count + VICTIMS_AT_ONCE; i++) {
        unsigned draw = (unsigned)rand_r(&seed);
        pid_t *pid = &pids[i % VICTIMS_AT_ONCE];

        if (*pid)
            expect_killed(*pid);
        if (i < count && (*pid = process_fork((uid_t)-1)) == 0)
            victim(draw);
    }
    finish();
}
END_TEST

/* Every fourth is asked to stop, and the rest get no warning. */
START_TEST(the_daemon_is_killed_under_load)
{
    start(true);
    for (unsigned kills = chaos_setting("ATTND_TEST_KILLS", 12); kills > 0; kills--) {
        usleep((useconds_t)(rand_r(&seed) % 5000));
        ck_assert_int_eq(kill(supervisor.daemon.pid, kills % 4 ? SIGKILL : SIGTERM), 0);
        ck_assert_int_eq(daemon_wait(&supervisor.daemon), kills % 4 ? 128 + SIGKILL : 0);
        ck_assert(supervisor_spawn(&supervisor, NULL));
        if (kills % 3)
            witnesses_await_progress();
    }
    ck_assert_uint_gt(witnesses->interruptions, 0);
    finish();
}
END_TEST

START_TEST(descriptors_run_out_and_come_back)
{
    static struct raw waiting;
    struct rlimit files;
    struct scenario scenario;
    attnd_buffer *buffer;

    supervisor_start(&supervisor, NULL);
    ASSERT_OK(scenario_open(&scenario, supervisor.daemon.socket, 0, &error));
    ASSERT_OK(scenario_run(&scenario, &error));
    ck_assert_int_eq(prlimit(supervisor.daemon.pid, RLIMIT_NOFILE, NULL, &files), 0);
    ck_assert_int_eq(prlimit(supervisor.daemon.pid, RLIMIT_NOFILE, &(struct rlimit){3, files.rlim_max}, NULL),
                     0);

    raw_open(&waiting, supervisor.daemon.socket);
    raw_send(&waiting, "hello", "{'version': 1}");
    ASSERT_EVENTUALLY(daemon_has_logged(&supervisor.daemon, "cannot accept"));
    ASSERT_FAILS(attnd_buffer_new(scenario.client, 64, &buffer, &error), ATTND_SYSTEM,
                 "no room for more descriptors");
    ASSERT_OK(scenario_run(&scenario, &error));
    scenario_verify(&scenario);

    ck_assert_int_eq(prlimit(supervisor.daemon.pid, RLIMIT_NOFILE, &files, NULL), 0);
    ASSERT_OK(raw_receive(&waiting, &error));
    ASSERT_OK(attnd_buffer_new(scenario.client, 64, &buffer, &error));
    raw_close(&waiting);
    attnd_disconnect(scenario.client);
    supervisor_finish(&supervisor);
}
END_TEST

int main(void)
{
    return harness_run("chaos",
                       (const TTest *[]){clients_are_killed_beside_others, the_daemon_is_killed_under_load,
                                         descriptors_run_out_and_come_back, NULL});
}
