#include "client/attnctl/files/npy.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/macros.h"
#include "proto/op/error.h"

struct cursor {
    const unsigned char *at, *end;
};

/* NumPy has no bfloat16 of its own, and saves that of ml_dtypes as two raw bytes. */
static const struct {
    const char *code, *name;
    attnd_dtype dtype;
} types[] = {
    {"f2", "float16", ATTND_FP16}, {"V2", "bfloat16", ATTND_BF16}, {"f4", "float32", ATTND_FP32},
    {"b1", "bool", ATTND_BOOL},    {"u1", "uint8", ATTND_BOOL},    {"i1", "int8", ATTND_BOOL},
    {"i4", "int32", ATTND_INT32},  {"i8", "int64", ATTND_INT64},   {"f8", "float64", 0},
};

static bool take(struct cursor *cursor, const char *token)
{
    while (cursor->at < cursor->end && isspace(*cursor->at))
        cursor->at++;
    if ((size_t)(cursor->end - cursor->at) < strlen(token) || memcmp(cursor->at, token, strlen(token)) != 0)
        return false;
    cursor->at += strlen(token);
    return true;
}

static bool take_string(struct cursor *cursor, char *text, size_t capacity)
{
    if (!take(cursor, "'") && !take(cursor, "\""))
        return false;

    unsigned char quote = cursor->at[-1];
    for (size_t length = 0; length < capacity && cursor->at < cursor->end && isprint(*cursor->at); length++) {
        text[length] = (char)*cursor->at++;
        if (text[length] == (char)quote) {
            text[length] = '\0';
            return true;
        }
    }
    return false;
}

static bool take_length(struct cursor *cursor, int64_t *length)
{
    const unsigned char *start = cursor->at;

    for (*length = 0; cursor->at < cursor->end && isdigit(*cursor->at); cursor->at++)
        if (__builtin_mul_overflow(*length, 10, length) ||
            __builtin_add_overflow(*length, *cursor->at - '0', length))
            return false;
    if (cursor->at == start)
        return false;
    take(cursor, "L"); /* Python 2's long */
    return true;
}

static bool take_shape(struct cursor *cursor, struct stored_tensor *tensor)
{
    if (!take(cursor, "("))
        return false;
    for (tensor->rank = 0; !take(cursor, ")"); tensor->rank++) {
        if (tensor->rank == ATTND_MAX_RANK || !take_length(cursor, &tensor->shape[tensor->rank]))
            return false;
        take(cursor, ",");
    }
    return true;
}

static bool take_type(struct cursor *cursor, struct stored_tensor *tensor)
{
    char text[sizeof tensor->type];

    if (!take_string(cursor, text, sizeof text) || !text[0])
        return false;

    const char *code = text + (strchr("<>|=", text[0]) != NULL);
    tensor->big_endian = text[0] == '>';
    tensor->dtype = 0;
    for (size_t i = 0; i < ARRAY_SIZE(types); i++) {
        if (strcmp(code, types[i].code) == 0) {
            tensor->dtype = types[i].dtype;
            code = types[i].name;
            break;
        }
    }
    snprintf(tensor->type, sizeof tensor->type, "%s", code);
    return true;
}

static bool take_order(struct cursor *cursor, struct stored_tensor *tensor)
{
    tensor->column_major = take(cursor, "True");
    return tensor->column_major || take(cursor, "False");
}

static bool take_header(struct cursor *cursor, struct stored_tensor *tensor)
{
    static const struct {
        const char *key;
        bool (*take)(struct cursor *cursor, struct stored_tensor *tensor);
    } fields[] = {{"descr", take_type}, {"fortran_order", take_order}, {"shape", take_shape}};
    unsigned found = 0;

    if (!take(cursor, "{"))
        return false;
    while (!take(cursor, "}")) {
        char key[16];
        size_t i = 0;

        if (!take_string(cursor, key, sizeof key) || !take(cursor, ":"))
            return false;
        while (i < ARRAY_SIZE(fields) && strcmp(key, fields[i].key) != 0)
            i++;
        if (i == ARRAY_SIZE(fields) || !fields[i].take(cursor, tensor))
            return false;
        found |= 1U << i;
        take(cursor, ",");
    }
    return found == (1U << ARRAY_SIZE(fields)) - 1;
}

static attnd_status find_header(const unsigned char *bytes, size_t size, struct cursor *header,
                                attnd_error *error)
{
    size_t version_at = strlen(NPY_MAGIC), length_at = version_at + 2, length = 0;
    unsigned version = size > version_at ? bytes[version_at] : 1;
    size_t start = length_at + (version == 1 ? 2 : 4);

    if (version < 1 || version > 3)
        return error_set(error, ATTND_INVALID, "is of .npy version %u; save it as version 1, 2 or 3",
                         version);
    for (size_t i = start; start <= size && i-- > length_at;)
        length = length << 8 | bytes[i];
    if (start > size || length > size - start)
        return error_set(error, ATTND_INVALID,
                         "is cut off before the end of its header; copy or save it again");
    *header = (struct cursor){bytes + start, bytes + start + length};
    return ATTND_OK;
}

attnd_status npy_parse(const void *bytes, size_t size, struct stored_tensor *tensor, attnd_error *error)
{
    struct cursor header = {0};
    uint64_t needed;

    TRY(find_header(bytes, size, &header, error));
    if (!take_header(&header, tensor))
        return error_set(error, ATTND_INVALID,
                         "has a header that is damaged, or is not that of a plain array of "
                         "at most %d axes; save one array of numbers with numpy.save",
                         ATTND_MAX_RANK);
    if (strcmp(tensor->type, "O") == 0)
        return error_set(error, ATTND_INVALID,
                         "holds a pickle of Python objects, and loading one can run any "
                         "code; save each array in a file of its own with numpy.save");
    if (!tensor->dtype)
        return ATTND_OK;
    if (!stored_tensor_bytes(tensor, &needed))
        return error_set(error, ATTND_INVALID, "has an impossible shape; save it again");

    size_t present = (size_t)((const unsigned char *)bytes + size - header.end);
    if (needed > present)
        return error_set(error, ATTND_INVALID,
                         "is cut off: it lacks %" PRIu64 " bytes; copy or save it again", needed - present);
    tensor->data = header.end;
    return stored_check_tail(header.end + needed, present - needed, error);
}
