#include "proto/op/op.h"

#include <string.h>

#include "base/macros.h"
#include "proto/op/error.h"
#include "proto/op/sized.h"
#include "proto/op/verb.h"

#define FORWARD VERB_BIT(FORWARD)
#define BACKWARD VERB_BIT(BACKWARD)
#define MERGE VERB_BIT(MERGE)
#define MASK VERB_BIT(DROPOUT_MASK)
#define APPEND VERB_BIT(APPEND)
#define COPY VERB_BIT(COPY)
#define PASSES (FORWARD | BACKWARD)
#define CACHED (FORWARD | APPEND)
#define ALL (PASSES | MERGE | MASK | APPEND | COPY)

#define OPTION(member, type, kinds) FIELD_NAMED(#member, struct op, args.member, type), .taken_by = (kinds)
#define FLAGGED(member, type, kinds) \
    OPTION(member, type, kinds), .flag = offsetof(struct op, args.has_##member)
#define TENSOR(member, kinds) OPTION(member, FIELD_TENSOR, kinds)

static const char *const layout_names[] = {"bshd", "bhsd", NULL};
static const char *const align_names[] = {"bottom-right", "top-left", NULL};

static const struct field fields[] = {
    {TENSOR(q, PASSES), .needed_by = PASSES},
    {TENSOR(k, PASSES | APPEND), .needed_by = BACKWARD},
    {TENSOR(v, PASSES | APPEND), .needed_by = BACKWARD},
    {TENSOR(out, PASSES | MERGE), .needed_by = PASSES | MERGE, .written_by = FORWARD | MERGE},
    {TENSOR(lse, PASSES | MERGE), .written_by = FORWARD | MERGE},
    {TENSOR(stats, PASSES | MERGE), .written_by = FORWARD | MERGE},
    {OPTION(queue, FIELD_QUEUE, ALL)},
    {OPTION(deadline_us, FIELD_U64, ALL)},
    {OPTION(profile, FIELD_BOOL, ALL)},

    {OPTION(causal, FIELD_BOOL, PASSES)},
    {OPTION(layout, FIELD_WORD, PASSES | MERGE | APPEND), .words = layout_names},
    {OPTION(align, FIELD_WORD, PASSES | MASK), .words = align_names},
    {FLAGGED(q_start, FIELD_I64, PASSES | MASK)},
    {FLAGGED(k_start, FIELD_I64, PASSES | MASK)},
    {FLAGGED(window_left, FIELD_I64, PASSES)},
    {FLAGGED(window_right, FIELD_I64, PASSES)},
    {FLAGGED(scale, FIELD_F32, PASSES)},
    {OPTION(softcap, FIELD_F32, PASSES)},
    {TENSOR(bias, PASSES)},
    {TENSOR(mask, PASSES)},
    {TENSOR(block_mask, PASSES)},
    {TENSOR(partial_blocks, PASSES)},
    {OPTION(block_q, FIELD_U32, PASSES)},
    {OPTION(block_k, FIELD_U32, PASSES)},
    {TENSOR(alibi, PASSES)},
    {TENSOR(sinks, PASSES)},

    {TENSOR(cu_seqlens_q, PASSES | MASK | APPEND)},
    {TENSOR(cu_seqlens_k, PASSES | MASK)},
    {OPTION(max_seqlen_q, FIELD_I64, PASSES | MASK | APPEND)},
    {OPTION(max_seqlen_k, FIELD_I64, PASSES | MASK | APPEND)},

    {OPTION(dropout, FIELD_F64, PASSES | MASK)},
    {OPTION(seed, FIELD_U64, PASSES | MASK)},
    {OPTION(seed_offset, FIELD_U64, PASSES | MASK)},
    {TENSOR(rng_state, PASSES | MASK)},
    {TENSOR(keep, MASK), .needed_by = MASK, .written_by = MASK},

    {OPTION(deterministic, FIELD_BOOL, PASSES)},
    {TENSOR(dout, BACKWARD), .needed_by = BACKWARD},
    {TENSOR(dq, BACKWARD), .needed_by = BACKWARD, .written_by = BACKWARD},
    {TENSOR(dk, BACKWARD), .needed_by = BACKWARD, .written_by = BACKWARD},
    {TENSOR(dv, BACKWARD), .needed_by = BACKWARD, .written_by = BACKWARD},
    {TENSOR(dbias, BACKWARD), .written_by = BACKWARD},
    {TENSOR(dsinks, BACKWARD), .written_by = BACKWARD},

    {TENSOR(a_out, MERGE), .needed_by = MERGE},
    {TENSOR(a_lse, MERGE)},
    {TENSOR(a_stats, MERGE)},
    {TENSOR(b_out, MERGE), .needed_by = MERGE},
    {TENSOR(b_lse, MERGE)},
    {TENSOR(b_stats, MERGE)},

    {OPTION(sequences, FIELD_SEQUENCES, CACHED)},
    {OPTION(layer, FIELD_U32, CACHED)},
    {FIELD(struct op, chained, FIELD_CHAIN), .taken_by = CACHED},
    {TENSOR(k_new, CACHED), .needed_by = APPEND},
    {TENSOR(v_new, CACHED), .needed_by = APPEND},
    {TENSOR(k_lengths, CACHED)},
    {TENSOR(k_first, FORWARD)},
    {TENSOR(block_table, CACHED)},
    {TENSOR(k_scale, CACHED)},
    {TENSOR(v_scale, CACHED)},
    {OPTION(trust_tables, FIELD_BOOL, PASSES)},

    {TENSOR(src, COPY), .needed_by = COPY},
    {TENSOR(dst, COPY), .needed_by = COPY, .written_by = COPY},
};

const struct fields op_fields = {fields, ARRAY_SIZE(fields)};

_Static_assert(ARRAY_SIZE(fields) <= FIELDS_MAX, "the codec tracks fields in an array of this size");

void op_init(struct op *op, attnd_kind kind)
{
    op->args = (attnd_op){.size = sizeof op->args, .kind = kind};
    op->chained.count = 0;
    op->tensor_count = 0;
}

attnd_tensor *op_add_tensor(struct op *op, const struct field *field)
{
    struct op_tensor *given = &op->tensors[op->tensor_count++];

    given->field = field;
    given->name = field->name;
    *(attnd_tensor **)field_in(field, op) = &given->tensor;
    return &given->tensor;
}

attnd_status op_import(struct op *op, const attnd_op *given, attnd_error *error)
{
    op_init(op, ATTND_FORWARD);
    TRY(sized_read("op", &op->args, sizeof op->args, given, SIZE_THROUGH(attnd_op, dst), error));
    if ((unsigned)op->args.kind > ATTND_COPY)
        return error_set(error, ATTND_INVALID, "kind: %d is none of attnd_kind", op->args.kind);
    if (!op->args.sequences != !op->args.sequence_count)
        return error_set(error, ATTND_INVALID, "sequences: set both it and sequence_count, or neither");

    for (const struct field *field = fields; field < fields + ARRAY_SIZE(fields); field++) {
        const attnd_tensor *tensor =
            field->type == FIELD_TENSOR ? *(attnd_tensor **)field_in(field, op) : NULL;

        if (tensor)
            TRY(sized_read(field->name, op_add_tensor(op, field), sizeof *tensor, tensor,
                           SIZE_THROUGH(attnd_tensor, data), error));
    }
    return op_check_fields(op, error);
}

attnd_status op_check_fields(const struct op *op, attnd_error *error)
{
    const char *verb = verb_names[op->args.kind];
    uint32_t kind = 1U << op->args.kind;

    for (const struct field *field = fields; field < fields + ARRAY_SIZE(fields); field++) {
        if (field->needed_by & kind) {
            if (!field_is_given(field, op))
                return error_set(error, ATTND_INVALID, "%s: is missing, and %s needs it", field->name, verb);
        } else if (!(field->taken_by & kind) && field_is_given(field, op)) {
            return error_set(error, ATTND_INVALID, "%s: %s does not take it", field->name, verb);
        }
        if (field->words && !field_has_word(field, *(const uint32_t *)field_in(field, op)))
            return error_set(error, ATTND_INVALID, "%s: is none of attnd_%s", field->name, field->name);
    }
    return ATTND_OK;
}

bool op_appends_to(const struct op *op, const struct op_tensor *given)
{
    const attnd_op *args = &op->args;
    const attnd_tensor *tensor = &given->tensor;
    bool is_scale = tensor == args->k_scale || tensor == args->v_scale;

    return args->k_new && (tensor == args->k || tensor == args->v || (is_scale && op_has_row_scales(args)));
}

bool op_writes(const struct op *op, const struct op_tensor *given)
{
    return op_appends_to(op, given) || given->field->written_by & 1U << op->args.kind;
}
