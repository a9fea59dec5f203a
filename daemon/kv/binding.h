/* A binding runs one op over KV caches: to a kernel, they are pages and a table like any caller's. A cache
 * grows only once its append has succeeded. Only the device's worker calls these. */
#pragma once

#include "daemon/kv/cache.h"
#include "daemon/kv/index_tables.h"

struct kv_binding {
    struct kv_cache **caches; /* one for each sequence of the job, all of one shape */
    unsigned count;
    uint32_t layer;
    struct index_tables *tables; /* the op's, already captured */
    struct page_copy *copy;      /* that is under way */
};

/* Gives each cache pages of its own for what the op appends. A page that another cache shares must be copied
 * first: `copy` is then the work that does it, after whose success this is called again. Otherwise it is
 * NULL. */
attnd_status kv_reserve(struct kv_binding *binding, struct work **copy, attnd_error *error);

/* Points the job's k, v, lengths and page table at the reserved pages. */
attnd_status kv_bind(struct kv_binding *binding, attnd_error *error);

/* One of these follows kv_reserve(): to keep what the op appended, or to leave the caches as they were. */
void kv_commit(struct kv_binding *binding);
void kv_abort(struct kv_binding *binding);

/* Fills in k and v with no tables behind them, which is enough to ask a device whether the op could run. */
void kv_describe(struct kv_binding *binding);
