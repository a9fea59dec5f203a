/* The cases. Each is about the least that makes the GPU's planner choose its kernels. */
#include "self_test/self_test.h"

#include <math.h>
#include <string.h>

#include "base/cleanup.h"
#include "kernels/checksum.h"
#include "kernels/gpu/attention/shape.h"
#include "os/process.h"
#include "proto/op/error.h"
#include "proto/op/tensor.h"
#include "reference/element.h"
#include "reference/passes.h"
#include "self_test/trial.h"

enum scope {
    SCOPE_SHORT,
    SCOPE_WIDE,
    SCOPE_FULL,
};

enum {
    HEADS = 2,    /* which read one KV head */
    QUERIES = 20, /* with both heads, more rows than decode takes */
    KEYS = 72,    /* more than any kernel's step */
    PAGE_ROWS = 16,
    PAGES = 10,            /* enough keys for decode to split them */
    SPLIT_KEYS = 800,      /* and for the forward pass */
    CHECKSUM_WORDS = 1312, /* a multiple of 256 bytes, so that no padding is summed */
    FALLBACK_DIM = 131,
    SHORT_BACKWARD_DIM = 64, /* the most that it takes */
    DECODE_DIM = 256,        /* above this, decode has only the fallback */
    BACKWARD_DIM = 512,      /* and the backward pass above this */
};

/* What selects a variant of the attention kernels. */
struct variant {
    attnd_dtype dtype;
    int64_t dim, dim_v;
    bool general, dropout;
};

static const struct variant usual = {.dtype = ATTND_BF16, .dim = 64, .dim_v = 64};

static void begin(struct trial *trial, const char *what, struct variant variant)
{
    trial_begin(trial, "%s%s, %s, dim %d", variant.general ? "general " : "", what, dtype_name(variant.dtype),
                (int)variant.dim);
}

static attnd_op forward_op(struct trial *trial, struct variant variant, int64_t heads, int64_t queries,
                           int64_t keys)
{
    attnd_op op = {.size = sizeof op, .causal = true};

    op.q = trial_input(trial, DENSE(variant.dtype, 1, queries, heads, variant.dim));
    op.k = trial_input(trial, DENSE(variant.dtype, 1, keys, 1, variant.dim));
    op.v = trial_input(trial, DENSE(variant.dtype, 1, keys, 1, variant.dim_v));
    op.out = trial_output(trial, DENSE(variant.dtype, 1, queries, heads, variant.dim_v));
    op.lse = trial_output(trial, DENSE(ATTND_FP32, 1, heads, queries));
    return op;
}

static attnd_op backward_op(struct trial *trial, const attnd_op *forward)
{
    attnd_op op = pass_backward(forward);

    op.dout = trial_input(trial, *op.out);
    op.dq = trial_output(trial, *op.q);
    op.dk = trial_output(trial, *op.k);
    op.dv = trial_output(trial, *op.v);
    op.dbias = op.bias ? trial_output(trial, *op.bias) : NULL;
    op.dsinks = op.sinks ? trial_output(trial, *op.sinks) : NULL;
    return op;
}

/* One step over a paged cache, whose last page it appends. */
static attnd_op decode_op(struct trial *trial, struct variant variant)
{
    attnd_op op = forward_op(trial, variant, HEADS, 1, PAGE_ROWS);

    op.k_new = op.k;
    op.v_new = op.v;
    op.k = trial_input(trial, DENSE(variant.dtype, PAGES, PAGE_ROWS, 1, variant.dim));
    op.v = trial_input(trial, DENSE(variant.dtype, PAGES, PAGE_ROWS, 1, variant.dim_v));
    op.block_table = trial_table(trial, DENSE(ATTND_INT32, 1, PAGES), PAGES - 1);
    op.k_lengths = trial_table(trial, DENSE(ATTND_INT32, 1), (PAGES - 1) * PAGE_ROWS);
    return op;
}

