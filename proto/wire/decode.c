#include "proto/wire/codec.h"

#include <stdio.h>

#include "proto/op/error.h"
#include "proto/op/tensor.h"

struct decoder {
    const struct fields *fields;
    enum verb verb;
    void *record;
    bool skips_unknown;
    struct resolver *resolver; /* for an op */
    attnd_error *error;
};

static attnd_status refuse(struct decoder *d, const char *name, const char *wanted)
{
    return error_set(d->error, ATTND_INVALID, "%s: must be %s", name, wanted);
}

static bool get_u64(const msgpack_object *value, uint64_t *number)
{
    *number = value->via.u64;
    return value->type == MSGPACK_OBJECT_POSITIVE_INTEGER;
}

static bool get_i64(const msgpack_object *value, int64_t *number)
{
    *number = value->via.i64;
    return value->type == MSGPACK_OBJECT_NEGATIVE_INTEGER ||
           (value->type == MSGPACK_OBJECT_POSITIVE_INTEGER && value->via.u64 <= INT64_MAX);
}

static bool get_double(const msgpack_object *value, double *number)
{
    int64_t integer;

    if (value->type == MSGPACK_OBJECT_FLOAT32 || value->type == MSGPACK_OBJECT_FLOAT64)
        *number = value->via.f64;
    else if (get_i64(value, &integer))
        *number = (double)integer;
    else
        return false;
    return true;
}

static bool get_word(const msgpack_object *value, const char *const *words, uint32_t *index)
{
    for (*index = 0; words[*index]; ++*index)
        if (words[*index][0] && wire_is_string(value, words[*index]))
            return true;
    return false;
}

static attnd_status refuse_word(struct decoder *d, const char *name, const char *lead,
                                const char *const *words)
{
    char list[400];
    size_t length = (size_t)snprintf(list, sizeof list, "%s one of", lead);

    for (; *words && length < sizeof list; words++)
        if (**words)
            length += (size_t)snprintf(list + length, sizeof list - length, " \"%s\"", *words);
    return error_set(d->error, ATTND_INVALID, "%s: %s", name, list);
}

static attnd_status get_string(struct decoder *d, const struct field *field, const msgpack_object *value)
{
    const msgpack_object_str *string = &value->via.str;
    char *copy = field_in(field, d->record);

    if (value->type != MSGPACK_OBJECT_STR || (string->size && memchr(string->ptr, '\0', string->size)))
        return refuse(d, field->name, "a string with no NUL in it");
    if (string->size >= field->size)
        return error_set(d->error, ATTND_INVALID, "%s: has %u bytes, and the limit is %u", field->name,
                         string->size, field->size - 1U);
    if (string->size)
        memcpy(copy, string->ptr, string->size);
    copy[string->size] = '\0';
    return ATTND_OK;
}

static attnd_status get_handle(struct decoder *d, const char *name, enum handle_kind kind,
                               const msgpack_object *value, void **object)
{
    uint64_t id;

    if (!get_u64(value, &id))
        return error_set(d->error, ATTND_INVALID, "%s: a handle must be an unsigned integer", name);
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): only an op has handles, and an op has a resolver
    return d->resolver->find(d->resolver, name, kind, id, object, d->error);
}

static bool get_axes(const msgpack_object *value, int64_t numbers[ATTND_MAX_RANK], uint32_t *count)
{
    if (!value || value->type != MSGPACK_OBJECT_ARRAY || value->via.array.size > ATTND_MAX_RANK)
        return false;
    *count = value->via.array.size;
    for (uint32_t i = 0; i < *count; i++)
        if (!get_i64(&value->via.array.ptr[i], &numbers[i]))
            return false;
    return true;
}

enum {
    KEY_BUFFER,
    KEY_OFFSET,
    KEY_DTYPE,
    KEY_SHAPE,
    KEY_STRIDES,
    KEY_COUNT
};

static attnd_status sort_tensor_keys(struct decoder *d, const char *name, const msgpack_object *map,
                                     const msgpack_object *values[KEY_COUNT])
{
    static const char *const keys[] = {"buffer", "offset", "dtype", "shape", "strides", NULL};

    if (map->type != MSGPACK_OBJECT_MAP)
        return refuse(d, name, "a tensor: a map of buffer, offset, dtype, shape and strides");
    for (uint32_t i = 0; i < map->via.map.size; i++) {
        uint32_t key;

        if (map->via.map.ptr[i].val.type == MSGPACK_OBJECT_NIL)
            continue;
        if (!get_word(&map->via.map.ptr[i].key, keys, &key) || values[key])
            return refuse_word(d, name, "each key must come once, and be", keys);
        values[key] = &map->via.map.ptr[i].val;
    }
    return ATTND_OK;
}

