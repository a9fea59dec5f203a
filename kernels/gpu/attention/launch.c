#include "kernels/gpu/attention/launch.h"

#include <stdio.h>

#include "base/macros.h"
#include "kernels/dropout.h"
#include "kernels/gpu/family/ampere/shapes.h"
#include "kernels/gpu/family/cdna2/shapes.h"
#include "kernels/gpu/family/cdna3/shapes.h"
#include "kernels/gpu/family/cdna4/shapes.h"
#include "kernels/gpu/family/rdna2/shapes.h"
#include "kernels/gpu/family/rdna3/shapes.h"
#include "kernels/gpu/family/rdna4/shapes.h"

/* What a processor's share of the card sustains, roughly. */
#define BYTES_PER_NS 15

/* The blocks that run at once include this many of each unit, which read its rows from cache. */
#define SECTION_SHARERS 4

/* Shorter jobs keep to one variant whatever their rows, so that more of them share a launch. */
#define SMALL_BLOCK_KEYS 1024

/* With fewer queries, a block that holds one head of a group is too empty to gain by it. */
#define ONE_HEAD_QUERIES 32

/* A slice has at least this many blocks for each processor, or most of them would wait for its last. */
#define SLICE_MIN_ROUNDS 2

const struct shapes *shapes_of(const struct gpu_target *target)
{
    static const struct shapes *const by_family[] = {
        [GPU_CDNA2] = &cdna2_shapes,   [GPU_CDNA3] = &cdna3_shapes,   [GPU_CDNA4] = &cdna4_shapes,
        [GPU_RDNA2] = &rdna2_shapes,   [GPU_RDNA3] = &rdna3_shapes,   [GPU_RDNA4] = &rdna4_shapes,
        [GPU_AMPERE] = &ampere_shapes, [GPU_HOPPER] = &ampere_shapes,
    };

    return by_family[target->family];
}

/* A chunk of codes has 8 bytes. */
static bool codes_are_aligned(const struct view *view)
{
    return view->column == 1 && (view->address | (uint64_t)(view->batch | view->head | view->row)) % 8 == 0;
}

static bool views_are_aligned(const struct job *job)
{
    const struct view *const views[] = {&job->q,    &job->k,  &job->v,  &job->out,
                                        &job->dout, &job->dq, &job->dk, &job->dv};

    for (size_t i = 0; i < (job->kind == JOB_BACKWARD ? ARRAY_SIZE(views) : 4); i++) {
        if (!(type_is_quantized(views[i]->type) ? codes_are_aligned(views[i]) : view_is_aligned(views[i])))
            return false;
    }
    return job->dim % 8 == 0 && job->dim_v % 8 == 0;
}

/* Their tiles start on whole groups of keys, and their blocks hold one head. */
static bool dropout_classes_suit(const struct job *job)
{
    return job->k_start % DROPOUT_GROUP == 0 &&
           (job->heads == job->kv_heads || job->seq_q >= ONE_HEAD_QUERIES);
}

/* The plain variants take the maximum before they scale, so the scale must be positive, and of ordinary size.
 */
static bool job_is_plain(const struct job *job)
{
    const uint32_t features = FEATURES_PLAIN | (dropout_classes_suit(job) ? FEATURE_DROPOUT : 0);

    return job_has_only(job, features) && job->q.type == job->k.type && job->scale > 0x1p-60F &&
           job->scale < 0x1p60F;
}

bool job_is_many_short(const struct job *job)
{
    return (int64_t)job->count * job->kv_heads >= MANY_UNITS && job->seq_k <= SHORT_KEYS &&
           job_has_only(job, ~(uint32_t)(FEATURE_CACHE | FEATURES_QUANTIZED));
}

static bool class_holds(const struct class_limits *limits, const struct job *job, bool plain, bool aligned)
{
    const bool dropout = job->features & FEATURE_DROPOUT;

    return limits->fp32 == (job->k.type == TYPE_FP32) &&
           limits->quantized == type_is_quantized(job->k.type) &&
           (limits->general || (plain && limits->dropout == dropout)) &&
           (CLASS_TAKES_DROPOUT(*limits) || !dropout) && (limits->keys == 0 || job->seq_k <= limits->keys) &&
           (!limits->tiny || (job_is_many_short(job) && job_group_rows(job) <= TINY_ROWS)) &&
           (limits->dim == 0 || (aligned && job->dim <= limits->dim && job->dim_v <= limits->dim_v));
}

/* Every family has the fallbacks. */
static struct variant first_variant(const struct shapes *shapes, const struct job *job, enum pass pass,
                                    bool plain)
{
    const bool aligned = views_are_aligned(job);
    enum dim_class dim_class = 0;

    while (!class_holds(&class_limits[dim_class], job, plain, aligned) ||
           SHAPE_OF(*shapes, pass, dim_class).waves == 0)
        dim_class++;

    const struct shape shape = SHAPE_OF(*shapes, pass, dim_class);
    const enum element_type type = class_limits[dim_class].quantized ? TYPE_FP16 : job->k.type;
    return (struct variant){pass, type, dim_class, shape, shape.waves * shapes->lanes};
}

