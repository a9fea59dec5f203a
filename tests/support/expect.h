/* Assertions on libattnd's calls, and running the tests that make them. It builds on Windows too. */
#pragma once

#include <check.h>

#include "client/attnd.h"

/* For a call that takes `&error`, which this declares. */
#define ASSERT_OK(call)                                                     \
    do {                                                                    \
        attnd_error error = ATTND_ERROR_INIT;                               \
        attnd_status got_ = (call);                                         \
        if (got_ != ATTND_OK)                                               \
            ck_abort_msg("%s: %s", attnd_status_name(got_), error.message); \
    } while (0)

/* Likewise for one that must fail, with a message that holds `text`. */
#define ASSERT_FAILS(call, status, text)                                \
    do {                                                                \
        attnd_error error = ATTND_ERROR_INIT;                           \
        attnd_status got_ = (call);                                     \
        harness_expect(got_, &error, status, text, __FILE__, __LINE__); \
    } while (0)

void harness_expect(attnd_status got, const attnd_error *error, attnd_status status, const char *text,
                    const char *file, int line);

/* Runs tests, each in a process of its own, and returns main()'s result. The list ends with NULL. */
int harness_run(const char *name, const TTest *const tests[]);

/* The same for tests that were added to a case, as loop tests must be. */
int harness_run_case(const char *name, TCase *tests);
