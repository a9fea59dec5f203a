/* Prints the codec's tables and the lane's layout, a fact on each line. */
#include <stdio.h>

#include "proto/op/error.h"
#include "proto/op/op.h"
#include "proto/op/verb.h"
#include "proto/wire/lane.h"

static const char *const type_names[] = {
    [FIELD_BOOL] = "bool",         [FIELD_U32] = "u32",       [FIELD_U64] = "u64",
    [FIELD_I64] = "i64",           [FIELD_F32] = "f32",       [FIELD_F64] = "f64",
    [FIELD_WORD] = "word",         [FIELD_STRING] = "string", [FIELD_BYTES] = "binary",
    [FIELD_MAP] = "map",           [FIELD_TENSOR] = "tensor", [FIELD_QUEUE] = "handle",
    [FIELD_SEQUENCES] = "handles", [FIELD_CHAIN] = "bools",
};

static void print_fields(const struct fields *fields, enum verb verb, const char *relation)
{
    for (const struct field *field = fields->list; field < fields->list + fields->count; field++) {
        if (!(field->taken_by & 1U << verb))
            continue;
        printf("%s %s %s %s\n", verb_names[verb], relation, field->name, type_names[field->type]);
        for (const char *const *word = field->words; word && *word; word++)
            if (**word)
                printf("%s may be %s\n", field->name, *word);
    }
}

static void print_verb(enum verb verb)
{
    const struct fields *arguments = verb_is_op(verb) ? &op_fields : &argument_fields;

    printf("%s needs", verb_names[verb]);
    for (unsigned i = 0; i < arguments->count; i++)
        if (arguments->list[i].needed_by & 1U << verb)
            printf(" %s", arguments->list[i].name);
    putchar('\n');
    print_fields(arguments, verb, "takes");
    print_fields(&result_fields, verb, "gives");
}

#define PRINT_LANE(member) printf("lane has %s at %zu\n", #member, offsetof(struct lane, member))

int main(void)
{
    for (enum verb verb = 0; verb < VERB_COUNT; verb++)
        print_verb(verb);
    for (attnd_status status = ATTND_INVALID; status <= ATTND_SYSTEM; status++)
        printf("error %d is %s\n", status, status_name(status));
    PRINT_LANE(requested);
    PRINT_LANE(client_sleeps);
    PRINT_LANE(completed);
    PRINT_LANE(watched);
    PRINT_LANE(status);
    PRINT_LANE(batch);
    PRINT_LANE(queued_ns);
    PRINT_LANE(device_ns);
    PRINT_LANE(message);
    printf("lane ends at %zu\n", sizeof(struct lane));
    return 0;
}
