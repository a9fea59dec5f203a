/* A transfer moves whole pages between a KV cache and a client's host memory, for a client that does not map
 * them. It goes in steps, and may be given up after any of them. Only the worker runs it. */
#pragma once

#include "daemon/kv/cache.h"

struct page_transfer {
    enum copy_direction direction;
    size_t first, count;
    char *host;            /* [count][layers][a page] */
    struct memory *pinned; /* that holds it, if any */
};

/* Whether the cache has those pages and, to write them, has them reserved. */
attnd_status page_transfer_check(const struct page_transfer *transfer, const struct kv_cache *cache,
                                 attnd_error *error);

/* Moves pages, and advances the transfer past them. ATTND_PENDING means that some are left at `until_ns`. */
attnd_status page_transfer_step(struct page_transfer *transfer, const struct kv_cache *cache,
                                uint64_t until_ns, attnd_error *error);
