#include "proto/wire/message.h"

#include "proto/op/error.h"

enum message_type {
    MESSAGE_REQUEST,
    MESSAGE_REPLY,
    MESSAGE_NOTIFICATION,
};

void message_put_request(struct wire_writer *writer, uint32_t id, enum verb verb)
{
    wire_put_array(writer, 4);
    wire_put_u64(writer, MESSAGE_REQUEST);
    wire_put_u64(writer, id);
    wire_put_string(writer, verb_names[verb]);
    wire_put_array(writer, 1);
}

void message_put_notification(struct wire_writer *writer, enum verb verb)
{
    wire_put_array(writer, 3);
    wire_put_u64(writer, MESSAGE_NOTIFICATION);
    wire_put_string(writer, verb_names[verb]);
    wire_put_array(writer, 1);
}

static void put_reply_head(struct wire_writer *writer, uint32_t id)
{
    wire_put_array(writer, 4);
    wire_put_u64(writer, MESSAGE_REPLY);
    wire_put_u64(writer, id);
}

void message_put_success(struct wire_writer *writer, uint32_t id)
{
    put_reply_head(writer, id);
    wire_put_nil(writer);
}

void message_put_failure(struct wire_writer *writer, uint32_t id, const attnd_error *error)
{
    put_reply_head(writer, id);
    wire_put_map(writer, 3);
    wire_put_u64_entry(writer, "code", error->status);
    wire_put_string_entry(writer, "name", status_name(error->status));
    wire_put_string_entry(writer, "message", error->message);
    wire_put_nil(writer);
}

static bool is_u32(const msgpack_object *value)
{
    return value && value->type == MSGPACK_OBJECT_POSITIVE_INTEGER && value->via.u64 <= UINT32_MAX;
}

/* The items of a message of this type, or NULL. */
static const msgpack_object *items_of(const msgpack_object *message, enum message_type type)
{
    uint32_t count = type == MESSAGE_NOTIFICATION ? 3 : 4;

    if (message->type != MSGPACK_OBJECT_ARRAY || message->via.array.size != count)
        return NULL;

    const msgpack_object *items = message->via.array.ptr;
    if (!is_u32(&items[0]) || items[0].via.u64 != type || (count == 4 && !is_u32(&items[1])))
        return NULL;
    return items;
}

attnd_status message_get_request(const msgpack_object *message, struct request_message *request,
                                 attnd_error *error)
{
    const msgpack_object *items = items_of(message, MESSAGE_REQUEST), *verb;
    char quoted[64];

    *request = (struct request_message){0};
    if (items) {
        request->id = (uint32_t)items[1].via.u64;
        verb = &items[2];
    } else if ((items = items_of(message, MESSAGE_NOTIFICATION))) {
        request->is_notification = true;
        verb = &items[1];
    } else {
        return error_set(error, ATTND_PROTOCOL, "packet: a request must be [0, id, verb, [{arguments}]]");
    }

    const msgpack_object *parameters = verb + 1;
    if (verb->type != MSGPACK_OBJECT_STR)
        return error_set(error, ATTND_PROTOCOL, "verb: must be a string");
    if (parameters->type != MSGPACK_OBJECT_ARRAY || parameters->via.array.size != 1 ||
        parameters->via.array.ptr->type != MSGPACK_OBJECT_MAP)
        return error_set(error, ATTND_PROTOCOL, "arguments: must be an array that holds one map");
    request->arguments = parameters->via.array.ptr;
    for (request->verb = 0; request->verb < VERB_COUNT; request->verb++)
        if (wire_is_string(verb, verb_names[request->verb]))
            return ATTND_OK;
    request->verb = 0;
    return error_set(error, ATTND_UNSUPPORTED, "verb: attnd " ATTND_VERSION " has no \"%s\"",
                     wire_quote(verb, quoted, sizeof quoted));
}

attnd_status message_get_reply(const msgpack_object *message, struct reply_message *reply, attnd_error *error)
{
    const msgpack_object *items = items_of(message, MESSAGE_REPLY);

    if (!items)
        return error_set(error, ATTND_PROTOCOL, "packet: a reply must be [1, id, error, result]");
    reply->id = (uint32_t)items[1].via.u64;
    reply->failure = items[2].type == MSGPACK_OBJECT_NIL ? NULL : &items[2];
    reply->results = &items[3];
    return ATTND_OK;
}

attnd_status message_get_failure(const msgpack_object *failure, attnd_error *error)
{
    const msgpack_object *code = wire_find(failure, "code"), *text = wire_find(failure, "message");
    char quoted[sizeof error->message];

    if (!is_u32(code) || code->via.u64 == ATTND_OK || code->via.u64 == ATTND_PENDING ||
        code->via.u64 > INT32_MAX || !text)
        return error_set(error, ATTND_PROTOCOL, "error: must be a map with a code and a message");
    return error_set(error, (attnd_status)code->via.u64, "%s", wire_quote(text, quoted, sizeof quoted));
}
