#include "daemon/kv/prefix.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/cleanup.h"
#include "os/clock.h"
#include "proto/op/error.h"

#define LEAST_BUCKETS 64

/* Past this many, a user's new model takes the place of one that no sequence uses. */
#define MODELS_REMEMBERED 256

void prefix_cache_init(struct prefix_cache *cache, struct device *device, const struct cache_limits *limits)
{
    *cache = (struct prefix_cache){.device = device, .limits = limits};
    pthread_mutex_init(&cache->lock, NULL);
    list_init(&cache->indexes);
    list_init(&cache->models);
    list_init(&cache->unsaved);
}

void prefix_cache_destroy(struct prefix_cache *cache)
{
    list_for_each_safe (struct prefix_index, index, &cache->indexes, link) {
        prefix_cache_drop(cache, index->account, NULL);
        list_remove(&index->link);
        free(index);
    }
    pthread_mutex_destroy(&cache->lock);
}

struct prefix_index *prefix_cache_find(struct prefix_cache *cache, const struct account *account)
{
    list_for_each (struct prefix_index, index, &cache->indexes, link)
        if (index->account == account)
            return index;
    return NULL;
}

static struct prefix_index *index_get(struct prefix_cache *cache, struct account *account)
{
    struct prefix_index *index = prefix_cache_find(cache, account);

    if (index)
        return index;
    index = malloc(sizeof *index);
    if (!index)
        return NULL;
    *index = (struct prefix_index){.cache = cache, .account = account};
    list_init(&index->models);
    for (unsigned tier = 0; tier < TIER_COUNT; tier++)
        list_init(&index->idle[tier]);
    list_append(&cache->indexes, &index->link);
    return index;
}

static struct prefix_block **index_bucket(const struct prefix_index *index, const struct prefix_key *key)
{
    uint64_t hash;

    memcpy(&hash, key->bytes, sizeof hash);
    return &index->buckets[hash & (index->bucket_count - 1)];
}

static void index_link(struct prefix_index *index, struct prefix_block *block)
{
    struct prefix_block **bucket = index_bucket(index, &block->key);

    block->next = *bucket;
    *bucket = block;
}

static attnd_status index_make_room(struct prefix_index *index, attnd_error *error)
{
    const size_t old_count = index->bucket_count, count = MAX(2 * old_count, LEAST_BUCKETS);
    struct prefix_block **old = index->buckets;

    if (index->block_count < old_count)
        return ATTND_OK;

    void *buckets = calloc(count, sizeof(struct prefix_block *));
    if (!buckets)
        return error_no_memory(error);
    index->buckets = (struct prefix_block **)buckets;
    index->bucket_count = count;
    for (size_t i = 0; i < old_count; i++) {
        for (struct prefix_block *block = old[i], *next; block; block = next) {
            next = block->next;
            index_link(index, block);
        }
    }
    free((void *)old);
    return ATTND_OK;
}

static void index_unlink(struct prefix_index *index, const struct prefix_block *block)
{
    struct prefix_block **place = index_bucket(index, &block->key);

    while (*place != block)
        place = &(*place)->next;
    *place = block->next;
    if (--index->block_count == 0) {
        free((void *)TAKE(index->buckets));
        index->bucket_count = 0;
    }
}

/* A model that sequences use stays, with its counters. */
static void model_drop(struct prefix_model *model)
{
    struct prefix_cache *cache = model->index->cache;

    list_for_each_safe (struct prefix_block, block, &model->blocks, model_link)
        prefix_block_drop(block);
    model->drops++;
    if (model->sequences > 0)
        return;
    pthread_mutex_lock(&cache->lock);
    list_remove(&model->cache_link);
    pthread_mutex_unlock(&cache->lock);
    list_remove(&model->index_link);
    model->index->model_count--;
    free(model);
}

