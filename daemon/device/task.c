#include "daemon/device/task.h"

#include <string.h>

#include "base/cleanup.h"
#include "daemon/device/transfer.h"
#include "os/clock.h"
#include "proto/op/error.h"
#include "proto/op/limit.h"

/* So that a full batch fits a lane. */
#define BRIEF_BYTES (LANE_TENSOR_BYTES / SLICE_MAX_WORKS)

/* Less than this would go on little but the slice's own launch. */
#define SHORTEST_SLICE_NS 10000

enum phase {
    PHASE_NEW,
    PHASE_SEND,
    PHASE_RUN,
    PHASE_FETCH,
    PHASE_DONE,
    PHASE_FAILED, /* by itself, and the work's error says why */
};

struct task {
    struct job job;
    struct gpu_plan plan;
    struct gpu_run run;
    enum phase phase;
    bool brief;
    bool bare_copy; /* a copy that its one transfer does all of */

    uint8_t access; /* of all its transfers */
    uint64_t stage_bytes;
    struct block *scratch; /* the workspace, then the stages */

    unsigned next; /* the transfer that the phase has reached */
    unsigned count;
    struct transfer transfers[];
};

static uint64_t aligned(uint64_t bytes)
{
    return ROUND_UP(bytes, LANE_ALIGNMENT);
}

static bool is_empty(const struct extent *extent)
{
    return extent->shape[0] == 0 || extent->shape[1] == 0 || extent->shape[2] == 0 || extent->shape[3] == 0;
}

/* A bit for each view that has elements in host memory. */
static uint64_t host_views(struct work *work)
{
    _Static_assert(JOB_VIEWS <= 64, "a view needs a bit");
    uint64_t views = 0;

    for (unsigned i = 0; i < JOB_VIEWS; i++)
        if (work->extents[i].on_host && view_is_present(job_view(&work->job, i)) &&
            !is_empty(&work->extents[i]))
            views |= 1ULL << i;
    return views;
}

static void plan_transfers(struct task *task, const struct work *work, uint64_t views, bool integrated)
{
    for (; views; views &= views - 1) {
        const unsigned number = (unsigned)__builtin_ctzll(views);
        const struct extent *extent = &work->extents[number];
        struct view *view = job_view(&task->job, number);

        if (integrated && work->pinned[number]) {
            view->address = loan_on_card(loan_of(work->pinned[number]), view->address);
            continue;
        }

        struct transfer *transfer = &task->transfers[task->count++];
        transfer_plan(transfer, view, number, extent, work->pinned[number]);
        task->access |= extent->access;
        task->stage_bytes += aligned(transfer->stage.bytes);
    }
}

static bool lie_alike(const struct job *job)
{
    const struct view *src = &job->src, *dst = &job->dst;

    return (job->count == 1 || src->batch == dst->batch) && (job->heads == 1 || src->head == dst->head) &&
           (job->seq_q == 1 || src->row == dst->row) && (job->dim == 1 || src->column == dst->column);
}

/* A copy's side on the card can be the stage itself, if the two are laid out alike. */
static bool stage_in_place(struct task *task)
{
    struct job *job = &task->job;
    struct transfer *transfer = task->transfers;

    if (job->kind != JOB_COPY || task->count != 1 || !lie_alike(job))
        return false;

    const struct view *on_card = job_view(job, transfer->view) == &job->src ? &job->dst : &job->src;
    const uint64_t start = on_card->address - transfer->stage.origin;
    if (start % transfer->stage.copy.unit != 0)
        return false;
    transfer->stage.copy.dst = start;
    task->phase = on_card == &job->dst ? PHASE_SEND : PHASE_FETCH;
    return true;
}

static uint64_t transfers_ns(const struct task *task)
{
    uint64_t ns = 0;

    for (unsigned i = 0; i < task->count; i++)
        ns += transfer_cost_ns(&task->transfers[i]);
    return ns;
}

