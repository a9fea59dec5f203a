/* What every GPU device must do: staging, batching, slicing, and the kernels that only move memory.
 *
 * Usage: test_gpu [HIP_LIBRARY]. With none, it takes the machine's own GPU, or is skipped. */
#include <math.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "os/clock.h"
#include "proto/op/error.h"
#include "reference/element.h"
#include "tests/device/rig.h"

#define WHOLE UINT64_MAX
#define SLIVER_NS 10000

static enum site any_site(void)
{
    return (enum site)rig_random(0, SITES - 1);
}

static attnd_dtype any_float(void)
{
    return (attnd_dtype)rig_random(ATTND_FP16, ATTND_FP32);
}

static attnd_op copy_op(const attnd_tensor *src, const attnd_tensor *dst)
{
    return (attnd_op){.kind = ATTND_COPY, .src = src, .dst = dst};
}

static uint64_t scratch_of(attnd_op op)
{
    struct work work;

    rig_lower(op, &work);
    ASSERT_OK(rig.gpu->ops->prepare(rig.gpu, &work, &rig.error));
    rig.gpu->ops->release(rig.gpu, &work);
    return work.scratch_bytes;
}

static void check_copy(enum site from, enum site to, const int64_t shape[4], attnd_dtype dtype,
                       uint64_t budget_ns)
{
    rig_clear();
    attnd_tensor *src = rig_scattered(from, dtype, 4, shape);
    const attnd_op op = copy_op(src, rig_scattered(to, dtype, 4, shape));

    if (rig_random(0, 3) == 0)
        src->strides[rig_random(0, 3)] = 0;
    ASSERT_OK(rig_check(&op, 1, budget_ns));
}

START_TEST(small_tensors_of_any_strides_are_copied)
{
    for (int i = 0; i < 200; i++)
        check_copy(
            any_site(), any_site(),
            (int64_t[]){rig_random(1, 3), rig_random(1, 4), rig_random(1, 9), 4 * rig_random(1, 8) - i % 2},
            (attnd_dtype)rig_random(ATTND_FP16, ATTND_INT64), WHOLE);
}
END_TEST

START_TEST(large_tensors_of_any_strides_are_copied_in_slices)
{
    for (int i = 0; i < 3 * SITES * SITES; i++)
        check_copy((enum site)(i % SITES), (enum site)(i / SITES % SITES), (int64_t[]){2, 3, 131, 96},
                   i % 2 ? ATTND_FP32 : ATTND_BF16, i < SITES * SITES ? WHOLE : SLIVER_NS);
}
END_TEST

START_TEST(a_tensor_larger_than_the_bounce_area_goes_through_it_in_parts)
{
    attnd_tensor gapped = attnd_tensor_dense(ATTND_FP32, SHAPE(1300, 1000));

    gapped.strides[0] = 1004;
    const attnd_tensor *host = rig_place(SITE_PLAIN, gapped), *back = rig_place(SITE_PLAIN, gapped);
    const attnd_tensor *card = rig_dense(SITE_CARD, ATTND_FP32, SHAPE(1300, 1000));
    const attnd_op ops[] = {copy_op(host, card), copy_op(card, back)};
    for (size_t i = 0; i < ARRAY_SIZE(ops); i++) {
        ck_assert_uint_eq(scratch_of(ops[i]), 0);
        ASSERT_OK(rig_check(&ops[i], 1, WHOLE));
        ck_assert_uint_eq(rig.slices, 2);
    }
}
END_TEST

START_TEST(a_pinned_tensor_needs_no_bounce_area)
{
    const attnd_op op = copy_op(rig_dense(SITE_PINNED, ATTND_INT64, SHAPE(700000)),
                                rig_dense(SITE_CARD, ATTND_INT64, SHAPE(700000)));

    ASSERT_OK(rig_check(&op, 1, WHOLE));
    ck_assert_uint_eq(rig.slices, 1);
}
END_TEST

START_TEST(neither_a_broadcast_nor_an_overlap_is_expanded)
{
    const int64_t strides[][2] = {{0, 1}, {1, 1}, {-1, 1}, {0, 2}};
    const attnd_tensor *dst = rig_dense(SITE_CARD, ATTND_INT64, SHAPE(8, 20000));

    for (size_t i = 0; i < ARRAY_SIZE(strides); i++) {
        attnd_tensor src = *dst;

        memcpy(src.strides, strides[i], sizeof strides[i]);
        const attnd_op op = copy_op(rig_place(SITE_PLAIN, src), dst);
        ck_assert_uint_le(scratch_of(op), 20100 * sizeof(int64_t));
        ASSERT_OK(rig_check(&op, 1, WHOLE));
    }
}
END_TEST

