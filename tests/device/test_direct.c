/* Direct mode. The rig supplies the card's memory, as the caller's own allocator would.
 *
 * Usage: test_direct [HIP_LIBRARY]. With none, it takes the machine's own GPU, or is skipped. */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "base/macros.h"
#include "client/direct/attnd_direct.h"
#include "driver/driver.h"
#include "proto/op/op.h"
#include "reference/element.h"
#include "reference/passes.h"
#include "reference/verdict.h"
#include "tests/device/exporter.h"
#include "tests/device/rig.h"
#include "tests/standin/standin.h"

#define WORKSPACE_BYTES (4 * MIB)

static attnd_direct *direct;
static struct driver driver;
static void *stream;
static struct memory *workspace;

static void set_up(void)
{
    const attnd_direct_options options = {.size = sizeof options, .device = rig_runtime()->name};
    unsigned gpus;

    rig_setup();
    ASSERT_OK(driver_open(&driver, rig_runtime(), rig_options.hip_library, &gpus, &rig.error));
    ck_assert_int_eq(driver.stream_create(&stream, DRIVER_STREAM_NON_BLOCKING, 0), DRIVER_OK);
    ASSERT_OK(rig.gpu->ops->allocate(rig.gpu, WORKSPACE_BYTES, &workspace, &rig.error));
    /* No library is named: it must find the one that the rig has loaded. */
    ASSERT_OK(attnd_direct_open(&options, &direct, &rig.error));
}

static void tear_down(void)
{
    attnd_direct_close(direct);
    driver.stream_destroy(stream);
    rig.gpu->ops->free(rig.gpu, workspace);
    rig_close();
}

static const attnd_op *on_card(attnd_op given, struct op *op)
{
    const struct arena *arena = &rig.arenas[SITE_CARD];

    given.size = sizeof given;
    ASSERT_OK(op_import(op, &given, &rig.error));
    op_for_each_tensor (copy, op) {
        const uint64_t offset = (uint64_t)((char *)copy->tensor.data - arena->data);

        copy->tensor.data = (void *)(uintptr_t)(arena->memory->address + offset);
    }
    return &op->args;
}

static attnd_status launch(attnd_op given)
{
    struct op op;

    return attnd_direct_launch(direct, on_card(given, &op), stream, (void *)(uintptr_t)workspace->address,
                               WORKSPACE_BYTES, &rig.error);
}

/* The workspace gets NaNs, which must not matter. */
static void send_tensors(void)
{
    const struct arena *arena = &rig.arenas[SITE_CARD];
    static char poison[WORKSPACE_BYTES];

    memset(poison, 0xFF, sizeof poison);
    ASSERT_OK(rig_write(workspace, poison, sizeof poison));
    ASSERT_OK(rig_write(arena->memory, arena->data, arena->used));
}

static void fetch_tensors(void)
{
    const struct arena *arena = &rig.arenas[SITE_CARD];

    ck_assert_int_eq(driver.stream_synchronize(stream), DRIVER_OK);
    ASSERT_OK(rig_read(arena->memory, arena->data, arena->used));
}

static void assert_right(attnd_op op)
{
    struct verdict verdict;

    fetch_tensors();
    ASSERT_OK(verdict_reach(&op, NULL, NULL, &verdict, &rig.error));
    for (const struct finding *finding = verdict.findings; finding < verdict.findings + verdict.count;
         finding++)
        ck_assert_msg(finding->error <= finding->bound, "%s", finding->text);
    ck_assert(verdict.passed);
}

static attnd_op forward_op(int64_t queries, int64_t keys)
{
    return (attnd_op){
        .size = sizeof(attnd_op),
        .q = rig_dense(SITE_CARD, ATTND_BF16, SHAPE(2, queries, 4, 64)),
        .k = rig_dense(SITE_CARD, ATTND_BF16, SHAPE(2, keys, 2, 64)),
        .v = rig_dense(SITE_CARD, ATTND_BF16, SHAPE(2, keys, 2, 64)),
        .out = rig_dense(SITE_CARD, ATTND_BF16, SHAPE(2, queries, 4, 64)),
        .lse = rig_dense(SITE_CARD, ATTND_FP32, SHAPE(2, 4, queries)),
        .causal = true,
    };
}

static attnd_op backward_op(const attnd_op *forward)
{
    attnd_op op = pass_backward(forward);

    op.dout = rig_place(SITE_CARD, *op.out);
    op.dq = rig_place(SITE_CARD, *op.q);
    op.dk = rig_place(SITE_CARD, *op.k);
    op.dv = rig_place(SITE_CARD, *op.v);
    return op;
}

