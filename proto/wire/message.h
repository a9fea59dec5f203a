/* The msgpack-RPC envelopes around a verb's arguments and results. Any thread. */
#pragma once

#include "proto/op/verb.h"
#include "proto/wire/wire.h"

struct request_message {
    uint32_t id;
    bool is_notification; /* it wants no reply */
    enum verb verb;
    const msgpack_object *arguments;
};

/* Each leaves the writer where the map of arguments or results goes. */
void message_put_request(struct wire_writer *writer, uint32_t id, enum verb verb);
void message_put_notification(struct wire_writer *writer, enum verb verb);
void message_put_success(struct wire_writer *writer, uint32_t id);

void message_put_failure(struct wire_writer *writer, uint32_t id, const attnd_error *error);

/* On failure, the id and is_notification are as far as they could be read, and otherwise 0. */
attnd_status message_get_request(const msgpack_object *message, struct request_message *request,
                                 attnd_error *error);

struct reply_message {
    uint32_t id;
    const msgpack_object *failure; /* NULL on success */
    const msgpack_object *results;
};

attnd_status message_get_reply(const msgpack_object *message, struct reply_message *reply,
                               attnd_error *error);

/* Turns a reply's failure into an error, and returns its status, which is never ATTND_OK. */
attnd_status message_get_failure(const msgpack_object *failure, attnd_error *error);
