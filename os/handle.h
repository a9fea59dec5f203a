/* An open object of the system's, such as shared memory or a GPU's allocation: a descriptor on Linux, a
 * HANDLE on Windows. None is inherited by a program that this process runs. Any thread. */
#pragma once

#include "base/cleanup.h"
#include "proto/op/attnd_op.h"

typedef int os_handle;

#define OS_NO_HANDLE (-1)
#define AUTO_CLOSE CLEANUP(os_close)

/* Moves a handle out of its variable. */
static inline os_handle os_take(os_handle *handle)
{
    os_handle taken = *handle;

    *handle = OS_NO_HANDLE;
    return taken;
}

/* Leaves OS_NO_HANDLE, for which it does nothing. */
void os_close(os_handle *handle);

/* For the calls of the public API that take a descriptor. Windows refuses them. The caller keeps it. */
attnd_status os_handle_of_fd(int fd, os_handle *handle, attnd_error *error);

attnd_status os_duplicate(os_handle handle, os_handle *copy, attnd_error *error);

/* The object's size as the kernel last knew it. This never waits for a file system, whatever `handle` is. */
bool os_cached_size(os_handle handle, uint64_t *bytes);
