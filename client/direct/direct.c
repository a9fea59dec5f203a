#include "client/direct/attnd_direct.h"

#include <inttypes.h>
#include <limits.h>
#include <string.h>

#include "base/cleanup.h"
#include "client/direct/page_table.h"
#include "client/direct/self_test.h"
#include "client/direct/slabs.h"
#include "driver/stream.h"
#include "driver/tdr.h"
#include "driver/zluda.h"
#include "kernels/gpu/small/small.h"
#include "kernels/lower.h"
#include "os/clock.h"
#include "proto/op/error.h"
#include "proto/op/sized.h"

struct attnd_direct {
    struct card card;
    struct zluda zluda;
    struct slabs slabs;
    uint64_t test_memory;
    uint64_t counter_base; /* see struct gpu_stream */
};

/* An op on its way to the card. */
struct call {
    struct op op;
    struct job job;
    struct extent extents[JOB_VIEWS];
    struct gpu_plan plan; /* with no method if there is nothing to compute */
};

const char *attnd_direct_version(void)
{
    return ATTND_VERSION;
}

static bool parse_device(const char *name, const char *kind, unsigned *ordinal)
{
    const size_t length = strlen(kind);
    char *end = NULL;

    if (strncmp(name, kind, length) != 0)
        return false;
    name += length;
    if (name[0] != ':' || name[1] < '0' || name[1] > '9')
        return name[0] == '\0';

    const unsigned long long number = strtoull(name + 1, &end, 10);
    *ordinal = (unsigned)number;
    return *end == '\0' && number <= INT_MAX;
}

struct choice {
    const struct runtime *runtime;
    unsigned ordinal;
    bool is_zluda; /* the program speaks CUDA, but the runtime is HIP */
};

static attnd_status choose_named(const char *name, struct choice *choice, attnd_error *error)
{
    if (parse_device(name, hip_runtime.name, &choice->ordinal)) {
        choice->runtime = &hip_runtime;
    } else if (parse_device(name, cuda_runtime.name, &choice->ordinal)) {
        choice->is_zluda = zluda_provides_cuda(choice->ordinal);
        choice->runtime = choice->is_zluda ? &hip_runtime : &cuda_runtime;
    } else if (parse_device(name, "zluda", &choice->ordinal)) {
        choice->is_zluda = true;
        choice->runtime = &hip_runtime;
    } else {
        return error_set(error, ATTND_INVALID, "device: \"%.40s\" is neither hip:N nor cuda:N", name);
    }
    return ATTND_OK;
}

static attnd_status choose(const attnd_direct_options *options, struct choice *choice, attnd_error *error)
{
    if (options->device)
        return choose_named(options->device, choice, error);
    choice->is_zluda = driver_is_loaded(&cuda_runtime) && zluda_provides_cuda(0);
    if (choice->is_zluda || options->hip_library || driver_is_loaded(&hip_runtime))
        choice->runtime = &hip_runtime;
    else if (driver_is_loaded(&cuda_runtime))
        choice->runtime = &cuda_runtime;
    else
        return error_set(error, ATTND_NOT_FOUND,
                         "device: this process has loaded neither HIP nor CUDA; name one, as in \"hip:0\"");
    return ATTND_OK;
}

/* The clock, spread over all the bits. It is far from 0, which a launch leaves in its counters. */
static uint64_t counter_base_new(void)
{
    return clock_ns() * 0x9E3779B97F4A7C15 >> 2 | 1ULL << 62;
}

attnd_status attnd_direct_open(const attnd_direct_options *options, attnd_direct **direct, attnd_error *error)
{
    attnd_direct_options ours = {0};
    struct choice choice = {0};

    *direct = NULL;
    if (options)
        TRY(sized_read("options", &ours, sizeof ours, options,
                       SIZE_THROUGH(attnd_direct_options, hip_library), error));
    TRY(choose(&ours, &choice, error));

    AUTO_FREE attnd_direct *made = calloc(1, sizeof *made);
    if (!made)
        return error_no_memory(error);
    TRY(card_open(&made->card, choice.runtime, choice.runtime == &hip_runtime ? ours.hip_library : NULL,
                  choice.ordinal, ours.portable, error));
    slabs_init(&made->slabs, &made->card);
    made->counter_base = counter_base_new();

    /* The test's stream is HIP's own, so ZLUDA comes after it. Closing a card that hangs would never end. */
    const attnd_status status = self_test_on_card(made, &made->card, &made->test_memory, error);
    if (status != ATTND_OK) {
        if (status != ATTND_DEVICE)
            attnd_direct_close(TAKE(made));
        return status;
    }
    if (choice.is_zluda)
        zluda_init(&made->zluda);
    *direct = TAKE(made);
    return ATTND_OK;
}

void attnd_direct_close(attnd_direct *direct)
{
    struct context previous;
    int mode = DRIVER_CAPTURE_RELAXED;

    if (!direct)
        return;
    slabs_destroy(&direct->slabs);
    card_exchange_capture_mode(&direct->card, &mode);
    if (direct->test_memory && card_enter(&direct->card, &previous, NULL) == ATTND_OK) {
        direct->card.driver.free(direct->test_memory);
        card_leave(&direct->card, &previous);
    }
    card_close(&direct->card);
    card_exchange_capture_mode(&direct->card, &mode);
    free(direct);
}

attnd_status attnd_direct_map(attnd_direct *direct, const attnd_slab *slab, void **address,
                              attnd_error *error)
{
    return slabs_map(&direct->slabs, slab, address, error);
}

