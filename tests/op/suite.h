/* The op tests: one program, run against a daemon with each device in turn. */
#pragma once

#include <check.h>

#include "base/macros.h"
#include "tests/op/scene.h"
#include "tests/op/view.h"

/* Open, with a fixed seed, when a test starts. */
extern struct rig rig;

/* Adds a group of tests, which CK_RUN_CASE=NAME picks out. */
TCase *suite_add_group(Suite *suite, const char *name);

void suite_add_cache(Suite *suite);
void suite_add_degenerate(Suite *suite);
void suite_add_dropout(Suite *suite);
void suite_add_edges(Suite *suite);
void suite_add_large(Suite *suite);
void suite_add_merge(Suite *suite);
void suite_add_numbers(Suite *suite);
void suite_add_property(Suite *suite);
void suite_add_quantized(Suite *suite);
void suite_add_tables(Suite *suite);

/* For loop tests over the types. */
#define DTYPE_COUNT 3
static inline attnd_dtype suite_dtype(int iteration)
{
    return ATTND_FP16 + iteration % DTYPE_COUNT;
}
