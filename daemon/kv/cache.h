/* A KV cache is one sequence's keys and values on a device: for each layer, a length and a list of pages. The
 * main thread initialises and destroys it; in between it belongs to the device's worker. */
#pragma once

#include "daemon/kv/page.h"
#include "proto/op/handle.h"

/*     a page:  K [kv_heads][PAGE_ROWS][k_row]  then  V [kv_heads][PAGE_ROWS][v_row]
 *
 * In an 8-bit cache, K's scales and then V's follow, each fp32 [kv_heads][PAGE_ROWS].
 *
 * Each row is padded to a multiple of 8 elements, so that kernels can load it in whole vectors. */
struct page_layout {
    uint32_t type;        /* enum element_type */
    int64_t k_row, v_row; /* in elements */
    uint64_t v_offset, bytes;
    uint64_t k_scale_offset, v_scale_offset; /* 0 unless the type has 8 bits */
};

struct kv_layer {
    int64_t length;
    struct page **pages;
    size_t page_count, capacity;
};

struct kv_cache {
    struct device *device;
    struct account *account;
    struct page_layout layout;
    counter pages_held; /* shared or not; any thread may read it */
    struct charge table_bytes;
    uint32_t layer_count;
    struct kv_layer *layers;
};

/* `shape` must be valid. `layers` is zeroed memory of the caller's, for as many as the shape has. */
void kv_cache_init(struct kv_cache *cache, struct device *device, struct account *account,
                   const struct sequence_shape *shape, struct kv_layer *layers);

/* It must hold no pages. */
void kv_cache_destroy(struct kv_cache *cache);

/* Makes an empty cache of the same shape, user and device share the source's pages. */
attnd_status kv_cache_fork(struct kv_cache *cache, const struct kv_cache *source, attnd_error *error);

void kv_cache_truncate(struct kv_cache *cache, int64_t length);

/* Gives a layer pages for `length` rows, without changing its length. */
attnd_status kv_cache_reserve(struct kv_cache *cache, struct kv_layer *layer, int64_t length,
                              attnd_error *error);

/* Sets a layer's length, and drops the pages past it. */
void kv_cache_set_length(struct kv_cache *cache, struct kv_layer *layer, int64_t length);
