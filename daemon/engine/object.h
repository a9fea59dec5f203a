/* An object is what a handle names: a buffer, a queue, a sequence, a prepared op or a slab's lease. Only the
 * main thread counts references. A task holds one on everything that it uses, so an object outlives its
 * client for as long as a worker needs it. */
#pragma once

#include "daemon/account.h"
#include "daemon/device/device.h"
#include "daemon/engine/mailbox.h"
#include "daemon/engine/task.h"

/* What all objects have in common: their numbering, and the threads that may hold a part of one. */
struct object_registry {
    uint64_t last_id;
    unsigned count; /* alive, or being released */
    struct mailbox *cleanup, *workers[LIMIT_DEVICES];
    unsigned device_count;
};

struct object;

struct object_type {
    /* Called when the last reference goes. To have another thread release a part of it, it posts the object's
     * `release` task and returns false, and is called again when that is back. NULL: there is no such part.
     */
    bool (*begin_release)(struct object *object);
    void (*destroy)(struct object *object); /* called last, before it is freed; may be NULL */
};

struct object {
    const struct object_type *type;
    struct object_registry *registry;
    struct account *account;
    uint64_t id; /* never reused, so another connection's handle is never mistaken for one's own */
    unsigned refs;
    struct charge handle;
    struct task release;   /* embedded, because freeing must not need memory */
    struct task *on_freed; /* finished once the object is gone */
};

/* Allocates `size` zeroed bytes that start with an object, which holds one reference. */
attnd_status object_new(struct object_registry *registry, struct account *account,
                        const struct object_type *type, size_t size, void **object, attnd_error *error);

static inline void object_ref(struct object *object)
{
    object->refs++;
}

/* NULL is allowed. */
void object_unref(struct object *object);

/* Like object_unref(), and finishes `on_freed` when the object's memory is free again, or at once if others
 * still hold it. */
void object_drop(struct object *object, struct task *on_freed);

/* Posts the release task to a device's worker, or with NULL to the cleanup thread. Returns false, for
 * begin_release to pass on. */
bool object_post_release(struct object *object, const struct device *device,
                         attnd_status (*run)(struct task *task));
