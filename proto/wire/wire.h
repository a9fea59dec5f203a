/* msgpack at the level of single values, for both ends: writing into a fixed buffer, and parsing bytes that
 * cannot be trusted. A writer or a parser belongs to one thread at a time. */
#pragma once

#include <msgpack.h>

#include "proto/op/attnd_op.h"

/* Writes what fits, and counts what does not: the message is whole if length <= capacity. */
struct wire_writer {
    msgpack_packer packer;
    char *data;
    size_t length, capacity;
};

void wire_writer_init(struct wire_writer *writer, void *data, size_t capacity);
void wire_put_array(struct wire_writer *writer, size_t count);
void wire_put_map(struct wire_writer *writer, size_t count);
void wire_put_nil(struct wire_writer *writer);
void wire_put_bool(struct wire_writer *writer, bool value);
void wire_put_u64(struct wire_writer *writer, uint64_t value);
void wire_put_i64(struct wire_writer *writer, int64_t value);
void wire_put_double(struct wire_writer *writer, double value);
void wire_put_string(struct wire_writer *writer, const char *string);
void wire_put_bytes(struct wire_writer *writer, const void *data, size_t length);

/* A map's key and its value. */
void wire_put_u64_entry(struct wire_writer *writer, const char *key, uint64_t value);
void wire_put_string_entry(struct wire_writer *writer, const char *key, const char *value);

struct wire_parser {
    msgpack_zone zone;
};

attnd_status wire_parser_init(struct wire_parser *parser, attnd_error *error);
void wire_parser_destroy(struct wire_parser *parser);

/* Parses exactly one value. It points into `data` and the parser, and lasts until the parser is used again.
 */
attnd_status wire_parse(struct wire_parser *parser, const char *data, size_t length, msgpack_object *value,
                        attnd_error *error);

bool wire_is_string(const msgpack_object *value, const char *string);

/* The value under a key; NULL if there is none, or `map` is NULL or no map. */
const msgpack_object *wire_find(const msgpack_object *map, const char *key);

/* Copies a string for use in a message or a log: cut to fit, with '?' for all but printable ASCII. */
const char *wire_quote(const msgpack_object *value, char *quoted, size_t capacity);
