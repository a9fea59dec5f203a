#include "daemon/engine/worker.h"

#include <errno.h>
#include <semaphore.h>
#include <stdlib.h>

#include "daemon/engine/prepared.h"
#include "daemon/engine/queue.h"
#include "daemon/engine/self_test.h"
#include "daemon/kv/tier.h"
#include "os/clock.h"
#include "os/thread.h"
#include "proto/op/error.h"

/* A slice younger than this is polled in a spin. An older one is polled between short sleeps. */
#define SPIN_NS (2 * NS_PER_MS)
#define POLL_INTERVAL_NS (50 * NS_PER_US)

/* A spinning worker offers its core this often, in case a client that it waits for needs it. */
#define SPINS_PER_YIELD 64

#define TRIM_AFTER_NS NS_PER_S

void worker_post(struct worker *worker, struct task *task)
{
    mailbox_post(&worker->inbox, &task->link);
}

void worker_cancel(struct worker *worker, struct task *task)
{
    atomic_store(&task->cancelled, true);
    atomic_store(&worker->has_cancellations, true);
    mailbox_post_all(&worker->inbox, NULL);
}

void worker_note_error(struct worker *worker, const attnd_error *error)
{
    if (error->status != ATTND_DEVICE || worker_is_lost(worker))
        return;
    error_set(&worker->loss, ATTND_DEVICE, "%s", error->message);
    atomic_store(&worker->is_lost, true);
}

static attnd_status worker_report_hang(const struct worker *worker, attnd_error *error)
{
    return error_set(error, ATTND_DEVICE, "%s hangs: it has not answered for %g s (--hang-timeout)",
                     worker->device->info.name, (double)worker->hang_ns / NS_PER_S);
}

attnd_status worker_check_health(struct worker *worker, uint64_t since_ns, uint64_t now, attnd_error *error)
{
    uint64_t awake_since = counter_get(&worker->awake_since);

    if (worker_is_lost(worker))
        return error_set(error, ATTND_DEVICE, "%s", worker->loss.message);
    if (awake_since && now > MAX(awake_since, since_ns) + worker->hang_ns)
        return worker_report_hang(worker, error);
    return ATTND_OK;
}

void worker_finish(struct worker *worker, struct task *task)
{
    worker_note_error(worker, &task->error);
    list_append(&worker->finished, &task->link);
}

static void worker_share_time(struct worker *worker)
{
    uint64_t elapsed = worker->now - worker->billed_until;

    worker->billed_until = worker->now;
    list_for_each (struct dispatch, dispatch, &worker->in_flight, link)
        dispatch->device_ns += elapsed / worker->in_flight_count;
}

static enum capacity worker_capacity(const struct worker *worker)
{
    unsigned urgent = 0;

    list_for_each (struct dispatch, dispatch, &worker->in_flight, link)
        urgent += dispatch->slice.urgent;
    return scheduler_capacity(&worker->scheduler, worker->in_flight_count, urgent);
}

/* Drops the works that cannot start after all. */
static void dispatch_start(struct dispatch *dispatch)
{
    struct slice *slice = &dispatch->slice;
    unsigned count = slice->count;

    slice->count = 0;
    for (unsigned i = 0; i < count; i++) {
        struct queue *queue = CONTAINER_OF(dispatch->entries[i], struct queue, entry);

        if (op_task_start(queue_op(queue), count) == ATTND_OK) {
            dispatch->entries[slice->count] = &queue->entry;
            slice->works[slice->count++] = slice->works[i];
        } else {
            queue_resume(queue, 0);
        }
    }
}

static bool worker_launch(struct worker *worker)
{
    struct dispatch *dispatch = list_first(&worker->free, struct dispatch, link);

    if (!dispatch || !scheduler_pick(&worker->scheduler, worker_capacity(worker), worker->now,
                                     &dispatch->slice, dispatch->entries))
        return false;

    worker->now = clock_ns();
    dispatch_start(dispatch);
    if (dispatch->slice.count == 0 || worker_is_lost(worker))
        return true;
    worker_share_time(worker);
    dispatch->launched_ns = worker->now;
    dispatch->device_ns = 0;
    list_remove(&dispatch->link);
    list_append(&worker->in_flight, &dispatch->link);
    worker->in_flight_count++;
    counter_add(&worker->usage.launches, 1);
    worker->device->ops->launch(worker->device, &dispatch->slice);
    return true;
}

/* Works that shared a slice pay in proportion to their estimated costs. */
static void dispatch_complete(struct worker *worker, struct dispatch *dispatch)
{
    const struct slice *slice = &dispatch->slice;
    double total_cost = 0;

    worker_share_time(worker);
    list_remove(&dispatch->link);
    list_append(&worker->free, &dispatch->link);
    worker->in_flight_count--;

    for (unsigned i = 0; i < slice->count; i++) {
        total_cost += (double)slice->works[i]->cost_ns + 1;
        worker_note_error(worker, &slice->works[i]->error);
    }
    for (unsigned i = 0; i < slice->count && !worker_is_lost(worker); i++) {
        double part = ((double)slice->works[i]->cost_ns + 1) / total_cost;

        queue_resume(CONTAINER_OF(dispatch->entries[i], struct queue, entry),
                     (uint64_t)((double)dispatch->device_ns * part));
    }
}

