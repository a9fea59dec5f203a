#include "daemon/engine/op_task.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/engine/buffer.h"
#include "daemon/engine/prepared.h"
#include "daemon/engine/queue.h"
#include "daemon/engine/worker.h"
#include "daemon/kv/tier.h"
#include "os/clock.h"
#include "proto/op/error.h"

/* A deadline further off than this, about a year, is none. */
#define TIMEOUT_CEILING_US (1ULL << 45)

struct queue *op_choose_queue(const struct op *op, struct queue *fallback)
{
    if (op->args.sequence_count > 0)
        return queue_of_sequence(sequence_of(op->args.sequences[0]));
    return op->args.queue ? queue_of(op->args.queue) : fallback;
}

struct op_task *op_task_new(const struct op *op, struct queue *queue)
{
    const uint32_t count = op->args.sequence_count;
    struct op_task *task = malloc(sizeof *task + count * (sizeof *task->uses + sizeof(struct kv_cache *)));

    if (!task)
        return NULL;
    memset(task, 0, offsetof(struct op_task, work));
    task->work.profile = false;
    task->record =
        (struct trace_event){.client = queue->client, .kind = op->args.kind, .arrived_ns = clock_ns()};
    task->is_empty = true;
    task->queue = task->task.queue = queue;
    task->tables = (struct index_tables){.work = &task->work, .account = queue->object.account};
    task->kv = (struct kv_binding){.caches = (struct kv_cache **)(void *)(task->uses + count),
                                   .tables = &task->tables};
    task->task.appends = op->args.k_new || op->args.kind == ATTND_APPEND;
    task->task.uses = task->uses;
    object_ref(&queue->object);

    /* Only its queue's worker may touch a sequence, so one from elsewhere is left for validation to refuse.
     */
    for (uint32_t i = 0; i < count; i++) {
        struct sequence *sequence = sequence_of(op->args.sequences[i]);

        if (sequence->queue == &queue->object) {
            object_ref(&sequence->object);
            task->uses[task->task.use_count++] = (struct sequence_use){
                .sequence = sequence, .is_chained = op->chained.count == count && op->chained.follows[i]};
            task->kv.caches[task->kv.count++] = &sequence->cache;
        }
    }
    return task;
}

static attnd_status op_task_check_places(const struct op_task *task, const struct op *op, attnd_error *error)
{
    const struct queue *queue = task->queue;
    const attnd_tensor *offsets = op->args.cu_seqlens_q;

    if (task->task.use_count != op->args.sequence_count || (op->args.queue && op->args.queue != &queue->wire))
        return error_set(error, ATTND_INVALID, "sequences: all must belong to the op's queue");
    if (op->chained.count > 0 && op->chained.count != op->args.sequence_count)
        return error_set(error, ATTND_INVALID, "chained: has %u entries but sequences has %u",
                         op->chained.count, op->args.sequence_count);
    if (op->args.sequences && op->args.k_new && offsets && offsets->buffer &&
        offsets->buffer->kind != BUFFER_HOST)
        return error_set(error, ATTND_INVALID, "cu_seqlens_q: must be in host memory to append to sequences");

    op_for_each_tensor (given, op) {
        const attnd_tensor *tensor = &given->tensor;
        const struct device *home = tensor->buffer ? buffer_of(tensor->buffer)->home : NULL;

        if (home && home != queue->worker->device)
            return error_set(error, ATTND_INVALID, "%s: lies on %s, but the op's queue is on %s", given->name,
                             home->info.name, queue->worker->device->info.name);
    }
    return ATTND_OK;
}

attnd_status op_task_fill(struct op_task *task, const struct op *op, bool needs_memory, attnd_error *error)
{
    struct op_shape shape;

    TRY(op_validate(op, &shape, error));
    if (needs_memory)
        TRY(op_validate_memory(op, error));
    TRY(op_task_check_places(task, op, error));

    task->kv.layer = op->args.layer;
    task->timeout_ns = op->args.deadline_us < TIMEOUT_CEILING_US ? op->args.deadline_us * NS_PER_US : 0;
    op_task_stamp(task, task->record.arrived_ns);
    task->is_empty = shape.is_empty;
    if (shape.is_empty)
        return ATTND_OK;
    lower_op(op, &shape, &task->work.job, task->work.extents, task->buffers);
    work_init(&task->work, op->args.profile);
    for (unsigned i = 0; i < JOB_VIEWS; i++)
        if (task->buffers[i])
            object_ref(&buffer_of(task->buffers[i])->object);
    return ATTND_OK;
}

static attnd_status op_task_run_check(struct task *base)
{
    struct op_task *task = CONTAINER_OF(base, struct op_task, task);
    struct device *device = task->queue->worker->device;

    if (task->is_empty)
        return ATTND_OK;
    if (base->use_count > 0)
        kv_describe(&task->kv);
    TRY(device->ops->prepare(device, &task->work, &base->error));
    device->ops->release(device, &task->work);
    return ATTND_OK;
}

void op_task_make_check(struct op_task *task)
{
    task->task.run = op_task_run_check;
    task->task.appends = false;
    task->task.queue = NULL;
}

