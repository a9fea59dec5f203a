/* The self-test: small ops that a device must get right, by the reference, before the daemon or direct mode
 * uses it. It runs on the calling thread.
 *
 * $ATTND_SELF_TEST says how many: "short" is one op, "wide" reaches every kind of kernel, and "full" every
 * module of an AMD chip. */
#pragma once

#include "base/macros.h"
#include "proto/op/attnd_op.h"

#define SELF_TEST_BYTES MIB
#define SELF_TEST_MAX_OPS 2

/* Ops that do not depend on each other, and the host memory that holds all their tensors. */
struct self_test_batch {
    const attnd_op *ops;
    unsigned count;
    char *memory; /* each tensor starts a multiple of 256 bytes into it */
    size_t bytes; /* at most SELF_TEST_BYTES */
};

struct self_test_device {
    const char *name;    /* "hip:0" */
    const char *arch;    /* "gfx1100" */
    const char *runtime; /* "HIP 6.3"; empty for the CPU */
    bool is_amd;         /* the default is then wide. NVIDIA's driver would compile each module first. */

    /* Runs the ops, in one launch if the device would, and leaves their outputs in the batch's memory. */
    attnd_status (*run)(struct self_test_device *device, const struct self_test_batch *batch,
                        attnd_error *error);

    /* As attnd_direct_checksum(), of one range. NULL if the device has no such call. */
    attnd_status (*checksum)(struct self_test_device *device, const char *memory, size_t bytes, uint64_t *sum,
                             attnd_error *error);
};

/* A wrong result is ATTND_SYSTEM. Any other failure keeps the status that `run` gave it. */
attnd_status self_test_run(struct self_test_device *device, attnd_error *error);
