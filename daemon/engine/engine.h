/* The engine runs tasks on devices, with a worker thread for each. The main thread makes and frees all
 * objects and tasks, and is the only one to call what is declared here. It never waits for a device, except
 * as the engine starts and ends. */
#pragma once

#include "daemon/cache_limits.h"
#include "daemon/engine/object.h"
#include "daemon/engine/worker.h"

struct engine {
    struct worker *workers[LIMIT_DEVICES];
    unsigned worker_count;
    uint64_t hang_ns;                       /* a slice or a driver call that takes longer has hung */
    uint64_t checked_ns, watching_since_ns; /* the last check of health, and the first after a gap */

    struct account total;
    struct list accounts;
    struct cache_limits cache_limits;
    /* NULL: there is no disk tier. Set it before the first device; the engine closes it. */
    struct disk *disk;
    uint64_t save_ns; /* how long each worker may go on saving prefixes in engine_stop() */
    struct object_registry objects;

    struct mailbox finished; /* for engine_collect(). Set its `notify` before the first task. */
    struct mailbox cleanup;  /* slow releases that need no device */
    pthread_t cleanup_thread;
    atomic_bool is_stopping;
};

attnd_status engine_init(struct engine *engine, uint64_t hang_ns, attnd_error *error);

/* Closes the devices and ends the threads, after which `notify` is not called. No object or task may be left.
 */
void engine_stop(struct engine *engine);

/* Frees the accounts of a stopped engine. */
void engine_destroy(struct engine *engine);

/* Opens a device on a thread of its own, and runs a checked op on it. */
attnd_status engine_add_device(struct engine *engine, enum device_backend backend, unsigned ordinal,
                               const struct device_options *options, attnd_error *error);

/* By name or PCI address; "" is the least loaded, but no integrated GPU beside a card. `field` is blamed if
 * there is none. */
attnd_status engine_find_device(struct engine *engine, const char *field, const char *name,
                                struct worker **worker, attnd_error *error);

/* A user's account, made on first use with no limits. NULL without memory. */
struct account *engine_account(struct engine *engine, os_user uid);

/* Calls `finish` on each task that has come back. */
void engine_collect(struct engine *engine);

/* ATTND_DEVICE if a device has failed or hangs. The engine can then be neither used nor destroyed. To find
 * a hang, call it at least three times in each hang_ns. */
attnd_status engine_check_health(struct engine *engine, attnd_error *error);