/* A general variant may have smaller blocks, which suit a forward job with few rows. */
static struct variant variant_of(const struct gpu_target *target, const struct job *job, enum pass pass)
{
    const struct variant first = first_variant(shapes_of(target), job, pass, job_is_plain(job));

    if (pass != PASS_FORWARD || (job->seq_k < SMALL_BLOCK_KEYS && !job_is_many_short(job)) ||
        2 * job_group_rows(job) > SHAPE_BLOCK_ROWS(first.shape, pass))
        return first;

    const struct variant general = first_variant(shapes_of(target), job, pass, false);
    return SHAPE_BLOCK_ROWS(general.shape, pass) < SHAPE_BLOCK_ROWS(first.shape, pass) ? general : first;
}

/* How many of `length` rows the window can span. */
static int64_t window_length(const struct job *job, int64_t length)
{
    return MIN(length, MIN(job->left, length) + MIN(job->right, length) + 1);
}

int64_t job_visible_keys(const struct job *job)
{
    return window_length(job, job->seq_k);
}

double job_scores(const struct job *job)
{
    const double queries =
        view_is_present(&job->q_offsets) ? job->total_q : (double)job->count * (double)job->seq_q;
    double keys = (double)job_visible_keys(job);

    if (job->right == 0 && job->left >= job->seq_k)
        keys -= (double)MIN(job->seq_q, job->seq_k) / 2;
    return queries * job->heads * keys;
}

/* Only a window or a mask makes some row blocks longer than others. */
static uint32_t section_units(const struct gpu_target *target, const struct job *job)
{
    const uint64_t units = (uint64_t)job->count * (uint64_t)job->kv_heads;
    uint64_t section = MAX(target->processors / SECTION_SHARERS, 1);

    if (!(job->features & (FEATURE_WINDOW | FEATURE_MASK | FEATURE_BLOCK_MASK)))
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
    const bool by_head = class_limits[variant->dim_class].dropout ||
                         (shapes_of(target)->dropout_by_head && (job->features & FEATURE_DROPOUT) &&
                          pass != PASS_DECODE && job->seq_q >= rows);
    const uint32_t length = (uint32_t)(pass == PASS_KEYS ? job->seq_k : job->seq_q);
    const int64_t dim = pass == PASS_KEYS      ? MAX(job->dim, job->dim_v)
                        : pass == PASS_QUERIES ? job->dim
                                               : job->dim_v;
    struct block_grid grid = {
        .splits = 1,
        .dim_chunks = variant->shape.dim_chunk && pass != PASS_BIAS
                          ? (uint32_t)DIV_UP(dim, variant->shape.dim_chunk)
                          : 1,
        .head_blocks = by_head ? group : DIV_UP(group, rows),
        .section_units = pass == PASS_DECODE ? 1 : section_units(target, job),
    };

    grid.heads = DIV_UP(group, grid.head_blocks);
    grid.heads_inverse = DIV_UP(1U << 16, grid.heads);
    grid.indexes = CLAMP(length, 1, rows / grid.heads);
    grid.row_blocks = DIV_UP(length, grid.indexes);
    if (pass == PASS_KEYS)
        grid.heads = (uint32_t)(job->heads / job->kv_heads);
    return grid;
}

/* Against a plain class in 16 bits. */
static double slowness_of(const struct shapes *shapes, const struct class_limits *limits)
{
    if (shapes->no_matrix_cores)
        return limits->dim == 0 ? 2 : 1;
    return (limits->fp32 ? 4 : 1) * (limits->dim == 0 ? 3.5 : limits->general ? 1.5 : 1);
}

/* What one processor spends on one score, resident rows that are only padding included. */
static double score_ns(const struct gpu_target *target, const struct job *job,
                       const struct launch_grid *launch_grid)
{
    static const double products[] = {
        [PASS_FORWARD] = 2, [PASS_DECODE] = 2, [PASS_QUERIES] = 3, [PASS_KEYS] = 4, [PASS_BIAS] = 2};
    const struct class_limits *limits = &class_limits[launch_grid->variant.dim_class];
    const double slowness = slowness_of(shapes_of(target), limits);
    const int64_t dim =
        limits->dim ? limits->dim : ROUND_UP(MAX(job->dim, job->dim_v), launch_grid->variant.shape.dim_chunk);

    return 2 * (double)dim * products[launch_grid->variant.pass] * slowness / shapes_of(target)->flops_per_ns;
}

