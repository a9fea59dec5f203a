/* A scene is a forward op, and perhaps its backward op, described by sizes and options. Building it makes
 * random tensors, which a test may then change before it checks the scene. Zero is every field's default. */
#pragma once

#include "tests/op/rig.h"

#define SCENE_MAX_SEQUENCES 8

/* The axes of a bias or mask that have length 1. */
enum {
    ONE_BATCH = 1 << 0,
    ONE_HEAD = 1 << 1,
    ONE_QUERY = 1 << 2,
    ONE_KEY = 1 << 3,
};

struct scene_grid {
    attnd_dtype dtype; /* 0: none */
    unsigned ones;
    bool short_rank; /* leading axes of length 1 are left out */
};

enum cache {
    CACHE_NONE,
    CACHE_DENSE,
    CACHE_PAGED,
};

/* Of an 8-bit cache. */
enum scales {
    SCALES_PER_ROW,
    SCALES_PER_HEAD,
    SCALES_ONE,
};

struct scene {
    attnd_dtype dtype;
    int64_t batch, heads, kv_heads, queries, keys, dim; /* as in attnctl bench --shape */
    int64_t dim_v;                                      /* 0: dim */
    attnd_op op;                                        /* the options; building adds the tensors */

    struct scene_grid bias, mask, block_mask;
    int64_t partial_count; /* of the partial_blocks of an int32 block_mask */
    uint32_t alibi_rank;
    bool sinks, rng_state, fp32_out;
    bool stats, no_lse;
    bool backward, fp32_dbias;

    /* Each sequence's own lengths, if it is packed or cached. `queries` and `keys` are the most of any. */
    bool packed;
    int32_t query_counts[SCENE_MAX_SEQUENCES], key_counts[SCENE_MAX_SEQUENCES];
    int32_t spare_rows; /* at the end of packed tensors and dense caches, in no sequence */

    enum cache cache;
    attnd_dtype cache_dtype; /* 0: dtype */
    enum scales scales;
    int64_t page_size;
    bool appends; /* each sequence's last keys are new: as many as it has queries */
    bool left_padded;

    attnd_op backward_op; /* set by building */
};

/* The first seven fields. */
#define SCENE(type, b, h, hk, sq, sk, d) \
    .dtype = (type), .batch = (b), .heads = (h), .kv_heads = (hk), .queries = (sq), .keys = (sk), .dim = (d)

void scene_build(struct rig *rig, struct scene *scene);

/* The built scene's append, without its attention. */
attnd_op scene_append_op(const struct scene *scene);

/* Runs the built scene's ops and checks each. */
void scene_check(struct rig *rig, const struct scene *scene);

/* Both. */
void scene_play(struct rig *rig, struct scene *scene);

/* Runs a built, dense, uncached scene as two ops, over the keys before `split` and the rest, and checks that
 * merging them gives the whole. */
void scene_check_split(struct rig *rig, const struct scene *scene, int64_t split);

/* Tensors shaped like the scene's out, and like its lse or stats. */
attnd_tensor *scene_new_out(struct rig *rig, const struct scene *scene, attnd_dtype dtype);
attnd_tensor *scene_new_stats(struct rig *rig, const struct scene *scene, bool pairs);

/* Adds the scene's sizes and options to the rig's label. */
void scene_describe(struct rig *rig, const struct scene *scene);
