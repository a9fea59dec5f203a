#include "kernels/gpu/mask/launch.h"

#include "kernels/gpu/attention/launch.h"
#include "kernels/gpu/mask/arguments.h"
#include "proto/op/limit.h"

#define MAPS 3
#define MAP_ALIGNMENT 256

#define TILE_NS 300             /* of one processor */
#define LAUNCH_TILES (1U << 24) /* keeps a launch's threads within 32 bits */

struct layout {
    struct mask_map_arguments
        maps[MAPS]; /* in the order of struct mask_table; end_tile is 0 for an absent one */
    struct mask_blocks_arguments blocks;
    uint64_t end;
    bool fits;
};

static uint64_t layout_take(struct layout *layout, uint64_t bytes)
{
    const uint64_t address = layout->end;

    layout->end += ROUND_UP(bytes, MAP_ALIGNMENT);
    return address;
}

static uint32_t layout_count(struct layout *layout, struct dense_shape shape)
{
    layout->fits &= dense_elements(shape) <= LIMIT_GPU_TILES;
    return layout->fits ? (uint32_t)dense_elements(shape) : 0;
}

/* The view is [count, heads, queries, keys]. */
static struct mask_map_arguments layout_add(struct layout *layout, const struct job *job,
                                            const struct view *view, int32_t count, int64_t queries,
                                            int64_t keys)
{
    if (!view_is_present(view))
        return (struct mask_map_arguments){0};

    struct mask_map_arguments map = {
        .view = *view,
        .elements = dense_shape_of(view, count, job->heads, queries, keys),
        .tiles = dense_shape_of(view, count, job->heads, DIV_UP(queries, MASK_TILE), DIV_UP(keys, MASK_TILE)),
    };
    map.end_tile = layout_count(layout, map.tiles);
    if (map.end_tile == 0)
        return map;

    const struct view flags = dense_view(layout_take(layout, map.end_tile), TYPE_BOOL, map.tiles);
    map.map = (struct mask_map){
        .flags = flags.address,
        .batch = (uint32_t)flags.batch,
        .head = (uint32_t)flags.head,
        .row = (uint32_t)flags.row,
        .column = (uint32_t)flags.column,
        .query_words = 1,
    };
    if (view->type != TYPE_BOOL)
        return map;
    while (map.map.query_words < MIN(map.elements.rows, MASK_TILE))
        map.map.query_words *= 2;
    map.map.by_query = layout_take(layout, sizeof(uint64_t) * map.map.query_words * map.end_tile);
    if (job->kind == JOB_BACKWARD)
        map.map.by_key = layout_take(layout, sizeof(uint64_t) * MASK_TILE * map.end_tile);
    return map;
}

static struct mask_blocks_arguments layout_add_blocks(struct layout *layout, const struct job *job)
{
    struct mask_blocks_arguments blocks = {.view = job->block_mask,
                                           .greatest = BLOCK_SHOWN + job->partial_count};

    if (!view_is_present(&blocks.view))
        return blocks;
    blocks.shape = dense_shape_of(&blocks.view, job->count, job->heads, DIV_UP(job->seq_q, job->block_q),
                                  DIV_UP(job->seq_k, job->block_k));
    blocks.count = layout_count(layout, blocks.shape);
    blocks.copy = layout_take(layout, blocks.count * sizeof(int32_t));
    return blocks;
}

static struct layout layout_of(const struct job *job, uint64_t address)
{
    struct layout layout = {.end = address, .fits = true};

    layout.maps[0] = layout_add(&layout, job, &job->mask, job->count, job->seq_q, job->seq_k);
    layout.maps[1] = layout_add(&layout, job, &job->bias, job->count, job->seq_q, job->seq_k);
    layout.maps[2] =
        layout_add(&layout, job, &job->partial_blocks, job->partial_count, job->block_q, job->block_k);
    layout.blocks = layout_add_blocks(&layout, job);
    return layout;
}

struct mask_plan mask_plan_of(const struct gpu_target *target, const struct job *job)
{
    if (!(job->features & FEATURES_MASK_TABLE))
        return (struct mask_plan){.fits = true};

    const struct layout layout = layout_of(job, 0);
    struct mask_plan plan = {
        .fits = layout.fits, .bytes = layout.end, .cost_ns = layout.blocks.count ? LAUNCH_NS : 0};
    for (const struct mask_map_arguments *map = layout.maps; map < layout.maps + MAPS; map++)
        plan.cost_ns +=
            map->end_tile ? LAUNCH_NS + (uint64_t)map->end_tile * TILE_NS / target->processors : 0;
    return plan;
}

struct mask_table mask_table_at(const struct job *job, uint64_t address)
{
    if (!(job->features & FEATURES_MASK_TABLE))
        return (struct mask_table){0};

    const struct layout layout = layout_of(job, address);
    return (struct mask_table){layout.maps[0].map, layout.maps[1].map, layout.maps[2].map,
                               layout.blocks.count
                                   ? dense_view(layout.blocks.copy, TYPE_INT32, layout.blocks.shape)
                                   : (struct view){0}};
}

void mask_table_enqueue(const struct gpu_target *target, struct gpu_stream *stream, const struct job *job,
                        uint64_t address)
{
    if (!(job->features & FEATURES_MASK_TABLE))
        return;

    const uint32_t block_tiles = MASK_THREADS / shapes_of(target)->lanes;
    struct layout layout = layout_of(job, address);
    for (struct mask_map_arguments *map = layout.maps; map < layout.maps + MAPS; map++) {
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
    if (layout.blocks.count > 0)
        stream->launch(stream, &(struct gpu_launch){
                                   .module = "mask",
                                   .kernel = "mask_blocks_copy",
                                   .blocks = DIV_UP(layout.blocks.count, MASK_THREADS),
                                   .threads = MASK_THREADS,
                                   .arguments = &layout.blocks,
                                   .argument_bytes = sizeof layout.blocks,
                               });
}
