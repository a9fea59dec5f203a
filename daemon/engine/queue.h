/* A queue is tasks that take effect in order on one device: each starts when the one before it has ended. The
 * main thread makes and frees it, and the worker runs it. */
#pragma once

#include "daemon/engine/scheduler.h"
#include "daemon/engine/sequence.h"
#include "daemon/engine/usage.h"
#include "proto/op/handle.h"

struct queue {
    struct object object;
    attnd_queue wire;
    struct worker *worker;
    struct client_label client;
    struct usage usage;
    struct usage_scope scope;

    /* The worker's. */
    struct list tasks;
    struct list link;      /* in the worker's queues, while it has tasks */
    struct list step_link; /* in the worker's stepping or waiting */
    struct scheduler_entry entry;
};

static inline struct queue *queue_of(attnd_queue *wire)
{
    return CONTAINER_OF(wire, struct queue, wire);
}

static inline struct queue *queue_of_sequence(const struct sequence *sequence)
{
    return CONTAINER_OF(sequence->queue, struct queue, object);
}

attnd_status queue_new(struct object_registry *registry, struct worker *worker, struct account *account,
                       bool is_interactive, const struct client_label *client, struct queue **queue,
                       attnd_error *error);

/* The rest run on the worker. */

/* The first task, when it is known to be an op. */
struct op_task *queue_op(const struct queue *queue);

/* Takes a task in, and starts it if it is the first. */
void queue_add(struct queue *queue, struct task *task);

/* Goes on after a slice of the first task, which is an op, and charges it that much device time. */
void queue_resume(struct queue *queue, uint64_t device_ns);

/* Runs the next step of the first task, which is no op. */
void queue_step(struct queue *queue);

/* Ends the tasks that were cancelled, are late or have failed, except one that is on the device. Returns the
 * earliest deadline of the rest. */
uint64_t queue_sweep(struct queue *queue);
