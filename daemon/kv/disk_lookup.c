#include "daemon/kv/disk_lookup.h"

#include <stdlib.h>

#include "os/clock.h"
#include "proto/op/error.h"

/* No further block is read while this much, or this many, have not been taken. */
#define AHEAD_BYTES (32 * MIB)
#define AHEAD_BLOCKS 64

struct load {
    struct tier_job job;
    struct list link;
    struct disk_lookup *lookup;
    struct charge bytes;
    bool is_done;
};

struct disk_lookup {
    struct tier_job find;
    struct prefix_model *model; /* NULL once it has ended */
    uint64_t drops;             /* the model's, when it started */
    struct charge bytes;
    unsigned jobs; /* that the disk has */
    bool is_found;

    struct list loads; /* in the order of their blocks */
    size_t load_count, next_to_load;

    struct prefix_key keys[]; /* followed by the find's `is_stored` */
};

static bool is_worth_waiting(const struct disk_tier *tier)
{
    return tier && clock_ns() < disk_stalls_at(tier->disk);
}

static void load_free(struct load *load)
{
    load->lookup->load_count--;
    list_remove(&load->link);
    charge_repay(&load->bytes);
    free(load->job.job.pages);
    free(load);
}

static void lookup_free_if_over(struct disk_lookup *lookup)
{
    if (lookup->model || lookup->jobs > 0)
        return;
    list_for_each_safe (struct load, load, &lookup->loads, link)
        load_free(load);
    charge_repay(&lookup->bytes);
    free(lookup);
}

/* The lookup may have ended, so its model is searched for. */
static void lookup_save_missing(const struct disk_lookup *lookup)
{
    const struct disk_job *find = &lookup->find.job;

    list_for_each (struct prefix_model, model, &lookup->find.tier->cache->models, cache_link) {
        for (size_t i = 0; i < find->count && disk_tier_is_of_model(&find->entry, model); i++) {
            struct prefix_block *block =
                find->is_stored[i] ? NULL : prefix_block_find(model, &lookup->keys[i]);

            if (block)
                prefix_block_set_unsaved(block, true);
        }
    }
}

static void finish_find(struct tier_job *job)
{
    struct disk_lookup *lookup = CONTAINER_OF(job, struct disk_lookup, find);

    lookup_save_missing(lookup);
    lookup->is_found = true;
    lookup->jobs--;
    lookup_free_if_over(lookup);
}

struct disk_lookup *disk_lookup_start(struct prefix_model *model, const struct prompt *prompt)
{
    struct disk_tier *tier = model->index->cache->disk_tier;
    const size_t count = prompt->key_count;
    const size_t bytes = sizeof(struct disk_lookup) + count * (sizeof *prompt->keys + sizeof(bool));
    AUTO_FREE struct disk_lookup *lookup = count > 0 && is_worth_waiting(tier) ? calloc(1, bytes) : NULL;

    if (!lookup ||
        charge_add(&lookup->bytes, model->index->account, RESOURCE_HOST_BYTES, bytes, NULL) != ATTND_OK)
        return NULL;
    lookup->model = model;
    lookup->drops = model->drops;
    lookup->jobs = 1;
    list_init(&lookup->loads);
    memcpy(lookup->keys, prompt->keys, count * sizeof *prompt->keys);
    lookup->find.job = (struct disk_job){.kind = DISK_FIND,
                                         .entry = disk_tier_entry(model, lookup->keys, &model->root),
                                         .keys = (const uint8_t *)lookup->keys,
                                         .is_stored = (bool *)(lookup->keys + count),
                                         .count = count};
    disk_tier_submit(tier, &lookup->find, finish_find);
    return TAKE(lookup);
}

void disk_lookup_end(struct disk_lookup *lookup)
{
    if (!lookup)
        return;
    lookup->model = NULL;
    lookup_free_if_over(lookup);
}

bool disk_lookup_is_waiting(const struct disk_lookup *lookup)
{
    return lookup && !lookup->is_found && is_worth_waiting(lookup->find.tier);
}

bool disk_lookup_has(const struct disk_lookup *lookup, size_t block)
{
    return lookup && lookup->is_found && lookup->find.job.is_stored[block];
}

static void finish_load(struct tier_job *job)
{
    struct load *load = CONTAINER_OF(job, struct load, job);

    load->is_done = true;
    load->lookup->jobs--;
    lookup_free_if_over(load->lookup);
}

static const struct prefix_key *lookup_parent(const struct disk_lookup *lookup, size_t block)
{
    return block > 0 ? &lookup->keys[block - 1] : &lookup->model->root;
}

static bool lookup_start_load(struct disk_lookup *lookup, size_t block)
{
    const struct prefix_model *model = lookup->model;
    const uint64_t bytes = prefix_model_block_bytes(model);
    AUTO_FREE struct load *load = calloc(1, sizeof *load);
    AUTO_FREE void *pages = malloc(bytes);

    if (!load || !pages ||
        charge_add(&load->bytes, model->index->account, RESOURCE_HOST_BYTES, bytes, NULL) != ATTND_OK)
        return false;
    load->lookup = lookup;
    load->job.job =
        (struct disk_job){.kind = DISK_LOAD,
                          .entry = disk_tier_entry(model, &lookup->keys[block], lookup_parent(lookup, block)),
                          .pages = TAKE(pages)};
    list_append(&lookup->loads, &load->link);
    lookup->load_count++;
    lookup->jobs++;
    disk_tier_submit(lookup->find.tier, &TAKE(load)->job, finish_load);
    return true;
}

static void lookup_read_ahead(struct disk_lookup *lookup, struct prefix_block *const *blocks, size_t next,
                              size_t end)
{
    const size_t most = CLAMP(AHEAD_BYTES / prefix_model_block_bytes(lookup->model), 2, AHEAD_BLOCKS);
    size_t block = MAX(lookup->next_to_load, next);

    while (block < end && lookup->load_count < most && (blocks[block] || lookup_start_load(lookup, block)))
        block++;
    lookup->next_to_load = block;
}

/* What was read before a drop must not come back after it. Another match may have brought the block first. */
attnd_status disk_lookup_take(struct disk_lookup *lookup, struct prefix_block **blocks, size_t next,
                              size_t end)
{
    if (lookup->drops != lookup->model->drops)
        return ATTND_NOT_FOUND;
    lookup_read_ahead(lookup, blocks, next, end);

    struct load *load = list_first(&lookup->loads, struct load, link);
    if (!load || !load->is_done)
        return load && is_worth_waiting(lookup->find.tier) ? ATTND_PENDING : ATTND_NOT_FOUND;

    struct prefix_block *block = prefix_block_find(lookup->model, &lookup->keys[next]);
    if (block) {
        blocks[next] = prefix_block_hold(block);
    } else if (load->job.job.error.status == ATTND_OK &&
               prefix_block_new(lookup->model, &lookup->keys[next], lookup_parent(lookup, next),
                                &blocks[next], NULL) == ATTND_OK) {
        prefix_block_set_loaded(blocks[next], TAKE(load->job.job.pages));
    }
    load_free(load);
    return blocks[next] ? ATTND_OK : ATTND_NOT_FOUND;
}
