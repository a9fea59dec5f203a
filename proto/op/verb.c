#include "proto/op/verb.h"

#include <string.h>

#include "base/macros.h"
#include "proto/op/error.h"
#include "proto/op/tensor.h"

const char *const verb_names[VERB_COUNT + 1] = {
    [VERB_FORWARD] = "forward",
    [VERB_BACKWARD] = "backward",
    [VERB_MERGE] = "merge",
    [VERB_DROPOUT_MASK] = "dropout_mask",
    [VERB_APPEND] = "append",
    [VERB_COPY] = "copy",
    [VERB_HELLO] = "hello",
    [VERB_CHECK] = "check",
    [VERB_PREPARE] = "prepare",
    [VERB_WAKE] = "wake",
    [VERB_CANCEL] = "cancel",
    [VERB_SYNC] = "sync",
    [VERB_INSPECT] = "inspect",
    [VERB_FREE] = "free",
    [VERB_QUEUE_NEW] = "queue_new",
    [VERB_BUFFER_SHARE] = "buffer_share",
    [VERB_BUFFER_NEW] = "buffer_new",
    [VERB_BUFFER_IMPORT] = "buffer_import",
    [VERB_SEQUENCE_NEW] = "sequence_new",
    [VERB_SEQUENCE_FORK] = "sequence_fork",
    [VERB_SEQUENCE_PUBLISH] = "sequence_publish",
    [VERB_SEQUENCE_OPEN] = "sequence_open",
    [VERB_SEQUENCE_TRUNCATE] = "sequence_truncate",
    [VERB_SEQUENCE_LENGTH] = "sequence_length",
    [VERB_SEQUENCE_MATCH] = "sequence_match",
    [VERB_SEQUENCE_RESERVE] = "sequence_reserve",
    [VERB_SEQUENCE_SEAL] = "sequence_seal",
    [VERB_SEQUENCE_READ] = "sequence_read",
    [VERB_SEQUENCE_WRITE] = "sequence_write",
    [VERB_SLAB_OPEN] = "slab_open",
    [VERB_CACHE_DROP] = "cache_drop",
};

const char *const priority_names[] = {"bulk", "interactive", NULL};
const char *const report_names[] = {"status", "trace", NULL};

#define B VERB_BIT
#define OPS ((1U << (VERB_COPY + 1)) - 1)
#define TRANSFERS (B(SEQUENCE_READ) | B(SEQUENCE_WRITE))
#define TAKES_TOKENS (B(SEQUENCE_MATCH) | B(SEQUENCE_SEAL))
#define TAKES_BYTES (TRANSFERS | TAKES_TOKENS | B(SEQUENCE_RESERVE))
#define TAKES_SHAPE (B(SEQUENCE_NEW) | B(SEQUENCE_MATCH))
#define ON_SEQUENCE                                                                       \
    (B(SEQUENCE_FORK) | B(SEQUENCE_PUBLISH) | B(SEQUENCE_TRUNCATE) | B(SEQUENCE_LENGTH) | \
     B(SEQUENCE_RESERVE) | B(SEQUENCE_SEAL) | TRANSFERS | B(SLAB_OPEN))
#define OPTIONAL(verbs) .taken_by = (verbs)
#define NEEDED(verbs) .taken_by = (verbs), .needed_by = (verbs)

#define ARGUMENT(member, type) FIELD(struct arguments, member, type)
#define SHAPE(owner, member, type) FIELD_NAMED(#member, owner, shape.member, type)

static const struct field arguments[] = {
    {ARGUMENT(version, FIELD_U32), NEEDED(B(HELLO))},
    {ARGUMENT(name, FIELD_STRING),
     .taken_by = B(HELLO) | B(SEQUENCE_PUBLISH) | B(SEQUENCE_OPEN) | B(SEQUENCE_MATCH),
     .needed_by = B(SEQUENCE_PUBLISH) | B(SEQUENCE_OPEN)},
    {ARGUMENT(device, FIELD_STRING), OPTIONAL(B(HELLO) | B(QUEUE_NEW))},
    {ARGUMENT(priority, FIELD_WORD), .words = priority_names, OPTIONAL(B(HELLO) | B(QUEUE_NEW))},
    {ARGUMENT(reports_only, FIELD_BOOL), OPTIONAL(B(HELLO))},
    {ARGUMENT(report, FIELD_WORD), .words = report_names, NEEDED(B(INSPECT))},
    {ARGUMENT(handle, FIELD_U64), NEEDED(B(FREE) | B(WAKE))},
    {ARGUMENT(queue, FIELD_U64), OPTIONAL(B(SYNC) | B(BUFFER_NEW) | TAKES_SHAPE | B(SEQUENCE_OPEN))},
    {ARGUMENT(buffer, FIELD_U64), .taken_by = B(INSPECT) | B(PREPARE) | TAKES_BYTES,
     .needed_by = B(INSPECT) | B(PREPARE) | TRANSFERS},
    {ARGUMENT(sequence, FIELD_U64), NEEDED(ON_SEQUENCE)},
    {ARGUMENT(request, FIELD_U32), NEEDED(B(CANCEL))},
    {ARGUMENT(chained, FIELD_BOOL), OPTIONAL(ON_SEQUENCE)},
    {ARGUMENT(bytes, FIELD_U64), NEEDED(B(BUFFER_NEW) | B(BUFFER_IMPORT))},
    {ARGUMENT(pci_address, FIELD_STRING), NEEDED(B(BUFFER_IMPORT))},
    {ARGUMENT(ipc_handle, FIELD_BYTES), .flag = offsetof(struct arguments, has_ipc_handle),
     OPTIONAL(B(BUFFER_IMPORT))},
    {SHAPE(struct arguments, dtype, FIELD_WORD), .words = dtype_names, NEEDED(TAKES_SHAPE)},
    {SHAPE(struct arguments, layers, FIELD_U32), NEEDED(TAKES_SHAPE)},
    {SHAPE(struct arguments, kv_heads, FIELD_U32), NEEDED(TAKES_SHAPE)},
    {SHAPE(struct arguments, head_dim, FIELD_U32), NEEDED(TAKES_SHAPE)},
    {SHAPE(struct arguments, head_dim_v, FIELD_U32), OPTIONAL(TAKES_SHAPE)},
    {ARGUMENT(length, FIELD_I64), NEEDED(B(SEQUENCE_TRUNCATE) | B(SEQUENCE_RESERVE) | B(SEQUENCE_SEAL))},
    {ARGUMENT(layer, FIELD_U32), OPTIONAL(B(SEQUENCE_LENGTH))},
    {ARGUMENT(digest, FIELD_BYTES), .flag = offsetof(struct arguments, has_digest),
     .taken_by = B(SEQUENCE_MATCH) | B(CACHE_DROP), .needed_by = B(SEQUENCE_MATCH)},
    {ARGUMENT(window, FIELD_I64), OPTIONAL(B(SEQUENCE_MATCH))},
    {ARGUMENT(first, FIELD_I64), NEEDED(TRANSFERS)},
    {ARGUMENT(count, FIELD_I64), .taken_by = TRANSFERS | TAKES_TOKENS, .needed_by = TRANSFERS},
    {ARGUMENT(offset, FIELD_U64), OPTIONAL(TAKES_BYTES)},
    {ARGUMENT(slab, FIELD_U64), NEEDED(B(SLAB_OPEN))},
    {ARGUMENT(verb, FIELD_WORD), .words = verb_names, NEEDED(B(CHECK) | B(PREPARE))},
    {ARGUMENT(op, FIELD_MAP), NEEDED(B(CHECK) | B(PREPARE))},
};