/* The backward pass may go back to an output too often to have it across the bus. */
static bool is_brief(const struct task *task, const struct work *work)
{
    return task->stage_bytes <= BRIEF_BYTES && task->plan.cost_ns <= TASK_SLICE_NS && !work->profile &&
           task->job.kind != JOB_BACKWARD;
}

static uint64_t scratch_bytes(const struct task *task)
{
    return aligned(task->plan.workspace_bytes) + (task->brief || task->bare_copy ? 0 : task->stage_bytes);
}

/* Stages are aligned wherever they come to lie, so their origins serve to plan with. */
attnd_status task_prepare(const struct card *card, struct work *work, attnd_error *error)
{
    const uint64_t views = host_views(work);
    AUTO_FREE struct task *task =
        malloc(sizeof *task + (size_t)__builtin_popcountll(views) * sizeof(struct transfer));

    if (!task)
        return error_no_memory(error);
    task->job = work->job;
    memset(&task->plan, 0, sizeof *task - offsetof(struct task, plan));
    plan_transfers(task, work, views, card->chip.integrated);
    TRY(gpu_plan_job(&card->chip.target, &task->job, &task->plan, error));
    if (task->plan.least_ns > LIMIT_GPU_TILE_MS * NS_PER_MS)
        return error_set(error, ATTND_UNSUPPORTED,
                         "k: one tile of this op would hold the GPU for about %.0f ms, and the limit is %d; "
                         "split it into shorter sequences, and merge the results",
                         (double)task->plan.least_ns / NS_PER_MS, LIMIT_GPU_TILE_MS);
    task->run = (struct gpu_run){.job = &task->job, .plan = &task->plan};
    task->brief = is_brief(task, work);
    task->bare_copy = !task->brief && stage_in_place(task);

    work->batch_key = task->brief ? task->plan.batch_key : 0;
    work->cost_ns = task->plan.cost_ns + (task->brief ? 0 : transfers_ns(task));
    work->scratch_bytes = scratch_bytes(task);
    work->done = false;
    work->profile_ns = work->copy_in_ns = work->copy_out_ns = 0;
    work->state = TAKE(task);
    return ATTND_OK;
}

void task_release(struct pool *pool, struct work *work)
{
    AUTO_FREE struct task *task = TAKE(work->state);

    if (task)
        pool_give(pool, task->scratch);
}

/* A work for which there is no memory fails alone, whoever shares its slice. */
static bool take_scratch(struct work *work, struct pool *pool)
{
    struct task *task = work->state;

    if (scratch_bytes(task) == 0)
        return true;
    if (pool_take(pool, scratch_bytes(task), &task->scratch, &work->error) != ATTND_OK) {
        task->phase = PHASE_FAILED;
        return false;
    }
    task->run.workspace = task->scratch->memory.address;
    return true;
}

static void place(struct task *task, struct transfer *transfer, uint64_t address)
{
    transfer->stage.copy.dst = address;
    job_view(&task->job, transfer->view)->address += address;
}

static void launch_brief(struct lane *lane, const struct slice *slice)
{
    struct gpu_run runs[SLICE_MAX_WORKS];
    unsigned count = 0;

    for (unsigned i = 0; i < slice->count; i++) {
        struct task *task = slice->works[i]->state;

        if (!take_scratch(slice->works[i], lane->pool))
            continue;
        for (struct transfer *transfer = task->transfers; transfer < task->transfers + task->count;
             transfer++)
            place(task, transfer, transfer_lodge(transfer, lane));
        task->phase = PHASE_DONE;
        runs[count++] = task->run;
    }
    if (count == 0)
        return;
    do
        runs->plan->method->enqueue(&lane->stream.card->chip.target, &lane->stream.base, runs, count,
                                    UINT64_MAX);
    while (count == 1 && !runs->done && lane->stream.status == ATTND_OK);
}

static void start_phases(struct work *work, struct pool *pool)
{
    struct task *task = work->state;

    if (!take_scratch(work, pool))
        return;

    uint64_t address = task->run.workspace + aligned(task->plan.workspace_bytes);
    for (unsigned i = 0; i < task->count; i++) {
        place(task, &task->transfers[i], address);
        address += aligned(task->transfers[i].stage.bytes);
    }
    task->phase = PHASE_SEND;
}

