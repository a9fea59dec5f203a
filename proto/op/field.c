#include "proto/op/field.h"

#include <string.h>

bool field_is_given(const struct field *field, const void *record)
{
    const void *value = field_in(field, record);
    uint64_t bits;

    if (field->flag && *((const bool *)record + field->flag))
        return true;
    switch ((enum field_type)field->type) {
    case FIELD_BOOL:
    case FIELD_STRING:
        return *(const char *)value != 0;
    case FIELD_U32:
    case FIELD_WORD:
    case FIELD_CHAIN:
        return *(const uint32_t *)value != 0;
    case FIELD_U64:
    case FIELD_I64:
        memcpy(&bits, value, sizeof bits);
        return bits != 0;
    case FIELD_F32:
        return *(const float *)value != 0;
    case FIELD_F64:
        return *(const double *)value != 0;
    case FIELD_BYTES:
        return false;
    case FIELD_MAP:
    case FIELD_TENSOR:
    case FIELD_QUEUE:
    case FIELD_SEQUENCES:
        break;
    }
    const void *pointer;
    memcpy((void *)&pointer, value, sizeof pointer);
    return pointer != NULL;
}

bool field_has_word(const struct field *field, uint32_t value)
{
    for (uint32_t i = 0; field->words[i]; i++)
        if (i == value)
            return field->words[i][0] != '\0';
    return false;
}
