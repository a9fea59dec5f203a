#include "daemon/kv/reservation.h"

#include <inttypes.h>

#include "base/cleanup.h"
#include "daemon/kv/page_copier.h"
#include "daemon/kv/tier.h"
#include "proto/op/error.h"

/* The place of the layer's partly full page, if it must be copied before the client writes up to `length`.
 * Under a reservation the client is writing that page already, and whoever has forked it since makes the
 * copy. */
static struct page **shared_tail(const struct kv_cache *cache, struct kv_layer *layer, int64_t length)
{
    if (layer->length % PAGE_ROWS == 0 || length <= layer->length || cache->reserved > layer->length)
        return NULL;

    struct page **tail = &layer->pages[layer->length / PAGE_ROWS];
    return (*tail)->refs > 1 ? tail : NULL;
}

/* It takes the first of `fresh`, one for each page that it copies. */
static attnd_status copy_shared_tails(struct kv_cache *cache, int64_t length, struct page *const *fresh,
                                      attnd_error *error)
{
    struct page *const *next = fresh;
    struct page_copier copier;
    struct page **tail;

    page_copier_init(&copier, &cache->pages, COPY_WITHIN_DEVICE, NULL, error);
    for (uint32_t i = 0; i < cache->layer_count; i++)
        if ((tail = shared_tail(cache, &cache->layers[i], length)))
            page_copier_add(&copier, *tail, (*next++)->address);
    TRY(page_copier_finish(&copier));
    for (uint32_t i = 0; i < cache->layer_count; i++)
        if ((tail = shared_tail(cache, &cache->layers[i], length)))
            kv_cache_replace(cache, tail, *fresh++);
    return ATTND_OK;
}

/* All layers of one page come before the next page, as in a transfer, which is then few long copies. */
static void add_pages(struct kv_cache *cache, size_t count, struct page *const *fresh, size_t fresh_count)
{
    size_t page = count;

    for (uint32_t i = 0; i < cache->layer_count; i++)
        page = MIN(page, cache->layers[i].page_count);
    for (; page < count; page++)
        for (struct kv_layer *layer = cache->layers; layer < cache->layers + cache->layer_count; layer++)
            if (layer->page_count == page)
                layer->pages[layer->page_count++] = *fresh++;
    counter_add(&cache->pages_held, fresh_count);
}

static attnd_status own_pages(struct kv_cache *cache, int64_t length, attnd_error *error)
{
    const size_t count = (size_t)DIV_UP(length, PAGE_ROWS);
    size_t copies = 0, additions = 0;

    for (uint32_t i = 0; i < cache->layer_count; i++) {
        copies += shared_tail(cache, &cache->layers[i], length) != NULL;
        additions += count - MIN(count, cache->layers[i].page_count);
    }
    if (copies + additions == 0)
        return ATTND_OK;

    AUTO_FREE struct page **fresh = (struct page **)malloc((copies + additions) * sizeof(struct page *));
    if (!fresh)
        return error_no_memory(error);
    TRY(kv_cache_grow_tables(cache, count, error));
    TRY(kv_cache_expect_replacements(cache, copies, error));
    TRY(tier_take_pages(cache->prefixes, &cache->pages, copies + additions, fresh, error));

    attnd_status status = copy_shared_tails(cache, length, fresh, error);
    if (status == ATTND_OK)
        add_pages(cache, count, fresh + copies, additions);
    else if (status != ATTND_DEVICE)
        for (size_t i = 0; i < copies + additions; i++)
            page_unref(fresh[i]);
    return status;
}

static void write_table(const struct kv_cache *cache, size_t count, char *table)
{
    for (size_t page = 0; page < count; page++) {
        for (uint32_t i = 0; i < cache->layer_count; i++, table += sizeof(attnd_page)) {
            const attnd_page place =
                page < cache->first_page ? (attnd_page){0} : page_place(cache->layers[i].pages[page]);

            memcpy(table, &place, sizeof place);
        }
    }
}

