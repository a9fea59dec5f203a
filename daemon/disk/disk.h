/* The disk is a thread that owns a store, and does jobs on it for the others, which never wait for it. Any
 * thread may call these, but for the first two. */
#pragma once

#include "base/list.h"
#include "daemon/disk/index.h"

struct disk;

/* Those that read go ahead of saves, since a client waits for them. Nothing passes a drop. */
enum disk_job_kind {
    DISK_FIND, /* sets `is_stored` for `keys`, of entry.id's user and digest, and marks those as used */
    DISK_LOAD, /* reads `pages` for entry.id, entry.parent and entry.bytes */
    DISK_SAVE, /* writes `entry` and `pages` */
    DISK_DROP, /* removes the entries of entry.id's user and digest */
};

/* It is the caller's memory, and so is all that it points to. */
struct disk_job {
    struct list link;
    enum disk_job_kind kind;
    struct entry entry;
    void *pages;
    bool needs_parent; /* a save is refused unless the parent is stored */
    bool any_digest;   /* of a drop */

    const uint8_t *keys; /* end to end */
    bool *is_stored;
    size_t count;

    void (*done)(struct disk_job *job); /* runs on the disk's thread */
    attnd_error error;
};

/* ATTND_QUOTA if the disk is too full to start. */
attnd_status disk_open(const char *cache_dir, uint64_t limit, struct disk **opened, attnd_error *error);

/* Finishes the jobs that it has. NULL is allowed. */
void disk_close(struct disk *disk);

void disk_submit(struct disk *disk, struct disk_job *job);
void disk_set_limit(struct disk *disk, uint64_t limit);

/* The time, by clock_ns(), from which nobody should wait for it, unless it finishes a job first. CLOCK_NEVER
 * while it has none. */
uint64_t disk_stalls_at(struct disk *disk);

/* As of the last job that was done. */
struct disk_report {
    uint64_t limit_bytes;
    uint64_t pending;  /* jobs that are not done */
    uint64_t failures; /* of reads and writes, damaged files included */
    struct stored_model *models;
    size_t model_count;
};

/* The caller frees report->models. Without memory, there are none. */
void disk_report(struct disk *disk, struct disk_report *report);

/* True once for the first of each run of failures, for the log. */
bool disk_take_failure(struct disk *disk, attnd_error *failure);
