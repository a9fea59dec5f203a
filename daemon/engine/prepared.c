#include "daemon/engine/prepared.h"

#include <string.h>

#include "daemon/engine/queue.h"
#include "os/clock.h"
#include "proto/op/error.h"

#define WATCH_NS (500 * NS_PER_US)

static attnd_status prepared_close(struct task *release)
{
    struct prepared *prepared = CONTAINER_OF(release, struct prepared, object.release);

    prepared->is_closing = true;
    list_remove(&prepared->link);
    if (!prepared->is_running)
        return ATTND_OK;
    worker_cancel(prepared->task->queue->worker, &prepared->task->task);
    return ATTND_PENDING;
}

static bool prepared_begin_release(struct object *object)
{
    struct prepared *prepared = CONTAINER_OF(object, struct prepared, object);

    return prepared->is_closing ||
           object_post_release(object, prepared->task->queue->worker->device, prepared_close);
}

static void prepared_destroy(struct object *object)
{
    struct prepared *prepared = CONTAINER_OF(object, struct prepared, object);

    op_task_free(prepared->task);
    object_unref(&prepared->lane_buffer->object);
}

attnd_status prepared_new(struct op_task *task, struct buffer *lane_buffer, struct prepared **prepared,
                          attnd_error *error)
{
    static const struct object_type type = {prepared_begin_release, prepared_destroy};
    struct object *queue = &task->queue->object;
    struct prepared *made;

    if (lane_buffer->wire.kind != BUFFER_HOST || lane_buffer->wire.bytes < sizeof(struct lane))
        return error_set(error, ATTND_INVALID, "buffer: a lane needs a host buffer of at least %zu bytes",
                         sizeof(struct lane));
    TRY(object_new(queue->registry, queue->account, &type, sizeof *made, (void **)&made, error));
    made->task = task;
    made->lane_buffer = lane_buffer;
    made->lane = (struct lane *)(void *)lane_buffer->wire.data;
    made->run = atomic_load(&made->lane->requested);
    if (!task->is_empty)
        made->initial = task->work;
    list_init(&made->link);
    object_ref(&lane_buffer->object);
    task->prepared = made;
    for (unsigned i = 0; i < task->task.use_count; i++)
        task->uses[i].is_chained = false;
    atomic_store(&made->lane->watched, 0);
    atomic_store(&made->lane->completed, made->run);
    *prepared = made;
    return ATTND_OK;
}

void prepared_watch(struct prepared *prepared)
{
    struct worker *worker = prepared->task->queue->worker;

    if (list_is_empty(&prepared->link))
        list_append(&worker->lanes, &prepared->link);
    prepared->idle_since = worker->now;
    atomic_store(&prepared->lane->watched, 1);
}

static bool prepared_start_if_asked(struct prepared *prepared, uint64_t now)
{
    struct op_task *task = prepared->task;
    uint32_t requested = atomic_load(&prepared->lane->requested);

    if (requested == prepared->run)
        return false;
    prepared->run = requested;
    prepared->is_running = true;
    task->work = prepared->initial;
    task->task.error.status = ATTND_OK;
    op_task_stamp(task, now);
    queue_add(task->queue, &task->task);
    return true;
}

bool prepared_poll_lanes(struct worker *worker)
{
    bool any = false;

    list_for_each_safe (struct prepared, prepared, &worker->lanes, link) {
        if (worker->now - prepared->idle_since > WATCH_NS) {
            atomic_store(&prepared->lane->watched, 0);
            list_remove(&prepared->link);
        }
        if (!prepared->is_running)
            any |= prepared_start_if_asked(prepared, worker->now);
    }
    return any;
}

void prepared_complete(struct prepared *prepared)
{
    struct op_task *task = prepared->task;
    struct lane *lane = prepared->lane;

    /* A client that still waits has freed nothing, so it is the daemon that has hung up. */
    if (prepared->is_closing && task->task.error.status == ATTND_CANCELLED)
        error_set(&task->task.error, ATTND_INTERRUPTED, "the daemon stopped during the call; try it again");
    prepared->is_running = false;
    if (prepared->is_closing)
        worker_finish(task->queue->worker, &prepared->object.release);
    else
        prepared_watch(prepared);

    lane->status = task->task.error.status;
    lane->batch = task->record.batch;
    lane->queued_ns = op_task_queued_ns(task);
    lane->device_ns = op_task_device_ns(task);
    if (task_has_failed(&task->task))
        memcpy(lane->message, task->task.error.message, strlen(task->task.error.message) + 1);
    lane_complete(lane, prepared->run);
}
