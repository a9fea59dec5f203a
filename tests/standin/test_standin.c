/* The stand-in's checks must fire, or the tests that run on it prove little.
 *
 * Usage: test_standin ARCH PROBE_CODE_OBJECT */
#include <check.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "base/macros.h"
#include "os/handle.h"
#include "tests/standin/probe.h"
#include "tests/standin/standin.h"

int hipMalloc(void **address, size_t bytes);
int hipMemcpyDtoHAsync(void *host, const void *address, size_t bytes, void *stream);
int hipModuleLoadData(void **module, const void *image);
int hipModuleUnload(void *module);
int hipFree(void *address);
int hipModuleGetFunction(void **function, void *module, const char *name);
int hipModuleLaunchKernel(void *function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                          unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                          void *stream, void **parameters, void **extra);

struct trial {
    const char *kernel;
    struct probe probe;
    unsigned lds_shortfall, words_shortfall; /* in bytes */
};

static char image[64 * KIB];
static const char *arch;
static bool is_cdna;
static union {
    uint32_t word;
    float number;
} results[PROBE_THREADS];

static void run(struct trial trial)
{
    size_t argument_bytes = sizeof(trial.probe), bytes = sizeof(results) - trial.words_shortfall;
    void *extra[] = {(void *)1, &trial.probe, (void *)2, &argument_bytes, (void *)3};
    unsigned lds_bytes = PROBE_THREADS * MAX(trial.probe.stride_bytes, 4) - trial.lds_shortfall;
    void *module, *function, *words;

    ck_assert_int_eq(hipMalloc(&words, bytes), 0);
    trial.probe.words = (uintptr_t)words;
    ck_assert_int_eq(hipModuleLoadData(&module, image), 0);
    ck_assert_int_eq(hipModuleGetFunction(&function, module, trial.kernel), 0);
    ck_assert_int_eq(
        hipModuleLaunchKernel(function, 1, 1, 1, PROBE_THREADS, 1, 1, lds_bytes, NULL, NULL, extra), 0);
    ck_assert_int_eq(hipMemcpyDtoHAsync(results, words, bytes, NULL), 0);
    ck_assert_int_eq(hipModuleUnload(module), 0);
    ck_assert_int_eq(hipFree(words), 0);
}

static void assert_file_says(int fd, const char *words)
{
    char text[1024] = "";

    ck_assert_int_gt(pread(fd, text, sizeof(text) - 1, 0), 0);
    ck_assert_msg(strstr(text, words), "\"%s\" is not in: %s", words, text);
}

static void assert_aborts(struct trial trial, const char *words)
{
    AUTO_CLOSE int log = memfd_create("log", 0);
    pid_t child = fork();
    int status;

    if (child == 0) {
        dup2(log, STDERR_FILENO);
        run(trial);
        _exit(0);
    }
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    ck_assert(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
    assert_file_says(log, words);
}

START_TEST(waves_meet_at_a_barrier)
{
    run((struct trial){.kernel = "probe_reverse", .probe.stride_bytes = 4});
    for (unsigned i = 0; i < PROBE_THREADS; i++)
        ck_assert_uint_eq(results[i].word, PROBE_THREADS - 1 - i);
}
END_TEST

START_TEST(a_missing_barrier_is_found)
{
    assert_aborts((struct trial){.kernel = "probe_reverse", .probe = {.stride_bytes = 4, .skip_barrier = 1}},
                  "no barrier between");
}
END_TEST

static const struct {
    struct probe_use first, last;
    const char *complaint;
} shares[] = {
    {{63, false}, {63, false}, NULL},
    {{63, true}, {65, true}, NULL},
    {{63, true}, {61, true}, NULL},
    {{63, true}, {64, false}, "reads LDS at 64, which another wave writes"},
    {{64, false}, {63, true}, "writes LDS at 64, which another wave reads"},
    {{63, true}, {62, true}, "writes LDS at 62, which another wave writes"},
};

START_TEST(waves_race_only_on_a_byte_that_one_of_them_writes)
{
    struct trial trial = {.kernel = "probe_share",
                          .probe = {.first = shares[_i].first, .last = shares[_i].last}};

    if (shares[_i].complaint)
        assert_aborts(trial, shares[_i].complaint);
    else
        run(trial);
}
END_TEST

START_TEST(an_overrun_by_one_byte_is_found)
{
    assert_aborts((struct trial){.kernel = "probe_reverse", .probe.stride_bytes = 4, .lds_shortfall = 1},
                  "writes 4 bytes of LDS at 508");
    assert_aborts((struct trial){.kernel = "probe_reverse", .probe.stride_bytes = 4, .words_shortfall = 1},
                  "not within any allocation");
}
END_TEST

START_TEST(fresh_memory_is_nan)
{
    void *fresh;

    run((struct trial){.kernel = "probe_fresh_lds"});
    ck_assert_float_nan(results[PROBE_THREADS - 1].number);
    results[0].word = 0;
    ck_assert_int_eq(hipMalloc(&fresh, 4), 0);
    ck_assert_int_eq(hipMemcpyDtoHAsync(results, fresh, 4, NULL), 0);
    ck_assert_float_nan(results[0].number);
}
END_TEST

START_TEST(only_mi200_flushes_denormals)
{
    run((struct trial){.kernel = "probe_multiply",
                       .probe = {.operand = 0x1p-14F, .upper_operand = 0x1p-14F}});
    ck_assert_float_eq(results[0].number, 0x1p-10F);
    run((struct trial){.kernel = "probe_multiply",
                       .probe = {.operand = 0x1p-15F, .upper_operand = 0x1p-15F}});
    ck_assert_float_eq(results[0].number, is_cdna ? 0 : 0x1p-11F);
}
END_TEST

START_TEST(only_rdna3_needs_equal_half_waves)
{
    struct trial trial = {.kernel = "probe_multiply", .probe = {.operand = 1, .upper_operand = 2}};

    if (strcmp(arch, "gfx1100") == 0) {
        assert_aborts(trial, "half-waves");
        return;
    }
    /* So many of the first result's 16 operands come from lanes 0 to 15. */
    const int lower = is_cdna ? 4 : strcmp(arch, "gfx1200") == 0 ? 8 : 16;
    run(trial);
    ck_assert_float_eq(results[0].number, lower * 1 + (16 - lower) * 2);
}
END_TEST

int main(int argc, char **argv)
{
    AUTO_CLOSE int code = argc == 3 ? open(argv[2], O_RDONLY) : -1;
    Suite *suite = suite_create("stand-in");
    TCase *checks = tcase_create("checks");

    if (read(code, image, sizeof(image)) <= 0) {
        fprintf(stderr, "usage: %s ARCH PROBE_CODE_OBJECT\n", argv[0]);
        return 2;
    }
    snprintf(standin.devices[0].arch, sizeof(standin.devices[0].arch), "%s", argv[1]);
    arch = argv[1];
    is_cdna = strncmp(arch, "gfx9", 4) == 0;

    tcase_set_timeout(checks, 30);
    tcase_add_test(checks, waves_meet_at_a_barrier);
    tcase_add_test(checks, a_missing_barrier_is_found);
    tcase_add_loop_test(checks, waves_race_only_on_a_byte_that_one_of_them_writes, 0, ARRAY_SIZE(shares));
    tcase_add_test(checks, an_overrun_by_one_byte_is_found);
    tcase_add_test(checks, fresh_memory_is_nan);
    tcase_add_test(checks, only_mi200_flushes_denormals);
    tcase_add_test(checks, only_rdna3_needs_equal_half_waves);
    suite_add_tcase(suite, checks);

    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed != 0;
}
