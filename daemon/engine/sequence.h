/* A sequence is a KV cache that a client can name. The main thread makes and frees it; its cache belongs to
 * the worker of its queue. */
#pragma once

#include "daemon/engine/queue.h"
#include "daemon/kv/cache.h"

struct sequence {
    struct object object;
    attnd_sequence wire;
    struct queue *queue;
    struct kv_cache cache;

    /* The worker's. */
    bool is_broken; /* an append failed, and the client may not know yet */
    bool is_marked; /* for the length of one walk */
    struct kv_layer layers[];
};

static inline struct sequence *sequence_of(attnd_sequence *wire)
{
    return CONTAINER_OF(wire, struct sequence, wire);
}

/* `shape` must be valid. */
attnd_status sequence_new(struct queue *queue, const struct sequence_shape *shape, struct sequence **sequence,
                          attnd_error *error);