static double launch_grid_cost(const struct gpu_target *target, const struct job *job,
                               const struct launch_grid *launch_grid)
{
    const double rows =
        (double)job->heads * (double)job->seq_q + (double)job->kv_heads * (double)job_visible_keys(job);
    const double bytes = job->count * rows * (double)(job->dim + job->dim_v) * type_size(job->k.type);
    const double arithmetic =
        job_scores(job) * score_ns(target, job, launch_grid) * (1 + launch_grid->grid.dim_chunks) / 2;

    return MAX(arithmetic, bytes / BYTES_PER_NS) / target->processors;
}

/* How many rows stream past the busiest block. */
static double block_columns(const struct job *job, const struct launch_grid *launch_grid)
{
    const struct shape *shape = &launch_grid->variant.shape;

    if (launch_grid->variant.pass == PASS_KEYS)
        return (double)launch_grid->grid.heads * (double)(window_length(job, job->seq_q) + shape->step);
    return (double)job_visible_keys(job);
}

double launch_grid_least_ns(const struct gpu_target *target, const struct job *job,
                            const struct launch_grid *launch_grid, double columns)
{
    const struct shape *shape = &launch_grid->variant.shape;
    const double step_ns = SHAPE_BLOCK_ROWS(*shape, launch_grid->variant.pass) * shape->step *
                           score_ns(target, job, launch_grid);

    return launch_grid->blocks > 0
               ? SLICE_MIN_ROUNDS * columns / shape->step * MAX(step_ns, MEMORY_LATENCY_NS)
               : 0;
}

struct launch_grid launch_grid_of(const struct gpu_target *target, const struct job *job, enum pass pass)
{
    struct launch_grid launch_grid = {.variant = variant_of(target, job, pass)};

    launch_grid.grid = grid_of(target, job, &launch_grid.variant);
    launch_grid.blocks = (double)job->count * job->kv_heads * launch_grid.grid.head_blocks *
                         launch_grid.grid.row_blocks * launch_grid.grid.dim_chunks;
    launch_grid.cost_ns = launch_grid_cost(target, job, &launch_grid);
    launch_grid.least_ns = launch_grid_least_ns(target, job, &launch_grid, block_columns(job, &launch_grid));
    return launch_grid;
}

void launch_grid_split(struct launch_grid *launch_grid, uint32_t splits)
{
    launch_grid->grid.splits = splits;
    launch_grid->blocks *= splits;
    launch_grid->least_ns /= splits;
}

uint32_t launch_grid_at_once(const struct gpu_target *target, const struct launch_grid *launch_grid)
{
    return target->processors * MAX(PROCESSOR_WAVES / launch_grid->variant.shape.waves, 1);
}

void reduce_launch(struct gpu_stream *stream, const char *kernel, uint64_t threads, const void *arguments,
                   size_t bytes)
{
    stream->launch(stream, &(struct gpu_launch){
                               .module = "reduce",
                               .kernel = kernel,
                               .blocks = (uint32_t)DIV_UP(threads, REDUCE_THREADS),
                               .threads = REDUCE_THREADS,
                               .arguments = arguments,
                               .argument_bytes = bytes,
                           });
}

void sum_splits_launch(struct gpu_stream *stream, const struct view *sum, struct dense_shape shape,
                       uint64_t parts, uint32_t splits)
{
    const struct sum_splits_arguments arguments = {*sum, shape, parts, (uint32_t)dense_elements(shape),
                                                   splits};

    reduce_launch(stream, "sum_splits", arguments.elements, &arguments, sizeof arguments);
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
    char module[48];
    struct gpu_launch launch = {
        .module = module,
        .kernel = "attention",
        .threads = variant->threads,
        .shared_bytes = variant->shape.shared_kib * KIB,
        .arguments = arguments,
        .argument_bytes = sizeof *arguments,
    };

    snprintf(module, sizeof module, "%s_%s_%s", passes[variant->pass], types[variant->type],
             class_limits[variant->dim_class].name);
    launch_blocks(stream, &launch, &arguments->first_block, end);
}

bool launch_grid_advance(const struct gpu_target *target, const struct launch_grid *launch_grid,
                         struct gpu_stream *stream, struct attention_arguments *arguments, uint64_t *cursor,
                         uint64_t budget_ns)
{
    const uint64_t blocks = (uint64_t)launch_grid->blocks,
                   round = (uint64_t)SLICE_MIN_ROUNDS * target->processors;
    uint64_t share = blocks;

    /* A block tile's splits stay in one launch, which leaves its counter at zero. */
    if (launch_grid->cost_ns > (double)budget_ns) {
        share = (uint64_t)(launch_grid->blocks * (double)budget_ns / launch_grid->cost_ns);
        share = ROUND_UP(MAX(share / round, 1) * round, launch_grid->grid.splits);
    }
    arguments->lone.grid = launch_grid->grid;
    arguments->first_block = (uint32_t)*cursor;
    *cursor = MIN(*cursor + share, blocks);
    variant_launch(&launch_grid->variant, stream, arguments, (uint32_t)*cursor);
    return *cursor == blocks;
}
