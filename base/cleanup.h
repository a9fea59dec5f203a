/* Variables that release what they hold when they go out of scope, unless it was taken from them. */
#pragma once

#include <stdlib.h>

#define CLEANUP(function) __attribute__((cleanup(function)))
#define AUTO_FREE CLEANUP(cleanup_free)

/* Moves a pointer out of its variable. */
#define TAKE(pointer)                           \
    ({                                          \
        __typeof__(pointer) taken_ = (pointer); \
        (pointer) = NULL;                       \
        taken_;                                 \
    })

static inline void cleanup_free(void *pointer)
{
    free(*(void **)pointer);
}