/* The heads share the bias, so that dbias is a sum. */
static void add_masks(struct trial *trial, attnd_op *op)
{
    const int64_t queries = op->q->shape[1], keys = op->k->shape[1];

    op->bias = trial_input(trial, DENSE(op->q->dtype, 1, 1, queries, keys));
    op->mask = trial_input(trial, DENSE(ATTND_BOOL, 1, 1, queries, keys));
    op->block_q = op->block_k = 64;
    op->block_mask = trial_table(trial, DENSE(ATTND_INT32, 1, 1, 1, 1), 2);
    op->partial_blocks = trial_input(trial, DENSE(ATTND_BOOL, 1, op->block_q, op->block_k));
}

static void add_other_options(struct trial *trial, attnd_op *op)
{
    attnd_tensor *slopes = trial_output(trial, DENSE(ATTND_FP32, HEADS));

    for (int head = 0; head < HEADS; head++)
        element_set(slopes, head, 0.01 * (head + 1));
    op->alibi = slopes;
    op->sinks = trial_input(trial, DENSE(ATTND_FP32, HEADS));
    op->softcap = 5;
}

static attnd_status check_backward(struct trial *trial, const attnd_op *forward)
{
    const attnd_op op = backward_op(trial, forward);

    return trial_check(trial, &op, 1);
}

static attnd_status check_plain(struct trial *trial, const char *what, int64_t keys)
{
    begin(trial, what, usual);

    const attnd_op op = forward_op(trial, usual, HEADS, QUERIES, keys);
    return trial_check(trial, &op, 1);
}

static attnd_status check_passes(struct trial *trial, struct variant variant)
{
    begin(trial, variant.dropout ? "attention with dropout" : "attention", variant);

    attnd_op op = forward_op(trial, variant, HEADS, variant.dropout ? 2 * QUERIES : QUERIES, KEYS);
    op.dropout = variant.general || variant.dropout ? 0.25 : 0;
    if (variant.general) {
        add_masks(trial, &op);
        add_other_options(trial, &op);
    }
    TRY(trial_check(trial, &op, 1));
    return variant.dim <= BACKWARD_DIM ? check_backward(trial, &op) : ATTND_OK;
}

static attnd_status check_short_sequence(struct trial *trial, struct variant variant)
{
    begin(trial, "attention over a short sequence", variant);

    attnd_op op = forward_op(trial, variant, 1, 2 * (int64_t)QUERIES, 2 * (int64_t)QUERIES);
    add_masks(trial, &op);
    TRY(trial_check(trial, &op, 1));
    return check_backward(trial, &op);
}

static attnd_status check_many_short_sequences(struct trial *trial, struct variant variant)
{
    begin(trial, "attention over many short sequences", variant);

    const attnd_tensor shape = DENSE(variant.dtype, MANY_UNITS, 3, 1, variant.dim);
    const attnd_op op = {.size = sizeof op,
                         .q = trial_input(trial, shape),
                         .k = trial_input(trial, shape),
                         .v = trial_input(trial, shape),
                         .out = trial_output(trial, shape)};
    return trial_check(trial, &op, 1);
}

static attnd_status check_decode(struct trial *trial, struct variant variant, unsigned count)
{
    attnd_op ops[SELF_TEST_MAX_OPS];

    begin(trial, count > 1 ? "batched decode" : "decode", variant);
    for (unsigned i = 0; i < count; i++)
        ops[i] = decode_op(trial, variant);
    return trial_check(trial, ops, count);
}

static const attnd_tensor *scales_of(struct trial *trial, const attnd_tensor *codes)
{
    attnd_tensor *scales = trial_input(trial, attnd_tensor_dense(ATTND_FP32, 3, codes->shape));

    for (int64_t i = element_count(scales); i-- > 0;)
        element_set(scales, i, element_get(scales, i) / element_largest_code(codes->dtype));
    return scales;
}

static attnd_op with_8_bit_cache(struct trial *trial, attnd_op op, attnd_dtype dtype)
{
    op.k = trial_input(trial, attnd_tensor_dense(dtype, op.k->rank, op.k->shape));
    op.v = trial_input(trial, attnd_tensor_dense(dtype, op.v->rank, op.v->shape));
    op.k_scale = scales_of(trial, op.k);
    op.v_scale = scales_of(trial, op.v);
    return op;
}

