#include "proto/wire/codec.h"

#include "proto/op/tensor.h"

static void put_integers(struct wire_writer *writer, const char *key, const int64_t *values, unsigned count)
{
    wire_put_string(writer, key);
    wire_put_array(writer, count);
    for (unsigned i = 0; i < count; i++)
        wire_put_i64(writer, values[i]);
}

static bool tensor_is_row_major(const attnd_tensor *tensor)
{
    attnd_tensor dense = attnd_tensor_dense(tensor->dtype, tensor->rank, tensor->shape);

    return memcmp(dense.strides, tensor->strides, tensor->rank * sizeof(int64_t)) == 0;
}

static void put_tensor(struct wire_writer *writer, const attnd_tensor *tensor)
{
    bool has_buffer = tensor->buffer, has_offset = has_buffer && tensor->offset;
    bool has_strides = !tensor_is_row_major(tensor);

    wire_put_map(writer, 2U + has_buffer + has_offset + has_strides);
    if (has_buffer)
        wire_put_u64_entry(writer, "buffer", tensor->buffer->id);
    if (has_offset)
        wire_put_u64_entry(writer, "offset", tensor->offset);
    wire_put_string_entry(writer, "dtype", dtype_name(tensor->dtype));
    put_integers(writer, "shape", tensor->shape, tensor->rank);
    if (has_strides)
        put_integers(writer, "strides", tensor->strides, tensor->rank);
}

static void put_sequences(struct wire_writer *writer, const attnd_op *op)
{
    wire_put_array(writer, op->sequence_count);
    for (uint32_t i = 0; i < op->sequence_count; i++)
        wire_put_u64(writer, op->sequences[i]->id);
}

static void put_chain(struct wire_writer *writer, const struct chain *chain)
{
    wire_put_array(writer, chain->count);
    for (uint32_t i = 0; i < chain->count; i++)
        wire_put_bool(writer, chain->follows[i]);
}

static void put_value(struct wire_writer *writer, const struct field *field, const void *record)
{
    const void *value = field_in(field, record);

    switch ((enum field_type)field->type) {
    case FIELD_BOOL:
        wire_put_bool(writer, *(const bool *)value);
        break;
    case FIELD_U32:
        wire_put_u64(writer, *(const uint32_t *)value);
        break;
    case FIELD_U64:
        wire_put_u64(writer, *(const uint64_t *)value);
        break;
    case FIELD_I64:
        wire_put_i64(writer, *(const int64_t *)value);
        break;
    case FIELD_F32:
        wire_put_double(writer, *(const float *)value);
        break;
    case FIELD_F64:
        wire_put_double(writer, *(const double *)value);
        break;
    case FIELD_WORD:
        wire_put_string(writer, field->words[*(const uint32_t *)value]);
        break;
    case FIELD_STRING:
        wire_put_string(writer, value);
        break;
    case FIELD_BYTES:
        wire_put_bytes(writer, value, field->size);
        break;
    case FIELD_TENSOR:
        put_tensor(writer, *(const attnd_tensor *const *)value);
        break;
    case FIELD_QUEUE:
        wire_put_u64(writer, ((const struct op *)record)->args.queue->id);
        break;
    case FIELD_SEQUENCES:
        put_sequences(writer, &((const struct op *)record)->args);
        break;
    case FIELD_CHAIN:
        put_chain(writer, value);
        break;
    case FIELD_MAP:
        break;
    }
}

static bool field_is_sent(const struct field *field, enum verb verb, const void *record)
{
    if (!(field->taken_by & 1U << verb) || field->type == FIELD_MAP)
        return false;
    return field->needed_by & 1U << verb || field_is_given(field, record);
}

void codec_put(struct wire_writer *writer, const struct fields *fields, enum verb verb, const void *record,
               unsigned more)
{
    const struct field *sent[FIELDS_MAX];
    unsigned count = 0;

    for (const struct field *field = fields->list; field < fields->list + fields->count; field++)
        if (field_is_sent(field, verb, record))
            sent[count++] = field;
    wire_put_map(writer, count + more);
    for (unsigned i = 0; i < count; i++) {
        wire_put_string(writer, sent[i]->name);
        put_value(writer, sent[i], record);
    }
}