/* In the phase PHASE_SEND or PHASE_FETCH. Returns whether the last transfer has gone. */
static bool advance_transfers(struct task *task, struct lane *lane, uint64_t *budget_ns)
{
    const bool sends = task->phase == PHASE_SEND,
               copies = task->access & (sends ? ACCESS_READ : ACCESS_WRITE);
    const enum timer timer = sends ? TIMER_COPY_IN : TIMER_COPY_OUT;

    if (copies)
        lane_start_timer(lane, timer);
    while (task->next < task->count &&
           (sends ? transfer_send : transfer_fetch)(&task->transfers[task->next], lane, budget_ns))
        task->next++;
    if (copies)
        lane_stop_timer(lane, timer);
    if (task->next < task->count)
        return false;
    task->next = 0;
    return true;
}

static bool advance_kernels(struct work *work, struct lane *lane, uint64_t *budget_ns, uint64_t flush_bytes)
{
    struct task *task = work->state;

    /* The flush also keeps the card busy while the host enqueues what follows, so no launch is timed. */
    if (work->profile) {
        lane_flush_caches(lane, flush_bytes);
        lane_start_timer(lane, TIMER_KERNELS);
    }
    task->plan.method->enqueue(&lane->stream.card->chip.target, &lane->stream.base, &task->run, 1,
                               *budget_ns);
    if (work->profile)
        lane_stop_timer(lane, TIMER_KERNELS);
    *budget_ns -= MIN(*budget_ns, task->plan.cost_ns);
    return task->run.done;
}

static void launch_phases(struct lane *lane, struct work *work, uint64_t budget_ns, uint64_t flush_bytes)
{
    struct task *task = work->state;
    uint64_t left_ns = budget_ns;

    if (task->phase == PHASE_NEW)
        start_phases(work, lane->pool);
    if (task->phase == PHASE_SEND && advance_transfers(task, lane, &left_ns))
        task->phase = task->bare_copy ? PHASE_DONE : PHASE_RUN;
    /* A sliver of a budget would cut the kernels into a launch too small to fill the card. */
    if (task->phase == PHASE_RUN && left_ns >= budget_ns / 2 &&
        advance_kernels(work, lane, &left_ns, flush_bytes))
        task->phase = PHASE_FETCH;
    if (task->phase == PHASE_FETCH && advance_transfers(task, lane, &left_ns))
        task->phase = PHASE_DONE;
}

void task_launch(struct lane *lane, const struct slice *slice, uint64_t flush_bytes)
{
    const struct task *first = slice->works[0]->state;

    /* With nothing in the bounce area, even a brief task can stop where the budget ends. */
    if (slice->count > 1 || (first->brief && first->count > 0))
        launch_brief(lane, slice);
    else
        launch_phases(lane, slice->works[0], MAX(slice->budget_ns, SHORTEST_SLICE_NS), flush_bytes);
}

static void settle(struct work *work, const struct stream *stream)
{
    struct task *task = work->state;

    if (stream->status == ATTND_DEVICE || (stream->status != ATTND_OK && task->phase != PHASE_FAILED)) {
        error_set(&work->error, stream->status, "%s", stream->error->message);
        task->phase = PHASE_FAILED;
    }
    if (task->phase != PHASE_FAILED) {
        for (unsigned i = 0; i < task->count; i++)
            transfer_deliver(&task->transfers[i]);
        work->error.status = ATTND_OK;
    }
    work->done = task->phase == PHASE_DONE || task->phase == PHASE_FAILED;
}

void task_settle(struct lane *lane, const struct slice *slice)
{
    struct work *first = slice->works[0];

    first->copy_in_ns += lane_read_timer(lane, TIMER_COPY_IN);
    first->profile_ns += lane_read_timer(lane, TIMER_KERNELS);
    first->copy_out_ns += lane_read_timer(lane, TIMER_COPY_OUT);
    for (unsigned i = 0; i < slice->count; i++)
        settle(slice->works[i], &lane->stream);
}
