#include "daemon/kv/disk_tier.h"

#include <stdlib.h>

#include "daemon/kv/tier.h"
#include "proto/op/error.h"

/* No further block is copied while this much waits to be written. */
#define SAVING_BYTES (32 * MIB)
#define SAVING_LEAST_BYTES (256 * KIB) /* what a smaller block counts for */

_Static_assert(sizeof(struct prefix_key) == ENTRY_KEY_BYTES && ATTND_DIGEST_BYTES == ENTRY_KEY_BYTES &&
                   LIMIT_NAME_BYTES < ENTRY_MODEL_BYTES,
               "an entry must hold what a block has");

struct save {
    struct tier_job job;
    char pages[];
};

void disk_tier_init(struct disk_tier *tier, struct disk *disk, struct prefix_cache *cache,
                    void (*wake)(void *context), void *context)
{
    *tier = (struct disk_tier){.disk = disk, .cache = cache, .wake = wake, .context = context};
    pthread_mutex_init(&tier->lock, NULL);
    list_init(&tier->done);
    cache->disk_tier = disk ? tier : NULL;
}

void disk_tier_destroy(struct disk_tier *tier)
{
    pthread_mutex_destroy(&tier->lock);
}

/* The worker may end once it has the last job, so it is woken under the lock. */
static void return_job(struct disk_job *done)
{
    struct disk_tier *tier = CONTAINER_OF(done, struct tier_job, job)->tier;

    pthread_mutex_lock(&tier->lock);
    list_append(&tier->done, &done->link);
    atomic_store(&tier->has_done, true);
    tier->wake(tier->context);
    pthread_mutex_unlock(&tier->lock);
}

void disk_tier_submit(struct disk_tier *tier, struct tier_job *job, void (*finish)(struct tier_job *job))
{
    job->tier = tier;
    job->finish = finish;
    job->job.done = return_job;
    counter_add(&tier->cache->disk_work, 1);
    disk_submit(tier->disk, &job->job);
}

static bool finish_jobs(struct disk_tier *tier)
{
    struct list done;

    if (!atomic_load(&tier->has_done))
        return false;
    list_init(&done);
    pthread_mutex_lock(&tier->lock);
    list_splice(&done, &tier->done);
    atomic_store(&tier->has_done, false);
    pthread_mutex_unlock(&tier->lock);
    list_for_each_safe (struct tier_job, job, &done, job.link) {
        job->finish(job);
        counter_add(&tier->cache->disk_work, (uint64_t)-1);
    }
    return true;
}

struct entry disk_tier_entry(const struct prefix_model *model, const struct prefix_key *key,
                             const struct prefix_key *parent)
{
    struct entry entry = {.id.uid = model->uid, .bytes = prefix_model_block_bytes(model)};

    memcpy(entry.id.digest, model->digest, sizeof entry.id.digest);
    memcpy(entry.id.key, key, sizeof entry.id.key);
    memcpy(entry.root, &model->root, sizeof entry.root);
    memcpy(entry.parent, parent, sizeof entry.parent);
    memcpy(entry.model, model->name, sizeof model->name);
    return entry;
}

bool disk_tier_is_of_model(const struct entry *entry, const struct prefix_model *model)
{
    return entry->id.uid == model->uid && memcmp(entry->root, &model->root, sizeof entry->root) == 0;
}

void disk_tier_skip_saves(struct disk_tier *tier, const struct entry *like)
{
    list_for_each_safe (struct prefix_block, block, &tier->cache->unsaved, unsaved_link)
        if (!like || disk_tier_is_of_model(like, block->model))
            prefix_block_set_unsaved(block, false);
}

/* The blocks after one that was refused would be too. Their next lookup tries them again. */
static void finish_save(struct tier_job *job)
{
    job->tier->saving_bytes -= MAX(job->job.entry.bytes, SAVING_LEAST_BYTES);
    if (job->job.error.status != ATTND_OK)
        disk_tier_skip_saves(job->tier, &job->job.entry);
    free(CONTAINER_OF(job, struct save, job));
}

/* Only the loss of the device is an error. A parent that is in memory was offered to the disk first. */
static attnd_status start_save(struct disk_tier *tier, const struct prefix_block *block, attnd_error *error)
{
    const uint64_t bytes = prefix_model_block_bytes(block->model);
    AUTO_FREE struct save *save = malloc(sizeof *save + bytes);
    attnd_error failure = ATTND_ERROR_INIT;

    if (!save || tier_read(block, save->pages, &failure) != ATTND_OK)
        return failure.status == ATTND_DEVICE ? error_set(error, ATTND_DEVICE, "%s", failure.message)
                                              : ATTND_OK;
    save->job.job =
        (struct disk_job){.kind = DISK_SAVE,
                          .entry = disk_tier_entry(block->model, &block->key, &block->parent),
                          .pages = save->pages,
                          .needs_parent = prefix_block_find(block->model, &block->parent) != NULL};
    tier->saving_bytes += MAX(bytes, SAVING_LEAST_BYTES);
    disk_tier_submit(tier, &TAKE(save)->job, finish_save);
    return ATTND_OK;
}

attnd_status disk_tier_step(struct disk_tier *tier, attnd_error *error)
{
    const bool has_finished = finish_jobs(tier);
    struct prefix_block *block = list_first(&tier->cache->unsaved, struct prefix_block, unsaved_link);

    if (!block || tier->saving_bytes >= SAVING_BYTES)
        return has_finished ? ATTND_PENDING : ATTND_OK;
    TRY(start_save(tier, block, error));
    prefix_block_set_unsaved(block, false);
    return ATTND_PENDING;
}
