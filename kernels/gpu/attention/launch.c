#include "kernels/gpu/attention/launch.h"

#include <stdio.h>

#include "base/macros.h"

/* What a processor's share of the card sustains, roughly. */
#define BYTES_PER_NS 15
static const double flops_per_ns[] = {
    [GPU_CDNA] = 1000, [GPU_RDNA3] = 600, [GPU_AMPERE] = 2200, [GPU_HOPPER] = 2400};

/* The blocks that run at once include this many of each unit, which read its rows from cache. */
#define SECTION_SHARERS 4

/* A slice has at least this many blocks for each processor, or most of them would wait for its last. */
#define SLICE_MIN_ROUNDS 2

static bool views_are_aligned(const struct job *job)
{
    const struct view *const views[] = {&job->q,    &job->k,  &job->v,  &job->out,
                                        &job->dout, &job->dq, &job->dk, &job->dv};

    for (size_t i = 0; i < (job->kind == JOB_BACKWARD ? ARRAY_SIZE(views) : 4); i++) {
        if (!view_is_aligned(views[i]))
            return false;
    }
    return job->dim % 8 == 0 && job->dim_v % 8 == 0;
}

/* The plain forms take the maximum before they scale, so the scale must be positive, and of ordinary size. */
static bool job_is_plain(const struct job *job)
{
    return job_has_only(job, FEATURES_PLAIN) && job->q.type == job->k.type && job->scale > 0x1p-60F &&
           job->scale < 0x1p60F;
}

static enum form form_of(const struct job *job, enum pass pass)
{
    const int64_t dim = MAX(job->dim, job->dim_v);

    if (job->k.type == TYPE_FP32)
        return FORM_WIDE_FP32;
    if (dim > 256 || pass == PASS_BIAS || !views_are_aligned(job))
        return FORM_WIDE;
    return (pass != PASS_DECODE && job_is_plain(job) ? FORM_64 : FORM_64_GENERAL) + (dim > 64) + (dim > 128);
}

static struct variant variant_of(const struct gpu_target *target, const struct job *job, enum pass pass)
{
    const struct shapes *shapes = target->family == GPU_CDNA    ? &cdna_shapes
                                  : target->family == GPU_RDNA3 ? &rdna3_shapes
                                                                : &ampere_shapes;
    struct variant variant = {.pass = pass, .type = job->k.type, .form = form_of(job, pass)};

    variant.shape = SHAPE_OF(*shapes, pass, variant.form);
    variant.threads = variant.shape.waves * shapes->lanes;
    return variant;
}

/* How many of `length` rows the window can span. */
static int64_t window_reach(const struct job *job, int64_t length)
{
    return MIN(length, MIN(job->left, length) + MIN(job->right, length) + 1);
}

int64_t job_reach(const struct job *job)
{
    return window_reach(job, job->seq_k);
}

double job_scores(const struct job *job)
{
    const double queries =
        view_is_present(&job->q_offsets) ? job->total_q : (double)job->count * (double)job->seq_q;
    double keys = (double)job_reach(job);

    if (job->right == 0 && job->left >= job->seq_k)
        keys -= (double)MIN(job->seq_q, job->seq_k) / 2;
    return queries * job->heads * keys;
}

/* Only a window makes some row blocks longer than others. */
static uint32_t section_units(const struct gpu_target *target, const struct job *job)
{
    const uint64_t units = (uint64_t)job->count * (uint64_t)job->kv_heads;
    uint64_t section = MAX(target->processors / SECTION_SHARERS, 1);

    if (job->left == JOB_UNLIMITED && job->right == JOB_UNLIMITED)
        return 1;
    while (units % section != 0)
        section--;
    return (uint32_t)section;
}

static struct block_grid grid_of(const struct gpu_target *target, const struct job *job,
                                 const struct variant *variant)
{
    const enum pass pass = variant->pass;
    const uint32_t rows = SHAPE_BLOCK_ROWS(variant->shape, pass);
    const uint32_t group =
        pass == PASS_KEYS || pass == PASS_BIAS ? 1 : (uint32_t)(job->heads / job->kv_heads);
    const uint32_t length = (uint32_t)(pass == PASS_KEYS ? job->seq_k : job->seq_q);
    const int64_t dim = pass == PASS_KEYS      ? MAX(job->dim, job->dim_v)
                        : pass == PASS_QUERIES ? job->dim
                                               : job->dim_v;
    struct block_grid grid = {
        .splits = 1,
        .slabs = (uint32_t)DIV_UP(dim, variant->shape.slab),
        .head_blocks = DIV_UP(group, rows),
        .section_units = pass == PASS_DECODE ? 1 : section_units(target, job),
    };

    grid.heads = DIV_UP(group, grid.head_blocks);
    grid.heads_inverse = DIV_UP(1U << 16, grid.heads);
    grid.indexes = CLAMP(length, 1, rows / grid.heads);
    grid.row_blocks = DIV_UP(length, grid.indexes);
    return grid;
}

static double axis_blocks(int64_t stride, int64_t length, uint32_t piece)
{
    const int64_t pieces = DIV_UP(length, piece);

    return (double)(stride == 0 ? MIN(pieces, 1) : pieces);
}

static double bias_blocks(const struct job *job, const struct shape *shape)
{
    const struct view *dbias = &job->dbias;

    return axis_blocks(dbias->batch, job->count, 1) * axis_blocks(dbias->head, job->heads, 1) *
           axis_blocks(dbias->row, job->seq_q, SHAPE_BLOCK_ROWS(*shape, PASS_BIAS)) *
           axis_blocks(dbias->column, job->seq_k, shape->step);
}

