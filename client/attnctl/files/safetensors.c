#include "client/attnctl/files/safetensors.h"

#include <ctype.h>
#include <inttypes.h>
#include <jansson.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "proto/op/error.h"
#include "reference/element.h"

#define LENGTH_BYTES 8
#define MAX_HEADER (16 * MIB)

static const struct type {
    const char *code, *name;
    attnd_dtype dtype;
} types[] = {
    {"F16", "float16", ATTND_FP16}, {"BF16", "bfloat16", ATTND_BF16}, {"F32", "float32", ATTND_FP32},
    {"BOOL", "bool", ATTND_BOOL},   {"U8", "uint8", ATTND_BOOL},      {"I8", "int8", ATTND_BOOL},
    {"I32", "int32", ATTND_INT32},  {"I64", "int64", ATTND_INT64},    {"F64", "float64", 0},
};

static uint64_t header_length(const void *bytes)
{
    uint64_t length;

    memcpy(&length, bytes, sizeof length);
    return length;
}

bool safetensors_recognise(const void *bytes, size_t size)
{
    const unsigned char *text = bytes;

    return size > LENGTH_BYTES && header_length(bytes) <= UINT32_MAX &&
           (text[LENGTH_BYTES] == '{' || isspace(text[LENGTH_BYTES]));
}

static void parse_type(const char *code, struct stored_tensor *tensor)
{
    for (size_t i = 0; i < ARRAY_SIZE(types); i++) {
        if (strcmp(code, types[i].code) == 0) {
            tensor->dtype = types[i].dtype;
            code = types[i].name;
            break;
        }
    }
    for (size_t i = 0; i + 1 < sizeof tensor->type && (isalnum((unsigned char)code[i]) || code[i] == '_');
         i++)
        tensor->type[i] = code[i];
}

static bool parse_shape(const json_t *shape, struct stored_tensor *tensor)
{
    if (!json_is_array(shape) || json_array_size(shape) > ATTND_MAX_RANK)
        return false;
    tensor->rank = (uint32_t)json_array_size(shape);
    for (uint32_t axis = 0; axis < tensor->rank; axis++) {
        const json_t *length = json_array_get(shape, axis);

        tensor->shape[axis] = json_integer_value(length);
        if (!json_is_integer(length) || tensor->shape[axis] < 0)
            return false;
    }
    return true;
}

/* Raises `used` to the end of the entry's data. */
static attnd_status parse_entry(json_t *entry, const unsigned char *data, size_t size, size_t *used,
                                struct stored_tensor *tensor, attnd_error *error)
{
    const char *code;
    json_t *shape;
    json_int_t begin, end;
    uint64_t bytes;

    if (json_unpack(entry, "{s:s, s:o, s:[II!]}", "dtype", &code, "shape", &shape, "data_offsets", &begin,
                    &end) ||
        begin < 0 || end < begin)
        return error_set(error, ATTND_INVALID, "has a damaged entry for %s; save it again", tensor->name);
    if ((uint64_t)end > size)
        return error_set(error, ATTND_INVALID,
                         "is cut off: %s lacks %" PRIu64 " bytes; copy or save it again", tensor->name,
                         (uint64_t)end - size);
    *used = MAX(*used, (size_t)end);
    parse_type(code, tensor);
    if (!tensor->dtype)
        return ATTND_OK;
    if (!parse_shape(shape, tensor) || !stored_tensor_bytes(tensor, &bytes))
        return error_set(error, ATTND_INVALID, "gives %s an impossible shape, or more than %d axes",
                         tensor->name, ATTND_MAX_RANK);
    if (bytes != (uint64_t)(end - begin))
        return error_set(error, ATTND_INVALID,
                         "gives %s %lld bytes where its shape takes %" PRIu64 "; save it again", tensor->name,
                         end - begin, bytes);
    tensor->data = data + begin;
    return ATTND_OK;
}