void prefix_cache_drop(struct prefix_cache *cache, const struct account *account, const uint8_t *digest)
{
    struct prefix_index *index = prefix_cache_find(cache, account);

    if (index)
        list_for_each_safe (struct prefix_model, model, &index->models, index_link)
            if (!digest || memcmp(digest, model->digest, sizeof model->digest) == 0)
                model_drop(model);
}

/* An account that holds nothing may pass to another uid, who must not inherit its counters. */
static struct prefix_model *model_find(struct prefix_index *index, const struct prefix_key *root)
{
    list_for_each (struct prefix_model, model, &index->models, index_link)
        if (prefix_keys_are_equal(&model->root, root) && model->uid == index->account->uid)
            return model;
    return NULL;
}

static void index_add_model(struct prefix_index *index, struct prefix_model *model)
{
    list_for_each_safe (struct prefix_model, old, &index->models, index_link)
        if (index->model_count >= MODELS_REMEMBERED && old->sequences == 0)
            model_drop(old);
    list_init(&model->blocks);
    list_init(&model->index_link);
    index->model_count++;
    pthread_mutex_lock(&index->cache->lock);
    list_append(&index->cache->models, &model->cache_link);
    pthread_mutex_unlock(&index->cache->lock);
}

attnd_status prefix_model_get(struct prefix_cache *cache, const struct page_kind *pages,
                              const struct sequence_shape *shape, const uint8_t digest[ATTND_DIGEST_BYTES],
                              const char *name, struct prefix_model **model, attnd_error *error)
{
    struct prefix_index *index = index_get(cache, pages->account);
    const struct prefix_key root = prefix_root(digest, shape);

    if (!index)
        return error_no_memory(error);

    struct prefix_model *found = model_find(index, &root);
    if (!found) {
        found = malloc(sizeof *found);
        if (!found)
            return error_no_memory(error);
        *found = (struct prefix_model){.index = index,
                                       .uid = pages->account->uid,
                                       .root = root,
                                       .pages = *pages,
                                       .layers = shape->layers};
        memcpy(found->digest, digest, sizeof found->digest);
        snprintf(found->name, sizeof found->name, "%s", name);
        index_add_model(index, found);
    }
    list_remove(&found->index_link);
    list_append(&index->models, &found->index_link);
    found->sequences++;
    *model = found;
    return ATTND_OK;
}

struct prefix_block *prefix_block_find(const struct prefix_model *model, const struct prefix_key *key)
{
    struct prefix_block *block = model->index->buckets ? *index_bucket(model->index, key) : NULL;

    while (block && !prefix_keys_are_equal(&block->key, key))
        block = block->next;
    return block;
}

attnd_status prefix_block_new(struct prefix_model *model, const struct prefix_key *key,
                              const struct prefix_key *parent, struct prefix_block **block,
                              attnd_error *error)
{
    struct prefix_index *index = model->index;
    const size_t bytes = sizeof **block + model->layers * sizeof(struct page *);
    AUTO_FREE struct prefix_block *made = calloc(1, bytes);

    if (!made)
        return error_no_memory(error);
    TRY(charge_add(&made->own_bytes, index->account, RESOURCE_HOST_BYTES, bytes, error));

    attnd_status status = index_make_room(index, error);
    if (status != ATTND_OK) {
        charge_repay(&made->own_bytes);
        return status;
    }
    made->key = *key;
    made->parent = *parent;
    made->model = model;
    made->holders = 1;
    list_init(&made->idle_link);
    list_init(&made->unsaved_link);
    list_append(&model->blocks, &made->model_link);
    index_link(index, made);
    index->block_count++;
    counter_add(&model->block_counts[TIER_DEVICE], 1);
    counter_add(&model->held_blocks, 1);
    *block = TAKE(made);
    return ATTND_OK;
}

static void block_leave_idle(struct prefix_block *block)
{
    list_remove(&block->idle_link);
    if (!block->host)
        block->model->index->idle_device_bytes -= prefix_model_block_bytes(block->model);
}

