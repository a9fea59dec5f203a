/* What the server does for each verb. They run on the main thread; what they post runs on a worker. */
#pragma once

#include "daemon/server/call.h"

/* Decodes the arguments and starts the call, as a verb_function does. */
attnd_status verb_serve(struct call *call, const msgpack_object *map, attnd_error *error);

/* For a daemon that is stopping: lets the runs of the peer's prepared ops that are under way finish. */
void verb_sync_lanes(struct peer *peer);

/* verbs_op.c */
attnd_status verb_op(struct call *call, const msgpack_object *map, attnd_error *error);
verb_function verb_check, verb_prepare, verb_wake;

/* verbs_buffer.c */
verb_function verb_buffer_share, verb_buffer_new, verb_buffer_import;

/* verbs_sequence.c */
verb_function verb_sequence_new, verb_sequence_fork, verb_sequence_publish, verb_sequence_open,
    verb_sequence_truncate, verb_sequence_length;

/* `shape` must be valid. */
attnd_status call_make_sequence(struct call *call, struct queue *queue, const struct sequence_shape *shape,
                                bool is_mappable, attnd_error *error);
struct sequence *call_made_sequence(const struct call *call);

/* Takes the `sequence` argument. The call then waits behind the appends to it, and fails if one of them does.
 */
attnd_status call_get_sequence(struct call *call, attnd_error *error);

/* Posts the call to the queue of that sequence. */
attnd_status call_post_in_turn(struct call *call, attnd_status (*run)(struct task *task));

/* verbs_prefix.c */
verb_function verb_sequence_match, verb_sequence_reserve, verb_sequence_seal, verb_sequence_transfer,
    verb_slab_open, verb_cache_drop;
