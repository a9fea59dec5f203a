#include "client/lib/connection.h"
#include "proto/op/error.h"

#define FIRST_GUESS_BYTES (64 * KIB)

/* Leaves `copy` NULL if the report does not fit, with `bytes` as its size. */
static attnd_status inspect_into(attnd_client *client, enum report report, const attnd_buffer *buffer,
                                 void **copy, size_t *bytes, attnd_error *error)
{
    struct arguments arguments = {.report = report};
    struct outgoing outgoing = {VERB_INSPECT, &arguments, .buffer = &buffer_of(buffer)->proxy};
    struct results results;

    TRY(client_enter(client, error));
    TRY(client_leave(client, connection_call(client, &outgoing, &results, error)));
    *bytes = results.bytes;
    if (results.bytes > buffer->bytes)
        return ATTND_OK;
    *copy = malloc(MAX(*bytes, 1));
    if (!*copy)
        return error_no_memory(error);
    memcpy(*copy, buffer->data, *bytes);
    return ATTND_OK;
}

attnd_status attnd_inspect(attnd_client *client, const char *report, void **msgpack, size_t *bytes,
                           attnd_error *error)
{
    enum report which = REPORT_STATUS;

    while (report_names[which] && strcmp(report_names[which], report) != 0)
        which++;
    if (!report_names[which])
        return error_set(error, ATTND_INVALID, "report: is \"%s\" but must be status or trace", report);

    *msgpack = NULL;
    for (size_t capacity = FIRST_GUESS_BYTES; !*msgpack; capacity = 2 * *bytes) {
        attnd_buffer *buffer;

        TRY(attnd_buffer_new(client, capacity, &buffer, error));

        attnd_status status = inspect_into(client, which, buffer, msgpack, bytes, error);
        attnd_buffer_free(buffer);
        TRY(status);
    }
    return ATTND_OK;
}
