/* Every device refuses, by name, a feature that none of its kernels lists. */
#include <check.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/cpu/plan.h"
#include "kernels/gpu/plan.h"

#define CPU (GPU_HOPPER + 1)
#define KINDS (JOB_COPY + 1)

static attnd_status plan_on(int device, const struct job *job, attnd_error *error)
{
    const struct gpu_target target = {(enum gpu_family)device, 100,
                                      device == GPU_HOPPER ? 227 << 10 : 64 << 10};
    const struct cpu_isa *isa;
    struct gpu_plan gpu_plan;
    struct cpu_plan cpu_plan;

    if (device != CPU)
        return gpu_plan_job(&target, job, &gpu_plan, error);
    ck_assert_int_eq(cpu_isa_choose(&isa, NULL), ATTND_OK);
    return cpu_plan_make(&cpu_plan, job, isa, 1, error);
}

static struct job plain_job(enum job_kind kind, int64_t queries)
{
    const struct view rows = {.row = 64, .column = 1, .type = TYPE_FP16};

    return (struct job){.kind = kind,
                        .count = 1,
                        .heads = 1,
                        .kv_heads = 1,
                        .seq_q = queries,
                        .seq_k = 4096,
                        .dim = 64,
                        .dim_v = 64,
                        .left = JOB_UNLIMITED,
                        .right = JOB_UNLIMITED,
                        .scale = 1,
                        .q = rows,
                        .k = rows,
                        .v = rows,
                        .out = rows,
                        .dout = rows,
                        .dq = rows,
                        .dk = rows,
                        .dv = rows};
}

/* A job is planned as it is, and with any one more bit is either planned or refused by that bit's name. A bit
 * that has no name yet is always refused. */
START_TEST(an_unlisted_feature_is_refused)
{
    struct job job = plain_job((enum job_kind)(_i % KINDS), _i / KINDS % 2 ? 4096 : 1);
    const char *unknown = feature_name(1U << 31);
    attnd_error error = ATTND_ERROR_INIT;
    const int device = _i / KINDS / 2;

    ck_assert_msg(plan_on(device, &job, &error) == ATTND_OK, "%s", error.message);
    for (int bit = 0; bit < 32; bit++) {
        const char *name = feature_name(job.features = 1U << bit);
        const attnd_status status = plan_on(device, &job, &error);

        if (status == ATTND_OK && strcmp(name, unknown) != 0)
            continue;
        ck_assert_int_eq(status, ATTND_UNSUPPORTED);
        ck_assert_msg(strncmp(error.message, name, strlen(name)) == 0, "%s: %s", name, error.message);
    }
}
END_TEST

int main(void)
{
    Suite *suite = suite_create("features");
    TCase *tests = tcase_create("features");

    tcase_add_loop_test(tests, an_unlisted_feature_is_refused, 0, (CPU + 1) * 2 * KINDS);
    tcase_set_timeout(tests, 120);
    suite_add_tcase(suite, tests);

    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);

    const int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
