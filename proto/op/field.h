/* A field ties a name on the wire to a member of a C struct. Tables of them drive the codec, so that both
 * ends read and write a message from one description. Any thread. */
#pragma once

#include "proto/op/attnd_op.h"

enum field_type {
    FIELD_BOOL,
    FIELD_U32,
    FIELD_U64,
    FIELD_I64,
    FIELD_F32,
    FIELD_F64,
    FIELD_WORD,   /* an enum, sent as one of `words` */
    FIELD_STRING, /* a char array */
    FIELD_BYTES,  /* an array of exactly `size` bytes */
    FIELD_MAP,    /* a const msgpack_object *, valid while its packet is */
    FIELD_TENSOR, /* these four belong to an op */
    FIELD_QUEUE,
    FIELD_SEQUENCES,
    FIELD_CHAIN,
};

struct field {
    const char *name;
    uint8_t name_length;
    uint8_t type; /* enum field_type */
    uint16_t offset, size;
    uint16_t flag;            /* the offset of a bool that marks a zero as given, or 0 */
    const char *const *words; /* NULL-terminated; an empty word is not a value */

    /* Sets of verbs. The kinds of op are the first verbs, so these serve for kinds too. */
    uint32_t taken_by, needed_by, written_by;
};

struct fields {
    const struct field *list;
    unsigned count;
};

#define FIELDS_MAX 128

#define FIELD_NAMED(wire_name, owner, member, field_type)                            \
    .name = (wire_name), .name_length = sizeof(wire_name) - 1, .type = (field_type), \
    .offset = offsetof(owner, member), .size = sizeof(__typeof__(((owner *)NULL)->member))

#define FIELD(owner, member, field_type) FIELD_NAMED(#member, owner, member, field_type)

static inline void *field_in(const struct field *field, const void *record)
{
    return (char *)record + field->offset;
}

/* Whether the record gives the field a value other than its default. */
bool field_is_given(const struct field *field, const void *record);

/* Whether `value` stands for one of a word field's words. */
bool field_has_word(const struct field *field, uint32_t value);
