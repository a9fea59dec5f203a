/* An op on its way through the engine. The main thread makes and frees it; in between it is a task. */
#pragma once

#include "daemon/engine/task.h"
#include "daemon/engine/trace.h"
#include "daemon/engine/write_lock.h"
#include "daemon/kv/binding.h"

struct op_task {
    struct task task;
    struct queue *queue;
    bool is_empty;             /* there is nothing to compute, and no work */
    uint64_t timeout_ns;       /* 0: none */
    struct prepared *prepared; /* if it ends in a lane, not on the main thread */
    attnd_buffer *buffers[JOB_VIEWS];

    /* One run, on the worker. */
    struct work *current; /* prepared by the device: `work`, or a copy of a page that must come first */
    bool is_scheduled;
    bool is_launched; /* `current` has had a slice */
    bool is_captured; /* its tables have been copied and checked */
    struct write_locks locks;
    struct index_tables tables;
    struct kv_binding kv;
    struct charge scratch_bytes;
    struct trace_event record;

    struct work work;
    struct sequence_use uses[]; /* and behind them, kv.caches */
};

/* NULL if the task is no op. */
static inline struct op_task *op_task_of(struct task *task)
{
    return task->run ? NULL : CONTAINER_OF(task, struct op_task, task);
}

/* The queue that an op goes to: its own, its sequences', or else `fallback`. */
struct queue *op_choose_queue(const struct op *op, struct queue *fallback);

/* Makes a task that holds the op's queue and sequences. Until it is filled, it can only report a failure to
 * them. NULL without memory. */
struct op_task *op_task_new(const struct op *op, struct queue *queue);

/* Validates and lowers the op. Without `needs_memory` it can only be checked. */
attnd_status op_task_fill(struct op_task *task, const struct op *op, bool needs_memory, attnd_error *error);

/* Turns a filled task into one that only asks the device whether it could run. */
void op_task_make_check(struct op_task *task);

void op_task_free(struct op_task *task);

/* Stamps the time of arrival, from which the deadline counts. */
void op_task_stamp(struct op_task *task, uint64_t now);

/* The time that a client is told: the device's own measure if it was asked for. */
uint64_t op_task_device_ns(const struct op_task *task);
uint64_t op_task_queued_ns(const struct op_task *task);

/* The rest run on the worker, in this order. */

/* Returns true if `current` needs a slice, and false if the op has succeeded or failed. */
bool op_task_advance(struct op_task *task);

/* Called before each slice, with the number of works in it. */
attnd_status op_task_start(struct op_task *task, unsigned batch);

void op_task_end(struct op_task *task);
