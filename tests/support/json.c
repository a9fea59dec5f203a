#include "tests/support/json.h"

void json_put(struct wire_writer *writer, json_t *value) // NOLINT(misc-no-recursion): JSON nests
{
    if (json_is_object(value)) {
        wire_put_map(writer, json_object_size(value));
        for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at)) {
            wire_put_string(writer, json_object_iter_key(at));
            json_put(writer, json_object_iter_value(at));
        }
    } else if (json_is_array(value)) {
        wire_put_array(writer, json_array_size(value));
        for (size_t i = 0; i < json_array_size(value); i++)
            json_put(writer, json_array_get(value, i));
    } else if (json_is_string(value) && json_string_value(value)[0] == JSON_BINARY_MARK) {
        wire_put_bytes(writer, json_string_value(value) + 1, json_string_length(value) - 1);
    } else if (json_is_string(value)) {
        wire_put_string(writer, json_string_value(value));
    } else if (json_is_integer(value)) {
        wire_put_i64(writer, json_integer_value(value));
    } else if (json_is_real(value)) {
        wire_put_double(writer, json_real_value(value));
    } else if (json_is_boolean(value)) {
        wire_put_bool(writer, json_is_true(value));
    } else {
        wire_put_nil(writer);
    }
}