static attnd_op step_op(void)
{
    attnd_op op = forward_op(1, 1500);

    op.k_new = rig_dense(SITE_CARD, ATTND_BF16, SHAPE(2, 1, 2, 64));
    op.v_new = rig_dense(SITE_CARD, ATTND_BF16, SHAPE(2, 1, 2, 64));
    op.k_lengths = rig_integers(SITE_CARD, (int32_t[]){1400, 5}, SHAPE(2));
    return op;
}

START_TEST(ops_run_in_the_order_of_the_stream)
{
    const attnd_op forward = forward_op(150, 170), backward = backward_op(&forward), step = step_op();

    send_tensors();
    ASSERT_OK(launch(forward));
    ASSERT_OK(launch(backward));
    ASSERT_OK(launch(step));
    assert_right(forward);
    assert_right(backward);
    assert_right(step);
}
END_TEST

static void *launch_copy(void *op)
{
    return (void *)(uintptr_t)attnd_direct_launch(direct, op, stream, NULL, 0, NULL);
}

START_TEST(threads_with_no_current_gpu_may_launch_at_once)
{
    static struct op ops[4];
    const attnd_tensor *tensors[ARRAY_SIZE(ops)][2];
    pthread_t threads[ARRAY_SIZE(ops)];
    void *status;

    for (size_t i = 0; i < 2 * ARRAY_SIZE(ops); i++)
        tensors[i / 2][i % 2] = rig_dense(SITE_CARD, ATTND_FP32, SHAPE(500));
    send_tensors();
    for (size_t i = 0; i < ARRAY_SIZE(ops); i++) {
        on_card((attnd_op){.kind = ATTND_COPY, .src = tensors[i][0], .dst = tensors[i][1]}, &ops[i]);
        ck_assert_int_eq(pthread_create(&threads[i], NULL, launch_copy, &ops[i].args), 0);
    }
    for (size_t i = 0; i < ARRAY_SIZE(ops); i++)
        ck_assert(pthread_join(threads[i], &status) == 0 && status == NULL);
    fetch_tensors();
    for (size_t i = 0; i < ARRAY_SIZE(ops); i++)
        ck_assert(memcmp(tensors[i][0]->data, tensors[i][1]->data, 500 * sizeof(float)) == 0);
}
END_TEST

START_TEST(the_workspace_is_checked)
{
    const attnd_op forward = forward_op(150, 170);
    char *address = (char *)(uintptr_t)workspace->address;
    uint64_t bytes = 0, bytes_without_memory = 0;
    struct op op;

    on_card(backward_op(&forward), &op);
    ASSERT_OK(attnd_direct_plan(direct, &op.args, &bytes, &rig.error));
    ck_assert_uint_gt(bytes, 0);
    ASSERT_FAILS(attnd_direct_launch(direct, &op.args, stream, address, bytes - 1, &rig.error), ATTND_INVALID,
                 "workspace: has");
    ASSERT_FAILS(attnd_direct_launch(direct, &op.args, stream, NULL, bytes, &rig.error), ATTND_INVALID,
                 "workspace: has 0");
    ASSERT_FAILS(attnd_direct_launch(direct, &op.args, stream, address + 16, bytes, &rig.error),
                 ATTND_INVALID, "aligned");

    for (unsigned i = 0; i < op.tensor_count; i++)
        op.tensors[i].tensor.data = NULL;
    ASSERT_OK(attnd_direct_plan(direct, &op.args, &bytes_without_memory, &rig.error));
    ck_assert_uint_eq(bytes_without_memory, bytes);
    ASSERT_FAILS(attnd_direct_launch(direct, &op.args, stream, address, bytes, &rig.error), ATTND_INVALID,
                 "q: has no memory");
}
END_TEST

START_TEST(what_needs_the_daemon_is_refused_by_name)
{
    const attnd_op good = forward_op(3, 5);
    attnd_tensor shifted = *good.k, narrow = *good.k;
    attnd_op op = good;

    op.profile = true;
    ASSERT_FAILS(launch(op), ATTND_UNSUPPORTED, "profile: needs the daemon");
    op = good;
    op.deadline_us = 1;
    ASSERT_FAILS(launch(op), ATTND_UNSUPPORTED, "deadline_us: needs the daemon");
    op = good;
    op.queue = (attnd_queue *)&op;
    ASSERT_FAILS(launch(op), ATTND_UNSUPPORTED, "queue: needs the daemon");
    op = good;
    shifted.offset = 2;
    op.k = &shifted;
    ASSERT_FAILS(launch(op), ATTND_INVALID, "k: has a buffer or an offset");
    narrow.shape[3] = 32;
    op.k = &narrow;
    ASSERT_FAILS(launch(op), ATTND_INVALID, "k: head dim is 32");
    ASSERT_OK(launch(forward_op(0, 5)));
}
END_TEST

