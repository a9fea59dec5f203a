/* The CPU as a device. It computes inside launch, in the clients' own memory. */
#include <stdio.h>
#include <stdlib.h>

#include "base/cleanup.h"
#include "daemon/device/device.h"
#include "kernels/cpu/processor.h"
#include "kernels/cpu/runner.h"
#include "os/clock.h"
#include "os/memory.h"
#include "os/shm.h"
#include "os/system.h"
#include "proto/op/error.h"

#define SLICE_NS (500 * NS_PER_US)

#define EXPORT_GRANULE (4 * KIB)

/* Any two works can share one call of the team, so all short ones have the same key. */
#define BATCH_KEY 1
#define BATCH_BELOW_NS SLICE_NS

struct cpu_device {
    struct device device;
    const struct cpu_isa *isa;
    struct cpu_runner runner;
};

static struct cpu_device *cpu_of(struct device *device)
{
    return CONTAINER_OF(device, struct cpu_device, device);
}

static attnd_status cpu_allocate(struct device *device, uint64_t bytes, struct memory **memory,
                                 attnd_error *error)
{
    AUTO_FREE struct memory *made = malloc(sizeof(*made));

    (void)device;
    if (!made)
        return error_no_memory(error);
    void *address = os_pages_new(MAX(bytes, 1));
    if (!address)
        return error_from_errno(error, "cannot allocate %llu bytes on the CPU", (unsigned long long)bytes);
    *made = (struct memory){MEMORY_DEVICE, (uintptr_t)address, bytes};
    *memory = TAKE(made);
    return ATTND_OK;
}

static attnd_status cpu_allocate_exported(struct device *device, uint64_t bytes, struct memory **memory,
                                          os_handle *fd, attnd_error *error)
{
    AUTO_FREE struct memory *made = malloc(sizeof(*made));
    AUTO_CLOSE os_handle shm = OS_NO_HANDLE;
    char *address;

    (void)device;
    if (!made)
        return error_no_memory(error);
    TRY(shm_new(bytes, &shm, error));
    TRY(shm_map(shm, bytes, &address, error));
    *made = (struct memory){MEMORY_EXPORTED, (uintptr_t)address, bytes};
    *memory = TAKE(made);
    *fd = os_take(&shm);
    return ATTND_OK;
}

static void cpu_free(struct device *device, struct memory *memory)
{
    (void)device;
    if (memory->kind == MEMORY_EXPORTED)
        shm_unmap((char *)(uintptr_t)memory->address, memory->bytes);
    else
        os_pages_free((void *)(uintptr_t)memory->address, MAX(memory->bytes, 1));
    free(memory);
}

static attnd_status cpu_copy(struct device *device, const struct byte_copies *copies, attnd_error *error)
{
    (void)device, (void)error;
    for (const struct byte_copy *copy = copies->list; copy < copies->list + copies->count; copy++)
        memcpy((void *)(uintptr_t)copy->to, (const void *)(uintptr_t)copy->from, copy->bytes);
    return ATTND_OK;
}

static void cpu_trim(struct device *device)
{
    scratch_pool_trim(&cpu_of(device)->runner.scratch);
}

static attnd_status cpu_prepare(struct device *device, struct work *work, attnd_error *error)
{
    struct cpu_device *cpu = cpu_of(device);
    AUTO_FREE struct cpu_run *run = malloc(sizeof *run);

    if (!run)
        return error_no_memory(error);
    TRY(cpu_plan_make(&run->plan, &work->job, cpu->isa, cpu->runner.threads, error));
    cpu_run_init(run);

    work->cost_ns = run->plan.cost_ns;
    work->batch_key = work->cost_ns < BATCH_BELOW_NS && !work->profile ? BATCH_KEY : 0;
    work->scratch_bytes = cpu_run_scratch_bytes(run, &cpu->runner);
    work->profile_ns = 0;
    work->state = TAKE(run);
    return ATTND_OK;
}

static void cpu_launch(struct device *device, struct slice *slice)
{
    struct cpu_run *runs[SLICE_MAX_WORKS];
    attnd_error *error = &slice->works[0]->error;
    uint64_t start = clock_ns(), deadline = start + MIN(slice->budget_ns, CLOCK_NEVER - start);

    for (unsigned i = 0; i < slice->count; i++)
        runs[i] = slice->works[i]->state;
    attnd_status status = cpu_runner_run(&cpu_of(device)->runner, runs, slice->count, deadline, error);

    for (unsigned i = 0; i < slice->count; i++) {
        struct work *work = slice->works[i];

        work->done = status != ATTND_OK || cpu_run_is_done(runs[i]);
        if (status != ATTND_OK && i > 0)
            work->error = *error;
        if (work->profile)
            work->profile_ns += clock_ns() - start;
    }
}

static bool cpu_reap(struct device *device, struct slice *slice)
{
    (void)device, (void)slice;
    return true;
}

static void cpu_release(struct device *device, struct work *work)
{
    cpu_run_deinit(work->state, &cpu_of(device)->runner);
    free(TAKE(work->state));
}

static void cpu_close(struct device *device)
{
    cpu_runner_deinit(&cpu_of(device)->runner);
    free(cpu_of(device));
}

static const struct device_ops cpu_ops = {
    .allocate = cpu_allocate,
    .allocate_exported = cpu_allocate_exported,
    .free = cpu_free,
    .trim = cpu_trim,
    .copy = cpu_copy,
    .prepare = cpu_prepare,
    .launch = cpu_launch,
    .reap = cpu_reap,
    .release = cpu_release,
    .close = cpu_close,
};

attnd_status cpu_device_open(const struct device_options *options, struct device **device, attnd_error *error)
{
    AUTO_FREE struct cpu_device *cpu = calloc(1, sizeof(*cpu));

    if (!cpu)
        return error_no_memory(error);
    TRY(cpu_isa_choose(&cpu->isa, error));
    TRY(cpu_runner_init(&cpu->runner, options->cpu_threads, error));
    cpu->device.ops = &cpu_ops;
    cpu->device.info = (struct device_info){
        .name = "cpu",
        .memory_bytes = os_memory_bytes(),
        .shares_host_memory = true,
        .pin_from_bytes = UINT64_MAX,
        .export_granule = OS_SHARES_BY_DESCRIPTOR && !options->exports_nothing ? EXPORT_GRANULE : 0,
        .slice_ns = SLICE_NS,
        .depth = 1,
    };
    processor_name(cpu->device.info.model, sizeof(cpu->device.info.model));
    snprintf(cpu->device.info.arch, sizeof(cpu->device.info.arch), "%s", cpu->isa->name);
    *device = &TAKE(cpu)->device;
    return ATTND_OK;
}
