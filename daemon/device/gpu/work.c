#include "daemon/device/gpu/work.h"

#include <string.h>

#include "base/cleanup.h"
#include "daemon/device/gpu/transfer.h"
#include "driver/tdr.h"
#include "os/clock.h"
#include "proto/op/error.h"
#include "proto/op/limit.h"

/* So that a full batch fits a slot. */
#define INLINE_BYTES (SLOT_TENSOR_BYTES / SLICE_MAX_WORKS)

/* A shorter slice would spend most of its time on its launch. */
#define SHORTEST_SLICE_NS 10000

enum phase {
    PHASE_NEW,
    PHASE_SEND,
    PHASE_RUN,
    PHASE_FETCH,
    PHASE_DONE,
    PHASE_FAILED, /* by itself, and the work's error says why */
};

struct gpu_work {
    struct job job;
    struct gpu_plan plan;
    struct gpu_run run;
    enum phase phase;
    bool is_inline;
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
    return ROUND_UP(bytes, SLOT_ALIGNMENT);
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

static void plan_transfers(struct gpu_work *state, const struct work *work, uint64_t views, bool integrated)
{
    for (; views; views &= views - 1) {
        const unsigned number = (unsigned)__builtin_ctzll(views);
        const struct extent *extent = &work->extents[number];
        struct view *view = job_view(&state->job, number);

        if (integrated && work->pinned[number]) {
            view->address = mapping_on_card(mapping_of(work->pinned[number]), view->address);
            continue;
        }

        struct transfer *transfer = &state->transfers[state->count++];
        transfer_plan(transfer, view, number, extent, work->pinned[number]);
        state->access |= extent->access;
        state->stage_bytes += aligned(transfer->stage.bytes);
    }
}

static bool have_same_strides(const struct job *job)
{
    const struct view *src = &job->src, *dst = &job->dst;

    return (job->count == 1 || src->batch == dst->batch) && (job->heads == 1 || src->head == dst->head) &&
           (job->seq_q == 1 || src->row == dst->row) && (job->dim == 1 || src->column == dst->column);
}

/* A copy's side on the card can be the stage itself, if the two are laid out alike. */
static bool stage_in_place(struct gpu_work *state)
{
    struct job *job = &state->job;
    struct transfer *transfer = state->transfers;

    if (job->kind != JOB_COPY || state->count != 1 || !have_same_strides(job))
        return false;

    const struct view *on_card = job_view(job, transfer->view) == &job->src ? &job->dst : &job->src;
    const uint64_t start = on_card->address - transfer->stage.origin;
    if (start % transfer->stage.copy.unit != 0)
        return false;
    transfer->stage.copy.dst = start;
    state->phase = on_card == &job->dst ? PHASE_SEND : PHASE_FETCH;
    return true;
}

static uint64_t transfers_ns(const struct gpu_work *state)
{
    uint64_t ns = 0;

    for (unsigned i = 0; i < state->count; i++)
        ns += transfer_cost_ns(&state->transfers[i]);
    return ns;
}

/* The backward pass may write an output many times, which is too slow across the bus. */
static bool fits_inline(const struct gpu_work *state, const struct work *work)
{
    return state->stage_bytes <= INLINE_BYTES && state->plan.cost_ns <= GPU_SLICE_NS && !work->profile &&
           state->job.kind != JOB_BACKWARD;
}

static uint64_t scratch_bytes(const struct gpu_work *state)
{
    return aligned(state->plan.workspace_bytes) +
           (state->is_inline || state->bare_copy ? 0 : state->stage_bytes);
}

/* Stages are always placed aligned, so the plan can be made before they have addresses. */
attnd_status gpu_work_prepare(const struct card *card, struct work *work, attnd_error *error)
{
    const uint64_t views = host_views(work);
    AUTO_FREE struct gpu_work *state =
        malloc(sizeof *state + (size_t)__builtin_popcountll(views) * sizeof(struct transfer));

    if (!state)
        return error_no_memory(error);
    state->job = work->job;
    memset(&state->plan, 0, sizeof *state - offsetof(struct gpu_work, plan));
    plan_transfers(state, work, views, card->chip.integrated);
    TRY(gpu_plan_job(&card->chip.target, &state->job, &state->plan, error));
    TRY(tdr_check_plan(&state->plan, tdr_tile_limit_ms(card->is_wddm), error));
    state->run = (struct gpu_run){.job = &state->job, .plan = &state->plan};
    state->is_inline = fits_inline(state, work);
    state->bare_copy = !state->is_inline && stage_in_place(state);

    work->batch_key = state->is_inline ? state->plan.batch_key : 0;
    work->cost_ns = state->plan.cost_ns + (state->is_inline ? 0 : transfers_ns(state));
    work->scratch_bytes = scratch_bytes(state);
    work->done = false;
    work->profile_ns = work->copy_in_ns = work->copy_out_ns = 0;
    work->state = TAKE(state);
    return ATTND_OK;
}

void gpu_work_release(struct pool *pool, struct work *work)
{
    AUTO_FREE struct gpu_work *state = TAKE(work->state);

    if (state)
        pool_give(pool, state->scratch);
}

attnd_status gpu_work_take_scratch(struct pool *pool, struct work *work, attnd_error *error)
{
    struct gpu_work *state = work->state;

    if (state->scratch || scratch_bytes(state) == 0)
        return ATTND_OK;
    TRY(pool_take(pool, scratch_bytes(state), &state->scratch, error));
    state->run.workspace = state->scratch->memory.address;
    return ATTND_OK;
}

/* A work for which there is no memory fails alone, whoever shares its slice. */
static bool take_scratch(struct work *work, struct pool *pool)
{
    if (gpu_work_take_scratch(pool, work, &work->error) == ATTND_OK)
        return true;
    ((struct gpu_work *)work->state)->phase = PHASE_FAILED;
    return false;
}

static void place(struct gpu_work *state, struct transfer *transfer, uint64_t address)
{
    transfer->stage.copy.dst = address;
    job_view(&state->job, transfer->view)->address += address;
}

static void launch_inline(struct gpu_slot *slot, const struct slice *slice)
{
    struct gpu_run runs[SLICE_MAX_WORKS];
    unsigned count = 0;

    for (unsigned i = 0; i < slice->count; i++) {
        struct gpu_work *state = slice->works[i]->state;

        if (!take_scratch(slice->works[i], slot->pool))
            continue;
        for (struct transfer *transfer = state->transfers; transfer < state->transfers + state->count;
             transfer++)
            place(state, transfer, transfer_stage_inline(transfer, slot));
        state->phase = PHASE_DONE;
        runs[count++] = state->run;
    }
    if (count == 0)
        return;
    do
        gpu_enqueue(&slot->stream.card->chip.target, &slot->stream.base, runs, count, UINT64_MAX);
    while (count == 1 && !runs->done && slot->stream.status == ATTND_OK);
}

static void start_phases(struct work *work, struct pool *pool)
{
    struct gpu_work *state = work->state;

    if (!take_scratch(work, pool))
        return;

    uint64_t address = state->run.workspace + aligned(state->plan.workspace_bytes);
    for (unsigned i = 0; i < state->count; i++) {
        place(state, &state->transfers[i], address);
        address += aligned(state->transfers[i].stage.bytes);
    }
    state->phase = PHASE_SEND;
}

/* In the phase PHASE_SEND or PHASE_FETCH. Returns whether the last transfer has gone. */
static bool advance_transfers(struct gpu_work *state, struct gpu_slot *slot, uint64_t *budget_ns)
{
    const bool sends = state->phase == PHASE_SEND,
               copies = state->access & (sends ? ACCESS_READ : ACCESS_WRITE);
    const enum timer timer = sends ? TIMER_COPY_IN : TIMER_COPY_OUT;

    if (copies)
        slot_start_timer(slot, timer);
    while (state->next < state->count &&
           (sends ? transfer_send : transfer_fetch)(&state->transfers[state->next], slot, budget_ns))
        state->next++;
    if (copies)
        slot_stop_timer(slot, timer);
    if (state->next < state->count)
        return false;
    state->next = 0;
    return true;
}

static bool advance_kernels(struct work *work, struct gpu_slot *slot, uint64_t *budget_ns,
                            uint64_t flush_bytes)
{
    struct gpu_work *state = work->state;

    /* The flush also keeps the card busy while the host enqueues what follows, so no launch is timed. */
    if (work->profile) {
        slot_flush_caches(slot, flush_bytes);
        slot_start_timer(slot, TIMER_KERNELS);
    }
    gpu_enqueue(&slot->stream.card->chip.target, &slot->stream.base, &state->run, 1, *budget_ns);
    if (work->profile)
        slot_stop_timer(slot, TIMER_KERNELS);
    *budget_ns -= MIN(*budget_ns, state->plan.cost_ns);
    return state->run.done;
}

static void launch_phases(struct gpu_slot *slot, struct work *work, uint64_t budget_ns, uint64_t flush_bytes)
{
    struct gpu_work *state = work->state;
    uint64_t left_ns = budget_ns;

    if (state->phase == PHASE_NEW)
        start_phases(work, slot->pool);
    if (state->phase == PHASE_SEND && advance_transfers(state, slot, &left_ns))
        state->phase = state->bare_copy ? PHASE_DONE : PHASE_RUN;
    /* A small remainder of the budget would cut the kernels into a launch too small to fill the card. */
    if (state->phase == PHASE_RUN && left_ns >= budget_ns / 2 &&
        advance_kernels(work, slot, &left_ns, flush_bytes))
        state->phase = PHASE_FETCH;
    if (state->phase == PHASE_FETCH && advance_transfers(state, slot, &left_ns))
        state->phase = PHASE_DONE;
}

void gpu_work_launch(struct gpu_slot *slot, const struct slice *slice, uint64_t flush_bytes)
{
    const struct gpu_work *first = slice->works[0]->state;

    /* With nothing in the bounce area, even an inline work can stop where the budget ends. */
    if (slice->count > 1 || (first->is_inline && first->count > 0))
        launch_inline(slot, slice);
    else
        launch_phases(slot, slice->works[0], MAX(slice->budget_ns, SHORTEST_SLICE_NS), flush_bytes);
}

static void complete(struct work *work, const struct stream *stream)
{
    struct gpu_work *state = work->state;

    if (stream->status == ATTND_DEVICE || (stream->status != ATTND_OK && state->phase != PHASE_FAILED)) {
        error_set(&work->error, stream->status, "%s", stream->error->message);
        state->phase = PHASE_FAILED;
    }
    if (state->phase != PHASE_FAILED) {
        for (unsigned i = 0; i < state->count; i++)
            transfer_deliver(&state->transfers[i]);
        work->error.status = ATTND_OK;
    }
    work->done = state->phase == PHASE_DONE || state->phase == PHASE_FAILED;
}

void gpu_work_complete(struct gpu_slot *slot, const struct slice *slice)
{
    struct work *first = slice->works[0];

    first->copy_in_ns += slot_read_timer(slot, TIMER_COPY_IN);
    first->profile_ns += slot_read_timer(slot, TIMER_KERNELS);
    first->copy_out_ns += slot_read_timer(slot, TIMER_COPY_OUT);
    for (unsigned i = 0; i < slice->count; i++)
        complete(slice->works[i], &slot->stream);
}
