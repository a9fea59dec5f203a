/* A GPU faults or hangs, in the stand-in. The daemon fails what is in flight and exits, and clients carry on
 * with the next. */
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>

#include "tests/service/scenario.h"
#include "tests/service/supervisor.h"

static struct supervisor supervisor;

static void expect_recovery(struct scenario *scenario, attnd_sequence *sequence)
{
    int64_t length;

    ck_assert(supervisor_spawn(&supervisor, NULL));
    ASSERT_OK(scenario_run(scenario, &error));
    scenario_verify(scenario);
    ASSERT_FAILS(attnd_sequence_length(sequence, 0, &length, &error), ATTND_LOST, "make it again");
}

/* `variable` tells the stand-in at which kernel to strike. A call that is cut off gets `status`. */
static void survive(const char *variable, const char *kernel, attnd_status status, int exit_code,
                    const char *cause)
{
    attnd_sequence_shape shape = {sizeof shape, ATTND_BF16, 1, 1, 64, 0};
    attnd_error failure = ATTND_ERROR_INIT;
    attnd_sequence *sequence;
    struct scenario scenario;

    setenv(variable, kernel, true);
    supervisor_start(&supervisor, ARGUMENTS("--hang-timeout", "3"));
    unsetenv(variable);
    ASSERT_OK(scenario_open(&scenario, supervisor.daemon.socket, 0, &error));
    ASSERT_OK(attnd_sequence_new(scenario.client, NULL, &shape, &sequence, &error));
    while (scenario_run(&scenario, &failure) == ATTND_OK)
        scenario_verify(&scenario);
    scenario_verify(&scenario);

    /* A lane has no request in the socket for the daemon to answer. */
    ck_assert_msg(failure.status == (scenario.reached == WAY_PREPARED ? ATTND_INTERRUPTED : status),
                  "kernel %s, way %d: %s", kernel, scenario.reached, failure.message);
    ck_assert_int_eq(daemon_wait(&supervisor.daemon), exit_code);
    ck_assert(daemon_has_logged(&supervisor.daemon, cause));

    expect_recovery(&scenario, sequence);
    attnd_disconnect(scenario.client);
    supervisor_finish(&supervisor);
}

START_TEST(a_fault_in_any_kind_of_call_is_survived)
{
    setenv("STANDIN_ROCM", "7.1", true);

    /* The first kernel is the daemon's check of itself, and the rest are one scenario's. */
    for (int number = 2; number <= 13; number++) {
        char kernel[16];

        snprintf(kernel, sizeof kernel, "%d", number);
        survive("STANDIN_FAULT", kernel, ATTND_DEVICE, EXIT_FAILURE, "exiting, to be restarted");
    }
}
END_TEST

START_TEST(an_older_runtime_aborts_on_a_fault)
{
    setenv("STANDIN_ROCM", "6.3", true);
    ck_assert_int_eq(setrlimit(RLIMIT_CORE, &(struct rlimit){0}), 0);
    survive("STANDIN_FAULT", "3", ATTND_INTERRUPTED, 128 + SIGABRT, "a kernel faulted");
}
END_TEST

START_TEST(a_hang_is_survived)
{
    survive("STANDIN_HANG", "3", ATTND_DEVICE, EXIT_FAILURE, "hangs");
}
END_TEST

int main(void)
{
    return harness_run("crash",
                       (const TTest *[]){a_fault_in_any_kind_of_call_is_survived,
                                         an_older_runtime_aborts_on_a_fault, a_hang_is_survived, NULL});
}
