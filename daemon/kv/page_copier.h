/* A page copier gathers copies of whole pages into few and long ones, and has the device make them. It lives
 * on the stack of the device's worker. The first failure sticks. */
#pragma once

#include "daemon/kv/page.h"

struct page_copier {
    const struct page_kind *kind;
    struct byte_copies copies;
    struct byte_copy list[64];
    const struct slab *last_slab;
    attnd_status status;
    attnd_error *error;
};

/* `pinned` holds the host's side, or is NULL. */
void page_copier_init(struct page_copier *copier, const struct page_kind *kind, enum copy_direction direction,
                      struct memory *pinned, attnd_error *error);

/* Between a page and the host's memory. Within the device, it copies from the page to `other`. */
void page_copier_add(struct page_copier *copier, const struct page *page, uint64_t other);

/* Returns when all of them have been made. */
attnd_status page_copier_finish(struct page_copier *copier);
