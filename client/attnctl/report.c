#include "client/attnctl/report.h"

#include <msgpack.h>
#include <stdio.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "client/attnctl/command.h"
#include "client/attnctl/text.h"
#include "proto/op/error.h"

/* msgpack-c bounds the depth of what it unpacks, and so that of this recursion. */
// NOLINTBEGIN(misc-no-recursion)
static json_t *convert(const msgpack_object *object);

static json_t *convert_string(const char *bytes, size_t length)
{
    json_t *value = length ? json_stringn(bytes, strnlen(bytes, length)) : json_string("");
    struct text start;

    if (value)
        return value;
    snprintf(start.string, sizeof start.string, "%.*s", (int)length, bytes);
    return json_string(text_escape(start.string).string);
}

static json_t *convert_array(const msgpack_object_array *items)
{
    json_auto_t *array = json_array();

    for (uint32_t i = 0; i < items->size; i++)
        if (json_array_append_new(array, convert(&items->ptr[i])) != 0)
            return NULL;
    return json_incref(array);
}

static json_t *convert_map(const msgpack_object_map *pairs)
{
    json_auto_t *object = json_object();

    for (uint32_t i = 0; i < pairs->size; i++) {
        json_auto_t *key = convert(&pairs->ptr[i].key);

        if (json_object_set_new(object, json_string_value(key), convert(&pairs->ptr[i].val)) != 0)
            return NULL;
    }
    return json_incref(object);
}

static json_t *convert(const msgpack_object *object)
{
    switch (object->type) {
    case MSGPACK_OBJECT_BOOLEAN:
        return json_boolean(object->via.boolean);
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
        return json_integer((json_int_t)MIN(object->via.u64, INT64_MAX));
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        return json_integer(object->via.i64);
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64:
        return json_real(object->via.f64);
    case MSGPACK_OBJECT_STR:
        return convert_string(object->via.str.ptr, object->via.str.size);
    case MSGPACK_OBJECT_ARRAY:
        return convert_array(&object->via.array);
    case MSGPACK_OBJECT_MAP:
        return convert_map(&object->via.map);
    default:
        return json_null();
    }
}
// NOLINTEND(misc-no-recursion)

attnd_status report_fetch(attnd_client *client, const char *name, json_t **report, attnd_error *error)
{
    AUTO_FREE void *bytes = NULL;
    size_t size;
    msgpack_unpacked unpacked;

    TRY(attnd_inspect(client, name, &bytes, &size, error));
    msgpack_unpacked_init(&unpacked);
    *report = msgpack_unpack_next(&unpacked, bytes, size, NULL) == MSGPACK_UNPACK_SUCCESS
                  ? convert(&unpacked.data)
                  : NULL;
    msgpack_unpacked_destroy(&unpacked);
    return *report ? ATTND_OK
                   : error_set(error, ATTND_PROTOCOL, "cannot decode the daemon's %s report", name);
}

attnd_status report_connect(const attnd_options *connection, attnd_client **client, attnd_error *error)
{
    attnd_options at_quota = *connection;
    attnd_status status = attnd_connect(connection, client, error);

    at_quota.reports_only = true;
    return status == ATTND_QUOTA ? attnd_connect(&at_quota, client, error) : status;
}

attnd_status report_fetch_once(const attnd_options *connection, const char *name, json_t **report,
                               attnd_error *error)
{
    CLEANUP(cleanup_client) attnd_client *client = NULL;

    TRY(report_connect(connection, &client, error));
    return report_fetch(client, name, report, error);
}
