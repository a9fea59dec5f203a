/* The disk tier of one device's prefix cache. It hands copies of new blocks to the disk's thread, a few at a
 * time, and takes finished jobs back. It belongs to the device's worker, which never waits for the disk. */
#pragma once

#include "daemon/disk/disk.h"
#include "daemon/kv/prefix.h"

struct disk_tier {
    struct disk *disk;
    struct prefix_cache *cache;
    uint64_t saving_bytes; /* of copies that are not written yet */

    void (*wake)(void *context); /* the disk's thread calls it when there is something for disk_tier_step() */
    void *context;
    pthread_mutex_t lock; /* of `done` */
    struct list done;
    atomic_bool has_done;
};

struct tier_job {
    struct disk_job job;
    struct disk_tier *tier;
    void (*finish)(struct tier_job *job); /* runs on the worker */
};

/* Becomes the cache's disk tier. Without a disk it does not, and does nothing. */
void disk_tier_init(struct disk_tier *tier, struct disk *disk, struct prefix_cache *cache,
                    void (*wake)(void *context), void *context);

/* The cache's `disk_work` must be 0. */
void disk_tier_destroy(struct disk_tier *tier);

/* Finishes the jobs that are done, and starts to save one block. ATTND_PENDING if it did anything. */
attnd_status disk_tier_step(struct disk_tier *tier, attnd_error *error);

/* Gives up on the blocks that are not being saved yet: those of one user's root, or with NULL all. */
void disk_tier_skip_saves(struct disk_tier *tier, const struct entry *like);

/* The entry that holds a block of the model, or would. */
struct entry disk_tier_entry(const struct prefix_model *model, const struct prefix_key *key,
                             const struct prefix_key *parent);

bool disk_tier_is_of_model(const struct entry *entry, const struct prefix_model *model);

void disk_tier_submit(struct disk_tier *tier, struct tier_job *job, void (*finish)(struct tier_job *job));
