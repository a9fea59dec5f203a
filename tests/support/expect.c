#include "tests/support/expect.h"

#include <stdlib.h>
#include <string.h>

#define TEST_TIMEOUT_S 240

void harness_expect(attnd_status got, const attnd_error *error, attnd_status status, const char *text,
                    const char *file, int line)
{
    ck_assert_msg(got == status && strstr(error->message, text), "%s:%d: wanted %s with \"%s\", got %s: %s",
                  file, line, attnd_status_name(status), text, attnd_status_name(got),
                  got ? error->message : "");
}

static int run_suite(Suite *suite)
{
    SRunner *runner = srunner_create(suite);

    srunner_run_all(runner, CK_ENV);

    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

static Suite *add_case(Suite *suite, TCase *tests)
{
    tcase_set_timeout(tests, TEST_TIMEOUT_S);
    suite_add_tcase(suite, tests);
    return suite;
}

int harness_run_case(const char *name, TCase *tests)
{
    return run_suite(add_case(suite_create(name), tests));
}

/* A case each, so that CK_RUN_CASE picks one test by its name. */
int harness_run(const char *name, const TTest *const tests[])
{
    Suite *suite = suite_create(name);

    for (; *tests; tests++) {
        TCase *alone = tcase_create((*tests)->name);

        tcase_add_test(alone, *tests);
        add_case(suite, alone);
    }
    return run_suite(suite);
}