static attnd_status get_tensor(struct decoder *d, const struct field *field, const msgpack_object *map)
{
    const msgpack_object *values[KEY_COUNT] = {0};
    int64_t shape[ATTND_MAX_RANK];
    uint32_t dtype, rank, stride_count;
    void *buffer = NULL;

    TRY(sort_tensor_keys(d, field->name, map, values));
    if (!values[KEY_DTYPE] || !get_word(values[KEY_DTYPE], dtype_names, &dtype))
        return refuse_word(d, field->name, "dtype must be", dtype_names);
    if (!get_axes(values[KEY_SHAPE], shape, &rank))
        return error_set(d->error, ATTND_INVALID, "%s: shape must be an array of at most %d integers",
                         field->name, ATTND_MAX_RANK);
    if (values[KEY_BUFFER])
        TRY(get_handle(d, field->name, HANDLE_BUFFER, values[KEY_BUFFER], &buffer));

    attnd_tensor *tensor = op_add_tensor(d->record, field);
    *tensor = attnd_tensor_dense(dtype, rank, shape);
    tensor->buffer = buffer;
    if (values[KEY_OFFSET] && !get_u64(values[KEY_OFFSET], &tensor->offset))
        return error_set(d->error, ATTND_INVALID, "%s: offset must be an unsigned integer", field->name);
    if (values[KEY_STRIDES] &&
        (!get_axes(values[KEY_STRIDES], tensor->strides, &stride_count) || stride_count != rank))
        return error_set(d->error, ATTND_INVALID, "%s: strides must be an array of %u integers, as shape is",
                         field->name, rank);
    return ATTND_OK;
}

static attnd_status get_queue(struct decoder *d, const msgpack_object *value)
{
    void *queue = NULL;

    TRY(get_handle(d, "queue", HANDLE_QUEUE, value, &queue));
    ((struct op *)d->record)->args.queue = queue;
    return ATTND_OK;
}

/* It goes on past a bad handle, so that a refused op still knows the rest of its sequences. */
static attnd_status get_sequences(struct decoder *d, const msgpack_object *value)
{
    attnd_op *op = &((struct op *)d->record)->args;
    attnd_status status = ATTND_OK;

    if (value->type != MSGPACK_OBJECT_ARRAY || value->via.array.size - 1 >= LIMIT_SEQUENCES)
        return error_set(d->error, ATTND_INVALID, "sequences: must be an array of 1 to %d handles",
                         LIMIT_SEQUENCES);
    op->sequences = d->resolver->sequences;
    op->sequence_count = 0;
    for (uint32_t i = 0; i < value->via.array.size; i++) {
        void *sequence = NULL;
        attnd_status found = get_handle(d, "sequences", HANDLE_SEQUENCE, &value->via.array.ptr[i], &sequence);

        if (found == ATTND_OK)
            d->resolver->sequences[op->sequence_count++] = sequence;
        else
            status = found;
    }
    return status;
}

static attnd_status get_chain(struct decoder *d, const msgpack_object *value, struct chain *chain)
{
    bool is_good = value->type == MSGPACK_OBJECT_ARRAY && value->via.array.size <= LIMIT_SEQUENCES;

    for (uint32_t i = 0; is_good && i < value->via.array.size; i++) {
        is_good = value->via.array.ptr[i].type == MSGPACK_OBJECT_BOOLEAN;
        chain->follows[i] = is_good && value->via.array.ptr[i].via.boolean;
    }
    if (!is_good)
        return refuse(d, "chained", "an array with true or false for each sequence");
    chain->count = value->via.array.size;
    return ATTND_OK;
}

