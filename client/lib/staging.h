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

/* A host buffer of at least that size for one call. It is then given back, or NULL is, with the call's
 * status, which is returned. */
attnd_status staging_take_buffer(attnd_client *client, uint64_t bytes, attnd_buffer **buffer,
                                 attnd_error *error);
attnd_status staging_give_buffer(attnd_client *client, attnd_buffer *buffer, attnd_status status);

/* The name of a tensor that has elements and no buffer, or NULL. */
const char *staging_find_plain(const struct op *op);

/* Copies the inputs, and points the op's tensors into the buffer. */
attnd_status staging_begin(attnd_client *client, struct staging *staging, struct op *op, attnd_error *error);

/* Copies the outputs if the op has succeeded, and gives the buffer up. Returns `status`, the op's. */
attnd_status staging_end(attnd_client *client, const struct staging *staging, attnd_status status);
