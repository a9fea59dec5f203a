#include "daemon/disk/disk.h"

#include <errno.h>
#include <stdatomic.h>
#include <string.h>

#include "daemon/disk/store.h"
#include "os/clock.h"
#include "os/thread.h"
#include "proto/op/error.h"

#define STALL_NS (5 * NS_PER_S)

struct disk {
    struct store store; /* the thread's */
    pthread_t thread;

    pthread_mutex_t lock; /* of the rest; it is never held while the store is called */
    pthread_cond_t changed;
    struct list jobs;
    bool must_trim, is_closing;
    struct disk_report report;
    bool is_failing;            /* no save has succeeded since the last failure */
    attnd_error failure;        /* until it is taken */
    _Atomic uint64_t stalls_at; /* may be read without the lock */
};

/* Needs the lock. */
static void disk_add_pending(struct disk *disk)
{
    if (disk->report.pending++ == 0)
        atomic_store(&disk->stalls_at, clock_ns() + STALL_NS);
    pthread_cond_signal(&disk->changed);
}

static attnd_status disk_find(struct store *store, struct disk_job *job, attnd_error *error)
{
    struct entry_id id = job->entry.id;

    for (size_t i = 0; i < job->count; i++) {
        memcpy(id.key, job->keys + i * sizeof id.key, sizeof id.key);
        job->is_stored[i] = store_has(store, &id);
    }
    for (size_t i = 0; i < job->count; i++) {
        memcpy(id.key, job->keys + i * sizeof id.key, sizeof id.key);
        if (job->is_stored[i] && (i + 1 == job->count || !job->is_stored[i + 1]))
            TRY(store_touch(store, &id, error));
    }
    return ATTND_OK;
}

static attnd_status disk_run(struct store *store, struct disk_job *job, attnd_error *error)
{
    struct entry *entry = &job->entry;
    const struct entry_id parent = entry_parent(entry);

    switch (job->kind) {
    case DISK_FIND:
        return disk_find(store, job, error);
    case DISK_LOAD:
        return store_load(store, &entry->id, entry->parent, job->pages, entry->bytes, error);
    case DISK_SAVE:
        if (job->needs_parent && !store_has(store, &parent))
            return error_set(error, ATTND_NOT_FOUND, "the entry's parent is not stored");
        return store_save(store, entry, job->pages, error);
    case DISK_DROP:
        return store_drop(store, entry->id.uid, job->any_digest ? NULL : entry->id.digest, error);
    }
    return ATTND_OK;
}

static void disk_list_models(struct disk *disk)
{
    struct stored_model *models;
    const size_t count = store_list_models(&disk->store, &models);

    pthread_mutex_lock(&disk->lock);
    free(disk->report.models);
    disk->report.models = models;
    disk->report.model_count = count;
    pthread_mutex_unlock(&disk->lock);
}

/* A miss and a prefix that is over the limit are no failures. */
static void disk_note_outcome(struct disk *disk, bool has_saved, const attnd_error *error)
{
    pthread_mutex_lock(&disk->lock);
    if (error->status != ATTND_OK && error->status != ATTND_NOT_FOUND && error->status != ATTND_QUOTA) {
        if (!disk->is_failing)
            disk->failure = *error;
        disk->is_failing = true;
        disk->report.failures++;
    } else if (has_saved) {
        disk->is_failing = false;
    }
    atomic_store(&disk->stalls_at, --disk->report.pending > 0 ? clock_ns() + STALL_NS : CLOCK_NEVER);
    pthread_mutex_unlock(&disk->lock);
}

static void disk_do(struct disk *disk, struct disk_job *job)
{
    job->error = (attnd_error)ATTND_ERROR_INIT;

    const bool is_done = disk_run(&disk->store, job, &job->error) == ATTND_OK;
    if (job->kind != DISK_LOAD || !is_done)
        disk_list_models(disk);
    disk_note_outcome(disk, job->kind == DISK_SAVE && is_done, &job->error);
    job->done(job);
}

static void disk_trim(struct disk *disk)
{
    attnd_error error = ATTND_ERROR_INIT;

    store_trim(&disk->store, &error);
    disk_list_models(disk);
    disk_note_outcome(disk, false, &error);
}

