/* The daemon's slabs that this process has mapped on one card. Any thread may use them. */
#pragma once

#include "base/list.h"
#include "driver/card.h"

struct slabs {
    struct card *card;
    pthread_mutex_t lock;
    struct list mapped;
};

void slabs_init(struct slabs *slabs, struct card *card);

/* Unmaps those that are left. */
void slabs_destroy(struct slabs *slabs);

attnd_status slabs_map(struct slabs *slabs, const attnd_slab *slab, void **address, attnd_error *error);

/* An address that it did not give is ignored. */
void slabs_unmap(struct slabs *slabs, const void *address);
