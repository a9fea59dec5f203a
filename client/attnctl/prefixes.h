/* The cached prefixes in a status report, as a table for people. */
#pragma once

#include "client/attnctl/report.h"

/* How many hexadecimal digits of a digest are shown. */
#define DIGEST_DIGITS 8

/* Prints a line for each model on each device, and for each that is on disk alone, under a heading. Returns
 * the number of lines, which is 0 if nothing is cached. Lookups and hits are those since `before`, which may
 * be NULL. */
size_t prefixes_print(const json_t *report, const json_t *before, size_t most_lines);
