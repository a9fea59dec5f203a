#include "kernels/gpu/attention/splits.h"

/* Decode aims at a block for each processor, at two if that leaves each a few steps, and at more while
 * they stay long, which evens out sequences of different lengths. But no split is worth its merge with few
 * keys, and a whole batch must find counters. */
#define SPLIT_ROUNDS 2
#define SPLIT_STEPS 4
#define SPLIT_LONG_ROUNDS 6
#define SPLIT_LONG_KEYS 2048 /* of 16 bits */
#define SPLIT_MIN_KEYS 128
enum {
    SPLIT_MAX_BLOCK_TILES = GPU_COUNTERS / ATTENTION_BATCH
};

/* With more rounds of loads than this, a launch of its own merges the splits sooner. */
#define MERGE_MOST_ROUNDS 2

/* A split of the forward pass costs as much as this many more keys, in its start, its partial result and the
 * merge. */
#define SPLIT_COST_KEYS 384

/* A processor draws its share of the bandwidth with about this much in flight. */
#define PROCESSOR_BYTES_IN_FLIGHT (96 * KIB)

/* With copies far enough ahead, one block to a processor is enough, or two if rows are short. More only help
 * to even out the work. Converting codes takes more waves. */
static bool few_blocks_suffice(const struct gpu_target *target, const struct job *job,
                               const struct launch_grid *launch_grid)
{
    return launch_grid->variant.shape.lead > 2 && !type_is_quantized(job->k.type) &&
           launch_grid->blocks <= SPLIT_ROUNDS * target->processors &&
           (job->count == 1 ||
            job_has_only(job, ~(uint32_t)(FEATURE_CACHE | FEATURE_PACKED | FEATURES_MASK_TABLE)));
}

static bool one_block_suffices(const struct job *job, const struct shape *shape)
{
    return (uint64_t)(shape->lead * shape->step * (job->dim + job->dim_v) * type_size(job->k.type)) >=
           PROCESSOR_BYTES_IN_FLIGHT;
}

static uint32_t decode_splits(const struct gpu_target *target, const struct job *job,
                              const struct launch_grid *launch_grid)
{
    if (launch_grid->blocks == 0 || launch_grid->blocks > SPLIT_MAX_BLOCK_TILES)
        return 1;

    const uint32_t steps = (uint32_t)DIV_UP(job_visible_keys(job), launch_grid->variant.shape.step);
    const uint32_t block_tiles = (uint32_t)launch_grid->blocks;
    const bool quantized = type_is_quantized(job->k.type);
    const uint32_t at_once =
        target->processors *
        MAX(quantized ? PROCESSOR_WAVES / launch_grid->variant.shape.waves : 0, SPLIT_ROUNDS);
    const uint32_t round = MAX(at_once / block_tiles, 1);
    const uint32_t long_ones = MIN(SPLIT_LONG_ROUNDS / SPLIT_ROUNDS * at_once / block_tiles,
                                   job_visible_keys(job) / (SPLIT_LONG_KEYS << quantized)) /
                               round * round;
    const uint32_t short_ones = MIN(at_once / block_tiles, steps / SPLIT_STEPS);
    /* Rounded to the nearest, and down on a tie, since some processors would otherwise get two blocks. */
    const uint32_t one_each = MAX((target->processors + (block_tiles - 1) / 2) / block_tiles, 1);
    const uint32_t more = !few_blocks_suffice(target, job, launch_grid)          ? MAX(short_ones, long_ones)
                          : one_block_suffices(job, &launch_grid->variant.shape) ? 1
                                                                                 : short_ones;
    const uint32_t wanted = MAX(one_each, more);
    const uint32_t steps_each = MAX(DIV_UP(steps, wanted), SPLIT_MIN_KEYS / launch_grid->variant.shape.step);
    return MAX(DIV_UP(steps, steps_each), 1);
}

/* The number with which the last block ends soonest. */
static uint32_t forward_splits(const struct gpu_target *target, const struct job *job,
                               const struct launch_grid *launch_grid)
{
    const uint32_t at_once = launch_grid_at_once(target, launch_grid);
    const int64_t keys = job_visible_keys(job);
    int64_t least = keys;
    uint32_t best = 1;

    if (launch_grid->blocks == 0 || launch_grid->blocks > at_once)
        return 1;

    const uint32_t blocks = (uint32_t)launch_grid->blocks;
    for (uint32_t rounds = 1; rounds <= SPLIT_ROUNDS; rounds++) {
        const uint32_t splits = (uint32_t)CLAMP(keys / SPLIT_COST_KEYS, 1, rounds * at_once / blocks);
        const int64_t length = rounds * (keys / splits + SPLIT_COST_KEYS);

        if (length < least) {
            least = length;
            best = splits;
        }
    }
    return best;
}

void splits_choose(const struct gpu_target *target, const struct job *job, struct launch_grid *launch_grid)
{
    launch_grid_split(launch_grid, launch_grid->variant.pass == PASS_DECODE
                                       ? decode_splits(target, job, launch_grid)
                                       : forward_splits(target, job, launch_grid));
}

static uint32_t decode_dims(const struct variant *variant)
{
    return variant->shape.dim_chunk ? variant->shape.dim_chunk : class_limits[variant->dim_class].dim_v;
}

