/* The host side of Hopper's kernels, on a stream that checks each launch in place of running it. The kernels'
 * results are checked with every other device's, when the machine has the card. */
#include <check.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/cleanup.h"
#include "kernels/gpu/hopper/hopper.h"
#include "kernels/gpu/hopper/pass.h"
#include "kernels/gpu/modules.h"
#include "os/clock.h"

#define WORKSPACE 0x7000000000
#define COUNTERS 0x7100000000
#define MAX_MODULES 3

static const struct gpu_target h100 = {GPU_HOPPER, 132, 227 * KIB};

/* What one module's launches have covered. */
struct coverage {
    char module[64];
    struct work_order order;
    unsigned char *visits; /* of each work tile */
    uint32_t splits, merges;
};

static struct recorder {
    struct gpu_stream stream;
    struct coverage passes[MAX_MODULES];
    unsigned pass_count, slices;
    bool counter_is_zero;
    uint64_t workspace_bytes;
} recorder;

static struct view tensor(int64_t rows, int64_t heads, int64_t dim, enum element_type type)
{
    return (struct view){0x7200000000, rows * heads * dim, dim, heads * dim, 1, type, 0};
}

static struct job job_of(enum job_kind kind, int32_t count, int64_t queries, int64_t keys, int64_t dim,
                         enum element_type type)
{
    struct job job = {.kind = kind,
                      .count = count,
                      .heads = 12,
                      .kv_heads = 4,
                      .seq_q = queries,
                      .seq_k = keys,
                      .dim = dim,
                      .dim_v = dim,
                      .left = JOB_UNLIMITED,
                      .right = JOB_UNLIMITED,
                      .scale = 1};

    job.q = job.out = job.dout = job.dq = tensor(queries, job.heads, dim, type);
    job.k = job.v = job.dk = job.dv = tensor(keys, job.kv_heads, dim, type);
    return job;
}

static bool suits(const struct job *job)
{
    return job_has_only(job, hopper_method.features) && hopper_method.plan(&h100, job, &(struct gpu_plan){0});
}

/* The limits are those of cuTensorMapEncodeTiled. */
static void check_tensor_map(struct gpu_stream *stream, const struct gpu_tensor_map *map,
                             unsigned char encoded[128])
{
    (void)stream;
    memset(encoded, 0, TENSOR_MAP_BYTES);
    ck_assert_uint_eq(map->address % 16, 0);
    ck_assert_uint_eq(map->box[0] * type_size(map->type) % 16, 0);
    for (uint32_t axis = 0; axis < map->rank; axis++) {
        ck_assert(map->shape[axis] >= 1 && map->shape[axis] <= (uint64_t)1 << 32);
        ck_assert(map->box[axis] >= 1 && map->box[axis] <= 256);
        ck_assert(map->stride_bytes[axis] % 16 == 0 && map->stride_bytes[axis] < (uint64_t)1 << 40);
    }
    if (map->shape[2] > 1)
        ck_assert_uint_eq(PACKED_ROWS * (map->stride_bytes[1] + map->stride_bytes[4]), 0);
}

static void check_zero(struct gpu_stream *stream, uint64_t address, uint64_t bytes)
{
    (void)stream;
    recorder.counter_is_zero = address == WORKSPACE && bytes >= sizeof(uint32_t);
}

static void check_module(const struct gpu_launch *launch)
{
    const struct gpu_module *module = gpu_module_find("sm_90a", launch->module);
    char bound[32];

    ck_assert_msg(module, "%s is not embedded", launch->module);

    size_t bytes;
    AUTO_FREE char *code = gpu_module_unpack(module, NULL, &bytes);
    snprintf(bound, sizeof bound, ".maxntid %u,", launch->threads);
    ck_assert_msg(strstr(code, bound), "%s is not built for %u threads", launch->module, launch->threads);
    ck_assert_ptr_nonnull(strstr(code, launch->kernel));
    ck_assert_uint_le(launch->shared_bytes, h100.shared_bytes);
    ck_assert_uint_le(launch->argument_bytes, 4096);
}

static uint32_t work_tiles(const struct work_order *order)
{
    return order->sequences * order->heads * order->head_tiles;
}