/* The list stays in the order of `idle_since_ns`. */
static void block_enter_idle(struct prefix_block *block, bool is_wanted)
{
    struct prefix_index *index = block->model->index;
    struct list *idle = &index->idle[prefix_block_tier(block)];
    struct prefix_block *first = is_wanted ? NULL : list_first(idle, struct prefix_block, idle_link);

    block->idle_since_ns = first ? first->idle_since_ns : clock_ns();
    list_append(first ? &first->idle_link : idle, &block->idle_link);
    if (!block->host)
        index->idle_device_bytes += prefix_model_block_bytes(block->model);
}

/* The last first, so that they are next taken in the order of their addresses. */
static void block_free_pages(struct prefix_block *block)
{
    for (uint32_t layer = block->model->layers; layer-- > 0;)
        page_unref(TAKE(block->pages[layer]));
    counter_add(&block->model->block_counts[TIER_DEVICE], (uint64_t)-1);
}

static void block_free_copy(struct prefix_block *block)
{
    atomic_fetch_sub(&block->model->index->account->prefix_host_bytes, block->host_bytes.amount);
    charge_repay(&block->host_bytes);
    free(TAKE(block->host));
    counter_add(&block->model->block_counts[TIER_HOST], (uint64_t)-1);
}

static void block_free(struct prefix_block *block)
{
    if (block->host)
        block_free_copy(block);
    else
        block_free_pages(block);
    charge_repay(&block->own_bytes);
    free(block);
}

struct prefix_block *prefix_block_hold(struct prefix_block *block)
{
    if (block->holders++ == 0) {
        block_leave_idle(block);
        counter_add(&block->model->held_blocks, 1);
    }
    return block;
}

void prefix_block_release(struct prefix_block *block, bool is_wanted)
{
    if (!block || --block->holders > 0)
        return;
    counter_add(&block->model->held_blocks, (uint64_t)-1);
    if (list_is_empty(&block->model_link))
        block_free(block);
    else
        block_enter_idle(block, is_wanted);
}

void prefix_block_drop(struct prefix_block *block)
{
    index_unlink(block->model->index, block);
    list_remove(&block->model_link);
    prefix_block_set_unsaved(block, false);
    if (block->holders == 0) {
        block_leave_idle(block);
        block_free(block);
    }
}

static void block_take_copy(struct prefix_block *block, char *copy)
{
    struct account *account = block->model->index->account;
    const uint64_t bytes = prefix_model_block_bytes(block->model);

    block->host = copy;
    charge_force(&block->host_bytes, account, RESOURCE_HOST_BYTES, bytes);
    atomic_fetch_add(&account->prefix_host_bytes, bytes);
    counter_add(&block->model->block_counts[TIER_HOST], 1);
}

void prefix_block_set_host(struct prefix_block *block, char *copy)
{
    if (block->holders == 0)
        block_leave_idle(block);
    block_free_pages(block);
    block_take_copy(block, copy);
    if (block->holders == 0)
        block_enter_idle(block, true);
}

void prefix_block_set_device(struct prefix_block *block)
{
    block_free_copy(block);
    counter_add(&block->model->block_counts[TIER_DEVICE], 1);
}

void prefix_block_set_loaded(struct prefix_block *block, char *copy)
{
    counter_add(&block->model->block_counts[TIER_DEVICE], (uint64_t)-1);
    block_take_copy(block, copy);
}

void prefix_block_set_unsaved(struct prefix_block *block, bool is_unsaved)
{
    struct prefix_cache *cache = block->model->index->cache;

    if (!cache->disk_tier)
        return;
    counter_add(&cache->disk_work, (uint64_t)is_unsaved - !list_is_empty(&block->unsaved_link));
    list_remove(&block->unsaved_link);
    if (is_unsaved)
        list_append(&cache->unsaved, &block->unsaved_link);
}