/* How many times the last block of a decode would wait for loads, if it merged the splits. */
static uint32_t decode_merge_rounds(const struct launch_grid *launch_grid)
{
    const struct block_grid *grid = &launch_grid->grid;
    const uint32_t quads = grid->indexes * grid->heads * decode_dims(&launch_grid->variant) / 4;

    return DIV_UP(quads, launch_grid->variant.threads) * DIV_UP(grid->splits, DECODE_MERGE_SPLITS);
}

/* Whether the last block to finish merges the splits. The daemon's jobs share launches, so there it always
 * does. */
static bool merges_itself(const struct gpu_stream *stream, const struct launch_grid *launch_grid)
{
    return launch_grid->variant.pass == PASS_DECODE &&
           (stream->counters ||
            (stream->counter_base && decode_merge_rounds(launch_grid) <= MERGE_MOST_ROUNDS));
}

/* The workspace then holds their partial results, and after those any counters. */
static uint64_t decode_partial_bytes(const struct launch_grid *launch_grid)
{
    const uint64_t rows = (uint64_t)launch_grid->blocks * launch_grid->grid.indexes * launch_grid->grid.heads;

    return rows * PARTIAL_FLOATS(decode_dims(&launch_grid->variant)) * sizeof(float);
}

static uint64_t decode_workspace_bytes(const struct launch_grid *launch_grid)
{
    const uint64_t block_tiles = (uint64_t)launch_grid->blocks / launch_grid->grid.splits;

    return decode_partial_bytes(launch_grid) + block_tiles * sizeof(uint64_t);
}

/* Otherwise the workspace holds out, the maxima and the sums of each split. */
static struct dense_shape part_shape(const struct job *job, uint32_t splits, uint32_t columns)
{
    return (struct dense_shape){(uint32_t)job_row_sets(job), splits * (uint32_t)job->heads,
                                (uint32_t)job_query_rows(job), columns};
}

static uint64_t part_bytes(const struct job *job, uint32_t splits, uint32_t columns)
{
    return (uint64_t)dense_elements(part_shape(job, splits, columns)) * sizeof(float);
}

static uint32_t part_dims(const struct job *job)
{
    return (uint32_t)ROUND_UP(job->dim_v, 8);
}

static uint32_t merge_lanes_log2(uint32_t splits)
{
    uint32_t lanes = 1;

    while (lanes * MERGE_LANE_SPLITS < splits && lanes < MERGE_MOST_LANES)
        lanes *= 2;
    return (uint32_t)__builtin_ctz(lanes);
}

static struct merge_splits_arguments parts_of(const struct job *job, uint32_t splits, uint64_t workspace)
{
    const uint64_t max = workspace + part_bytes(job, splits, part_dims(job)),
                   sum = max + part_bytes(job, splits, 1);

    return (struct merge_splits_arguments){
        .job = *job,
        .out = dense_view(workspace, TYPE_FP32, part_shape(job, splits, part_dims(job))),
        .stats = {dense_view(max, TYPE_FP32, part_shape(job, splits, 1)),
                  dense_view(sum, TYPE_FP32, part_shape(job, splits, 1))},
        .splits = splits,
        .lanes_log2 = merge_lanes_log2(splits),
    };
}

uint64_t splits_workspace_bytes(const struct job *job, const struct launch_grid *launch_grid)
{
    if (launch_grid->grid.splits == 1)
        return 0;

    const uint64_t bytes = part_bytes(job, launch_grid->grid.splits, part_dims(job) + 2);
    return launch_grid->variant.pass == PASS_DECODE ? MAX(bytes, decode_workspace_bytes(launch_grid)) : bytes;
}

void splits_prepare(struct gpu_stream *stream, const struct launch_grid *launch_grid, uint64_t workspace,
                    unsigned place, struct attention_entry *entry)
{
    if (launch_grid->grid.splits == 1)
        return;
    if (merges_itself(stream, launch_grid)) {
        entry->workspace = workspace;
        entry->counters = stream->counters
                              ? stream->counters + (uint64_t)place * SPLIT_MAX_BLOCK_TILES * sizeof(uint64_t)
                              : workspace + decode_partial_bytes(launch_grid);
        entry->counter_base = stream->counter_base;
        return;
    }

    const struct merge_splits_arguments parts = parts_of(&entry->job, launch_grid->grid.splits, workspace);
    entry->job.out = parts.out;
    entry->job.stats = parts.stats;
    entry->job.lse = entry->job.sinks = (struct view){0};
}

void splits_finish(struct gpu_stream *stream, const struct job *job, const struct launch_grid *launch_grid,
                   uint64_t workspace)
{
    if (launch_grid->grid.splits == 1 || merges_itself(stream, launch_grid))
        return;

    const struct merge_splits_arguments parts = parts_of(job, launch_grid->grid.splits, workspace);
    const int64_t places = (int64_t)job->count * job->heads * job->seq_q * DIV_UP(job->dim_v, MERGE_DIMS);
    reduce_launch(stream, "merge_splits", (uint64_t)places << parts.lanes_log2, &parts, sizeof parts);
}
