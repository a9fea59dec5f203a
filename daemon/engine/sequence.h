/* A sequence is a KV cache that a client can name. The main thread makes and frees it; its cache belongs to
 * the worker of its queue. */
#pragma once

#include "daemon/engine/object.h"
#include "daemon/kv/cache.h"

struct sequence {
    struct object object;
    attnd_sequence wire;
    struct object *queue; /* that it belongs to */
    struct kv_cache cache;

    /* The worker's. */
    bool is_broken;   /* an append failed, and the client may not know yet */
    struct list uses; /* by the tasks on its queue, in their order */
    struct kv_layer layers[];
};

static inline struct sequence *sequence_of(attnd_sequence *wire)
{
    return CONTAINER_OF(wire, struct sequence, wire);
}

/* `shape` must be valid. */
attnd_status sequence_new(struct object *queue, struct prefix_cache *prefixes,
                          const struct sequence_shape *shape, bool is_mappable, struct sequence **sequence,
                          attnd_error *error);

/* The rest run on the worker. */

/* Whatever waits behind a failed append would see a sequence that lacks tokens, so it fails too: a task that
 * is on the queue when the append leaves it, and one that joins later but is marked as chained. The first
 * that is not so marked shows that the client has seen the failure. */
void sequence_uses_begin(struct task *task);
void sequence_uses_end(struct task *task);