/* Needs the lock. */
static struct disk_job *disk_pick(struct disk *disk)
{
    list_for_each (struct disk_job, job, &disk->jobs, link) {
        if (job->kind == DISK_DROP)
            break;
        if (job->kind != DISK_SAVE)
            return job;
    }
    return list_first(&disk->jobs, struct disk_job, link);
}

/* False once it is closing and has nothing to do. With no job, the store must be trimmed. */
static bool disk_wait(struct disk *disk, struct disk_job **job)
{
    pthread_mutex_lock(&disk->lock);
    while (disk->report.pending == 0 && !disk->is_closing)
        pthread_cond_wait(&disk->changed, &disk->lock);

    const bool has_work = disk->report.pending > 0;
    *job = disk->must_trim ? NULL : disk_pick(disk);
    if (*job)
        list_remove(&(*job)->link);
    disk->must_trim = false;
    disk->store.limit = disk->report.limit_bytes;
    pthread_mutex_unlock(&disk->lock);
    return has_work;
}

static void *disk_main(void *context)
{
    struct disk *disk = context;
    struct disk_job *job;

    pthread_setname_np(pthread_self(), "attnd-disk");
    while (disk_wait(disk, &job)) {
        if (job)
            disk_do(disk, job);
        else
            disk_trim(disk);
    }
    return NULL;
}

static void disk_destroy(struct disk *disk)
{
    store_close(&disk->store);
    pthread_cond_destroy(&disk->changed);
    pthread_mutex_destroy(&disk->lock);
    free(disk->report.models);
}

attnd_status disk_open(const char *cache_dir, uint64_t limit, struct disk **opened, attnd_error *error)
{
    AUTO_FREE struct disk *disk = calloc(1, sizeof *disk);

    if (!disk)
        return error_no_memory(error);
    TRY(store_open(&disk->store, cache_dir, limit, error));
    pthread_mutex_init(&disk->lock, NULL);
    pthread_cond_init(&disk->changed, NULL);
    list_init(&disk->jobs);
    disk_set_limit(disk, limit);
    errno = pthread_create(&disk->thread, NULL, disk_main, disk);
    if (errno) {
        attnd_status status = error_from_errno(error, "cannot start a thread");

        disk_destroy(disk);
        return status;
    }
    *opened = TAKE(disk);
    return ATTND_OK;
}

void disk_close(struct disk *disk)
{
    if (!disk)
        return;
    pthread_mutex_lock(&disk->lock);
    disk->is_closing = true;
    pthread_cond_signal(&disk->changed);
    pthread_mutex_unlock(&disk->lock);
    pthread_join(disk->thread, NULL);
    disk_destroy(disk);
    free(disk);
}

void disk_submit(struct disk *disk, struct disk_job *job)
{
    pthread_mutex_lock(&disk->lock);
    list_append(&disk->jobs, &job->link);
    disk_add_pending(disk);
    pthread_mutex_unlock(&disk->lock);
}

void disk_set_limit(struct disk *disk, uint64_t limit)
{
    pthread_mutex_lock(&disk->lock);
    disk->report.limit_bytes = limit;
    if (!disk->must_trim)
        disk_add_pending(disk);
    disk->must_trim = true;
    pthread_mutex_unlock(&disk->lock);
}

uint64_t disk_stalls_at(struct disk *disk)
{
    return atomic_load(&disk->stalls_at);
}

void disk_report(struct disk *disk, struct disk_report *report)
{
    pthread_mutex_lock(&disk->lock);
    *report = disk->report;
    report->models = calloc(report->model_count + 1, sizeof *report->models);
    if (!report->models)
        report->model_count = 0;
    for (size_t i = 0; i < report->model_count; i++)
        report->models[i] = disk->report.models[i];
    pthread_mutex_unlock(&disk->lock);
}

bool disk_take_failure(struct disk *disk, attnd_error *failure)
{
    pthread_mutex_lock(&disk->lock);

    const bool has_failed = disk->failure.status != ATTND_OK;
    if (has_failed)
        *failure = disk->failure;
    disk->failure.status = ATTND_OK;
    pthread_mutex_unlock(&disk->lock);
    return has_failed;
}
