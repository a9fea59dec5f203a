#include "daemon/engine/queue.h"

#include "daemon/engine/op_task.h"
#include "daemon/engine/worker.h"
#include "os/clock.h"
#include "proto/op/error.h"

static attnd_status queue_unschedule(struct task *release)
{
    struct queue *queue = CONTAINER_OF(release, struct queue, object.release);

    scheduler_forget(&queue->worker->scheduler, &queue->entry);
    return ATTND_OK;
}

static bool queue_begin_release(struct object *object)
{
    struct queue *queue = CONTAINER_OF(object, struct queue, object);

    return !queue->entry.has_entered || object_post_release(object, queue->worker->device, queue_unschedule);
}

static void queue_destroy(struct object *object)
{
    CONTAINER_OF(object, struct queue, object)->worker->queue_count--;
}

attnd_status queue_new(struct object_registry *registry, struct worker *worker, struct account *account,
                       bool is_interactive, const struct client_label *client, struct queue **queue,
                       attnd_error *error)
{
    static const struct object_type type = {queue_begin_release, queue_destroy};
    struct queue *made;

    TRY(object_new(registry, account, &type, sizeof *made, (void **)&made, error));
    made->wire.id = made->object.id;
    made->worker = worker;
    made->entry = (struct scheduler_entry){
        .id = made->object.id,
        .account = account,
        .share = &account->shares[worker->device->index],
        .is_interactive = is_interactive,
    };
    made->scope =
        (struct usage_scope){{&made->usage, &made->entry.share->usage, &worker->usage.ops}, &worker->usage};
    made->client = *client;
    list_init(&made->tasks);
    list_init(&made->link);
    list_init(&made->step_link);
    list_init(&made->entry.link);
    worker->queue_count++;
    *queue = made;
    return ATTND_OK;
}

struct op_task *queue_op(const struct queue *queue)
{
    return CONTAINER_OF(queue->tasks.next, struct op_task, task.link);
}

static bool task_should_end(struct task *task, uint64_t now)
{
    if (task_has_failed(task))
        return true;
    if (atomic_load(&task->cancelled))
        error_set(&task->error, ATTND_CANCELLED, "the request was cancelled");
    else if (task->deadline_ns && now >= task->deadline_ns)
        error_set(&task->error, ATTND_DEADLINE, "deadline_us: it passed before the op could finish");
    return task_has_failed(task);
}

static void queue_end_task(struct queue *queue, struct task *task)
{
    struct op_task *op = op_task_of(task);

    sequence_uses_end(task);
    if (queue->tasks.next == &task->link)
        list_remove(&queue->step_link);
    list_remove(&task->link);
    if (list_is_empty(&queue->tasks))
        list_remove(&queue->link);
    if (op && op->is_scheduled)
        scheduler_leave(&queue->worker->scheduler, &queue->entry, queue->worker->now);
    if (op)
        op_task_end(op);
    else
        worker_finish(queue->worker, task);
}

/* The queue's entry, brought up to date with the work that its op needs a slice for. */
static struct scheduler_entry *queue_entry(struct queue *queue, struct op_task *op)
{
    queue->entry.work = op->current;
    queue->entry.batch_key = op->current->profile || op->is_launched ? 0 : op->current->batch_key;
    queue->entry.locks = &op->locks;
    return &queue->entry;
}

/* Runs tasks until one needs the device or a later step, or none is left. */
static void queue_advance(struct queue *queue)
{
    struct worker *worker = queue->worker;
    struct task *task;

    while (!worker_is_lost(worker) && (task = list_first(&queue->tasks, struct task, link))) {
        struct op_task *op = op_task_of(task);

        if (op ? op->is_scheduled : !list_is_empty(&queue->step_link))
            return;
        if (!task_should_end(task, worker->now)) {
            if (!op && task->run(task) == ATTND_PENDING) {
                list_append(task->waits_for_disk ? &worker->waiting : &worker->stepping, &queue->step_link);
                return;
            }
            if (op && op_task_advance(op)) {
                op->is_scheduled = true;
                scheduler_enter(&worker->scheduler, queue_entry(queue, op));
                return;
            }
        }
        queue_end_task(queue, task);
    }
}

void queue_add(struct queue *queue, struct task *task)
{
    struct worker *worker = queue->worker;

    if (list_is_empty(&queue->tasks))
        list_append(&worker->queues, &queue->link);
    list_append(&queue->tasks, &task->link);
    if (op_task_of(task))
        usage_begin(&queue->scope, &op_task_of(task)->record);
    sequence_uses_begin(task);
    if (task->deadline_ns)
        worker->sweep_at = MIN(worker->sweep_at, task->deadline_ns);
    if (task_should_end(task, worker->now))
        queue_end_task(queue, task);
    queue_advance(queue);
}

void queue_resume(struct queue *queue, uint64_t device_ns)
{
    struct op_task *op = queue_op(queue);
    struct task *task = &op->task;

    scheduler_bill(&queue->worker->scheduler, &queue->entry, device_ns);
    usage_bill(&queue->scope, &op->record, device_ns);
    if (op_task_advance(op) && !task_should_end(task, queue->worker->now)) {
        scheduler_return(&queue->worker->scheduler, queue_entry(queue, op));
        if (task->deadline_ns)
            queue->worker->sweep_at = MIN(queue->worker->sweep_at, task->deadline_ns);
        return;
    }
    queue_end_task(queue, task);
    queue_advance(queue);
}

void queue_step(struct queue *queue)
{
    list_remove(&queue->step_link);
    queue_advance(queue);
}

uint64_t queue_sweep(struct queue *queue)
{
    uint64_t earliest = CLOCK_NEVER;

    list_for_each_safe (struct task, task, &queue->tasks, link) {
        struct op_task *op = op_task_of(task);

        if (op && op->is_scheduled && list_is_empty(&queue->entry.link))
            continue;
        if (task_should_end(task, queue->worker->now))
            queue_end_task(queue, task);
        else if (task->deadline_ns)
            earliest = MIN(earliest, task->deadline_ns);
    }
    queue_advance(queue);
    return earliest;
}
