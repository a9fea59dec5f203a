/* A worker is the thread that owns one device: its context, its memory and what runs on it. The main thread
 * may call the first group of functions, and read the device's info and the usage. */
#pragma once

#include "daemon/engine/mailbox.h"
#include "daemon/engine/scheduler.h"
#include "daemon/engine/task.h"
#include "daemon/engine/usage.h"
#include "daemon/kv/disk_tier.h"

/* A slice on the device, with the queues that wait for it. */
struct dispatch {
    struct list link;
    struct slice slice;
    struct scheduler_entry *entries[SLICE_MAX_WORKS];
    uint64_t launched_ns;
    uint64_t device_ns; /* its share of the time since: slices in flight together split it evenly */
};

struct worker {
    struct device *device;
    pthread_t thread;
    struct mailbox inbox, *outbox;
    uint64_t hang_ns;
    atomic_bool is_stopping;
    unsigned queue_count; /* the main thread's */

    uint64_t now; /* as of this turn of the loop */
    struct scheduler scheduler;
    struct list queues;          /* that have tasks */
    struct list stepping;        /* those whose first task waits for its next step */
    struct list waiting;         /* those whose first task waits for the disk */
    struct list lanes;           /* prepared ops that it watches */
    struct list finished;        /* tasks to return, once it has stopped touching what they keep alive */
    struct list in_flight, free; /* of dispatches */
    unsigned in_flight_count;
    uint64_t billed_until;
    struct dispatch dispatches[GPU_DEPTH + 1];
    uint64_t sweep_at; /* the earliest deadline */
    atomic_bool has_cancellations;

    struct prefix_cache prefixes;
    uint64_t wake_at; /* when an idle prefix next leaves the device, or a wait for the disk ends */
    struct disk_tier disk_tier;
    uint64_t save_ns;

    counter awake_since; /* the start of this turn of the loop; 0 while it sleeps */
    atomic_bool is_lost;
    attnd_error loss; /* written before is_lost */

    struct device_usage usage;
};

struct worker_setup {
    enum device_backend backend;
    unsigned ordinal;
    const struct device_options *options;
    unsigned index;         /* for the device */
    struct mailbox *outbox; /* where finished tasks go */
    uint64_t hang_ns;       /* a slice or a driver call that takes longer has hung */
    const struct cache_limits *cache_limits;
    struct disk *disk; /* may be NULL */
    uint64_t save_ns;  /* how long it goes on saving prefixes when it is freed */
};

/* Returns once the device has passed its self-test, or has failed to start. */
attnd_status worker_new(const struct worker_setup *setup, struct worker **worker, attnd_error *error);

/* Saves the prefixes that are not on disk yet, and closes the device. No task may be left. */
void worker_free(struct worker *worker);

void worker_post(struct worker *worker, struct task *task);

/* The task still comes back, having failed or not. */
void worker_cancel(struct worker *worker, struct task *task);

/* Fails if the device is lost, or the thread is stuck. Time before `since_ns` does not count. */
attnd_status worker_check_health(struct worker *worker, uint64_t since_ns, uint64_t now, attnd_error *error);

/* The rest run on the worker. */

/* Sends a task back to the main thread. */
void worker_finish(struct worker *worker, struct task *task);

/* If the error says that the device is lost, the worker stops for good. */
void worker_note_error(struct worker *worker, const attnd_error *error);

static inline bool worker_is_lost(const struct worker *worker)
{
    return atomic_load_explicit(&worker->is_lost, memory_order_acquire);
}
