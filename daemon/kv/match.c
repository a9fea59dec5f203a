#include "daemon/kv/match.h"

#include "base/cleanup.h"
#include "daemon/kv/disk_lookup.h"
#include "daemon/kv/tier.h"
#include "os/clock.h"
#include "proto/op/error.h"

/* The end of the longest prefix whose last `needed` blocks are all there, or all of them if it has fewer. */
static size_t find_end(const struct kv_cache *cache, const struct prompt *prompt, size_t needed)
{
    size_t end = 0, run = 0;

    for (size_t i = 0; i < prompt->key_count; i++) {
        run = prefix_block_find(cache->model, &prompt->keys[i]) || disk_lookup_has(cache->lookup, i) ? run + 1
                                                                                                     : 0;
        if (run >= MIN(needed, i + 1))
            end = i + 1;
        else if (run == 0 && needed >= prompt->key_count)
            break;
    }
    return end;
}

static attnd_status wait_for_disk(struct kv_match *match)
{
    match->is_waiting = true;
    return ATTND_PENDING;
}

/* Holding all of them first keeps one from being evicted to make room for another. */
static attnd_status hold_blocks(struct kv_match *match, struct kv_cache *cache, const struct prompt *prompt,
                                attnd_error *error)
{
    const size_t needed = cache->window ? (size_t)DIV_UP(cache->window, PAGE_ROWS) : SIZE_MAX;
    const size_t end = find_end(cache, prompt, needed);

    if (end < prompt->key_count && disk_lookup_is_waiting(cache->lookup))
        return wait_for_disk(match);
    TRY(kv_cache_grow_tables(cache, end, error));
    kv_cache_start_at(cache, end - MIN(end, needed));
    while (cache->block_count < end) {
        struct prefix_block *block = prefix_block_find(cache->model, &prompt->keys[cache->block_count]);

        cache->blocks[cache->block_count++] = block ? prefix_block_hold(block) : NULL;
    }
    return ATTND_OK;
}

static attnd_status take_next_block(struct kv_match *match, struct kv_cache *cache, attnd_error *error)
{
    const size_t next = cache->layers[0].page_count;
    size_t *tally = &match->taken_from_disk;

    if (cache->blocks[next])
        tally = &match->taken_from[prefix_block_tier(cache->blocks[next])];
    else
        TRY(disk_lookup_take(cache->lookup, cache->blocks, next, cache->block_count));

    struct prefix_block *block = cache->blocks[next];
    TRY(tier_promote(block, error));
    block->was_hit = true;
    (*tally)++;
    for (uint32_t i = 0; i < cache->layer_count; i++) {
        struct kv_layer *layer = &cache->layers[i];

        layer->pages[layer->page_count++] = page_ref(block->pages[i]);
        layer->length += PAGE_ROWS;
    }
    counter_add(&cache->pages_held, cache->layer_count);
    return ATTND_OK;
}

/* The tokens behind a window count as the device's, since they cost nothing either. */
static void count_match(struct kv_match *match, const struct kv_cache *cache, const struct prompt *prompt)
{
    struct prefix_model *model = cache->model;

    counter_add(&model->lookups, 1);
    counter_add(&model->asked_tokens, (uint64_t)prompt->token_count);
    if (cache->block_count == 0)
        return;
    counter_add(&model->hits, 1);
    match->taken_from[TIER_DEVICE] += cache->first_page;
    for (unsigned tier = 0; tier < TIER_COUNT; tier++)
        counter_add(&model->hit_tokens[tier], match->taken_from[tier] * PAGE_ROWS);
    counter_add(&model->hit_disk_tokens, match->taken_from_disk * PAGE_ROWS);
}

attnd_status kv_match_step(struct kv_match *match, struct kv_cache *cache, struct prompt *prompt,
                           uint64_t until_ns, attnd_error *error)
{
    match->is_waiting = false;
    if (!match->is_hashed) {
        TRY(prompt_hash(prompt, &cache->model->root, until_ns));
        cache->lookup = disk_lookup_start(cache->model, prompt);
        match->is_hashed = true;
    }
    if (!match->is_found) {
        TRY(hold_blocks(match, cache, prompt, error));
        match->is_found = true;
    }
    while (cache->layers[0].page_count < cache->block_count) {
        attnd_status status = take_next_block(match, cache, error);

        if (status == ATTND_PENDING)
            return wait_for_disk(match);
        if (status == ATTND_QUOTA || status == ATTND_NO_MEMORY || status == ATTND_NOT_FOUND) {
            error->status = ATTND_OK;
            kv_cache_truncate(cache, cache->first_page > 0 ? 0 : cache->layers[0].length);
        } else if (status != ATTND_OK) {
            return status;
        } else if (clock_ns() >= until_ns) {
            return ATTND_PENDING;
        }
    }
    disk_lookup_end(TAKE(cache->lookup));
    count_match(match, cache, prompt);
    return ATTND_OK;
}