START_TEST(a_bad_device_is_refused)
{
    static const char *const names[] = {"",       "cpu",  "hip:",    "hip:x",
                                        "hip:-1", "hip0", "cuda:1x", "hip:4294967296"};
    attnd_direct_options options = {.size = sizeof options};
    attnd_direct *other = direct;

    for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
        options.device = names[i];
        ASSERT_FAILS(attnd_direct_open(&options, &other, &rig.error), ATTND_INVALID, "device:");
        ck_assert_ptr_null(other);
    }
    options.device = rig_backend == BACKEND_HIP ? "hip:99" : "cuda:99";
    ASSERT_FAILS(attnd_direct_open(&options, &other, &rig.error), ATTND_NOT_FOUND, options.device);
}
END_TEST

START_TEST(a_launch_makes_no_call_that_could_wait)
{
    static const char *const spared[] = {"hipMalloc",           "hipFree",       "hipMemcpyHtoDAsync",
                                         "hipHostMalloc",       "hipEventQuery", "hipStreamQuery",
                                         "hipStreamSynchronize"};
    struct standin *stand_in = runtime_find(&driver, "standin", NULL);
    const attnd_op forward = forward_op(40, 40), backward = backward_op(&forward), step = step_op();

    send_tensors();
    for (size_t i = 0; i < ARRAY_SIZE(spared); i++) {
        snprintf(stand_in->fail_name, sizeof stand_in->fail_name, "%s", spared[i]);
        stand_in->fail_in = 1;
        ASSERT_OK(launch(forward));
        ASSERT_OK(launch(backward));
        ASSERT_OK(launch(step));
        ck_assert_uint_eq(stand_in->fail_in, 1);
    }
    snprintf(stand_in->fail_name, sizeof stand_in->fail_name, "hipModuleLaunchKernel");
    stand_in->fail_error = DRIVER_INVALID_VALUE;
    ASSERT_FAILS(launch(forward), ATTND_SYSTEM, "cannot launch a kernel");
    assert_right(step);
}
END_TEST

START_TEST(the_threads_current_gpu_is_left_alone)
{
    const attnd_op op = forward_op(3, 5);
    int current = 0;

    send_tensors();
    ck_assert_int_eq(driver.hip.set_device(1), DRIVER_OK);
    ASSERT_OK(launch(op));
    ck_assert(driver.hip.get_device(&current) == DRIVER_OK && current == 1);
    ck_assert_int_eq(driver.hip.set_device(0), DRIVER_OK);
    assert_right(op);
}
END_TEST

static attnd_status open_and_test(attnd_direct **other, const char *scope)
{
    setenv("ATTND_SELF_TEST", scope, true);
    const attnd_status status = attnd_direct_open(NULL, other, &rig.error);
    setenv("ATTND_SELF_TEST", "short", true);
    return status;
}

START_TEST(a_card_opens_during_a_capture)
{
    struct standin *stand_in = runtime_find(&driver, "standin", NULL);
    const int version = stand_in->version;
    int current = 0, mode = 0;
    attnd_direct *other;

    ck_assert_int_eq(driver.hip.set_device(1), DRIVER_OK);
    stand_in->is_capturing = true;
    stand_in->version = _i ? standin_version(7, 1) : standin_version(5, 7);
    ASSERT_OK(open_and_test(&other, "short"));
    ck_assert_int_eq(driver.clear_error(), DRIVER_OK);
    attnd_direct_close(other);
    stand_in->skip_in = 1;
    ASSERT_FAILS(open_and_test(&other, "short"), ATTND_SYSTEM, "fails its self-test");
    stand_in->is_capturing = false;
    stand_in->version = version;

    ck_assert(driver.exchange_capture_mode(&mode) == DRIVER_OK && mode == 0);
    ck_assert(driver.hip.get_device(&current) == DRIVER_OK && current == 1);
    ck_assert_int_eq(driver.hip.set_device(0), DRIVER_OK);
}
END_TEST

