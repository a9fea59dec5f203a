/* What cuda.c decides by itself, against a table of calls that keeps only a thread's context. */
#include "driver/cuda_abi.h"
#include "driver/driver.h"
#include "tests/support/harness.h"

/* A context is the address of its GPU's ordinal. */
static int primary[] = {0, 1}, *current;
static int retains, major, minor;

static int context_retain(void **context, int ordinal)
{
    retains++;
    *context = &primary[ordinal];
    return DRIVER_OK;
}

static int context_get(void **context)
{
    *context = current;
    return DRIVER_OK;
}

static int context_set(void *context)
{
    current = context;
    return DRIVER_OK;
}

/* The real call fails with no context, and compute-sanitizer counts that as an error of the program. */
static int context_device(int *ordinal)
{
    ck_assert_ptr_nonnull(current);
    *ordinal = *current;
    return DRIVER_OK;
}

static int get_attribute(int *value, int attribute, int ordinal)
{
    (void)ordinal;
    *value = attribute == CUDA_ABI_MAJOR ? major : attribute == CUDA_ABI_MINOR ? minor : 1;
    return DRIVER_OK;
}

static const struct driver driver = {
    .runtime = &cuda_runtime,
    .get_attribute = get_attribute,
    .cuda = {.context_retain = context_retain,
             .context_get = context_get,
             .context_set = context_set,
             .context_device = context_device},
};

START_TEST(a_thread_with_no_context_gets_the_primary_one)
{
    struct context ours, previous;

    ck_assert_int_eq(cuda_runtime.context_open(&driver, 1, &ours), DRIVER_OK);
    ck_assert(ours.handle == &primary[1] && ours.retained && retains == 1 && !current);
    ck_assert_int_eq(cuda_runtime.context_swap(&driver, &ours, &previous), DRIVER_OK);
    ck_assert(current == &primary[1] && !previous.handle);
}
END_TEST

START_TEST(a_threads_own_context_serves_only_its_gpu)
{
    static int own = 1;
    struct context ours;

    current = &own;
    ck_assert_int_eq(cuda_runtime.context_open(&driver, 1, &ours), DRIVER_OK);
    ck_assert(ours.handle == &own && !ours.retained && retains == 0);
    ck_assert_int_eq(cuda_runtime.context_open(&driver, 0, &ours), DRIVER_OK);
    ck_assert(ours.handle == &primary[0] && ours.retained && current == &own);
}
END_TEST

static attnd_status describe(int version, struct chip *chip, attnd_error *error)
{
    major = version / 10;
    minor = version % 10;
    return cuda_runtime.describe(&driver, 0, false, chip, error);
}

/* The table has no call for tensor maps, as in a driver before release 525. */
START_TEST(chips_from_ampere_on_can_run_the_portable_kernels)
{
    struct chip chip;

    ASSERT_FAILS(describe(75, &chip, &error), ATTND_UNSUPPORTED, "sm_75 is not supported");
    for (int version = 80; version <= 120; version += 10) {
        ASSERT_OK(describe(version, &chip, &error));
        ck_assert_str_eq(chip.code_arch, "sm_80");
        ck_assert_int_eq(chip.target.family, GPU_AMPERE);
    }
}
END_TEST

int main(void)
{
    return harness_run("cuda", (const TTest *[]){a_thread_with_no_context_gets_the_primary_one,
                                                 a_threads_own_context_serves_only_its_gpu,
                                                 chips_from_ampere_on_can_run_the_portable_kernels, NULL});
}