START_TEST(memory_is_zero_whoever_had_it)
{
    static char data[300000], zeros[sizeof data];
    struct memory *memory;

    for (int round = 0; round < 3; round++) {
        ASSERT_OK(rig.gpu->ops->allocate(rig.gpu, sizeof data, &memory, &rig.error));
        ck_assert_uint_eq(memory->address % 256, 0);
        ck_assert_uint_eq(memory->bytes, sizeof data);
        ASSERT_OK(rig_read(memory, data, sizeof data));
        ck_assert(memcmp(data, zeros, sizeof data) == 0);
        memset(data, 0x5A, sizeof data);
        ASSERT_OK(rig_write(memory, data, sizeof data));
        rig.gpu->ops->free(rig.gpu, memory);
    }
    ASSERT_FAILS(rig.gpu->ops->allocate(rig.gpu, UINT64_MAX, &memory, &rig.error), ATTND_NO_MEMORY, "room");
    ASSERT_FAILS(rig.gpu->ops->allocate(rig.gpu, 1ULL << 45, &memory, &rig.error), ATTND_NO_MEMORY, "room");
}
END_TEST

/* Three sequences take rows into a dense cache or a paged one. */
static attnd_op append_op(bool paged, attnd_dtype stored, bool from_fp32)
{
    static const int32_t lengths[] = {0, 7, 3}, pages[] = {8, 1, 5, 0, 7, 2, 4, 6, 3};
    const int64_t heads = rig_random(1, 3), dim = 8 * rig_random(1, 9) - rig_random(0, 1),
                  dim_v = rig_random(1, 70);
    const int64_t rows = rig_random(1, 5), blocks = paged ? 9 : 3, block_rows = paged ? 4 : 12;
    const attnd_dtype given = from_fp32 ? ATTND_FP32 : stored;

    return (attnd_op){
        .kind = ATTND_APPEND,
        .k = rig_scattered(SITE_CARD, stored, SHAPE(blocks, block_rows, heads, dim)),
        .v = rig_scattered(any_site(), stored, SHAPE(blocks, block_rows, heads, dim_v)),
        .k_new = rig_scattered(any_site(), given, SHAPE(3, rows, heads, dim)),
        .v_new = rig_scattered(any_site(), given, SHAPE(3, rows, heads, dim_v)),
        .k_lengths = rig_integers(any_site(), lengths, SHAPE(3)),
        .block_table = paged ? rig_integers(any_site(), pages, SHAPE(3, 3)) : NULL,
    };
}

START_TEST(rows_are_appended_alone_or_in_a_batch)
{
    attnd_op ops[5];

    for (int round = 0; round < 24; round++) {
        const unsigned count = round % 4 ? 1 : ARRAY_SIZE(ops);

        rig_clear();
        for (unsigned i = 0; i < count; i++)
            ops[i] = append_op(rig_random(0, 1), any_float(), rig_random(0, 1));
        ASSERT_OK(rig_check(ops, count, WHOLE));
    }
}
END_TEST

START_TEST(parts_are_merged_even_in_place)
{
    for (int round = 0; round < 16; round++) {
        const int64_t rows = rig_random(2, 20), dim = round % 2 ? 136 : rig_random(1, 512);
        const attnd_dtype dtype = any_float();

        rig_clear();
        attnd_op op = {
            .kind = ATTND_MERGE,
            .a_out = rig_scattered(any_site(), dtype, SHAPE(2, rows, 3, dim)),
            .b_out = rig_dense(any_site(), dtype, SHAPE(2, rows, 3, dim)),
            .a_lse = rig_scattered(any_site(), ATTND_FP32, SHAPE(2, 3, rows)),
            .b_lse = rig_dense(any_site(), ATTND_FP32, SHAPE(2, 3, rows)),
        };
        op.out = round % 4 < 2 ? op.b_out : rig_scattered(any_site(), dtype, SHAPE(2, rows, 3, dim));
        op.lse = round % 4 < 2 ? op.b_lse : rig_scattered(any_site(), ATTND_FP32, SHAPE(2, 3, rows));
        element_set(op.a_lse, 0, -INFINITY);
        element_set(op.a_lse, 1, -INFINITY);
        element_set(op.b_lse, 1, -INFINITY);
        element_set(op.a_out, 0, NAN);
        ASSERT_OK(rig_check(&op, 1, WHOLE));
    }
}
END_TEST

START_TEST(the_dropout_mask_is_the_cpus)
{
    for (int round = 0; round < 12; round++) {
        rig_clear();
        const attnd_op op = {
            .kind = ATTND_DROPOUT_MASK,
            .keep = rig_scattered(any_site(), ATTND_BOOL, SHAPE(2, 3, 9, rig_random(1, 70))),
            .dropout = 0.3,
            .seed = noise_bits(&rig.noise),
            .q_start = rig_random(-99, 99),
            .k_start = rig_random(-99, 99),
            .rng_state = round % 2 ? rig_dense(any_site(), ATTND_INT64, SHAPE(2)) : NULL,
        };
        ASSERT_OK(rig_check(&op, 1, WHOLE));
    }
}
END_TEST

