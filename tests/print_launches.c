/* Plans a job for an AMD chip, as the daemon would, and prints its launches as JSON for scripts/isa-report.
 *
 * usage: print_launches CHIP TYPE HEADS KV-HEADS QUERIES KEYS DIM DIM-V [OPTION...]
 *
 * The options are backward, causal, softcap, alibi, mask, bias and dropout. No memory lies behind the job's
 * addresses. Of the mask table, the flags are printed: every tile is visible, and has the mask or bias. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/gpu/dense.h"
#include "kernels/gpu/mask/launch.h"
#include "kernels/gpu/modules.h"

enum argument {
    ARGUMENT_CHIP = 1,
    ARGUMENT_TYPE,
    ARGUMENT_HEADS,
    ARGUMENT_KV_HEADS,
    ARGUMENT_QUERIES,
    ARGUMENT_KEYS,
    ARGUMENT_DIM,
    ARGUMENT_DIM_V,
    ARGUMENT_OPTIONS,
};

_Noreturn static void fail(const char *subject, const char *problem)
{
    fprintf(stderr, "print_launches: %s: %s\n", subject, problem);
    exit(EXIT_FAILURE);
}

/* The upper half of an address tells which tensor it is in. */
static uint64_t address_take(void)
{
    static uint64_t last;

    return ++last << 32;
}

static struct view tensor(uint32_t type, int64_t heads, int64_t rows, int64_t columns)
{
    return dense_view(address_take(), type,
                      (struct dense_shape){1, (uint32_t)heads, (uint32_t)rows, (uint32_t)columns});
}

static uint32_t type_named(const char *name)
{
    static const char *const names[] = {[TYPE_FP16] = "fp16", [TYPE_BF16] = "bf16", [TYPE_FP32] = "fp32"};

    for (uint32_t type = TYPE_FP16; type <= TYPE_FP32; type++)
        if (strcmp(name, names[type]) == 0)
            return type;
    fail(name, "there is no such type");
}

static int32_t length_in(const char *text)
{
    long length = strtol(text, NULL, 10);

    if (length < 1 || length > JOB_MAX_LENGTH)
        fail(text, "this is not a length");
    return (int32_t)length;
}

static void job_add_option(struct job *job, const char *option)
{
    if (strcmp(option, "backward") == 0) {
        job->kind = JOB_BACKWARD;
        job->stats.max = tensor(TYPE_FP32, job->heads, job->seq_q, 1);
        job->dout = job->out;
        job->dq = tensor(job->q.type, job->heads, job->seq_q, job->dim);
        job->dk = tensor(job->q.type, job->kv_heads, job->seq_k, job->dim);
        job->dv = tensor(job->q.type, job->kv_heads, job->seq_k, job->dim_v);
    } else if (strcmp(option, "causal") == 0) {
        job->features |= FEATURE_WINDOW;
        job->right = 0;
    } else if (strcmp(option, "softcap") == 0) {
        job->features |= FEATURE_SOFTCAP;
        job->softcap = 30;
    } else if (strcmp(option, "alibi") == 0) {
        job->features |= FEATURE_ALIBI;
        job->alibi = tensor(TYPE_FP32, job->heads, 1, 1);
    } else if (strcmp(option, "mask") == 0) {
        job->features |= FEATURE_MASK;
        job->mask = tensor(TYPE_BOOL, 1, job->seq_q, job->seq_k);
    } else if (strcmp(option, "bias") == 0) {
        job->features |= FEATURE_BIAS;
        job->bias = tensor(job->q.type, 1, job->seq_q, job->seq_k);
    } else if (strcmp(option, "dropout") == 0) {
        job->features |= FEATURE_DROPOUT;
        job->dropout_threshold = 65536 / 8;
        job->dropout_scale = 8.0F / 7;
    } else {
        fail(option, "there is no such option");
    }
}

static struct job job_from(int count, char **arguments)
{
    const uint32_t type = type_named(arguments[ARGUMENT_TYPE]);
    struct job job = {
        .kind = JOB_FORWARD,
        .count = 1,
        .heads = length_in(arguments[ARGUMENT_HEADS]),
        .kv_heads = length_in(arguments[ARGUMENT_KV_HEADS]),
        .seq_q = length_in(arguments[ARGUMENT_QUERIES]),
        .seq_k = length_in(arguments[ARGUMENT_KEYS]),
        .dim = length_in(arguments[ARGUMENT_DIM]),
        .dim_v = length_in(arguments[ARGUMENT_DIM_V]),
        .left = JOB_UNLIMITED,
        .right = JOB_UNLIMITED,
        .scale = 0.125F,
    };

    job.q = tensor(type, job.heads, job.seq_q, job.dim);
    job.k = tensor(type, job.kv_heads, job.seq_k, job.dim);
    job.v = tensor(type, job.kv_heads, job.seq_k, job.dim_v);
    job.out = tensor(type, job.heads, job.seq_q, job.dim_v);
    for (int i = ARGUMENT_OPTIONS; i < count; i++)
        job_add_option(&job, arguments[i]);
    return job;
}

static void print_flags(const struct job *job, const struct mask_map *map, unsigned flag)
{
    const int64_t tiles = DIV_UP(job->seq_q, MASK_TILE) * DIV_UP(job->seq_k, MASK_TILE);

    if (!map->flags)
        return;
    printf("{\"address\": %llu, \"bytes\": \"", (unsigned long long)map->flags);
    for (int64_t tile = 0; tile < tiles; tile++)
        printf("%02x", MASK_VISIBLE | flag);
    puts("\"}");
}

static void print_launch(struct gpu_stream *stream, const struct gpu_launch *launch)
{
    (void)stream;
    printf("{\"module\": \"%s\", \"kernel\": \"%s\", \"blocks\": %u, \"threads\": %u, \"lds_bytes\": %u, "
           "\"arguments\": \"",
           launch->module, launch->kernel, launch->blocks, launch->threads, launch->shared_bytes);
    for (size_t i = 0; i < launch->argument_bytes; i++)
        printf("%02x", ((const unsigned char *)launch->arguments)[i]);
    puts("\"}");
}

int main(int count, char **arguments)
{
    if (count < ARGUMENT_OPTIONS)
        fail("usage", "CHIP TYPE HEADS KV-HEADS QUERIES KEYS DIM DIM-V [OPTION...]");
    const struct gpu_chip *chip = gpu_chip_find(arguments[ARGUMENT_CHIP]);
    if (!chip)
        fail(arguments[ARGUMENT_CHIP], "there is no such chip");

    /* With one processor, a small job fills the card and is planned as a large one is. */
    const struct gpu_target target = {.family = chip->family, .processors = 1, .shared_bytes = 64 * KIB};
    const struct job job = job_from(count, arguments);
    struct gpu_plan plan;
    attnd_error error;
    if (gpu_plan_job(&target, &job, &plan, &error) != ATTND_OK)
        fail("the job is refused", error.message);

    struct gpu_run run = {.job = &job, .plan = &plan, .workspace = address_take()};
    const struct mask_table table = mask_table_at(&job, run.workspace);
    printf("{\"k\": %llu, \"v\": %llu}\n", (unsigned long long)job.k.address,
           (unsigned long long)job.v.address);
    print_flags(&job, &table.mask, MASK_HAS_BITS);
    print_flags(&job, &table.bias, MASK_HAS_BIAS);
    while (!run.done)
        gpu_enqueue(&target, &(struct gpu_stream){.launch = print_launch}, &run, 1, UINT64_MAX);
    return EXIT_SUCCESS;
}
