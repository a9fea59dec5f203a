/* The prefix cache of one device finds sealed pages by their keys. It has an index for each user, so that no
 * user can hit or time another's prefixes. An index holds models, and their blocks: a block is PAGE_ROWS
 * tokens of every layer, either as pages on the device or as a copy in host memory.
 *
 * A block that no sequence holds is idle, and waits in its tier's list to be evicted. Sequences release
 * their last block first, so a block is evicted before those that lead up to it.
 *
 * All of it belongs to the device's worker. Another thread may read the models under the lock. */
#pragma once

#include <pthread.h>

#include "daemon/cache_limits.h"
#include "daemon/kv/page.h"
#include "daemon/kv/prefix_key.h"

enum tier {
    TIER_DEVICE,
    TIER_HOST,
    TIER_COUNT,
};

struct prefix_cache {
    struct device *device;
    const struct cache_limits *limits;
    struct list indexes;
    pthread_mutex_t lock; /* over changes to `models` */
    struct list models;

    struct disk_tier *disk_tier; /* NULL: there is none */
    struct list unsaved;         /* blocks that it has yet to copy, each after its parent */
    counter disk_work;           /* those blocks, and its jobs that are not finished */
};

struct prefix_index {
    struct list link;
    struct prefix_cache *cache;
    struct account *account;
    struct list models; /* the least recently matched first */
    unsigned model_count;

    struct prefix_block **buckets; /* a power of two of them */
    size_t bucket_count, block_count;

    struct list idle[TIER_COUNT]; /* the next to be evicted first */
    uint64_t idle_device_bytes;
};

struct prefix_model {
    struct list cache_link, index_link;
    struct prefix_index *index;
    os_user uid;
    uint8_t digest[ATTND_DIGEST_BYTES];
    struct prefix_key root;
    char name[LIMIT_NAME_BYTES + 1];
    struct page_kind pages;
    uint32_t layers;

    unsigned sequences;
    uint64_t drops;
    struct list blocks;

    counter block_counts[TIER_COUNT], held_blocks;
    counter lookups, hits, asked_tokens, hit_tokens[TIER_COUNT], hit_disk_tokens;
};

struct prefix_block {
    struct prefix_block *next; /* in its bucket */
    struct prefix_key key, parent;
    struct prefix_model *model;
    struct list model_link; /* unlinked once it has been dropped, and is only waiting for its holders */
    struct list idle_link, unsaved_link;
    uint64_t idle_since_ns;
    unsigned holders;
    bool was_hit;
    struct charge own_bytes, host_bytes;
    char *host; /* its pages end to end, or NULL if they are on the device */
    struct page *pages[];
};

void prefix_cache_init(struct prefix_cache *cache, struct device *device, const struct cache_limits *limits);

/* No sequence may be left. */
void prefix_cache_destroy(struct prefix_cache *cache);

/* NULL if the user has never matched on this device. */
struct prefix_index *prefix_cache_find(struct prefix_cache *cache, const struct account *account);

/* Forgets a user's prefixes: those of one digest, or with NULL all. Sequences keep their pages. */
void prefix_cache_drop(struct prefix_cache *cache, const struct account *account, const uint8_t *digest);

/* Finds or makes a model, and counts a sequence of it. */
attnd_status prefix_model_get(struct prefix_cache *cache, const struct page_kind *pages,
                              const struct sequence_shape *shape, const uint8_t digest[ATTND_DIGEST_BYTES],
                              const char *name, struct prefix_model **model, attnd_error *error);

static inline uint64_t prefix_model_block_bytes(const struct prefix_model *model)
{
    return model->layers * model->pages.bytes;
}

static inline enum tier prefix_block_tier(const struct prefix_block *block)
{
    return block->host ? TIER_HOST : TIER_DEVICE;
}

struct prefix_block *prefix_block_find(const struct prefix_model *model, const struct prefix_key *key);

/* Adds a block whose key is not there yet. The caller holds it, and must give it its pages or its copy. */
attnd_status prefix_block_new(struct prefix_model *model, const struct prefix_key *key,
                              const struct prefix_key *parent, struct prefix_block **block,
                              attnd_error *error);

struct prefix_block *prefix_block_hold(struct prefix_block *block);

/* If it is then idle, it is the last to be evicted, or with `is_wanted` false the first. NULL is allowed. */
void prefix_block_release(struct prefix_block *block, bool is_wanted);

/* Frees it, at once or when its last holder releases it. */
void prefix_block_drop(struct prefix_block *block);

/* Moves it to the host tier. It takes `copy`, which is from malloc(). */
void prefix_block_set_host(struct prefix_block *block, char *copy);

/* Moves a held block to the device's tier. The caller has set its pages, with a reference to each. */
void prefix_block_set_device(struct prefix_block *block);

/* Gives a new block the copy that was read from disk, which is from malloc(). */
void prefix_block_set_loaded(struct prefix_block *block, char *copy);

/* Takes it out of the cache's `unsaved`, or puts it last there. Without a disk tier it does nothing. */
void prefix_block_set_unsaved(struct prefix_block *block, bool is_unsaved);