attnd_status safetensors_parse(const void *bytes, size_t size, struct stored_list *list, attnd_error *error)
{
    if (size < LENGTH_BYTES || header_length(bytes) > size - LENGTH_BYTES)
        return error_set(error, ATTND_INVALID,
                         "is cut off before the end of its header; copy or save it again");
    if (header_length(bytes) > MAX_HEADER)
        return error_set(error, ATTND_INVALID,
                         "has a header of more than %llu MiB; save the op's tensors alone", MAX_HEADER / MIB);

    /* Writers pad the header with spaces, and some with zero bytes. */
    const char *text = (const char *)bytes + LENGTH_BYTES;
    size_t length = header_length(bytes);
    json_error_t why;
    json_auto_t *header = json_loadb(text, length, JSON_REJECT_DUPLICATES | JSON_DISABLE_EOF_CHECK, &why);
    if (!json_is_object(header))
        return error_set(error, ATTND_INVALID, "has a damaged header, at byte %d; save it again",
                         why.position + LENGTH_BYTES);

    const unsigned char *data = (const unsigned char *)text + length;
    size_t data_size = size - LENGTH_BYTES - length, used = 0;
    const char *name;
    json_t *entry;
    json_object_foreach (header, name, entry) {
        if (strcmp(name, "__metadata__") == 0) {
            list->metadata = json_incref(entry);
            continue;
        }

        struct stored_tensor *tensor = stored_list_add(list, name);
        if (!tensor)
            return error_no_memory(error);
        TRY(parse_entry(entry, data, data_size, &used, tensor, error));
    }
    return stored_check_tail(data + used, data_size - used, error);
}

static size_t tensor_bytes(const attnd_tensor *tensor)
{
    return (size_t)element_count(tensor) * dtype_size(tensor->dtype);
}

static json_t *format_entry(const attnd_tensor *tensor, size_t offset)
{
    json_t *shape = json_array();
    const struct type *type = types;

    while (type->dtype != tensor->dtype)
        type++;
    for (uint32_t axis = 0; axis < tensor->rank; axis++) {
        if (json_array_append_new(shape, json_integer(tensor->shape[axis])) != 0) {
            json_decref(shape);
            return NULL;
        }
    }
    return json_pack("{s:s, s:o, s:[II]}", "dtype", type->code, "shape", shape, "data_offsets",
                     (json_int_t)offset, (json_int_t)offset + (json_int_t)tensor_bytes(tensor));
}

/* The format allows no gaps, so the widest types go first, which keeps every tensor aligned. */
static int wider_first(const void *a, const void *b)
{
    const struct named_tensor *first = a, *second = b;
    int order = (int)dtype_size(second->tensor->dtype) - (int)dtype_size(first->tensor->dtype);

    return order ? order : strcmp(first->name, second->name);
}

attnd_status safetensors_write(FILE *stream, const struct named_tensor *tensors, size_t count,
                               attnd_layout layout, attnd_error *error)
{
    AUTO_FREE struct named_tensor *sorted = calloc(count + 1, sizeof *sorted);
    json_auto_t *header =
        json_pack("{s:{s:s}}", "__metadata__", "layout", layout == ATTND_BHSD ? "bhsd" : "bshd");
    size_t offset = 0;

    if (!sorted || !header)
        return error_no_memory(error);
    memcpy(sorted, tensors, count * sizeof *sorted);
    qsort(sorted, count, sizeof *sorted, wider_first);
    for (size_t i = 0; i < count; offset += tensor_bytes(sorted[i++].tensor))
        if (json_object_set_new(header, sorted[i].name, format_entry(sorted[i].tensor, offset)) != 0)
            return error_no_memory(error);

    AUTO_FREE char *text = json_dumps(header, JSON_COMPACT);
    if (!text)
        return error_no_memory(error);

    size_t length = ROUND_UP(strlen(text), 8);
    fwrite(&(uint64_t){length}, LENGTH_BYTES, 1, stream);
    fprintf(stream, "%-*s", (int)length, text);
    for (size_t i = 0; i < count; i++)
        if (tensor_bytes(sorted[i].tensor) > 0)
            fwrite(sorted[i].tensor->data, 1, tensor_bytes(sorted[i].tensor), stream);
    return ATTND_OK;
}