START_TEST(a_card_that_fails_to_open_keeps_nothing)
{
    struct standin *stand_in = runtime_find(&driver, "standin", NULL);
    const uint64_t objects = stand_in->objects;
    attnd_direct *other;

    ASSERT_FAILS(open_and_test(&other, "none"), ATTND_INVALID, "ATTND_SELF_TEST: is \"none\"");
    for (const char *const *name = (const char *[]){"hipMalloc", "hipMemcpyHtoDAsync", "hipModuleLoadData",
                                                    "hipModuleLaunchKernel", "hipMemcpyDtoHAsync", NULL};
         *name; name++) {
        snprintf(stand_in->fail_name, sizeof stand_in->fail_name, "%s", *name);
        stand_in->fail_in = 1;
        stand_in->fail_error = DRIVER_OUT_OF_MEMORY;
        ASSERT_FAILS(open_and_test(&other, "short"), ATTND_NO_MEMORY, "out of memory");
        ck_assert_ptr_null(other);
    }
    ck_assert_uint_eq(stand_in->objects, objects);
}
END_TEST

/* The card is opened anew, so that the self-test runs and the modules load during the capture. */
START_TEST(a_graph_replays_with_new_lengths)
{
    int (*begin)(void *, int) = runtime_find(&driver, "hipStreamBeginCapture", "cuStreamBeginCapture_v2");
    int (*end)(void *, void **) = runtime_find(&driver, "hipStreamEndCapture", "cuStreamEndCapture");
    int (*instantiate)(void **, void *, uint64_t) =
        runtime_find(&driver, "hipGraphInstantiateWithFlags", "cuGraphInstantiateWithFlags");
    int (*replay)(void *, void *) = runtime_find(&driver, "hipGraphLaunch", "cuGraphLaunch");
    const attnd_op forward = forward_op(400, 400), backward = backward_op(&forward), step = step_op();
    void *graph, *executable;

    ck_assert_int_eq(begin(stream, 0), DRIVER_OK);
    attnd_direct *first = direct;
    ASSERT_OK(attnd_direct_open(
        &(attnd_direct_options){sizeof(attnd_direct_options), .device = rig_runtime()->name}, &direct,
        &rig.error));
    ASSERT_OK(launch(forward));
    ASSERT_OK(launch(backward));
    ASSERT_OK(launch(step));
    ck_assert_int_eq(end(stream, &graph), DRIVER_OK);
    attnd_direct_close(first);
    ck_assert_int_eq(instantiate(&executable, graph, 0), DRIVER_OK);
    for (int round = 0; round < 3; round++) {
        element_set(step.k_lengths, 1, 700 * round);
        send_tensors();
        ck_assert_int_eq(replay(executable, stream), DRIVER_OK);
        assert_right(step);
    }
    assert_right(backward);

    /* Sequence 1's cache is now full, which only the device can see. */
    element_set(step.k_lengths, 1, (double)step.k->shape[1]);
    send_tensors();
    ck_assert_int_eq(replay(executable, stream), DRIVER_OK);
    fetch_tensors();
    for (int64_t i = 0, count = element_count(step.out); i < count; i++)
        ck_assert_int_eq(isnan(element_get(step.out, i)) != 0, i >= count / 2);
}
END_TEST

/* Few splits are merged by their last block, which counts in the workspace, and many by a second launch. */
START_TEST(a_split_decode_is_right_whatever_the_workspace_holds)
{
    static char old[WORKSPACE_BYTES];
    attnd_op op = forward_op(_i ? 8 : 1, _i ? 2500 : 600);

    op.sinks = rig_dense(SITE_CARD, ATTND_FP32, SHAPE(4));
    for (int byte = 0; byte < 256; byte += 85) {
        send_tensors();
        memset(old, byte, sizeof old);
        ASSERT_OK(rig_write(workspace, old, sizeof old));
        for (int again = 0; again < 2; again++) {
            ASSERT_OK(launch(op));
            assert_right(op);
            for (int64_t i = element_count(op.out); i-- > 0;)
                element_set(op.out, i, NAN);
            ASSERT_OK(rig_write(rig.arenas[SITE_CARD].memory, rig.arenas[SITE_CARD].data,
                                rig.arenas[SITE_CARD].used));
        }
    }
}
END_TEST

enum {
    RANGE_BYTES = 20003,
    RANGE_PITCH = 20480,
    RANGES = 9,
    RANGE_LENGTHS = 3,
};

