#include "kernels/gpu/attention/head_splits.h"

/* A window makes some blocks longer than others, so it takes more of them to even out the work. */
#define WINDOW_ROUNDS 2

/* No head block is worth its partial results with fewer queries than this, over all of its heads. */
#define LEAST_QUERIES 512

#define PARTS_ALIGNMENT 16

/* Rows of a packed dk that belong to no sequence must be left alone, which the sum would not do. */
void head_splits_choose(const struct gpu_target *target, const struct job *job,
                        struct launch_grid *launch_grid)
{
    if (launch_grid->blocks == 0 || job->seq_q == 0 || view_is_present(&job->k_offsets))
        return;

    struct block_grid *grid = &launch_grid->grid;
    const uint32_t group = grid->heads;
    const uint32_t wanted =
        launch_grid_at_once(target, launch_grid) * (job->features & FEATURE_WINDOW ? WINDOW_ROUNDS : 1);
    const uint32_t splits = (uint32_t)CLAMP(wanted / launch_grid->blocks, 1, group);

    grid->heads = (uint32_t)CLAMP(DIV_UP(LEAST_QUERIES, job->seq_q), DIV_UP(group, splits), group);
    grid->head_blocks = DIV_UP(group, grid->heads);
    launch_grid->blocks *= grid->head_blocks;
    launch_grid->least_ns *= (double)grid->heads / group;
}

static uint32_t splits_of(const struct launch_grid *launch_grid)
{
    return launch_grid->variant.pass == PASS_KEYS ? launch_grid->grid.head_blocks : 1;
}

static struct dense_shape part_shape(const struct job *job, int64_t dim)
{
    return (struct dense_shape){(uint32_t)job->count, (uint32_t)job->kv_heads, (uint32_t)job->seq_k,
                                (uint32_t)dim};
}

static uint64_t parts_bytes(const struct job *job, uint32_t splits, int64_t dim)
{
    return splits * (uint64_t)dense_elements(part_shape(job, dim)) * sizeof(float);
}

uint64_t head_splits_workspace_bytes(const struct job *job, const struct launch_grid *launch_grid)
{
    const uint32_t splits = splits_of(launch_grid);

    return splits > 1 ? PARTS_ALIGNMENT + parts_bytes(job, splits, job->dim + job->dim_v) : 0;
}

/* The parts follow each other along the axis of heads, which therefore never broadcasts. */
static struct view parts_view(const struct job *job, uint64_t address, int64_t dim)
{
    const int64_t head = job->seq_k * dim;

    return (struct view){address, job->kv_heads * head, head, dim, 1, TYPE_FP32, 0};
}

void head_splits_prepare(const struct launch_grid *launch_grid, uint64_t workspace, struct job *job)
{
    const uint32_t splits = splits_of(launch_grid);

    if (splits == 1)
        return;
    job->dk = parts_view(job, ROUND_UP(workspace, PARTS_ALIGNMENT), job->dim);
    job->dv = parts_view(job, job->dk.address + parts_bytes(job, splits, job->dim), job->dim_v);
}

void head_splits_finish(struct gpu_stream *stream, const struct launch_grid *launch_grid,
                        const struct job *job, const struct job *prepared)
{
    const uint32_t splits = splits_of(launch_grid);

    if (splits == 1)
        return;
    sum_splits_launch(stream, &job->dk, part_shape(job, job->dim), prepared->dk.address, splits);
    sum_splits_launch(stream, &job->dv, part_shape(job, job->dim_v), prepared->dv.address, splits);
}
