/* A lease stands for a client's mapping of a slab: while it lasts, the slab stays and counts against the
 * quota. The main thread makes and frees it, and the device's worker opens and closes the slab. */
#pragma once

#include "daemon/engine/object.h"
#include "daemon/kv/page.h"

struct slab_lease {
    struct object object;
    struct device *device;
    struct open_slab open; /* set by slab_open(), and not changed while anything refers to the lease */
};

attnd_status slab_lease_new(struct object_registry *registry, const struct page_kind *kind,
                            struct slab_lease **lease, attnd_error *error);