const struct fields argument_fields = {arguments, ARRAY_SIZE(arguments)};

attnd_status argument_set_string(const char *name, char *argument, size_t capacity, const char *value,
                                 attnd_error *error)
{
    if (!value)
        return error_set(error, ATTND_INVALID, "%s: is NULL", name);

    size_t length = strlen(value);
    if (length >= capacity)
        return error_set(error, ATTND_INVALID, "%s: has %zu bytes, and the limit is %zu", name, length,
                         capacity - 1);
    memcpy(argument, value, length + 1);
    return ATTND_OK;
}

#define RESULT(member, type) FIELD(struct results, member, type)
#define LAYOUT(member, type) FIELD_NAMED(#member, struct results, layout.member, type)
#define MAKES_SEQUENCE (TAKES_SHAPE | B(SEQUENCE_FORK) | B(SEQUENCE_OPEN))
#define MAKES_BUFFER (B(BUFFER_SHARE) | B(BUFFER_NEW) | B(BUFFER_IMPORT))

static const struct field results[] = {
    {RESULT(batch, FIELD_U32), NEEDED(OPS)},
    {RESULT(queued_ns, FIELD_U64), NEEDED(OPS)},
    {RESULT(device_ns, FIELD_U64), NEEDED(OPS)},
    {RESULT(handle, FIELD_U64),
     NEEDED(B(QUEUE_NEW) | B(PREPARE) | B(SLAB_OPEN) | MAKES_BUFFER | MAKES_SEQUENCE)},
    {RESULT(device, FIELD_U32), NEEDED(B(HELLO) | B(QUEUE_NEW) | B(SLAB_OPEN))},
    {RESULT(bytes, FIELD_U64), NEEDED(B(INSPECT) | B(SLAB_OPEN) | MAKES_BUFFER)},
    {SHAPE(struct results, dtype, FIELD_WORD), .words = dtype_names, NEEDED(MAKES_SEQUENCE)},
    {SHAPE(struct results, layers, FIELD_U32), NEEDED(MAKES_SEQUENCE)},
    {SHAPE(struct results, kv_heads, FIELD_U32), NEEDED(MAKES_SEQUENCE)},
    {SHAPE(struct results, head_dim, FIELD_U32), NEEDED(MAKES_SEQUENCE)},
    {SHAPE(struct results, head_dim_v, FIELD_U32), NEEDED(MAKES_SEQUENCE)},
    {FIELD_NAMED("page_bytes", struct results, layout.bytes, FIELD_U64), OPTIONAL(MAKES_SEQUENCE)},
    {LAYOUT(k_row, FIELD_I64), OPTIONAL(MAKES_SEQUENCE)},
    {LAYOUT(v_row, FIELD_I64), OPTIONAL(MAKES_SEQUENCE)},
    {LAYOUT(v_offset, FIELD_U64), OPTIONAL(MAKES_SEQUENCE)},
    {LAYOUT(k_scale_offset, FIELD_U64), OPTIONAL(MAKES_SEQUENCE)},
    {LAYOUT(v_scale_offset, FIELD_U64), OPTIONAL(MAKES_SEQUENCE)},
    {RESULT(length, FIELD_I64), NEEDED(B(SEQUENCE_LENGTH) | B(SEQUENCE_MATCH))},
};

const struct fields result_fields = {results, ARRAY_SIZE(results)};

#define DEVICE(member, type) FIELD(attnd_device, member, type), NEEDED(B(HELLO))

static const struct field device[] = {
    {DEVICE(name, FIELD_STRING)},      {DEVICE(model, FIELD_STRING)},
    {DEVICE(arch, FIELD_STRING)},      {DEVICE(pci_address, FIELD_STRING)},
    {DEVICE(memory_bytes, FIELD_U64)}, {DEVICE(shares_host_memory, FIELD_BOOL)},
};

const struct fields device_fields = {device, ARRAY_SIZE(device)};
