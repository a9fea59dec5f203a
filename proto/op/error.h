/* Errors as every layer reports them: a status to return and a sentence for a person. Any thread. */
#pragma once

#include "proto/op/attnd_op.h"

/* Fills `error`, which may be NULL, and returns `status`. The arguments may point into `error` itself. */
attnd_status error_set(attnd_error *error, attnd_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4), cold));

/* Reports errno after the formatted text: ATTND_NO_MEMORY for ENOMEM, else ATTND_SYSTEM. */
attnd_status error_from_errno(attnd_error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3), cold));

attnd_status error_no_memory(attnd_error *error) __attribute__((cold));

/* The analyzer cannot see into error.c, and would follow every failure on as if it could be a success. */
#ifdef __clang_analyzer__
#define error_set(error, status, ...) ((error_set)(error, status, __VA_ARGS__), status)
#define error_from_errno(...) ((error_from_errno)(__VA_ARGS__), ATTND_SYSTEM)
#define error_no_memory(error) ((error_no_memory)(error), ATTND_NO_MEMORY)
#endif

const char *status_name(attnd_status status);

/* Returns from the calling function unless `call` gives ATTND_OK. */
#define TRY(call)                      \
    do {                               \
        attnd_status status_ = (call); \
        if (status_ != ATTND_OK)       \
            return status_;            \
    } while (0)
