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
    bool is_broken; /* an append failed, and the client may not know yet */
    bool is_marked; /* for the length of one walk */
    struct kv_layer layers[];
};

static inline struct sequence *sequence_of(attnd_sequence *wire)
{
    return CONTAINER_OF(wire, struct sequence, wire);
}

/* `shape` must be valid. */
attnd_status sequence_new(struct object *queue, struct device *device, const struct sequence_shape *shape,
                          struct sequence **sequence, attnd_error *error);

/* The rest run on the worker. */

/* Whatever waits behind a failed append would see a sequence that lacks tokens, so it fails too. `tasks` is
 * the list that `failed` is in. */
void sequence_fail_dependants(struct list *tasks, struct task *failed);

/* A dependant may still have been in the socket when the append failed. It then comes marked as chained, and
 * fails here. The first task that is not so marked shows that the client has seen the failure. */
void sequence_check_chain(struct task *task);