static attnd_status get_value(struct decoder *d, const struct field *field, const msgpack_object *value)
{
    void *member = field_in(field, d->record);
    uint64_t integer;
    double real;

    switch ((enum field_type)field->type) {
    case FIELD_BOOL:
        if (value->type != MSGPACK_OBJECT_BOOLEAN)
            return refuse(d, field->name, "true or false");
        *(bool *)member = value->via.boolean;
        break;
    case FIELD_U32:
        if (!get_u64(value, &integer) || integer > UINT32_MAX)
            return refuse(d, field->name, "an unsigned 32-bit integer");
        *(uint32_t *)member = (uint32_t)integer;
        break;
    case FIELD_U64:
        return get_u64(value, member) ? ATTND_OK : refuse(d, field->name, "an unsigned integer");
    case FIELD_I64:
        return get_i64(value, member) ? ATTND_OK : refuse(d, field->name, "a signed 64-bit integer");
    case FIELD_F32:
        if (!get_double(value, &real))
            return refuse(d, field->name, "a number");
        *(float *)member = (float)real;
        break;
    case FIELD_F64:
        return get_double(value, member) ? ATTND_OK : refuse(d, field->name, "a number");
    case FIELD_WORD:
        return get_word(value, field->words, member) ? ATTND_OK
                                                     : refuse_word(d, field->name, "must be", field->words);
    case FIELD_STRING:
        return get_string(d, field, value);
    case FIELD_BYTES:
        if (value->type != MSGPACK_OBJECT_BIN || value->via.bin.size != field->size)
            return error_set(d->error, ATTND_INVALID, "%s: must be %u bytes of binary", field->name,
                             field->size);
        memcpy(member, value->via.bin.ptr, field->size);
        break;
    case FIELD_MAP:
        if (value->type != MSGPACK_OBJECT_MAP)
            return refuse(d, field->name, "a map");
        *(const msgpack_object **)member = value;
        break;
    case FIELD_TENSOR:
        return get_tensor(d, field, value);
    case FIELD_QUEUE:
        return get_queue(d, value);
    case FIELD_SEQUENCES:
        return get_sequences(d, value);
    case FIELD_CHAIN:
        return get_chain(d, value, member);
    }
    return ATTND_OK;
}

static const struct field *find_field(const struct decoder *d, const msgpack_object *key)
{
    if (key->type != MSGPACK_OBJECT_STR)
        return NULL;
    for (const struct field *field = d->fields->list; field < d->fields->list + d->fields->count; field++)
        if (field->name_length == key->via.str.size && field->taken_by & 1U << d->verb &&
            memcmp(field->name, key->via.str.ptr, field->name_length) == 0)
            return field;
    return NULL;
}

static attnd_status get_entry(struct decoder *d, const msgpack_object_kv *entry, bool seen[FIELDS_MAX])
{
    const struct field *field = find_field(d, &entry->key);
    char quoted[64];

    if (entry->val.type == MSGPACK_OBJECT_NIL || (!field && d->skips_unknown))
        return ATTND_OK;
    if (!field)
        return error_set(d->error, ATTND_UNSUPPORTED, "%s: %s does not take it in attnd " ATTND_VERSION,
                         wire_quote(&entry->key, quoted, sizeof quoted), verb_names[d->verb]);
    if (seen[field - d->fields->list])
        return error_set(d->error, ATTND_INVALID, "%s: is given twice", field->name);
    seen[field - d->fields->list] = true;
    if (field->flag)
        *((bool *)d->record + field->flag) = true;
    return get_value(d, field, &entry->val);
}

static attnd_status get_record(struct decoder *d, const msgpack_object *map)
{
    bool seen[FIELDS_MAX] = {0};

    if (map->type != MSGPACK_OBJECT_MAP)
        return error_set(d->error, ATTND_PROTOCOL, "%s: its fields must come as a map", verb_names[d->verb]);
    for (uint32_t i = 0; i < map->via.map.size; i++)
        TRY(get_entry(d, &map->via.map.ptr[i], seen));
    for (unsigned i = 0; i < d->fields->count; i++)
        if (d->fields->list[i].needed_by & 1U << d->verb && !seen[i])
            return error_set(d->error, ATTND_INVALID, "%s: is missing, and %s needs it",
                             d->fields->list[i].name, verb_names[d->verb]);
    return ATTND_OK;
}

attnd_status codec_get_arguments(const msgpack_object *map, enum verb verb, struct arguments *arguments,
                                 attnd_error *error)
{
    return get_record(&(struct decoder){&argument_fields, verb, arguments, .error = error}, map);
}

attnd_status codec_get_results(const msgpack_object *map, const struct fields *fields, enum verb verb,
                               void *record, attnd_error *error)
{
    return get_record(&(struct decoder){fields, verb, record, .skips_unknown = true, .error = error}, map);
}

attnd_status codec_get_op(const msgpack_object *map, attnd_kind kind, struct resolver *resolver,
                          struct op *op, attnd_error *error)
{
    struct decoder decoder = {&op_fields, (enum verb)kind, op, .resolver = resolver, .error = error};

    op_init(op, kind);
    attnd_status status = get_record(&decoder, map);
    const msgpack_object *sequences = status == ATTND_OK ? NULL : wire_find(map, "sequences");
    if (sequences) {
        decoder.error = NULL;
        get_sequences(&decoder, sequences);
    }
    return status;
}