/* The first two ranges are equal, though one is not aligned. Each other one differs from them a little. */
static void ranges_fill(uint8_t (*contents)[RANGE_BYTES])
{
    for (size_t i = 0; i < RANGES; i++)
        for (size_t byte = 0; byte < RANGE_BYTES; byte++)
            contents[i][byte] = byte < 64 ? 0 : (uint8_t)(byte * byte / 7);
    contents[2][0] ^= 1;
    contents[3][RANGE_BYTES - 1] ^= 0x80;
    contents[4][8 * 255] ^= 1;
    contents[5][7] = contents[5][15] = 0x80;
    contents[6][8] ^= 1;
    memcpy(&contents[7][800], &contents[0][800 + 2048], 8);
    memcpy(&contents[7][800 + 2048], &contents[0][800], 8);
    contents[8][RANGE_BYTES / 2] += 1;
}

START_TEST(a_checksum_follows_every_byte_and_no_other)
{
    static uint8_t contents[RANGES][RANGE_BYTES];
    static struct image {
        attnd_range ranges[RANGES + RANGE_LENGTHS];
        uint64_t sums[RANGES + RANGE_LENGTHS];
        uint8_t data[RANGES][RANGE_PITCH];
    } image;
    struct image *on_gpu = (struct image *)(uintptr_t)workspace->address;

    ranges_fill(contents);
    for (size_t i = 0; i < RANGES; i++) {
        const size_t offset = i % 2 * 3;

        memset(image.data[i], (int)i, RANGE_PITCH);
        memcpy(image.data[i] + offset, contents[i], RANGE_BYTES);
        image.ranges[i] = (attnd_range){on_gpu->data[i] + offset, RANGE_BYTES};
    }
    for (size_t i = 0; i < RANGE_LENGTHS; i++)
        image.ranges[RANGES + i] = (attnd_range){on_gpu->data[0], 5 * i};
    ASSERT_OK(rig_write(workspace, &image, sizeof image));
    ASSERT_OK(attnd_direct_checksum(direct, on_gpu->ranges, ARRAY_SIZE(image.sums), on_gpu->sums, stream,
                                    &rig.error));
    ck_assert_int_eq(driver.stream_synchronize(stream), DRIVER_OK);
    ASSERT_OK(rig_read(workspace, &image, sizeof image));
    for (size_t i = 1; i < ARRAY_SIZE(image.sums); i++)
        for (size_t other = 0; other < i; other++)
            ck_assert_msg((image.sums[i] == image.sums[other]) == (i == 1), "ranges %zu and %zu", other, i);

    ASSERT_OK(attnd_direct_checksum(direct, NULL, 0, NULL, stream, &rig.error));
    ck_assert_int_eq(attnd_direct_checksum(direct, on_gpu->ranges, 1, NULL, stream, &rig.error),
                     ATTND_INVALID);
    ck_assert_str_eq(rig.error.message, "sums: is NULL");
    ck_assert_int_eq(attnd_direct_checksum(direct, on_gpu->ranges, 1ULL << 32, on_gpu->sums, stream, NULL),
                     ATTND_INVALID);
}
END_TEST

int main(int argc, char **argv)
{
    if (!rig_choose(argc > 1 ? argv[1] : NULL))
        return RIG_SKIP;

    Suite *suite = suite_create("direct");
    TCase *tests = tcase_create("direct");
    tcase_add_unchecked_fixture(tests, set_up, tear_down);
    tcase_add_checked_fixture(tests, rig_clear, NULL);
    if (argc < 2)
        tcase_add_test(tests, a_graph_replays_with_new_lengths);
    tcase_add_test(tests, ops_run_in_the_order_of_the_stream);
    tcase_add_test(tests, threads_with_no_current_gpu_may_launch_at_once);
    tcase_add_test(tests, the_workspace_is_checked);
    tcase_add_loop_test(tests, a_split_decode_is_right_whatever_the_workspace_holds, 0, 2);
    tcase_add_test(tests, what_needs_the_daemon_is_refused_by_name);
    tcase_add_test(tests, a_bad_device_is_refused);
    tcase_add_test(tests, a_checksum_follows_every_byte_and_no_other);
    if (argc > 1) {
        tcase_add_test(tests, a_launch_makes_no_call_that_could_wait);
        tcase_add_test(tests, the_threads_current_gpu_is_left_alone);
        tcase_add_loop_test(tests, a_card_opens_during_a_capture, 0, 2);
        tcase_add_test(tests, a_card_that_fails_to_open_keeps_nothing);
    }
    suite_add_tcase(suite, tests);
    return rig_main(suite, true);
}