/* A whole work tile counts as all of its splits. */
static void count_work_tiles(const struct gpu_launch *launch)
{
    const struct pass_arguments *arguments = launch->arguments;
    const struct work_order *order = &arguments->order;

    if (arguments->first_work == 0) {
        ck_assert_uint_lt(recorder.pass_count, MAX_MODULES);
        struct coverage *pass = &recorder.passes[recorder.pass_count++];
        *pass = (struct coverage){.order = *order, .visits = calloc(work_tiles(order), 1)};
        snprintf(pass->module, sizeof pass->module, "%s", launch->module);
    }
    struct coverage *pass = &recorder.passes[recorder.pass_count - 1];
    ck_assert_str_eq(pass->module, launch->module);
    ck_assert_ptr_nonnull(gpu_module_find("sm_90a", launch->companion));
    ck_assert(!strstr(launch->companion, "short") && !strstr(launch->companion, "few_keys"));
    ck_assert(launch->blocks >= 1 && launch->blocks <= MIN(arguments->work_count, h100.processors));
    ck_assert(arguments->counter != WORKSPACE || recorder.counter_is_zero);
    for (uint32_t i = arguments->first_work; i < arguments->first_work + arguments->work_count; i++) {
        struct work_place place = work_place(order, 1, i);
        uint32_t tile = (place.sequence * order->heads + place.head) * order->head_tiles + place.row;

        if (tile >= work_tiles(order) || (uint32_t)place.row >= order->head_tiles)
            ck_abort_msg("work tile %u is outside the job", i);
        pass->visits[tile] += place.partial < 0 ? order->splits.value : 1;
        pass->splits += place.partial >= 0;
    }
}

static void check_merge(const struct merge_arguments *arguments)
{
    struct coverage *pass = &recorder.passes[recorder.pass_count - 1];
    uint64_t bytes = sizeof(float) * pass->splits * arguments->rows * arguments->layout.end;

    ck_assert_uint_eq(pass->splits,
                      (work_tiles(&pass->order) - pass->order.unsplit) * pass->order.splits.value);
    ck_assert_uint_le(arguments->partials + bytes, WORKSPACE + recorder.workspace_bytes);
    pass->merges++;
}

static void check_launch(struct gpu_stream *stream, const struct gpu_launch *launch)
{
    (void)stream;
    check_module(launch);
    if (strcmp(launch->kernel, "hopper_pass") == 0)
        count_work_tiles(launch);
    else if (strcmp(launch->kernel, "hopper_merge") == 0)
        check_merge(launch->arguments);
    else if (strcmp(launch->kernel, "hopper_bwd_stats") == 0)
        recorder.counter_is_zero =
            ((const struct bwd_stats_arguments *)launch->arguments)->counter == WORKSPACE;
}

/* Runs a job to its end, and checks that each pass took every work tile once. Returns the job's estimated
 * time. */
static uint64_t run_job(const struct job *job, uint64_t budget_ns, uint64_t counters)
{
    struct gpu_plan plan = {0};
    struct gpu_run run = {.job = job, .plan = &plan, .workspace = WORKSPACE};

    recorder = (struct recorder){.stream = {check_launch, check_zero, NULL, check_tensor_map, counters, 0}};
    ck_assert(hopper_method.plan(&h100, job, &plan));
    recorder.workspace_bytes = plan.workspace_bytes;
    for (; !run.done; recorder.slices++)
        hopper_method.enqueue(&h100, &recorder.stream, &run, 1, budget_ns);
    ck_assert_uint_eq(recorder.pass_count, job->kind == JOB_FORWARD ? 1 : job->dim_v <= 128 ? 2 : 3);
    for (struct coverage *pass = recorder.passes; pass < recorder.passes + recorder.pass_count; pass++) {
        for (uint32_t tile = 0; tile < work_tiles(&pass->order); tile++)
            if (pass->visits[tile] != pass->order.splits.value)
                ck_abort_msg("%s did not run work tile %u once", pass->module, tile);
        ck_assert_uint_eq(pass->merges, pass->splits > 0);
        free(pass->visits);
    }
    return plan.cost_ns;
}

