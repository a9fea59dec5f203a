/* Running ops over the socket. These take the client's lock themselves. */
#pragma once

#include "client/lib/request.h"

/* Copies a program's op, and checks as much as the codec relies on. The daemon checks the rest. */
attnd_status run_import(struct op *op, const attnd_op *theirs, attnd_error *error);

/* Refuses an op with a tensor in plain memory. */
attnd_status run_expect_buffers(const struct op *op, attnd_error *error);

/* The queue that an op goes to. */
const struct queue *run_queue(const attnd_client *client, const struct op *op);

attnd_status run_and_wait(attnd_client *client, struct op *op, attnd_result *result, attnd_error *error);

/* `result` may be NULL. It is checked before the op is sent: an append that took effect must not be reported
 * as failed. */
attnd_status run_check_result(const attnd_result *result, attnd_error *error);
attnd_status run_write_result(attnd_result *result, const struct results *results, attnd_error *error);
