#include "tests/device/rig.h"

#include <math.h>
#include <string.h>
#include <sys/mman.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "os/clock.h"
#include "proto/op/error.h"
#include "proto/op/tensor.h"
#include "reference/element.h"

#define ARENA_BYTES (12 * MIB)
#define GUARD_BYTES 256
#define MAX_TENSORS 256

struct rig rig;
enum device_backend rig_backend;
struct device_options rig_options;

static attnd_tensor tensors[MAX_TENSORS];
static unsigned tensor_count;

bool rig_choose(const char *hip_library)
{
    unsigned count = 0;

    rig_options.hip_library = hip_library;
    rig_backend = BACKEND_HIP;
    if (hip_library || gpu_device_count(rig_backend, &rig_options, &count, NULL) == ATTND_OK)
        return true;
    rig_backend = BACKEND_CUDA;
    return gpu_device_count(rig_backend, &rig_options, &count, NULL) == ATTND_OK;
}

const struct runtime *rig_runtime(void)
{
    return rig_backend == BACKEND_HIP ? &hip_runtime : &cuda_runtime;
}

static char *map_arena(void)
{
    void *data = mmap(NULL, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    ck_assert_ptr_ne(data, MAP_FAILED);
    return data;
}

static attnd_status open_gpu(void)
{
    struct arena *pinned = &rig.arenas[SITE_PINNED];

    TRY(gpu_device_open(rig_backend, 0, &rig_options, &rig.gpu, &rig.error));
    TRY(rig.gpu->ops->pin(rig.gpu, pinned->data, ARENA_BYTES, &pinned->memory, &rig.error));
    return rig.gpu->ops->allocate(rig.gpu, ARENA_BYTES, &rig.arenas[SITE_CARD].memory, &rig.error);
}

attnd_status rig_open(void)
{
    rig = (struct rig){.error = ATTND_ERROR_INIT};
    tensor_count = 0;
    for (int site = 0; site < SITES; site++)
        rig.arenas[site] = (struct arena){.data = map_arena(), .twin = map_arena()};
    ASSERT_OK(cpu_device_open(&(struct device_options){.cpu_threads = 1}, &rig.cpu, &rig.error));

    const attnd_status status = open_gpu();
    if (status != ATTND_OK)
        rig_close();
    return status;
}

void rig_setup(void)
{
    ASSERT_OK(rig_open());
}

void rig_close(void)
{
    for (struct arena *arena = rig.arenas; arena < rig.arenas + SITES; arena++) {
        if (arena->memory)
            rig.gpu->ops->free(rig.gpu, arena->memory);
        munmap(arena->data, ARENA_BYTES);
        munmap(arena->twin, ARENA_BYTES);
    }
    if (rig.gpu)
        rig.gpu->ops->close(rig.gpu);
    rig.cpu->ops->close(rig.cpu);
}

void rig_clear(void)
{
    tensor_count = 0;
    for (int site = 0; site < SITES; site++)
        rig.arenas[site].used = 0;
}

int64_t rig_random(int64_t low, int64_t high)
{
    return low + (int64_t)(noise_bits(&rig.noise) % (uint64_t)(high - low + 1));
}

attnd_tensor *rig_place(enum site site, attnd_tensor tensor)
{
    struct arena *arena = &rig.arenas[site];
    struct reach reach;

    ASSERT_OK(tensor_reach("tensor", &tensor, &reach, &rig.error));
    const uint64_t bytes = ROUND_UP((uint64_t)(reach.end - reach.begin), GUARD_BYTES) + 2ULL * GUARD_BYTES;
    char *start = arena->data + arena->used;
    ck_assert(arena->used + bytes <= ARENA_BYTES && tensor_count < MAX_TENSORS);
    arena->used += bytes;

    const attnd_dtype filling = dtype_is_float(tensor.dtype) ? tensor.dtype : ATTND_FP16;
    noise_fill(&rig.noise, filling, start, bytes / dtype_size(filling));
    tensor.data = start + GUARD_BYTES - reach.begin + tensor.offset;
    tensor.offset = 0;
    tensors[tensor_count] = tensor;
    return &tensors[tensor_count++];
}

attnd_tensor *rig_dense(enum site site, attnd_dtype dtype, uint32_t rank, const int64_t *shape)
{
    return rig_place(site, attnd_tensor_dense(dtype, rank, shape));
}

attnd_tensor *rig_scattered(enum site site, attnd_dtype dtype, uint32_t rank, const int64_t *shape)
{
    attnd_tensor tensor = attnd_tensor_dense(dtype, rank, shape);
    uint32_t order[ATTND_MAX_RANK] = {0};
    int64_t stride = rig_random(0, 5) ? 1 : 2;

    for (uint32_t i = 0; i < rank; i++) {
        const uint32_t place = rig_random(0, 2) ? i : (uint32_t)rig_random(0, i);

        order[i] = order[place];
        order[place] = rank - 1 - i;
    }
    for (uint32_t i = 0; i < rank; i++) {
        tensor.strides[order[i]] = rig_random(0, 5) ? stride : -stride;
        stride = stride * shape[order[i]] + (rig_random(0, 2) ? 0 : 1 << rig_random(0, 4));
    }
    tensor.offset = (uint64_t)(rig_random(0, 2) ? 0 : rig_random(1, 7)) * dtype_size(dtype);
    return rig_place(site, tensor);
}

attnd_tensor *rig_integers(enum site site, const int32_t *values, uint32_t rank, const int64_t *shape)
{
    attnd_tensor *tensor = rig_dense(site, ATTND_INT32, rank, shape);

    memcpy(tensor->data, values, (size_t)element_count(tensor) * sizeof *values);
    return tensor;
}

static struct arena *arena_of(uint64_t address)
{
    struct arena *arena = rig.arenas;

    while (address - (uintptr_t)arena->data >= ARENA_BYTES)
        ck_assert(++arena < rig.arenas + SITES);
    return arena;
}

static void lower(attnd_op given, struct work *work)
{
    struct op op;
    struct op_shape shape;

    given.size = sizeof given;
    ASSERT_OK(op_import(&op, &given, &rig.error));
    ASSERT_OK(op_validate(&op, &shape, &rig.error));
    ck_assert(!shape.is_empty);
    lower_op(&op, &shape, &work->job, work->extents, NULL);
    work_init(work, op.args.profile);
}

void rig_lower(attnd_op op, struct work *work)
{
    lower(op, work);
    for (unsigned i = 0; i < JOB_VIEWS; i++) {
        struct view *view = job_view(&work->job, i);
        const struct arena *arena = view_is_present(view) ? arena_of(view->address) : NULL;

        if (arena == &rig.arenas[SITE_CARD]) {
            view->address += arena->memory->address - (uintptr_t)arena->data;
        } else if (arena) {
            work->extents[i].on_host = true;
            work->pinned[i] = arena->memory;
        }
    }
}

static void run_slice(struct device *device, struct work *works, unsigned count, uint64_t budget_ns)
{
    struct slice slice = {.count = count, .urgent = rig_random(0, 1), .budget_ns = budget_ns};

    for (unsigned i = 0; i < count; i++)
        slice.works[i] = &works[i];
    device->ops->launch(device, &slice);
    while (!device->ops->reap(device, &slice))
        clock_relax();
}

void rig_slice(struct work *works, unsigned count, uint64_t budget_ns)
{
    run_slice(rig.gpu, works, count, budget_ns);
}

static attnd_status run_on(struct device *device, struct work *works, unsigned count, uint64_t budget_ns)
{
    attnd_status status = ATTND_OK;

    for (unsigned i = 0; i < count; i++) {
        ASSERT_OK(device->ops->prepare(device, &works[i], &rig.error));
        ck_assert(count == 1 || (works[i].batch_key != 0 && works[i].batch_key == works->batch_key));
    }
    for (rig.slices = 0; !works->done; rig.slices++)
        run_slice(device, works, count, budget_ns);
    for (struct work *work = works; work < works + count; work++) {
        ck_assert(work->done);
        if (status == ATTND_OK && work->error.status != ATTND_OK)
            status = error_set(&rig.error, work->error.status, "%s", work->error.message);
        device->ops->release(device, work);
    }
    return status;
}

attnd_status rig_run(struct work *works, unsigned count, uint64_t budget_ns)
{
    return run_on(rig.gpu, works, count, budget_ns);
}

static attnd_status copy_bytes(uint64_t to, uint64_t from, uint64_t bytes, bool to_card)
{
    attnd_tensor src = attnd_tensor_dense(ATTND_BOOL, SHAPE((int64_t)bytes)), dst = src;
    struct work work;

    if (bytes == 0)
        return ATTND_OK;
    src.data = (void *)(uintptr_t)from;
    dst.data = (void *)(uintptr_t)to;
    lower((attnd_op){.kind = ATTND_COPY, .src = &src, .dst = &dst}, &work);
    work.extents[job_view_number(&work.job, to_card ? &work.job.src : &work.job.dst)].on_host = true;
    return rig_run(&work, 1, UINT64_MAX);
}

attnd_status rig_write(const struct memory *memory, const void *data, uint64_t bytes)
{
    return copy_bytes(memory->address, (uintptr_t)data, bytes, true);
}

attnd_status rig_read(const struct memory *memory, void *data, uint64_t bytes)
{
    return copy_bytes((uintptr_t)data, memory->address, bytes, false);
}

static char *twin_of(uint64_t address)
{
    const struct arena *arena = arena_of(address);

    return arena->twin + (address - (uintptr_t)arena->data);
}

static void run_on_twin(attnd_op op)
{
    struct work work;

    op.profile = false;
    lower(op, &work);
    for (unsigned i = 0; i < JOB_VIEWS; i++) {
        struct view *view = job_view(&work.job, i);

        if (view_is_present(view))
            view->address = (uintptr_t)twin_of(view->address);
    }
    ASSERT_OK(run_on(rig.cpu, &work, 1, UINT64_MAX));
}

/* Checks a computed output to within a few roundings of `dtype`, then takes it out of the exact comparison.
 */
static void accept_close(const attnd_tensor *tensor, attnd_dtype dtype)
{
    const double tolerance = MAX(ldexp(8, -element_digits(dtype)), 1e-5);

    for (int64_t i = 0, count = tensor ? element_count(tensor) : 0; i < count; i++) {
        const void *ours = element_address(tensor, i);
        void *theirs = twin_of((uintptr_t)ours);
        const double got = element_load(tensor->dtype, ours), wanted = element_load(tensor->dtype, theirs);

        if (got != wanted && !(fabs(got - wanted) <= tolerance * MAX(fabs(wanted), 1)))
            ck_abort_msg("element %lld is %g, not %g", (long long)i, got, wanted);
        memcpy(theirs, ours, dtype_size(tensor->dtype));
    }
}

static void accept_outputs(const attnd_op *op)
{
    if (op->kind == ATTND_MERGE) {
        accept_close(op->out, op->out->dtype);
        accept_close(op->lse, ATTND_FP32);
        accept_close(op->stats, ATTND_FP32);
    } else if (op->kind == ATTND_FORWARD) {
        accept_close(op->out, op->k->dtype);
        accept_close(op->lse, op->k->dtype);
    }
}

static void compare_arenas(void)
{
    for (int site = 0; site < SITES; site++) {
        const struct arena *arena = &rig.arenas[site];

        for (uint64_t i = 0; i < arena->used; i++)
            if (arena->data[i] != arena->twin[i])
                ck_abort_msg("byte %llu of site %d differs from the CPU's", (unsigned long long)i, site);
    }
}

attnd_status rig_check(const attnd_op *ops, unsigned count, uint64_t budget_ns)
{
    const struct arena *card = &rig.arenas[SITE_CARD];
    AUTO_FREE struct work *works = calloc(count, sizeof *works);

    ck_assert_ptr_nonnull(works);
    for (int site = 0; site < SITES; site++)
        memcpy(rig.arenas[site].twin, rig.arenas[site].data, rig.arenas[site].used);
    for (unsigned i = 0; i < count; i++) {
        run_on_twin(ops[i]);
        rig_lower(ops[i], &works[i]);
    }

    TRY(rig_write(card->memory, card->data, card->used));
    TRY(rig_run(works, count, budget_ns));
    const unsigned slices = rig.slices;
    TRY(rig_read(card->memory, card->data, card->used));
    rig.slices = slices;

    for (unsigned i = 0; i < count; i++)
        accept_outputs(&ops[i]);
    compare_arenas();
    return ATTND_OK;
}

int rig_main(Suite *suite, bool in_process)
{
    SRunner *runner = srunner_create(suite);

    if (in_process)
        srunner_set_fork_status(runner, CK_NOFORK);
    srunner_run_all(runner, CK_ENV);

    const int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