START_TEST(every_work_tile_runs_once_however_a_job_is_sliced)
{
    static const int64_t dims[] = {8, 40, 64, 72, 128, 136, 256};
    static const uint64_t budgets[] = {0, 50 * NS_PER_US, 400 * NS_PER_US, UINT64_MAX};
    unsigned seed = (unsigned)_i;
    int32_t count = 1 + rand_r(&seed) % 7;
    int64_t queries = 32 + rand_r(&seed) % 6000, keys = 1 + rand_r(&seed) % 6000;
    struct job job = job_of(_i % 2 ? JOB_BACKWARD : JOB_FORWARD, count, queries, keys,
                            dims[_i / 4 % ARRAY_SIZE(dims)], _i / 2 % 2 ? TYPE_BF16 : TYPE_FP16);

    job.bottom_right = rand_r(&seed) % 2;
    job.right = rand_r(&seed) % 2 ? 0 : JOB_UNLIMITED;
    job.left = rand_r(&seed) % 3 ? JOB_UNLIMITED : rand_r(&seed) % 500;
    if (rand_r(&seed) % 3 == 0) {
        job.q_offsets = job.k_offsets = (struct view){.address = 4, .batch = 1, .type = TYPE_INT32};
        job.total_q = (int32_t)queries + 100;
        job.total_k = (int32_t)keys + 100;
    }
    if (rand_r(&seed) % 3 == 0) {
        job.features = FEATURE_BIAS;
        job.bias = (struct view){0x7300000000, 0, queries * keys, keys, 1, job.k.type, 0};
    }
    for (size_t i = 0; i < ARRAY_SIZE(budgets); i++)
        run_job(&job, budgets[i], i % 2 ? COUNTERS : 0);
    ck_assert_uint_eq(recorder.slices, 1);
}
END_TEST

START_TEST(every_variant_has_its_modules)
{
    static const char *const passes[HOPPER_PASSES] = {"forward", "dv", "dk", "dkdv", "dq"};
    const struct hopper_variant *variant = &hopper_variants[_i / 2];
    char module[64];

    for (enum hopper_pass pass = 0; pass < HOPPER_PASSES; pass++) {
        if (variant->passes[pass].rows == 0)
            continue;
        snprintf(module, sizeof module, "hopper_%s_%s_%s", passes[pass], _i % 2 ? "bf16" : "fp16",
                 variant->name);
        check_module(&(struct gpu_launch){
            .module = module,
            .kernel = "hopper_pass",
            .threads = (variant->passes[pass].consumers + 1) * WARPGROUP_THREADS,
            .shared_bytes = pass_layout(variant, pass).end,
        });
    }
}
END_TEST

START_TEST(a_short_chunk_over_many_keys_fills_the_card)
{
    struct job job = job_of(JOB_FORWARD, 1, 128 + 128 * _i, 32768, 128, TYPE_BF16);

    run_job(&job, UINT64_MAX, COUNTERS);
    ck_assert_uint_ge(recorder.passes[0].splits, h100.processors * 3 / 4);
}
END_TEST

START_TEST(a_divisor_divides_exactly)
{
    unsigned seed = 1;

    for (int i = 0; i < 1000; i++) {
        uint32_t value = 1 + ((uint32_t)(i < 32 ? INT32_MAX : rand_r(&seed)) >> i % 32),
                 last = INT32_MAX / value * value;
        const uint32_t numbers[] = {
            0, value - 1, last, last - (last > 0), INT32_MAX, (uint32_t)rand_r(&seed)};

        for (size_t n = 0; n < ARRAY_SIZE(numbers); n++)
            if (quotient_by(numbers[n], divisor_of(value)) != numbers[n] / value)
                ck_abort_msg("%u / %u is wrong", numbers[n], value);
    }
}
END_TEST

START_TEST(slices_are_about_as_long_as_the_budget)
{
    struct job job = job_of(_i ? JOB_BACKWARD : JOB_FORWARD, 16, 4096, 4096, 128, TYPE_BF16);

    job.right = 0;
    uint64_t budget_ns = 400 * NS_PER_US, cost_ns = run_job(&job, budget_ns, COUNTERS);
    ck_assert_uint_ge(cost_ns / recorder.slices, budget_ns / 2);
    ck_assert_uint_le(cost_ns / recorder.slices, budget_ns * 5 / 4);
}
END_TEST

