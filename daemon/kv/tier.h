/* Moves the prefix cache's blocks between the device and host memory, and out of it: to keep each tier within
 * its limit, and to make room for what cannot wait. Only the device's worker calls these. */
#pragma once

#include "daemon/kv/prefix.h"

/* Copies a block's pages, end to end, from whichever tier has them. */
attnd_status tier_read(const struct prefix_block *block, char *copy, attnd_error *error);

/* Brings a held block to the device, if it is not there. */
attnd_status tier_promote(struct prefix_block *block, attnd_error *error);

/* For a user who was refused `bytes` of the device's memory, with that error: evicts idle blocks if this
 * could help. It then clears the error and returns true, and the caller tries again. */
bool tier_make_room(struct prefix_cache *cache, const struct account *account, uint64_t bytes,
                    attnd_error *error);

/* As pages_new(), but it evicts before it refuses. `error` must not be NULL. */
attnd_status tier_take_pages(struct prefix_cache *cache, const struct page_kind *kind, size_t count,
                             struct page **pages, attnd_error *error);

/* Evicts one block that is over a limit or has been idle for too long, and returns ATTND_PENDING. If there is
 * none, `due_ns` is when there next will be. */
attnd_status tier_maintain(struct prefix_cache *cache, uint64_t now, uint64_t *due_ns, attnd_error *error);
