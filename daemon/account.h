/* An account is what one user holds, against that user's quotas and everyone's. An object embeds the charge
 * for what it holds, so that freeing it repays the charge. Any thread may take and repay charges; an account
 * lasts as long as the engine. */
#pragma once

#include "base/list.h"
#include "daemon/counters.h"
#include "os/user.h"
#include "proto/op/attnd_op.h"
#include "proto/op/limit.h"

enum resource {
    RESOURCE_CONNECTIONS,
    RESOURCE_FDS,
    RESOURCE_HANDLES,
    RESOURCE_REQUESTS,
    RESOURCE_HOST_BYTES,
    RESOURCE_PINNED_BYTES,
    RESOURCE_DEVICE_BYTES, /* counted apart for each device: add the device's index */
    RESOURCE_COUNT,
};

#define RESOURCE_SLOTS (RESOURCE_DEVICE_BYTES + LIMIT_DEVICES)

/* As `hello` names them; the flags are --user-NAME and --total-NAME, with dashes. */
extern const char *const resource_names[RESOURCE_COUNT];

#define WEIGHT_DEFAULT 100

/* A user's state on one device. It belongs to that device's worker. */
struct share {
    struct list link;     /* in the scheduler's competitors */
    unsigned busy_queues; /* those with an op ready or running */
    uint64_t idle_since;
    uint64_t burst_ns;       /* device time since it last had nothing to do */
    uint64_t virtual_ns;     /* device time so far, divided by the weight */
    uint64_t queue_clock;    /* how far its queues' own virtual times have come */
    uint64_t departed_ns[2]; /* the most virtual time with which a bulk, and an interactive, queue has left */
    struct scheduler_entry *next; /* during a pick: its queue whose turn it is */
    bool has_interactive;         /* during a pick: one of its interactive queues is ready */
    struct list pools;            /* of KV pages */
    struct usage usage;
};

struct account {
    struct list link;
    os_user uid;
    struct account *total; /* everyone's; NULL in that account itself */
    /* It may do what could stall or fault the device: pin on HIP, import by IPC handle. */
    atomic_bool is_trusted;
    counter weight;
    counter limits[RESOURCE_SLOTS];
    counter used[RESOURCE_SLOTS];
    counter prefix_host_bytes; /* the part of its host bytes that is the prefix cache's tier */
    struct share shares[LIMIT_DEVICES];
};

/* With no limits yet. */
void account_init(struct account *account, os_user uid, struct account *total);

/* Whether `amount` more would fit, and if not, which limit is in the way and which flag raises it. */
attnd_status account_has_capacity(const struct account *account, unsigned slot, uint64_t amount,
                                  attnd_error *error);

/* The lower of its own limit and everyone's. */
uint64_t account_limit(const struct account *account, unsigned slot);

/* Whether half of each limit would be left after `amount` more. A cache takes no more than that. */
bool account_stays_half_free(const struct account *account, unsigned slot, uint64_t amount);

/* Zeroed, it holds nothing. */
struct charge {
    struct account *account;
    unsigned slot;
    uint64_t amount;
};

/* Adds to a charge, whose account and slot never change. */
attnd_status charge_add(struct charge *charge, struct account *account, unsigned slot, uint64_t amount,
                        attnd_error *error);

/* For what is already here and cannot be refused. */
void charge_force(struct charge *charge, struct account *account, unsigned slot, uint64_t amount);

void charge_repay(struct charge *charge);
