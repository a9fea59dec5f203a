/* Counts past 65,535, and offsets past 2^31 elements. The second kind use a few pages of one huge buffer. */
#include <stdio.h>

#include "tests/op/suite.h"

#define FAR_BYTES (4 * GIB) /* 2^31 elements of 16 bits */
#define ARENA_BYTES (FAR_BYTES + 128 * MIB)

/* Tensors interleave in the arena. Each steps along its far axis by a multiple of the pitch, and has a lane
 * of its own within it. */
#define PITCH MIB
#define LANE (PITCH / 16)

static attnd_buffer *arena_new(bool on_host)
{
    attnd_buffer *arena;

    RIG_OK(&rig, on_host ? attnd_buffer_new(rig.client, ARENA_BYTES, &arena, &error)
                         : attnd_buffer_new_device(rig.client, NULL, ARENA_BYTES, &arena, &error));
    return arena;
}

static attnd_tensor arena_place(attnd_buffer *arena, uint64_t offset, attnd_tensor tensor)
{
    char *data = attnd_buffer_data(arena);

    tensor.buffer = arena;
    tensor.offset = offset;
    tensor.data = data ? data + offset : NULL;
    return tensor;
}

static void transfer(const attnd_tensor *target, const attnd_tensor *source)
{
    attnd_op copy = {.size = sizeof copy, .kind = ATTND_COPY, .src = source, .dst = target};

    if (target->data && source->data)
        view_copy(target, source);
    else
        RIG_OK(&rig, attnd_run(rig.client, &copy, NULL, &error));
}

static attnd_tensor spread(attnd_buffer *arena, size_t lane, const attnd_tensor *near, uint32_t axis)
{
    attnd_tensor slab = view_slice(near, axis, 0, 1),
                 far = attnd_tensor_dense(near->dtype, near->rank, slab.shape);
    uint64_t step = ROUND_UP(DIV_UP(FAR_BYTES, (uint64_t)near->shape[axis] - 1), PITCH);

    ck_assert_uint_le((size_t)element_count(&slab) * dtype_size(slab.dtype), LANE);
    far.shape[axis] = near->shape[axis];
    far.strides[axis] = (int64_t)(step / dtype_size(far.dtype));
    return arena_place(arena, lane * LANE, far);
}

static void check_spread(attnd_buffer *arena, const attnd_op *near, uint32_t axis)
{
    attnd_op op = *near;
    const attnd_tensor **fields[] = {&op.q,    &op.k,    &op.v,  &op.out, &op.lse, &op.bias,
                                     &op.mask, &op.dout, &op.dq, &op.dk,  &op.dv,  &op.dbias};
    const attnd_tensor *originals[ARRAY_SIZE(fields)];
    attnd_tensor far[ARRAY_SIZE(fields)];

    for (size_t i = 0; i < ARRAY_SIZE(fields); i++) {
        originals[i] = *fields[i];
        if (!originals[i])
            continue;
        far[i] = spread(arena, i, originals[i], MIN(axis, originals[i]->rank - 1));
        transfer(&far[i], originals[i]);
        *fields[i] = &far[i];
    }
    RIG_OK(&rig, attnd_run(rig.client, &op, NULL, &error));
    for (size_t i = 0; i < ARRAY_SIZE(fields); i++)
        if (originals[i])
            transfer(originals[i], &far[i]);
    rig_judge(&rig, near);
}

static void check_far_strides(attnd_buffer *arena)
{
    struct scene scenes[] = {
        {SCENE(ATTND_FP16, 2, 2, 2, 40, 70, 64), .backward = true},
        {SCENE(ATTND_BF16, 2, 2, 2, 40, 70, 64), .bias.dtype = ATTND_BF16, .mask.dtype = ATTND_BOOL,
         .backward = true},
        {SCENE(ATTND_BF16, 2, 2, 2, 2, 70, 64)},
    };

    for (struct scene *scene = scenes; scene < scenes + ARRAY_SIZE(scenes); scene++) {
        scene_build(&rig, scene);
        for (uint32_t axis = 0; axis < 4; axis++) {
            snprintf(rig.label, sizeof rig.label, "scene %td, far axis %u", scene - scenes, axis);
            view_fill(scene->op.out, 0);
            check_spread(arena, &scene->op, axis);
            if (scene->backward) {
                view_fill(scene->backward_op.dq, 0);
                view_fill(scene->backward_op.dk, 0);
                view_fill(scene->backward_op.dv, 0);
                check_spread(arena, &scene->backward_op, axis);
            }
        }
    }
}

