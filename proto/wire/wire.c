#include "proto/wire/wire.h"

#include "base/macros.h"
#include "proto/op/error.h"
#include "proto/op/limit.h"

/* Holds the objects of any usual message, so that parsing one allocates nothing. */
#define ZONE_BYTES 16384

static int wire_append(void *context, const char *data, size_t length)
{
    struct wire_writer *writer = context;

    if (length > 0 && writer->length + length <= writer->capacity)
        memcpy(writer->data + writer->length, data, length);
    writer->length += length;
    return 0;
}

void wire_writer_init(struct wire_writer *writer, void *data, size_t capacity)
{
    *writer = (struct wire_writer){.data = data, .capacity = capacity};
    msgpack_packer_init(&writer->packer, writer, wire_append);
}

void wire_put_array(struct wire_writer *writer, size_t count)
{
    msgpack_pack_array(&writer->packer, count);
}

void wire_put_map(struct wire_writer *writer, size_t count)
{
    msgpack_pack_map(&writer->packer, count);
}

void wire_put_nil(struct wire_writer *writer)
{
    msgpack_pack_nil(&writer->packer);
}

void wire_put_bool(struct wire_writer *writer, bool value)
{
    if (value)
        msgpack_pack_true(&writer->packer);
    else
        msgpack_pack_false(&writer->packer);
}

void wire_put_u64(struct wire_writer *writer, uint64_t value)
{
    msgpack_pack_uint64(&writer->packer, value);
}

void wire_put_i64(struct wire_writer *writer, int64_t value)
{
    msgpack_pack_int64(&writer->packer, value);
}

void wire_put_double(struct wire_writer *writer, double value)
{
    msgpack_pack_double(&writer->packer, value);
}

void wire_put_string(struct wire_writer *writer, const char *string)
{
    size_t length = strlen(string);

    msgpack_pack_str(&writer->packer, length);
    wire_append(writer, string, length);
}

void wire_put_bytes(struct wire_writer *writer, const void *data, size_t length)
{
    msgpack_pack_bin(&writer->packer, length);
    wire_append(writer, data, length);
}

void wire_put_u64_entry(struct wire_writer *writer, const char *key, uint64_t value)
{
    wire_put_string(writer, key);
    wire_put_u64(writer, value);
}

void wire_put_string_entry(struct wire_writer *writer, const char *key, const char *value)
{
    wire_put_string(writer, key);
    wire_put_string(writer, value);
}

/* What a value's first bytes declare. */
struct header {
    uint64_t bytes;    /* of the value, without its children */
    uint64_t children; /* an array's items; a map's keys and values */
};

/* The formats from 0xc0 to 0xdf: how many bytes hold a count, what the count counts, and what else follows.
 */
static const struct {
    uint8_t count_bytes, children_each, fixed_bytes;
} formats[32] = {
    [0x04] = {1, 0, 0},  [0x05] = {2, 0, 0}, [0x06] = {4, 0, 0},                     /* bin */
    [0x07] = {1, 0, 1},  [0x08] = {2, 0, 1}, [0x09] = {4, 0, 1},                     /* ext */
    [0x0a] = {0, 0, 4},  [0x0b] = {0, 0, 8},                                         /* float */
    [0x0c] = {0, 0, 1},  [0x0d] = {0, 0, 2}, [0x0e] = {0, 0, 4}, [0x0f] = {0, 0, 8}, /* uint */
    [0x10] = {0, 0, 1},  [0x11] = {0, 0, 2}, [0x12] = {0, 0, 4}, [0x13] = {0, 0, 8}, /* int */
    [0x14] = {0, 0, 2},  [0x15] = {0, 0, 3}, [0x16] = {0, 0, 5}, [0x17] = {0, 0, 9}, /* fixext */
    [0x18] = {0, 0, 17},                                                             /* fixext */
    [0x19] = {1, 0, 0},  [0x1a] = {2, 0, 0}, [0x1b] = {4, 0, 0},                     /* str */
    [0x1c] = {2, 1, 0},  [0x1d] = {4, 1, 0}, [0x1e] = {2, 2, 0}, [0x1f] = {4, 2, 0}, /* array, map */
};

