#include "client/lib/connection.h"
#include "proto/op/error.h"

#define FIRST_GUESS_BYTES (64 * KIB)

/* Leaves `copy` NULL if the report does not fit, with `bytes` as its size. */
static attnd_status inspect_into(attnd_client *client, enum report report, const attnd_buffer *buffer,
                                 void **copy, size_t *bytes, attnd_error *error)
{
    struct outgoing outgoing = {VERB_INSPECT, {.report = report}, .buffer = buffer_proxy(buffer)};
    struct results results;

    TRY(connection_lock_and_call(client, &outgoing, &results, error));
    *bytes = results.bytes;
    if (results.bytes > buffer->bytes)
        return ATTND_OK;
    *copy = malloc(MAX(*bytes, 1));
    if (!*copy)
        return error_no_memory(error);
    memcpy(*copy, buffer->data, *bytes);
    return ATTND_OK;
}

static attnd_status inspect(attnd_client *client, enum report which, void **msgpack, size_t *bytes,
                            attnd_error *error)
{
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

/* A user who is at a quota has no room for the buffer, and reads the report on a connection made for that. */
attnd_status attnd_inspect(attnd_client *client, const char *report, void **msgpack, size_t *bytes,
                           attnd_error *error)
{
    enum report which = REPORT_STATUS;

    while (report_names[which] && strcmp(report_names[which], report) != 0)
        which++;
    if (!report_names[which])
        return error_set(error, ATTND_INVALID, "report: is \"%s\" but must be status or trace", report);

    attnd_status status = inspect(client, which, msgpack, bytes, error);
    if (status != ATTND_QUOTA || client->hello.reports_only)
        return status;

    const attnd_options options = {
        .size = sizeof options,
        .socket = client->address.path,
        .name = client->hello.name,
        .keep_waiting = client->keep_waiting,
        .context = client->context,
        .reports_only = true,
    };
    attnd_client *reader;

    TRY(attnd_connect(&options, &reader, error));
    status = inspect(reader, which, msgpack, bytes, error);
    attnd_disconnect(reader);
    return status;
}

/* On Windows the caller's C runtime may have a heap of its own. */
void attnd_report_free(void *msgpack)
{
    free(msgpack);
}
