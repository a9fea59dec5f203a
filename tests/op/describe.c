#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "tests/op/scene.h"

__attribute__((format(printf, 3, 4))) static void say(struct rig *rig, bool wanted, const char *format, ...)
{
    size_t used = strlen(rig->label);
    va_list arguments;

    va_start(arguments, format);
    if (wanted)
        vsnprintf(rig->label + used, sizeof rig->label - used, format, arguments);
    va_end(arguments);
}

static void say_grid(struct rig *rig, const char *name, struct scene_grid grid)
{
    say(rig, grid.dtype != 0, " %s=%s[%s,%s,%s,%s]", name, attnd_dtype_name(grid.dtype),
        grid.ones & ONE_BATCH ? "1" : "B", grid.ones & ONE_HEAD ? "1" : "H",
        grid.ones & ONE_QUERY ? "1" : "Sq", grid.ones & ONE_KEY ? "1" : "Sk");
}

static void say_options(struct rig *rig, const attnd_op *op)
{
    say(rig, op->layout == ATTND_BHSD, " bhsd");
    say(rig, op->causal, " causal");
    say(rig, op->align == ATTND_TOP_LEFT, " top-left");
    say(rig, op->has_q_start, " starts=%" PRId64 ",%" PRId64, op->q_start, op->k_start);
    say(rig, op->has_window_left || op->window_left, " left=%" PRId64, op->window_left);
    say(rig, op->has_window_right || op->window_right, " right=%" PRId64, op->window_right);
    say(rig, op->has_scale || op->scale != 0, " scale=%g", op->scale);
    say(rig, op->softcap != 0, " softcap=%g", op->softcap);
    say(rig, op->dropout != 0, " dropout=%g", op->dropout);
    say(rig, op->deterministic, " deterministic");
}

static void say_sequences(struct rig *rig, const struct scene *scene)
{
    say(rig, scene->packed, " packed");
    say(rig, scene->cache == CACHE_DENSE, " dense-cache");
    say(rig, scene->cache == CACHE_PAGED, " page-size=%" PRId64, scene->page_size);
    say(rig, scene->cache_dtype != 0, " %s-cache", attnd_dtype_name(scene->cache_dtype));
    say(rig, scene->scales != SCALES_PER_ROW, scene->scales == SCALES_ONE ? " one-scale" : " head-scales");
    say(rig, scene->appends, " append");
    say(rig, scene->left_padded, " k_first");
    for (int64_t i = 0; (scene->packed || scene->cache) && i < scene->batch; i++)
        say(rig, true, " %" PRId64 "x%d", scene->packed ? scene->query_counts[i] : scene->queries,
            scene->key_counts[i]);
}

void scene_describe(struct rig *rig, const struct scene *scene)
{
    say(rig, true, ", %s %" PRId64 ",%" PRId64 ",%" PRId64 ",%" PRId64 ",%" PRId64 ",%" PRId64,
        attnd_dtype_name(scene->dtype), scene->batch, scene->heads, scene->kv_heads, scene->queries,
        scene->keys, scene->dim);
    say(rig, scene->dim_v && scene->dim_v != scene->dim, " dim_v=%" PRId64, scene->dim_v);
    say_options(rig, &scene->op);
    say_grid(rig, "bias", scene->bias);
    say_grid(rig, "mask", scene->mask);
    say_grid(rig, "block_mask", scene->block_mask);
    say(rig, scene->block_mask.dtype != 0, " blocks=%ux%u partial=%" PRId64, scene->op.block_q,
        scene->op.block_k, scene->partial_count);
    say(rig, scene->alibi_rank != 0, " alibi");
    say(rig, scene->sinks, " sinks");
    say(rig, scene->rng_state, " rng_state");
    say(rig, scene->fp32_out, " fp32-out");
    say(rig, scene->stats, " stats");
    say_sequences(rig, scene);
    say(rig, scene->backward, " backward");
    say(rig, rig->scrambled, " strided");
    say(rig, rig->placement != ON_HOST, rig->placement == ON_DEVICE ? " on-device" : " host-and-device");
}