static bool worker_reap(struct worker *worker)
{
    bool any = false;

    list_for_each_safe (struct dispatch, dispatch, &worker->in_flight, link) {
        if (worker_is_lost(worker))
            break;
        if (worker->device->ops->reap(worker->device, &dispatch->slice)) {
            dispatch_complete(worker, dispatch);
            any = true;
        } else if (worker->now - dispatch->launched_ns > worker->hang_ns) {
            attnd_error hang = ATTND_ERROR_INIT;

            worker_report_hang(worker, &hang);
            worker_note_error(worker, &hang);
        }
    }
    return any;
}

static bool worker_take_tasks(struct worker *worker)
{
    struct list tasks;

    list_init(&tasks);
    if (!mailbox_take(&worker->inbox, &tasks))
        return false;
    list_for_each_safe (struct task, task, &tasks, link) {
        if (worker_is_lost(worker))
            break;
        list_remove(&task->link);
        if (task->queue)
            queue_add(task->queue, task);
        else if (task->run(task) != ATTND_PENDING)
            worker_finish(worker, task);
    }
    return true;
}

static void worker_sweep(struct worker *worker)
{
    if (worker->now < worker->sweep_at && !atomic_load(&worker->has_cancellations))
        return;
    atomic_store(&worker->has_cancellations, false);
    worker->sweep_at = CLOCK_NEVER;
    list_for_each_safe (struct queue, queue, &worker->queues, link) {
        uint64_t deadline = queue_sweep(queue);

        worker->sweep_at = MIN(worker->sweep_at, deadline);
    }
}

/* One step in each turn, so that the slices of other queues go on in between. */
static bool worker_step(struct worker *worker)
{
    struct queue *queue = list_first(&worker->stepping, struct queue, step_link);

    if (queue)
        queue_step(queue);
    return queue != NULL;
}

static bool worker_evict(struct worker *worker)
{
    attnd_error error;

    if (worker_is_lost(worker))
        return false;

    attnd_status status = tier_maintain(&worker->prefixes, worker->now, &worker->wake_at, &error);
    if (status == ATTND_DEVICE)
        worker_note_error(worker, &error);
    return status != ATTND_OK;
}

static bool worker_serve_disk(struct worker *worker)
{
    attnd_error error;

    if (!worker->prefixes.disk_tier || worker_is_lost(worker))
        return false;

    attnd_status status = disk_tier_step(&worker->disk_tier, &error);
    if (status == ATTND_DEVICE)
        worker_note_error(worker, &error);
    if (list_is_empty(&worker->waiting))
        return status != ATTND_OK;

    const uint64_t stalls_at = disk_stalls_at(worker->disk_tier.disk);
    if (status == ATTND_OK && worker->now < stalls_at) {
        worker->wake_at = MIN(worker->wake_at, stalls_at);
        return false;
    }
    list_splice(&worker->stepping, &worker->waiting);
    return true;
}

static void worker_return_finished(struct worker *worker)
{
    if (!list_is_empty(&worker->finished))
        mailbox_post_all(worker->outbox, &worker->finished);
}

/* Returns whether anything happened. Results leave before a launch, which on the CPU takes as long as the
 * slice. */
static bool worker_turn(struct worker *worker)
{
    worker->now = clock_ns();
    counter_set(&worker->awake_since, worker->now);

    bool busy = worker_reap(worker);
    worker_return_finished(worker);
    busy |= worker_take_tasks(worker);
    busy |= prepared_poll_lanes(worker);
    worker_sweep(worker);
    busy |= worker_step(worker);
    worker_return_finished(worker);
    busy |= worker_evict(worker);
    busy |= worker_serve_disk(worker);
    return (!worker_is_lost(worker) && worker_launch(worker)) || busy;
}

static void worker_sleep(struct worker *worker, uint64_t until_ns)
{
    counter_set(&worker->awake_since, 0);
    mailbox_wait(&worker->inbox, until_ns);
}

/* Whether something is due sooner than a sleeping thread could wake for it. */
static bool worker_should_spin(const struct worker *worker)
{
    if (!list_is_empty(&worker->lanes))
        return true;
    if (worker->in_flight_count == 0)
        return !list_is_empty(&worker->scheduler.ready);
    return worker->now - CONTAINER_OF(worker->in_flight.prev, struct dispatch, link)->launched_ns < SPIN_NS;
}

static void worker_loop(struct worker *worker)
{
    uint64_t trim_at = 0;
    unsigned spins = 0;

    while (!worker_is_lost(worker) && !atomic_load(&worker->is_stopping)) {
        if (worker_turn(worker)) {
            trim_at = worker->now + TRIM_AFTER_NS;
        } else if (worker_should_spin(worker)) {
            if (++spins % SPINS_PER_YIELD == 0)
                thread_yield();
            clock_relax();
        } else if (worker->in_flight_count > 0) {
            worker_sleep(worker, worker->now + POLL_INTERVAL_NS);
        } else if (worker->now < trim_at) {
            worker_sleep(worker, MIN(trim_at, worker->wake_at));
        } else {
            worker->device->ops->trim(worker->device);
            trim_at = CLOCK_NEVER;
        }
    }
}