/* The scene's pages become the last of a pool of more than 2^31 elements. */
static void check_far_pages(attnd_buffer *arena, int64_t queries)
{
    struct scene scene = {SCENE(ATTND_FP16, 2, 2, 1, queries, 100, 128), .cache = CACHE_PAGED,
                          .page_size = 64, .key_counts = {100, 70}, .appends = true};
    int64_t skipped = FAR_BYTES / 2 / 64 / 128;

    snprintf(rig.label, sizeof rig.label, "far pages");
    scene_describe(&rig, &scene);
    scene_build(&rig, &scene);

    attnd_op op = scene.op;
    int64_t pages = op.k->shape[0];
    attnd_tensor k = arena_place(arena, 0, *op.k), v = arena_place(arena, PITCH, *op.v);
    k.shape[0] = v.shape[0] = skipped + pages;
    op.k = &k;
    op.v = &v;
    op.block_table = rig_tensor(&rig, USE_DISTINCT, ATTND_INT32, 2, op.block_table->shape);
    for (int64_t i = element_count(op.block_table); i-- > 0;)
        element_set(op.block_table, i, element_get(scene.op.block_table, i) + (double)skipped);

    attnd_tensor k_end = arena_place(arena, FAR_BYTES, *scene.op.k);
    attnd_tensor v_end = arena_place(arena, FAR_BYTES + PITCH, *scene.op.v);
    transfer(&k_end, scene.op.k);
    transfer(&v_end, scene.op.v);
    RIG_OK(&rig, attnd_run(rig.client, &op, NULL, &error));
    rig_judge(&rig, &scene.op);
}

/* One test, because a device is slow to zero so much. */
START_TEST(strides_and_pools_past_2_to_the_31)
{
    attnd_buffer *arena = arena_new(rig.device.shares_host_memory);

    check_far_strides(arena);
    check_far_pages(arena, 1);
    check_far_pages(arena, 40);
}
END_TEST

START_TEST(batch_above_65535)
{
    struct scene scene = {SCENE(ATTND_FP16, 65600, 1, 1, 1, 2, 4), .backward = true};

    scene_play(&rig, &scene);
}
END_TEST

START_TEST(heads_above_65535)
{
    struct scene scene = {SCENE(ATTND_BF16, 1, 65600, _i ? 2 : 65600, 1, 2, 4), .sinks = true,
                          .op.dropout = 0.25};

    scene_play(&rig, &scene);
}
END_TEST

/* Only keys past 65,536 are seen, where a 16-bit index would find false. */
START_TEST(mask_of_more_than_65536_keys)
{
    struct scene scene = {SCENE(ATTND_FP16, 1, 1, 1, _i ? 33 : 2, 65700, 4),
                          .mask = {ATTND_BOOL, _i ? ONE_QUERY : 0, false}, .backward = _i == 0};

    scene_build(&rig, &scene);
    view_fill_slice(scene.op.mask, 3, 0, 65536, false);
    scene_check(&rig, &scene);
}
END_TEST

void suite_add_large(Suite *suite)
{
    TCase *group = suite_add_group(suite, "large"), *counts = suite_add_group(suite, "counts");

    tcase_add_test(suite_add_group(suite, "far"), strides_and_pools_past_2_to_the_31);
    tcase_set_tags(counts, "slow");
    tcase_add_test(counts, batch_above_65535);
    tcase_add_loop_test(counts, heads_above_65535, 0, 2);
    tcase_add_loop_test(group, mask_of_more_than_65536_keys, 0, 2);
}
