/* The shared memory behind host buffers, which cannot shrink: sealed memfds on Linux, committed sections on
 * Windows. Any thread. */
#pragma once

#include "os/handle.h"

attnd_status shm_new(uint64_t bytes, os_handle *shm, attnd_error *error);

/* Checks that touching a mapping of `shm` can never fault, and gives its size. It does not block, whatever
 * the handle is. */
attnd_status shm_check(os_handle shm, uint64_t *bytes, attnd_error *error);

attnd_status shm_map(os_handle shm, uint64_t bytes, char **data, attnd_error *error);

/* A second mapping of what shm_map() put at `data`, which outlives the first. NULL, with errno set, on
 * failure. */
char *shm_map_again(char *data, uint64_t bytes);

/* Keeps a mapping's pages out of swap until it is unmapped, if the process's limit allows. */
void shm_lock(char *data, uint64_t bytes);

void shm_unmap(char *data, uint64_t bytes);