attnd_status kv_reservation_extend(struct kv_cache *cache, int64_t length, char *table, attnd_error *error)
{
    kv_cache_release_replaced(cache);
    TRY(own_pages(cache, length, error));
    cache->reserved = MAX(cache->reserved, length);
    if (table) {
        write_table(cache, (size_t)DIV_UP(length, PAGE_ROWS), table);
        cache->has_given_table = true;
        cache->replaced.outdated = cache->replaced.count;
    }
    return ATTND_OK;
}

/* Two computed the same block. Whichever pages are on the device already stay. */
static attnd_status join_block(struct kv_cache *cache, size_t page, struct prefix_block *block,
                               attnd_error *error)
{
    TRY(kv_cache_expect_replacements(cache, cache->layer_count, error));
    prefix_block_hold(block);
    for (uint32_t i = 0; i < cache->layer_count; i++) {
        struct page **own = &cache->layers[i].pages[page];

        if (block->host)
            block->pages[i] = page_ref(*own);
        else if (*own != block->pages[i])
            kv_cache_replace(cache, own, page_ref(block->pages[i]));
    }
    if (block->host)
        prefix_block_set_device(block);
    return ATTND_OK;
}

static attnd_status seal_next_block(struct kv_cache *cache, const struct prompt *prompt, attnd_error *error)
{
    const size_t page = cache->block_count;
    const struct prefix_key *key = &prompt->keys[page];
    struct prefix_block *block = prefix_block_find(cache->model, key);

    if (block) {
        TRY(join_block(cache, page, block, error));
    } else {
        TRY(prefix_block_new(cache->model, key, page > 0 ? key - 1 : &cache->model->root, &block, error));
        for (uint32_t i = 0; i < cache->layer_count; i++)
            block->pages[i] = page_ref(cache->layers[i].pages[page]);
        prefix_block_set_unsaved(block, true);
    }
    cache->blocks[cache->block_count++] = block;
    return ATTND_OK;
}

static attnd_status check_seal(const struct kv_cache *cache, int64_t length, const struct prompt *prompt,
                               attnd_error *error)
{
    const size_t known = MIN(cache->block_count, prompt->key_count);

    for (uint32_t i = 0; i < cache->layer_count; i++)
        if (length > MAX(cache->layers[i].length, cache->reserved))
            return error_set(error, ATTND_INVALID,
                             "length: is %" PRId64 ", but layer %u has %" PRId64 " tokens and %" PRId64
                             " are reserved; a seal, a truncation or an append ends a reservation",
                             length, i, cache->layers[i].length, cache->reserved);
    if (known > cache->first_page &&
        !prefix_keys_are_equal(&cache->blocks[known - 1]->key, &prompt->keys[known - 1]))
        return error_set(error, ATTND_INVALID,
                         "tokens: the first %zu are not those that this sequence matched or sealed before",
                         known * PAGE_ROWS);
    return ATTND_OK;
}

attnd_status kv_reservation_seal(struct kv_cache *cache, int64_t length, const struct prompt *prompt,
                                 attnd_error *error)
{
    TRY(check_seal(cache, length, prompt, error));
    TRY(kv_cache_grow_tables(cache, (size_t)(length / PAGE_ROWS), error));
    cache->reserved = 0;
    for (uint32_t i = 0; i < cache->layer_count; i++)
        cache->layers[i].length = MAX(cache->layers[i].length, length);

    /* With no memory for the index, the rest is only not cached. */
    while (cache->block_count < prompt->key_count && seal_next_block(cache, prompt, NULL) == ATTND_OK)
        continue;

    /* A kernel's tile may start behind the window, and reads the first page that is kept in place of those
     * that are not. So that page is a full one, with no unwritten rows. */
    if (cache->window > 0 && length > MAX(cache->window, PAGE_ROWS))
        kv_cache_start_at(cache, (size_t)((length - MAX(cache->window, PAGE_ROWS)) / PAGE_ROWS));
    return ATTND_OK;
}
