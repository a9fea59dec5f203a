/* Moves records, such as an op or a verb's arguments, to and from msgpack maps by their tables of fields. One
 * codec serves both ends. Any thread. */
#pragma once

#include "proto/op/op.h"
#include "proto/op/verb.h"
#include "proto/wire/wire.h"

/* Writes a map of the fields that the verb needs, and those that it takes and the record gives. The caller
 * adds `more` entries, among them any FIELD_MAP. */
void codec_put(struct wire_writer *writer, const struct fields *fields, enum verb verb, const void *record,
               unsigned more);

/* Fill a zeroed record. An unknown argument is refused; an unknown result is skipped. */
attnd_status codec_get_arguments(const msgpack_object *map, enum verb verb, struct arguments *arguments,
                                 attnd_error *error);
attnd_status codec_get_results(const msgpack_object *map, const struct fields *fields, enum verb verb,
                               void *record, attnd_error *error);

enum handle_kind {
    HANDLE_BUFFER,
    HANDLE_QUEUE,
    HANDLE_SEQUENCE,
    HANDLE_PREPARED,
    HANDLE_SLAB,
};

/* How the daemon turns an op's handles into a connection's objects. */
struct resolver {
    /* Sets `object` to the attnd_buffer, attnd_queue or attnd_sequence, or fails with a message that names
     * `field`. */
    attnd_status (*find)(struct resolver *resolver, const char *field, enum handle_kind kind, uint64_t id,
                         void **object, attnd_error *error);
    attnd_sequence *sequences[LIMIT_SEQUENCES]; /* the last op's */
};

/* After a failure the op still names its sequences if they could be read, so that the requests behind it on
 * them can fail too. */
attnd_status codec_get_op(const msgpack_object *map, attnd_kind kind, struct resolver *resolver,
                          struct op *op, attnd_error *error);