void op_task_free(struct op_task *task)
{
    if (!task)
        return;
    for (unsigned i = 0; i < JOB_VIEWS; i++)
        if (task->buffers[i])
            object_unref(&buffer_of(task->buffers[i])->object);
    for (unsigned i = 0; i < task->task.use_count; i++)
        object_unref(&task->uses[i].sequence->object);
    object_unref(&task->queue->object);
    free(task);
}

void op_task_stamp(struct op_task *task, uint64_t now)
{
    task->record.arrived_ns = now;
    task->task.deadline_ns = task->timeout_ns ? now + task->timeout_ns : 0;
}

uint64_t op_task_device_ns(const struct op_task *task)
{
    return task->work.profile ? task->work.profile_ns : task->record.device_ns;
}

uint64_t op_task_queued_ns(const struct op_task *task)
{
    return task->record.started_ns > task->record.arrived_ns
               ? task->record.started_ns - task->record.arrived_ns
               : 0;
}

static attnd_status op_task_pin(struct op_task *task)
{
    for (unsigned i = 0; i < JOB_VIEWS; i++) {
        struct extent *extent = &task->work.extents[i];

        if (!extent->on_host)
            continue;
        /* A device that pins no memory computes in the client's own. */
        if (extent->access == (ACCESS_READ | ACCESS_WRITE) && task->queue->worker->device->ops->pin)
            task->locks.locks[task->locks.count++] =
                &buffer_of(task->buffers[i])->holds[task->queue->worker->device->index].write_lock;

        double bytes = type_size(job_view(&task->work.job, i)->type);
        for (size_t axis = 0; axis < ARRAY_SIZE(extent->shape); axis++)
            bytes *= (double)extent->shape[axis];
        TRY(buffer_pin(buffer_of(task->buffers[i]), task->queue->worker->device,
                       (uint64_t)MIN(bytes, (double)task->buffers[i]->bytes), &task->work.pinned[i],
                       &task->task.error));
    }
    return ATTND_OK;
}

static void op_task_release_current(struct op_task *task)
{
    struct device *device = task->queue->worker->device;

    if (task->current) {
        task->record.copy_in_ns += task->current->copy_in_ns;
        task->record.copy_out_ns += task->current->copy_out_ns;
        device->ops->release(device, task->current);
    }
    charge_repay(&task->scratch_bytes);
    task->current = NULL;
    task->is_launched = false;
}

/* Sets `current` to the next work: each shared page that the op appends to is copied, and then comes the op.
 */
static attnd_status op_task_prepare_next(struct op_task *task)
{
    struct device *device = task->queue->worker->device;
    struct work *copy = NULL;

    if (!task->is_captured) {
        task->is_captured = true;
        TRY(op_task_pin(task));
        TRY(index_tables_capture(&task->tables, &task->task.error));
    }
    TRY(kv_reserve(&task->kv, &copy, &task->task.error));
    if (task->kv.count > 0 && !copy)
        TRY(kv_bind(&task->kv, &task->task.error));

    struct work *next = copy ? copy : &task->work;
    TRY(device->ops->prepare(device, next, &task->task.error));
    task->current = next;
    return ATTND_OK;
}

bool op_task_advance(struct op_task *task)
{
    struct work *work = task->current;

    if (task->is_empty || task_has_failed(&task->task))
        return false;
    if (work && !work->done)
        return true;
    if (work) {
        if (work->error.status != ATTND_OK)
            error_set(&task->task.error, work->error.status, "%s", work->error.message);
        op_task_release_current(task);
        if (work == &task->work || task_has_failed(&task->task))
            return false;
    }
    return op_task_prepare_next(task) == ATTND_OK;
}

static attnd_status op_task_take_scratch(struct op_task *task)
{
    struct device *device = task->queue->worker->device;

    charge_repay(&task->scratch_bytes);
    TRY(charge_add(&task->scratch_bytes, task->queue->object.account, RESOURCE_DEVICE_BYTES + device->index,
                   task->current->scratch_bytes, &task->task.error));
    return device->ops->take_scratch ? device->ops->take_scratch(device, task->current, &task->task.error)
                                     : ATTND_OK;
}

attnd_status op_task_start(struct op_task *task, unsigned batch)
{
    struct queue *queue = task->queue;

    if (task->is_launched)
        return ATTND_OK;
    while (op_task_take_scratch(task) != ATTND_OK)
        if (!tier_make_room(&queue->worker->prefixes, queue->object.account, task->current->scratch_bytes,
                            &task->task.error))
            return task->task.error.status;
    task->is_launched = true;
    task->record.batch = batch;
    if (!task->record.started_ns)
        task->record.started_ns = queue->worker->now;
    return ATTND_OK;
}

void op_task_end(struct op_task *task)
{
    struct worker *worker = task->queue->worker;

    worker_note_error(worker, &task->task.error);
    if (worker_is_lost(worker))
        return;

    op_task_release_current(task);
    write_locks_release(&task->locks);
    if (task->is_captured)
        (task_has_failed(&task->task) ? kv_abort : kv_commit)(&task->kv);
    index_tables_clear(&task->tables);
    task->is_captured = task->is_scheduled = false;

    usage_end(&task->queue->scope, task->record, task->task.error.status, worker->now);
    if (task->prepared)
        prepared_complete(task->prepared);
    else
        worker_finish(worker, &task->task);
}
