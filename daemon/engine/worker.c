#include "daemon/engine/worker.h"

#include <errno.h>
#include <sched.h>
#include <semaphore.h>
#include <stdlib.h>

#include "daemon/engine/flight.h"
#include "daemon/engine/prepared.h"
#include "daemon/engine/queue.h"
#include "daemon/engine/self_test.h"
#include "os/clock.h"
#include "proto/op/error.h"

/* A slice younger than this is polled in a spin. An older one can spare the length of a nap. */
#define SPIN_NS (2 * NS_PER_MS)
#define NAP_NS (50 * NS_PER_US)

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

attnd_status worker_check_health(struct worker *worker, attnd_error *error)
{
    const struct engine *engine = worker->engine;
    uint64_t since = counter_get(&worker->awake_since);

    if (worker_is_lost(worker))
        return error_set(error, ATTND_DEVICE, "%s", worker->loss.message);
    if (since && engine->checked_ns > MAX(since, engine->watching_since_ns) + engine->hang_ns)
        return flight_report_hang(worker, error);
    return ATTND_OK;
}

void worker_finish(struct worker *worker, struct task *task)
{
    worker_note_error(worker, &task->error);
    list_append(&worker->finished, &task->link);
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
        else if (task->run(task, worker) != ATTND_PENDING)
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

static void worker_return_finished(struct worker *worker)
{
    if (!list_is_empty(&worker->finished))
        engine_return(worker->engine, &worker->finished);
}

/* Returns whether anything happened. Results leave before a launch, which on the CPU takes as long as the
 * slice. */
static bool worker_turn(struct worker *worker)
{
    worker->now = clock_ns();
    counter_set(&worker->awake_since, worker->now);

    bool busy = flights_reap(worker);
    worker_return_finished(worker);
    busy |= worker_take_tasks(worker);
    busy |= prepared_poll_lanes(worker);
    worker_sweep(worker);
    worker_return_finished(worker);
    return (!worker_is_lost(worker) && flights_launch(worker)) || busy;
}

static void worker_sleep(struct worker *worker, uint64_t until_ns)
{
    counter_set(&worker->awake_since, 0);
    mailbox_wait(&worker->inbox, until_ns);
}

/* Whether something is due sooner than a sleeping thread could wake for it. */
static bool worker_expects_news(const struct worker *worker)
{
    bool is_holding_back = worker->flying_count == 0 && !list_is_empty(&worker->scheduler.ready);

    return is_holding_back || !list_is_empty(&worker->lanes) || flights_youngest_age(worker) < SPIN_NS;
}

static void worker_loop(struct worker *worker)
{
    uint64_t trim_at = 0;
    unsigned spins = 0;

    while (!worker_is_lost(worker) && !atomic_load(&worker->engine->is_stopping)) {
        if (worker_turn(worker)) {
            trim_at = worker->now + TRIM_AFTER_NS;
        } else if (worker_expects_news(worker)) {
            if (++spins % SPINS_PER_YIELD == 0)
                sched_yield();
            clock_relax();
        } else if (worker->flying_count > 0) {
            worker_sleep(worker, worker->now + NAP_NS);
        } else if (worker->now < trim_at) {
            worker_sleep(worker, trim_at);
        } else {
            worker->device->ops->trim(worker->device);
            trim_at = CLOCK_NEVER;
        }
    }
}

/* Lives on the front's stack until `done` is posted. */
struct startup {
    struct worker *worker;
    enum device_backend backend;
    unsigned ordinal;
    const struct device_options *options;
    attnd_error error;
    sem_t done;
};

static attnd_status worker_open_device(struct worker *worker, struct startup *startup)
{
    attnd_error *error = &startup->error;

    TRY(startup->backend == BACKEND_CPU
            ? cpu_device_open(startup->options, &worker->device, error)
            : gpu_device_open(startup->backend, startup->ordinal, startup->options, &worker->device, error));

    worker->device->index = worker->index;

    attnd_status status = self_test_run(worker->device, worker->engine->hang_ns, error);
    if (status != ATTND_OK && status != ATTND_DEVICE)
        worker->device->ops->close(worker->device);
    if (status == ATTND_OK)
        scheduler_init(&worker->scheduler, &worker->device->info);
    return status;
}

static void *worker_main(void *context)
{
    struct startup *startup = context;
    struct worker *worker = startup->worker;

    pthread_setname_np(pthread_self(), "attnd-worker");

    attnd_status status = worker_open_device(worker, startup);
    sem_post(&startup->done);
    if (status != ATTND_OK)
        return NULL;

    worker_loop(worker);
    if (worker_is_lost(worker))
        engine_return(worker->engine, &worker->finished);
    else
        worker->device->ops->close(worker->device);
    return NULL;
}

static void worker_init(struct worker *worker, struct engine *engine)
{
    worker->engine = engine;
    worker->index = engine->worker_count;
    worker->sweep_at = CLOCK_NEVER;
    mailbox_init(&worker->inbox);
    pthread_mutex_init(&worker->trace.lock, NULL);
    list_init(&worker->queues);
    list_init(&worker->lanes);
    list_init(&worker->finished);
    flights_init(worker);
}

static void worker_destroy(struct worker *worker)
{
    pthread_mutex_destroy(&worker->trace.lock);
    mailbox_destroy(&worker->inbox);
    free(worker);
}

attnd_status worker_new(struct engine *engine, enum device_backend backend, unsigned ordinal,
                        const struct device_options *options, struct worker **worker, attnd_error *error)
{
    struct worker *made = calloc(1, sizeof *made);
    struct startup startup = {made, backend, ordinal, options, .error = ATTND_ERROR_INIT};

    if (!made)
        return error_no_memory(error);
    worker_init(made, engine);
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
    mailbox_post_all(&worker->inbox, NULL);
    pthread_join(worker->thread, NULL);
    worker_destroy(worker);
}