/* Each module has all three formats, so each op tries another. The last two are a batch. */
static attnd_status check_8_bit_caches(struct trial *trial, struct variant variant)
{
    attnd_op ops[SELF_TEST_MAX_OPS];

    begin(trial, "attention over an 8-bit cache", variant);
    ops[0] = with_8_bit_cache(trial, forward_op(trial, variant, HEADS, QUERIES, KEYS), ATTND_FP8_E4M3);
    TRY(trial_check(trial, ops, 1));

    begin(trial, "decode over an 8-bit cache", variant);
    ops[0] = with_8_bit_cache(trial, decode_op(trial, variant), ATTND_INT8);
    TRY(trial_check(trial, ops, 1));
    if (variant.dim > DECODE_DIM)
        return ATTND_OK;
    ops[1] = with_8_bit_cache(trial, decode_op(trial, variant), ATTND_FP8_E4M3_FNUZ);
    return trial_check(trial, ops, 2);
}

static attnd_status check_class(struct trial *trial, const struct class_limits *limits, attnd_dtype dtype)
{
    const struct variant variant = {dtype, limits->dim ? limits->dim : FALLBACK_DIM,
                                    limits->dim ? limits->dim_v : FALLBACK_DIM, limits->general,
                                    limits->dropout};

    if (limits->quantized)
        return check_8_bit_caches(trial, variant);
    if (limits->tiny)
        return check_many_short_sequences(trial, variant);
    TRY(check_passes(trial, variant));
    if (variant.general && variant.dim <= SHORT_BACKWARD_DIM && !limits->fp32)
        TRY(check_short_sequence(trial, variant));
    return variant.general && variant.dim <= DECODE_DIM ? check_decode(trial, variant, 1) : ATTND_OK;
}

/* The classes of one kind are one source, compiled for other dims. */
static bool stands_for_its_kind(enum dim_class dim_class)
{
    return dim_class == CLASS_128 || dim_class == CLASS_64_GENERAL || dim_class == CLASS_384_GENERAL ||
           dim_class == CLASS_64_TINY || dim_class == CLASS_64_GENERAL_FP32 ||
           dim_class == CLASS_512_GENERAL_FP32 || dim_class == CLASS_64_QUANTIZED ||
           dim_class == CLASS_576_QUANTIZED || class_limits[dim_class].dim == 0;
}

static attnd_status check_classes(struct trial *trial, enum scope scope)
{
    for (enum dim_class dim_class = 0; dim_class < DIM_CLASSES; dim_class++) {
        const struct class_limits *limits = &class_limits[dim_class];

        if (scope < SCOPE_FULL && !stands_for_its_kind(dim_class))
            continue;
        TRY(check_class(trial, limits, limits->fp32 ? ATTND_FP32 : ATTND_BF16));
        if (!limits->fp32 && !limits->quantized)
            TRY(check_class(trial, limits, ATTND_FP16));
    }
    return ATTND_OK;
}

static attnd_status check_merge(struct trial *trial)
{
    const attnd_tensor out = DENSE(usual.dtype, 1, QUERIES, HEADS, usual.dim),
                       lse = DENSE(ATTND_FP32, 1, HEADS, QUERIES);
    attnd_op op = {.size = sizeof op, .kind = ATTND_MERGE};

    begin(trial, "a merge", usual);
    op.a_out = trial_input(trial, out);
    op.a_lse = trial_input(trial, lse);
    op.b_out = trial_input(trial, out);
    op.b_lse = trial_input(trial, lse);
    op.out = trial_output(trial, out);
    op.lse = trial_output(trial, lse);
    return trial_check(trial, &op, 1);
}

static attnd_status check_dropout_mask(struct trial *trial)
{
    attnd_op op = {.size = sizeof op, .kind = ATTND_DROPOUT_MASK, .dropout = 0.25};

    trial_begin(trial, "a dropout mask");
    op.keep = trial_output(trial, DENSE(ATTND_BOOL, 1, HEADS, QUERIES, KEYS));
    return trial_check(trial, &op, 1);
}

