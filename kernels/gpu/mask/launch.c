#include "kernels/gpu/mask/launch.h"

#include "kernels/gpu/attention/launch.h"
#include "kernels/gpu/mask/arguments.h"
#include "proto/op/limit.h"

#define MAPS 3
#define MAP_ALIGNMENT 256

#define TILE_NS 300             /* of one processor */
#define LAUNCH_TILES (1U << 24) /* keeps a launch's threads within 32 bits */

struct layout {
    struct mask_arguments maps[MAPS]; /* in the order of struct mask_table; end_tile is 0 for an absent one */
    uint64_t end;
    bool fits;
};

static uint64_t layout_take(struct layout *layout, uint64_t bytes)
{
    const uint64_t address = layout->end;

    layout->end += ROUND_UP(bytes, MAP_ALIGNMENT);
    return address;
}

static int64_t stored_length(int64_t stride, int64_t length)
{
    return stride == 0 ? MIN(length, 1) : length;
}

/* The view is [count, heads, queries, keys]. */
static struct mask_arguments layout_add(struct layout *layout, const struct job *job, const struct view *view,
                                        int32_t count, int64_t queries, int64_t keys)
{
    if (!view_is_present(view))
        return (struct mask_arguments){0};

    struct mask_arguments map = {
        .view = *view,
        .queries = (int32_t)stored_length(view->row, queries),
        .keys = (int32_t)stored_length(view->column, keys),
        .heads = (uint32_t)stored_length(view->head, job->heads),
    };
    map.row_tiles = (uint32_t)DIV_UP(map.queries, MASK_TILE);
    map.column_tiles = (uint32_t)DIV_UP(map.keys, MASK_TILE);

    const double tiles =
        (double)stored_length(view->batch, count) * map.heads * map.row_tiles * map.column_tiles;
    if (tiles > LIMIT_GPU_TILES) {
        layout->fits = false;
        return map;
    }
    map.end_tile = (uint32_t)tiles;
    map.map = (struct mask_map){
        .flags = layout_take(layout, map.end_tile),
        .batch = view->batch ? map.heads * map.row_tiles * map.column_tiles : 0,
        .head = view->head ? map.row_tiles * map.column_tiles : 0,
        .row = view->row ? map.column_tiles : 0,
        .column = view->column != 0,
        .query_words = 1,
    };
    if (view->type != TYPE_BOOL)
        return map;
    while (map.map.query_words < (uint32_t)MIN(map.queries, MASK_TILE))
        map.map.query_words *= 2;
    map.map.by_query = layout_take(layout, sizeof(uint64_t) * map.map.query_words * map.end_tile);
    if (job->kind == JOB_BACKWARD)
        map.map.by_key = layout_take(layout, sizeof(uint64_t) * MASK_TILE * map.end_tile);
    return map;
}

static struct layout layout_of(const struct job *job, uint64_t address)
{
    struct layout layout = {.end = address, .fits = true};

    layout.maps[0] = layout_add(&layout, job, &job->mask, job->count, job->seq_q, job->seq_k);
    layout.maps[1] = layout_add(&layout, job, &job->bias, job->count, job->seq_q, job->seq_k);
    layout.maps[2] =
        layout_add(&layout, job, &job->partial_blocks, job->partial_count, job->block_q, job->block_k);
    return layout;
}

struct mask_plan mask_plan_of(const struct gpu_target *target, const struct job *job)
{
    if (!(job->features & FEATURES_MASK_TABLE))
        return (struct mask_plan){.fits = true};

    const struct layout layout = layout_of(job, 0);
    struct mask_plan plan = {.fits = layout.fits, .bytes = layout.end};
    for (const struct mask_arguments *map = layout.maps; map < layout.maps + MAPS; map++)
        plan.cost_ns +=
            map->end_tile ? LAUNCH_NS + (uint64_t)map->end_tile * TILE_NS / target->processors : 0;
    return plan;
}

struct mask_table mask_table_at(const struct job *job, uint64_t address)
{
    if (!(job->features & FEATURES_MASK_TABLE))
        return (struct mask_table){0};

    const struct layout layout = layout_of(job, address);
    return (struct mask_table){layout.maps[0].map, layout.maps[1].map, layout.maps[2].map};
}

void mask_table_enqueue(const struct gpu_target *target, struct gpu_stream *stream, const struct job *job,
                        uint64_t address)
{
    if (!(job->features & FEATURES_MASK_TABLE))
        return;

    const uint32_t block_tiles = MASK_THREADS / shapes_of(target)->lanes;
    struct layout layout = layout_of(job, address);
    for (struct mask_arguments *map = layout.maps; map < layout.maps + MAPS; map++) {
        for (; map->first_tile < map->end_tile; map->first_tile += LAUNCH_TILES) {
            stream->launch(
                stream, &(struct gpu_launch){
                            .module = "mask",
                            .kernel = "mask_map_write",
                            .blocks = DIV_UP(MIN(map->end_tile - map->first_tile, LAUNCH_TILES), block_tiles),
                            .threads = MASK_THREADS,
                            .arguments = map,
                            .argument_bytes = sizeof *map,
                        });
        }
    }
}