START_TEST(hidden_tiles_are_not_counted)
{
    struct job job = job_of(_i ? JOB_BACKWARD : JOB_FORWARD, 4, 16384, 16384, 128, TYPE_BF16);

    job.right = 0;
    uint64_t causal_ns = run_job(&job, UINT64_MAX, COUNTERS);
    job.left = 1023;
    ck_assert_uint_lt(run_job(&job, UINT64_MAX, COUNTERS), causal_ns / 5);
}
END_TEST

/* The daemon refuses a job that would keep one block busy for seconds. */
START_TEST(the_longest_work_tile_is_reported)
{
    struct job job = job_of(_i ? JOB_BACKWARD : JOB_FORWARD, 1, 1 << 20, 1 << 20, 128, TYPE_BF16);
    struct gpu_plan plain, windowed;

    ck_assert(hopper_method.plan(&h100, &job, &plain));
    ck_assert_uint_ge(plain.least_ns, 10 * NS_PER_MS);
    ck_assert_uint_le(plain.least_ns, 100 * NS_PER_MS);
    job.left = job.right = 500;
    ck_assert(hopper_method.plan(&h100, &job, &windowed));
    ck_assert_uint_le(windowed.least_ns, plain.least_ns / 10);
}
END_TEST

#define ASSERT_DECLINED(change)                     \
    do {                                            \
        struct job job = good;                      \
        change;                                     \
        ck_assert_msg(!suits(&job), "%s", #change); \
    } while (0)

START_TEST(jobs_that_the_kernels_cannot_serve_are_declined)
{
    const struct job good = job_of(_i ? JOB_BACKWARD : JOB_FORWARD, 2, 300, 300, 64, TYPE_FP16);

    ck_assert(suits(&good));
    ck_assert(
        !hopper_method.plan(&(struct gpu_target){GPU_AMPERE, 132, 227 * KIB}, &good, &(struct gpu_plan){0}));
    ASSERT_DECLINED(job.q.type = job.k.type = job.v.type = job.out.type = TYPE_FP32);
    ASSERT_DECLINED(job.dim = 60);
    ASSERT_DECLINED(job.dim_v = 520);
    ASSERT_DECLINED(job.seq_k = 0);
    ASSERT_DECLINED(job.seq_k = JOB_MAX_LENGTH);
    ASSERT_DECLINED(job.count = JOB_MAX_LENGTH);
    ASSERT_DECLINED(job.q.address += 8);
    ASSERT_DECLINED(job.out.row += 4);
    ASSERT_DECLINED(job.v.column = 2);
    ASSERT_DECLINED(job.k.row = -job.k.row);
    ASSERT_DECLINED(job.k.batch = (int64_t)1 << 39);
    ASSERT_DECLINED(job.bias.type = TYPE_FP32);
    ASSERT_DECLINED(job.features = FEATURE_DROPOUT; job.dim = 264);
    ASSERT_DECLINED(job.features = FEATURE_DROPOUT; job.k_start = 3);
}
END_TEST

int main(void)
{
    Suite *suite = suite_create("hopper");
    TCase *tests = tcase_create("launch");

    tcase_set_timeout(tests, 60);
    tcase_add_loop_test(tests, every_work_tile_runs_once_however_a_job_is_sliced, 0, 56);
    tcase_add_loop_test(tests, every_variant_has_its_modules, 0, 2 * VARIANTS);
    tcase_add_loop_test(tests, a_short_chunk_over_many_keys_fills_the_card, 0, 3);
    tcase_add_test(tests, a_divisor_divides_exactly);
    tcase_add_loop_test(tests, slices_are_about_as_long_as_the_budget, 0, 2);
    tcase_add_loop_test(tests, hidden_tiles_are_not_counted, 0, 2);
    tcase_add_loop_test(tests, the_longest_work_tile_is_reported, 0, 2);
    tcase_add_loop_test(tests, jobs_that_the_kernels_cannot_serve_are_declined, 0, 2);
    suite_add_tcase(suite, tests);

    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_NORMAL);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