static struct header header_at(const unsigned char *data, size_t left)
{
    unsigned first = data[0];

    if (first < 0x80 || first >= 0xe0)
        return (struct header){1, 0};
    if (first < 0xa0)
        return (struct header){1, (uint64_t)(first & 0x0f) * (first < 0x90 ? 2 : 1)};
    if (first < 0xc0)
        return (struct header){1 + (first & 0x1f), 0};

    unsigned count_bytes = formats[first - 0xc0].count_bytes, each = formats[first - 0xc0].children_each;
    uint64_t count = 0;
    for (unsigned i = 1; i <= count_bytes && i < left; i++)
        count = count << 8 | data[i];
    return (struct header){1 + count_bytes + formats[first - 0xc0].fixed_bytes + (each ? 0 : count),
                           count * each};
}

/* msgpack-c allocates for the count that an array declares before it has seen one item, so five bytes can ask
 * for 128 GiB. This walks the message first, to prove that every declared item is there. */
static attnd_status wire_measure(const unsigned char *data, size_t length, attnd_error *error)
{
    uint64_t awaited[LIMIT_NESTING + 1] = {1};
    size_t at = 0;

    for (int depth = 0; depth >= 0;) {
        if (awaited[depth] == 0) {
            depth--;
            continue;
        }
        struct header header = at < length ? header_at(data + at, length - at) : (struct header){1, 0};
        if (header.bytes + header.children > length - at)
            return error_set(error, ATTND_PROTOCOL, "packet: ends inside its msgpack message");
        at += header.bytes;
        awaited[depth]--;
        if (header.children == 0)
            continue;
        if (depth == LIMIT_NESTING)
            return error_set(error, ATTND_PROTOCOL, "packet: nests more than %d deep", LIMIT_NESTING);
        awaited[++depth] = header.children;
    }
    if (at < length)
        return error_set(error, ATTND_PROTOCOL, "packet: has %zu bytes after its message; send one a packet",
                         length - at);
    return ATTND_OK;
}

attnd_status wire_parser_init(struct wire_parser *parser, attnd_error *error)
{
    return msgpack_zone_init(&parser->zone, ZONE_BYTES) ? ATTND_OK : error_no_memory(error);
}

void wire_parser_destroy(struct wire_parser *parser)
{
    msgpack_zone_destroy(&parser->zone);
}

attnd_status wire_parse(struct wire_parser *parser, const char *data, size_t length, msgpack_object *value,
                        attnd_error *error)
{
    TRY(wire_measure((const unsigned char *)data, length, error));
    msgpack_zone_clear(&parser->zone);

    msgpack_unpack_return result = msgpack_unpack(data, length, NULL, &parser->zone, value);
    if (result == MSGPACK_UNPACK_NOMEM_ERROR)
        return error_no_memory(error);
    if (result != MSGPACK_UNPACK_SUCCESS)
        return error_set(error, ATTND_PROTOCOL, "packet: is not msgpack");
    return ATTND_OK;
}

bool wire_is_string(const msgpack_object *value, const char *string)
{
    const msgpack_object_str *given = &value->via.str;

    if (value->type != MSGPACK_OBJECT_STR)
        return false;
    for (uint32_t i = 0; i < given->size; i++)
        if (string[i] != given->ptr[i] || !string[i])
            return false;
    return !string[given->size];
}

const msgpack_object *wire_find(const msgpack_object *map, const char *key)
{
    if (!map || map->type != MSGPACK_OBJECT_MAP)
        return NULL;
    for (uint32_t i = 0; i < map->via.map.size; i++)
        if (wire_is_string(&map->via.map.ptr[i].key, key))
            return &map->via.map.ptr[i].val;
    return NULL;
}

const char *wire_quote(const msgpack_object *value, char *quoted, size_t capacity)
{
    size_t length = value->type == MSGPACK_OBJECT_STR ? MIN(value->via.str.size, capacity - 1) : 0;

    for (size_t i = 0; i < length; i++) {
        char c = value->via.str.ptr[i];

        quoted[i] = (char)(c >= ' ' && c <= '~' ? c : '?');
    }
    quoted[length] = '\0';
    return quoted;
}
