/* The scheduler decides whose op goes to a device next, in which batch, and for how long. It belongs to the
 * device's worker.
 *
 * Users share the device by weight, and a user's queues share that user's part. Both levels keep virtual
 * time: device time received so far, scaled by weight. Whoever has the least goes first. */
#pragma once

#include "daemon/account.h"
#include "daemon/device/device.h"
#include "daemon/engine/write_lock.h"

/* What the scheduler knows of one queue, which embeds it. */
struct scheduler_entry {
    uint64_t id;
    const struct account *account;
    struct share *share; /* the account's, on this device */
    bool is_interactive;

    /* Of the queue's first op. The queue sets them before the entry enters or returns. */
    struct work *work;
    uint64_t batch_key; /* 0: its next slice cannot be shared */
    struct write_locks *locks;

    struct list link;    /* in the ready entries, while it waits for a slice */
    uint64_t virtual_ns; /* its device time, as compared with its user's other queues */
    bool has_entered;    /* since it was made, or forgotten */
};

struct scheduler {
    const struct device_info *info;
    struct list ready;       /* entries that wait for a slice */
    struct list competitors; /* shares that are busy, or were a moment ago */
    uint64_t clock;          /* how far the shares' virtual times have come */
    unsigned busy_queues;

    /* The shortest recent ops of two queues, so that each queue finds one that is another's. */
    struct recent_op {
        uint64_t queue_id, cost_ns, until;
    } shortest[2];

    uint64_t yield_left_ns; /* how much more the last long op's slice gives up to short ops that pass it */
};

/* What more the device can take. */
enum capacity {
    CAPACITY_IDLE,   /* anything */
    CAPACITY_BESIDE, /* another slice beside those in flight */
    CAPACITY_URGENT_ONLY,
    CAPACITY_NONE,
};

void scheduler_init(struct scheduler *scheduler, const struct device_info *info);

/* An entry enters with an op that is ready, returns after each slice that did not finish it, and leaves. */
void scheduler_enter(struct scheduler *scheduler, struct scheduler_entry *entry);
void scheduler_return(struct scheduler *scheduler, struct scheduler_entry *entry);
void scheduler_leave(struct scheduler *scheduler, struct scheduler_entry *entry, uint64_t now);

/* Given how many slices are in flight, and how many of them are urgent. */
enum capacity scheduler_capacity(const struct scheduler *scheduler, unsigned in_flight, unsigned urgent);

/* Fills a slice, and `entries` with the entry of each of its works. False if nothing should be launched now.
 */
bool scheduler_pick(struct scheduler *scheduler, enum capacity capacity, uint64_t now, struct slice *slice,
                    struct scheduler_entry *entries[SLICE_MAX_WORKS]);

void scheduler_bill(struct scheduler *scheduler, struct scheduler_entry *entry, uint64_t device_ns);

/* For a queue that is being freed: slices need no longer be kept short for its ops. */
void scheduler_forget(struct scheduler *scheduler, struct scheduler_entry *entry);
