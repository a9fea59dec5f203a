/* A match gives an empty KV cache the longest prefix of a prompt that the prefix cache has. It goes in steps,
 * so that the worker can serve others in between, and may be given up after any of them. Only the worker runs
 * it. */
#pragma once

#include "daemon/kv/cache.h"

/* It starts as zeros. */
struct kv_match {
    bool is_hashed;
    bool is_waiting;               /* the last step ended because the disk has yet to answer */
    bool is_found;                 /* the cache holds the blocks, and they are on their way to the device */
    size_t taken_from[TIER_COUNT]; /* how many of those that have arrived were in each tier */
    size_t taken_from_disk;
};

/* The cache must have its model. ATTND_PENDING means that there is more to do at `until_ns`. If the device
 * has no room for all of the prefix, the cache gets a shorter one. */
attnd_status kv_match_step(struct kv_match *match, struct kv_cache *cache, struct prompt *prompt,
                           uint64_t until_ns, attnd_error *error);
