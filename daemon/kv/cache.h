/* A KV cache is one sequence's keys and values on a device: for each layer, a length and a list of pages. The
 * main thread initialises and destroys it; in between it belongs to the device's worker. */
#pragma once

#include "daemon/kv/prefix.h"
#include "proto/op/handle.h"

struct kv_layer {
    int64_t length;
    struct page **pages;
    size_t page_count, capacity;
};

/* Pages that a client's last table names, but that the cache has replaced since. If the daemon died now, the
 * client would go on with them, so they are kept until it has shown that it has the next table. */
struct replaced_pages {
    struct page **list;
    size_t count, capacity;
    size_t outdated; /* the first of them, for which it has been given that table */
};

struct kv_cache {
    struct prefix_cache *prefixes; /* its device's */
    struct page_kind pages;
    uint32_t type; /* enum element_type */
    attnd_page_layout layout;
    counter pages_held; /* shared or not; any thread may read it */
    struct charge table_bytes;
    uint32_t layer_count;
    struct kv_layer *layers;

    /* The rest is zero unless its pages are mappable. */
    struct prefix_model *model;
    struct prefix_block **blocks; /* that it holds, for its first pages */
    size_t block_count, block_capacity;
    struct disk_lookup *lookup; /* during a match, in which a block that is still on disk is NULL */
    int64_t window;             /* 0: none */
    size_t first_page;          /* the pages and blocks before it lay behind the window, and are NULL */
    int64_t reserved;           /* the client may write tokens up to here */
    bool has_given_table;
    struct replaced_pages replaced;
};

/* `shape` must be valid. `layers` is zeroed memory of the caller's, for as many as the shape has. */
void kv_cache_init(struct kv_cache *cache, struct prefix_cache *prefixes, struct account *account,
                   const struct sequence_shape *shape, bool is_mappable, struct kv_layer *layers);

/* Lets go of its pages and its model. */
void kv_cache_clear(struct kv_cache *cache);

/* It must hold no pages and no model. */
void kv_cache_destroy(struct kv_cache *cache);

/* Makes an empty cache of the same shape and kind of page share the source's pages. */
attnd_status kv_cache_fork(struct kv_cache *cache, const struct kv_cache *source, attnd_error *error);

/* `length` is 0, or does not lie before its first page. */
void kv_cache_truncate(struct kv_cache *cache, int64_t length);

/* Gives a layer pages for `length` rows, without changing its length. */
attnd_status kv_cache_reserve(struct kv_cache *cache, struct kv_layer *layer, int64_t length,
                              attnd_error *error);

/* Sets a layer's length, and drops the pages past it that are not reserved. */
void kv_cache_set_length(struct kv_cache *cache, struct kv_layer *layer, int64_t length);

/* The rest are for a cache with a model. */

/* Makes room in its tables for that many pages of each layer, and as many blocks. */
attnd_status kv_cache_grow_tables(struct kv_cache *cache, size_t count, attnd_error *error);

/* Lets go of everything before that page, and lengthens a shorter cache to it. The tables must have room. */
void kv_cache_start_at(struct kv_cache *cache, size_t first_page);

/* Makes room for that many more calls of kv_cache_replace(), which takes the caller's reference to `page`. */
attnd_status kv_cache_expect_replacements(struct kv_cache *cache, size_t count, attnd_error *error);
void kv_cache_replace(struct kv_cache *cache, struct page **place, struct page *page);

/* Lets go of the replaced pages that are outdated. */
void kv_cache_release_replaced(struct kv_cache *cache);
