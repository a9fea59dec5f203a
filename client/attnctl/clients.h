/* The clients of `attnctl bench --clients`, which run side by side: processes on Linux, threads on Windows.
 * There is one set at a time. */
#pragma once

#include "proto/op/attnd_op.h"

/* Zeroed memory that the clients share with the caller. NULL, with errno set, on failure. */
void *clients_memory_new(size_t bytes);
void clients_memory_free(void *memory, size_t bytes);

/* It must call clients_await_others() once. */
typedef void client_main(void *context, unsigned index);

/* Returns once every client that it could start has died, or is ready and has been told to begin. */
attnd_status clients_start(unsigned count, client_main *run, void *context, attnd_error *error);

/* For a client. False if another was not ready, or could not be started. */
bool clients_await_others(bool is_ready);

/* It does not wait. Call it until it is true, even if clients_start() has failed. */
bool clients_have_ended(void);
