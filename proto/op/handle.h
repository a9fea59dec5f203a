/* What both ends know of the objects that an op names. Each end embeds these in structs of its own. */
#pragma once

#include "proto/op/attnd_op.h"

enum buffer_kind {
    BUFFER_HOST,
    BUFFER_DEVICE,
    BUFFER_IMPORTED,
};

struct attnd_buffer {
    uint64_t id;
    uint64_t bytes;
    enum buffer_kind kind;
    char *data; /* in this process; a device's address in the daemon, and NULL in a client, unless host */
};

struct attnd_queue {
    uint64_t id;
};

struct sequence_shape {
    attnd_dtype dtype;
    uint32_t layers, kv_heads, head_dim, head_dim_v;
};

struct attnd_sequence {
    uint64_t id;
    struct sequence_shape shape;
};
