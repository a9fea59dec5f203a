/* Public structs start with their size, because the caller may have been built against an older or a newer
 * header. These copy such a struct between the program and the library. Any thread. */
#pragma once

#include "proto/op/attnd_op.h"

/* The size that a struct had in the first release, when `last` was its last field. */
#define SIZE_THROUGH(type, last) (offsetof(type, last) + sizeof(__typeof__(((type *)NULL)->last)))

/* Fields that the caller lacks become zero. Fields that we lack must be zero, or they would be ignored. */
attnd_status sized_read(const char *name, void *ours, size_t our_size, const void *theirs, size_t first_size,
                        attnd_error *error);

/* Whether sized_write() would succeed. */
attnd_status sized_check_writable(const char *name, const void *theirs, attnd_error *error);

/* Fills as much of the caller's struct as both know, and zeroes the rest. */
attnd_status sized_write(const char *name, void *theirs, const void *ours, size_t our_size,
                         attnd_error *error);