START_TEST(every_lane_can_be_busy_at_once)
{
    const unsigned count = rig.gpu->info.depth + 1;
    AUTO_FREE struct work *works = calloc(count, sizeof *works);
    AUTO_FREE struct slice *slices = calloc(count, sizeof *slices);
    const attnd_tensor *src = rig_dense(SITE_PLAIN, ATTND_FP32, SHAPE(count, 1000));
    const attnd_tensor *dst = rig_dense(SITE_PLAIN, ATTND_FP32, SHAPE(count, 1000));

    for (unsigned i = 0; i < count; i++) {
        attnd_tensor from = attnd_tensor_dense(ATTND_FP32, SHAPE(1000)), to = from;

        from.data = element_address(src, i * 1000LL);
        to.data = element_address(dst, i * 1000LL);
        rig_lower(copy_op(&from, &to), &works[i]);
        ASSERT_OK(rig.gpu->ops->prepare(rig.gpu, &works[i], &rig.error));
        slices[i] = (struct slice){.works = {&works[i]}, .count = 1, .urgent = i == count - 1};
        rig.gpu->ops->launch(rig.gpu, &slices[i]);
    }
    for (unsigned i = count; i-- > 0;) {
        while (!rig.gpu->ops->reap(rig.gpu, &slices[i]))
            clock_relax();
        ck_assert(works[i].done && works[i].error.status == ATTND_OK);
        rig.gpu->ops->release(rig.gpu, &works[i]);
    }
    ck_assert(memcmp(src->data, dst->data, sizeof(float) * 1000 * count) == 0);
}
END_TEST

START_TEST(a_profiled_op_is_timed)
{
    attnd_op op = append_op(true, ATTND_BF16, false);
    struct work work;

    op.profile = true;
    ASSERT_OK(rig_check(&op, 1, WHOLE));
    rig_lower(op, &work);
    ASSERT_OK(rig_run(&work, 1, WHOLE));
    ck_assert_uint_gt(work.profile_ns, 0);
    ck_assert_uint_eq(work.batch_key, 0);
}
END_TEST

static attnd_status prepare_broadcast_keys(int64_t keys)
{
    attnd_tensor kv = attnd_tensor_dense(ATTND_BF16, SHAPE(1, keys, 1, 128));
    const attnd_tensor *q = rig_dense(SITE_PLAIN, ATTND_BF16, SHAPE(1, 1024, 16, 128));
    struct work work;

    kv.strides[0] = kv.strides[1] = 0;
    const attnd_tensor *k = rig_place(SITE_PLAIN, kv);
    rig_lower((attnd_op){.q = q, .k = k, .v = k, .out = rig_place(SITE_CARD, *q)}, &work);
    TRY(rig.gpu->ops->prepare(rig.gpu, &work, &rig.error));
    rig.gpu->ops->release(rig.gpu, &work);
    return ATTND_OK;
}

START_TEST(an_op_that_would_pass_for_a_hang_is_refused)
{
    ASSERT_OK(prepare_broadcast_keys(1 << 20));
    ASSERT_FAILS(prepare_broadcast_keys(JOB_MAX_LENGTH), ATTND_UNSUPPORTED, "would hold the GPU");
}
END_TEST

int main(int argc, char **argv)
{
    if (!rig_choose(argc > 1 ? argv[1] : NULL))
        return RIG_SKIP;

    Suite *suite = suite_create("gpu");
    TCase *tests = tcase_create("gpu");
    tcase_add_unchecked_fixture(tests, rig_setup, rig_close);
    tcase_add_checked_fixture(tests, rig_clear, NULL);
    tcase_add_test(tests, small_tensors_of_any_strides_are_copied);
    tcase_add_test(tests, large_tensors_of_any_strides_are_copied_in_slices);
    tcase_add_test(tests, a_tensor_larger_than_the_bounce_area_goes_through_it_in_parts);
    tcase_add_test(tests, a_pinned_tensor_needs_no_bounce_area);
    tcase_add_test(tests, neither_a_broadcast_nor_an_overlap_is_expanded);
    tcase_add_test(tests, memory_is_zero_whoever_had_it);
    tcase_add_test(tests, rows_are_appended_alone_or_in_a_batch);
    tcase_add_test(tests, parts_are_merged_even_in_place);
    tcase_add_test(tests, the_dropout_mask_is_the_cpus);
    tcase_add_test(tests, every_lane_can_be_busy_at_once);
    tcase_add_test(tests, a_profiled_op_is_timed);
    tcase_add_test(tests, an_op_that_would_pass_for_a_hang_is_refused);
    suite_add_tcase(suite, tests);
    return rig_main(suite, true);
}
