/* How attnd_run() takes tensors in plain memory: it copies them into a shared buffer, and the results back.
 * These take the client's lock themselves. */
#pragma once

#include "client/lib/client.h"

struct staging_copy {
    attnd_tensor plain;
    attnd_tensor *shared; /* the op's own */
    bool goes_in, comes_out;
};

struct staging {
    attnd_buffer *buffer;
    unsigned count;
    struct staging_copy copies[OP_MAX_TENSORS];
};

/* The name of a tensor that has elements and no buffer, or NULL. */
const char *staging_find_plain(const struct op *op);

/* Copies the inputs, and points the op's tensors into the buffer. */
attnd_status staging_begin(attnd_client *client, struct staging *staging, struct op *op, attnd_error *error);

/* Copies the outputs if the op has succeeded, and gives the buffer up. Returns `status`, the op's. */
attnd_status staging_end(attnd_client *client, const struct staging *staging, attnd_status status);