static void worker_finish_saving(struct worker *worker)
{
    const uint64_t until_ns = clock_ns() + worker->save_ns;

    while (!worker_is_lost(worker) && counter_get(&worker->prefixes.disk_work) > 0) {
        if (clock_ns() >= until_ns)
            disk_tier_skip_saves(&worker->disk_tier, NULL);
        if (!worker_take_tasks(worker) && !worker_serve_disk(worker) &&
            counter_get(&worker->prefixes.disk_work) > 0)
            worker_sleep(worker, CLOCK_NEVER);
    }
}

static void worker_wake(void *context)
{
    mailbox_post_all(&((struct worker *)context)->inbox, NULL);
}

/* Lives on the main thread's stack until `done` is posted. */
struct startup {
    struct worker *worker;
    const struct worker_setup *setup;
    attnd_error error;
    sem_t done;
};

static attnd_status worker_open_device(struct worker *worker, const struct worker_setup *setup,
                                       attnd_error *error)
{
    TRY(setup->backend == BACKEND_CPU
            ? cpu_device_open(setup->options, &worker->device, error)
            : gpu_device_open(setup->backend, setup->ordinal, setup->options, &worker->device, error));

    worker->device->index = setup->index;

    attnd_status status =
        self_test_on_device(worker->device, setup->backend == BACKEND_HIP, worker->hang_ns, error);
    if (status != ATTND_OK && status != ATTND_DEVICE)
        worker->device->ops->close(worker->device);
    TRY(status);
    scheduler_init(&worker->scheduler, &worker->device->info);
    prefix_cache_init(&worker->prefixes, worker->device, setup->cache_limits);
    disk_tier_init(&worker->disk_tier, setup->disk, &worker->prefixes, worker_wake, worker);
    return ATTND_OK;
}

static void *worker_main(void *context)
{
    struct startup *startup = context;
    struct worker *worker = startup->worker;

    pthread_setname_np(pthread_self(), "attnd-worker");

    attnd_status status = worker_open_device(worker, startup->setup, &startup->error);
    sem_post(&startup->done);
    if (status != ATTND_OK)
        return NULL;

    worker_loop(worker);
    worker_finish_saving(worker);
    if (worker_is_lost(worker)) {
        mailbox_post_all(worker->outbox, &worker->finished);
        return NULL;
    }
    prefix_cache_destroy(&worker->prefixes);
    disk_tier_destroy(&worker->disk_tier);
    worker->device->ops->close(worker->device);
    return NULL;
}

static void worker_init(struct worker *worker, const struct worker_setup *setup)
{
    worker->outbox = setup->outbox;
    worker->hang_ns = setup->hang_ns;
    worker->save_ns = setup->save_ns;
    worker->sweep_at = CLOCK_NEVER;
    mailbox_init(&worker->inbox);
    pthread_mutex_init(&worker->usage.trace.lock, NULL);
    list_init(&worker->queues);
    list_init(&worker->stepping);
    list_init(&worker->waiting);
    list_init(&worker->lanes);
    list_init(&worker->finished);
    list_init(&worker->in_flight);
    list_init(&worker->free);
    for (size_t i = 0; i < ARRAY_SIZE(worker->dispatches); i++)
        list_append(&worker->free, &worker->dispatches[i].link);
}

static void worker_destroy(struct worker *worker)
{
    pthread_mutex_destroy(&worker->usage.trace.lock);
    mailbox_destroy(&worker->inbox);
    free(worker);
}

attnd_status worker_new(const struct worker_setup *setup, struct worker **worker, attnd_error *error)
{
    struct worker *made = calloc(1, sizeof *made);
    struct startup startup = {made, setup, .error = ATTND_ERROR_INIT};

    if (!made)
        return error_no_memory(error);
    worker_init(made, setup);
    sem_init(&startup.done, 0, 0);
    errno = pthread_create(&made->thread, NULL, worker_main, &startup);
    if (errno) {
        error_from_errno(&startup.error, "cannot start a thread");
    } else {
        while (sem_wait(&startup.done) < 0)
            continue;
        if (startup.error.status != ATTND_OK)
            pthread_join(made->thread, NULL);
    }
    sem_destroy(&startup.done);

    if (startup.error.status != ATTND_OK) {
        worker_destroy(made);
        return error_set(error, startup.error.status, "%s", startup.error.message);
    }
    *worker = made;
    return ATTND_OK;
}

void worker_free(struct worker *worker)
{
    atomic_store(&worker->is_stopping, true);
    mailbox_post_all(&worker->inbox, NULL);
    pthread_join(worker->thread, NULL);
    worker_destroy(worker);
}
