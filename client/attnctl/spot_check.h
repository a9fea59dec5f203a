/* A spot check of an op too large to check whole: the last query of its first head, against float64. It keeps
 * a benchmark from timing a device that computes nothing. */
#pragma once

#include "client/attnd.h"

/* The op is forward or backward, has run, and has dense tensors of at least one row and no optional ones.
 * They may be on the device. */
attnd_status spot_check(attnd_client *client, const attnd_op *op, attnd_error *error);