static attnd_status check_copy(struct trial *trial)
{
    attnd_op op = {.size = sizeof op, .kind = ATTND_COPY};

    trial_begin(trial, "a copy");
    op.src = trial_input(trial, DENSE(ATTND_BF16, QUERIES, KEYS));
    op.dst = trial_output(trial, *op.src);
    TRY(trial_run(trial, &op, 1));
    if (memcmp(op.dst->data, op.src->data, sizeof(uint16_t) * QUERIES * KEYS) != 0)
        return trial_fail(trial, "dst differs from src");
    return ATTND_OK;
}

/* No tile reaches dbias, so a kernel of its own clears it. */
static attnd_status check_no_queries(struct trial *trial)
{
    struct variant variant = usual;

    variant.general = true;
    begin(trial, "attention with no queries", variant);

    attnd_op forward = forward_op(trial, variant, HEADS, 0, QUERIES);
    forward.bias = trial_input(trial, DENSE(variant.dtype, 1, 1, 1, QUERIES));
    return check_backward(trial, &forward);
}

static attnd_status check_wrong_length(struct trial *trial)
{
    begin(trial, "attention with a length that is out of range", usual);

    attnd_op op = forward_op(trial, usual, HEADS, QUERIES, PAGE_ROWS);
    op.k_lengths = trial_table(trial, DENSE(ATTND_INT32, 1), PAGE_ROWS + 1);
    TRY(trial_run(trial, &op, 1));
    for (int64_t i = element_count(op.out); i-- > 0;)
        if (!isnan(element_get(op.out, i)))
            return trial_fail(trial, "out is not NaN");
    return ATTND_OK;
}

static attnd_status check_checksum(struct trial *trial)
{
    trial_begin(trial, "a checksum");

    const attnd_tensor *words = trial_input(trial, DENSE(ATTND_FP32, CHECKSUM_WORDS, 2));
    uint64_t sum = 0;

    TRY(trial_checksum(trial, &sum));
    for (uint64_t place = 0; place < CHECKSUM_WORDS; place++) {
        uint64_t word;

        memcpy(&word, (const char *)words->data + place * sizeof word, sizeof word);
        sum -= checksum_term(word, place);
    }
    return sum == 0 ? ATTND_OK : trial_fail(trial, "the sum is wrong");
}

static attnd_status choose_scope(const struct self_test_device *device, enum scope *scope, attnd_error *error)
{
    static const char *const names[] = {
        [SCOPE_SHORT] = "short", [SCOPE_WIDE] = "wide", [SCOPE_FULL] = "full"};
    const char *wanted = process_variable("ATTND_SELF_TEST");

    if (!wanted || !*wanted)
        wanted = names[device->is_amd ? SCOPE_WIDE : SCOPE_SHORT];
    for (*scope = SCOPE_SHORT; *scope <= SCOPE_FULL; ++*scope)
        if (strcmp(wanted, names[*scope]) == 0)
            return ATTND_OK;
    return error_set(error, ATTND_INVALID, "ATTND_SELF_TEST: is \"%.40s\" but must be short, wide or full",
                     wanted);
}

attnd_status self_test_run(struct self_test_device *device, attnd_error *error)
{
    AUTO_FREE struct trial *trial = calloc(1, sizeof *trial);
    enum scope scope;

    if (!trial)
        return error_no_memory(error);
    trial->device = device;
    trial->error = error;
    TRY(choose_scope(device, &scope, error));
    TRY(check_plain(trial, "attention", KEYS));
    if (scope == SCOPE_SHORT)
        return ATTND_OK;

    TRY(check_copy(trial));
    if (device->checksum)
        TRY(check_checksum(trial));
    TRY(check_merge(trial));
    TRY(check_dropout_mask(trial));
    TRY(check_no_queries(trial));
    TRY(check_wrong_length(trial));
    TRY(check_decode(trial, usual, SELF_TEST_MAX_OPS));
    TRY(check_plain(trial, "attention with split keys", SPLIT_KEYS));
    return check_classes(trial, scope);
}
