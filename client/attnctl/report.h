/* The daemon's reports, which docs/protocol.md describes, as JSON values. A field that this daemon does not
 * give reads as zero or empty. */
#pragma once

#include <jansson.h>

#include "client/attnd.h"

/* Connects even for a user who is at a quota, and then only reports work. */
attnd_status report_connect(const attnd_options *connection, attnd_client **client, attnd_error *error);

/* The caller releases `report`. Bytes in a string that are not UTF-8 are escaped as text_escape() does. */
attnd_status report_fetch(attnd_client *client, const char *name, json_t **report, attnd_error *error);

/* Likewise, over a connection of its own. */
attnd_status report_fetch_once(const attnd_options *connection, const char *name, json_t **report,
                               attnd_error *error);

static inline uint64_t report_count(const json_t *object, const char *field)
{
    return (uint64_t)json_integer_value(json_object_get(object, field));
}

static inline const char *report_string(const json_t *object, const char *field)
{
    const char *string = json_string_value(json_object_get(object, field));

    return string ? string : "";
}

// NOLINTBEGIN(bugprone-macro-parentheses): `item` declares a variable
#define report_for_each(item, object, field)                                                          \
    for (size_t item##_index = 0; item##_index < json_array_size(json_object_get(object, field));     \
         item##_index++)                                                                              \
        for (const json_t *item = json_array_get(json_object_get(object, field), item##_index); item; \
             item = NULL)
// NOLINTEND(bugprone-macro-parentheses)