void attnd_direct_unmap(attnd_direct *direct, void *address)
{
    slabs_unmap(&direct->slabs, address);
}

static attnd_status needs_daemon(const char *field, const char *instead, attnd_error *error)
{
    return error_set(error, ATTND_UNSUPPORTED, "%s: needs the daemon; in direct mode, %s", field, instead);
}

static attnd_status refuse_daemons_fields(const struct op *op, attnd_error *error)
{
    if (op->args.queue)
        return needs_daemon("queue", "the stream orders ops", error);
    if (op->args.sequences)
        return needs_daemon("sequences", "give k and v with k_lengths or a block_table", error);
    if (op->args.deadline_us)
        return needs_daemon("deadline_us", "nothing waits for an op", error);
    if (op->args.profile)
        return needs_daemon("profile", "put events on the stream", error);
    op_for_each_tensor (given, op)
        if (given->tensor.buffer || given->tensor.offset)
            return error_set(error, ATTND_INVALID,
                             "%s: has a buffer or an offset; in direct mode, put its device pointer in data",
                             given->name);
    return ATTND_OK;
}

static attnd_status plan_call(const attnd_direct *direct, const attnd_op *op, struct call *call,
                              attnd_error *error)
{
    struct op_shape shape;

    call->plan = (struct gpu_plan){0};
    TRY(op_import(&call->op, op, error));

    const bool has_addresses = page_table_has_addresses(&call->op);
    if (has_addresses)
        TRY(page_table_rewrite_op(&call->op, error));
    TRY(refuse_daemons_fields(&call->op, error));
    TRY(op_validate(&call->op, &shape, error));
    if (shape.is_empty)
        return ATTND_OK;
    lower_op(&call->op, &shape, &call->job, call->extents, NULL);
    if (has_addresses)
        page_table_rewrite_job(&call->op, &call->job);
    TRY(gpu_plan_job(&direct->card.chip.target, &call->job, &call->plan, error));
    return direct->card.is_wddm ? tdr_check_plan(&call->plan, TDR_TILE_MS, error) : ATTND_OK;
}

attnd_status attnd_direct_plan(attnd_direct *direct, const attnd_op *op, uint64_t *workspace_bytes,
                               attnd_error *error)
{
    struct call call;

    TRY(plan_call(direct, op, &call, error));
    *workspace_bytes = call.plan.workspace_bytes;
    return ATTND_OK;
}

static attnd_status check_workspace(const void *workspace, uint64_t bytes, uint64_t needed,
                                    attnd_error *error)
{
    if (needed == 0)
        return ATTND_OK;
    if (!workspace || bytes < needed)
        return error_set(error, ATTND_INVALID,
                         "workspace: has %" PRIu64 " bytes but the op needs %" PRIu64
                         "; ask attnd_direct_plan()",
                         workspace ? bytes : 0, needed);
    if ((uintptr_t)workspace % ATTND_WORKSPACE_ALIGNMENT != 0)
        return error_set(error, ATTND_INVALID, "workspace: is not aligned to %d bytes",
                         ATTND_WORKSPACE_ALIGNMENT);
    return ATTND_OK;
}

attnd_status attnd_direct_launch(attnd_direct *direct, const attnd_op *op, void *stream, void *workspace,
                                 uint64_t workspace_bytes, attnd_error *error)
{
    struct call call;
    struct context previous;
    struct stream callers;

    TRY(plan_call(direct, op, &call, error));
    TRY(op_validate_memory(&call.op, error));
    TRY(check_workspace(workspace, workspace_bytes, call.plan.workspace_bytes, error));
    if (!call.plan.method)
        return ATTND_OK;

    struct gpu_run run = {.job = &call.job, .plan = &call.plan, .workspace = (uintptr_t)workspace};
    const uint64_t budget_ns = direct->card.is_wddm ? TDR_BUDGET_NS : UINT64_MAX;

    TRY(zluda_unwrap_stream(&direct->zluda, &stream, error));
    TRY(card_enter(&direct->card, &previous, error));
    stream_init(&callers, &direct->card, stream, error);
    callers.base.counter_base = direct->counter_base;
    while (!run.done && callers.status == ATTND_OK)
        gpu_enqueue(&direct->card.chip.target, &callers.base, &run, 1, budget_ns);
    card_leave(&direct->card, &previous);
    return callers.status;
}

attnd_status attnd_direct_checksum(attnd_direct *direct, const attnd_range *ranges, uint64_t count,
                                   uint64_t *sums, void *stream, attnd_error *error)
{
    struct context previous;
    struct stream callers;

    if (count > GPU_CHECKSUM_MOST_RANGES)
        return error_set(error, ATTND_INVALID, "count: is %" PRIu64 " but may be at most %u", count,
                         GPU_CHECKSUM_MOST_RANGES);
    if (count > 0 && (!ranges || !sums))
        return error_set(error, ATTND_INVALID, "%s: is NULL", ranges ? "sums" : "ranges");
    TRY(zluda_unwrap_stream(&direct->zluda, &stream, error));
    TRY(card_enter(&direct->card, &previous, error));
    stream_init(&callers, &direct->card, stream, error);
    gpu_checksum_enqueue(&callers.base, (uintptr_t)ranges, (uint32_t)count, (uintptr_t)sums);
    card_leave(&direct->card, &previous);
    return callers.status;
}
