/* A workload is the op that `attnctl bench` repeats, on random normal data that is already in place. */
#pragma once

#include "client/attnd.h"

#define WORKLOAD_MAX_TENSORS 10

struct workload_shape {
    union {
        struct {
            int64_t batch, heads, kv_heads, queries, keys, dim;
        };
        int64_t sizes[6];
    };
    attnd_dtype dtype;
    bool backward;
    bool paged;   /* K and V are the daemon's sequences */
    bool host_io; /* q and out lie in host memory, as a decoding client's do */
};

struct workload {
    attnd_client *client;
    attnd_device device;
    attnd_op op;
    attnd_tensor tensors[WORKLOAD_MAX_TENSORS];
    unsigned tensor_count;
    attnd_sequence **sequences;
};

/* Connects, fills the tensors, and runs and checks the op once. Close the zeroed `workload` even on failure.
 */
attnd_status workload_open(struct workload *workload, const attnd_options *connection,
                           const struct workload_shape *shape, const attnd_op *options, attnd_error *error);
void workload_close(struct workload *workload);

/* The arithmetic that the op calls for, counting only the scores inside its window: two products forward,
 * and five backward. */
double workload_flops(const struct workload_shape *shape, const attnd_op *options);

/* The size of q, k, v and out, and backward of their gradients too. */
double workload_bytes(const struct workload_shape *shape);