/* What one processor spends on one score, held rows that are only padding included. */
static double score_ns(const struct gpu_target *target, const struct job *job, const struct sweep *sweep)
{
    static const double products[] = {
        [PASS_FORWARD] = 2, [PASS_DECODE] = 2, [PASS_QUERIES] = 3, [PASS_KEYS] = 4, [PASS_BIAS] = 2};
    const enum form form = sweep->variant.form;
    const double slowness = form == FORM_WIDE_FP32    ? 12
                            : form == FORM_WIDE       ? 4
                            : form >= FORM_64_GENERAL ? 2
                                                      : 1;
    const int64_t dim = ROUND_UP(MAX(job->dim, job->dim_v), sweep->variant.shape.slab);

    return 2 * (double)dim * products[sweep->variant.pass] * slowness / flops_per_ns[target->family];
}

static double sweep_cost(const struct gpu_target *target, const struct job *job, const struct sweep *sweep)
{
    const double rows =
        (double)job->heads * (double)job->seq_q + (double)job->kv_heads * (double)job_reach(job);
    const double bytes = job->count * rows * (double)(job->dim + job->dim_v) * type_size(job->k.type);
    const double arithmetic = job_scores(job) * score_ns(target, job, sweep) * (1 + sweep->grid.slabs) / 2;

    return MAX(arithmetic, bytes / BYTES_PER_NS) / target->processors;
}

/* How many rows stream past the busiest block. */
static double block_columns(const struct job *job, const struct sweep *sweep)
{
    const struct shape *shape = &sweep->variant.shape;
    const int32_t group = job->heads / job->kv_heads;

    if (sweep->variant.pass == PASS_KEYS)
        return (double)group * (double)(window_reach(job, job->seq_q) + shape->step);
    if (sweep->variant.pass != PASS_BIAS)
        return (double)job_reach(job);

    const int64_t panels = DIV_UP(job->seq_q, SHAPE_BLOCK_ROWS(*shape, PASS_BIAS));
    int64_t keys = ROUND_UP(job->seq_k, shape->step);

    return (double)job->count * job->heads * (double)panels * (double)keys / MAX(sweep->blocks, 1);
}

static double block_cost(const struct gpu_target *target, const struct job *job, const struct sweep *sweep)
{
    const struct shape *shape = &sweep->variant.shape;
    const double step_ns =
        SHAPE_BLOCK_ROWS(*shape, sweep->variant.pass) * shape->step * score_ns(target, job, sweep);

    return block_columns(job, sweep) / shape->step * MAX(step_ns, MEMORY_LATENCY_NS);
}

struct sweep sweep_of(const struct gpu_target *target, const struct job *job, enum pass pass)
{
    struct sweep sweep = {.variant = variant_of(target, job, pass)};

    sweep.grid = grid_of(target, job, &sweep.variant);
    sweep.blocks = pass == PASS_BIAS ? bias_blocks(job, &sweep.variant.shape)
                                     : (double)job->count * job->kv_heads * sweep.grid.head_blocks *
                                           sweep.grid.row_blocks * sweep.grid.slabs;
    sweep.cost_ns = sweep_cost(target, job, &sweep);
    sweep.least_ns = sweep.blocks > 0 ? SLICE_MIN_ROUNDS * block_cost(target, job, &sweep) : 0;
    return sweep;
}

void launch_blocks(struct gpu_stream *stream, struct gpu_launch *launch, uint32_t *first, uint32_t end)
{
    for (; *first < end; *first += launch->blocks) {
        launch->blocks = MIN(end - *first, UINT32_MAX / launch->threads);
        stream->launch(stream, launch);
    }
}

void variant_launch(const struct variant *variant, struct gpu_stream *stream,
                    struct attention_arguments *arguments, uint32_t end)
{
    static const char *const passes[] = {"forward", "decode", "queries", "keys", "bias"};
    static const char *const types[] = {[TYPE_FP16] = "fp16", [TYPE_BF16] = "bf16", [TYPE_FP32] = "fp32"};
    static const char *const forms[] = {"64",          "128",         "256",  "64_general",
                                        "128_general", "256_general", "wide", "wide"};
    char module[32];
    struct gpu_launch launch = {
        .module = module,
        .kernel = "attention",
        .threads = variant->threads,
        .shared_bytes = variant->shape.shared_kib * KIB,
        .arguments = arguments,
        .argument_bytes = sizeof *arguments,
    };

    snprintf(module, sizeof module, "%s_%s_%s", passes[variant->pass], types[variant->type],
             forms[variant->form]);
    launch_blocks(stream, &launch, &arguments->first_block, end);
}

bool sweep_advance(const struct gpu_target *target, const struct sweep *sweep, struct gpu_stream *stream,
                   struct attention_arguments *arguments, uint64_t *cursor, uint64_t budget_ns)
{
    const uint64_t blocks = (uint64_t)sweep->blocks, round = (uint64_t)SLICE_MIN_ROUNDS * target->processors;
    uint64_t share = blocks;

    /* A panel's splits stay in one launch, which leaves its counter at zero. */
    if (sweep->cost_ns > (double)budget_ns) {
        share = (uint64_t)(sweep->blocks * (double)budget_ns / sweep->cost_ns);
        share = ROUND_UP(MAX(share / round, 1) * round, sweep->grid.splits);
    }
    arguments->lone.grid = sweep->grid;
    arguments->first_block = (uint32_t)*cursor;
    *cursor = MIN(*cursor + share, blocks);
    variant_launch(&sweep->variant, stream, arguments, (uint32_t)*cursor);
    return *cursor == blocks;
}
