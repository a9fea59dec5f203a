/* A GPU writes some host tensors back whole though an op changes only a part: a cache, or a packed output.
 * Two such ops on one buffer would each undo what the other wrote, so they take turns. An op takes the write
 * locks of its buffers before its first slice, and keeps them until it ends. They belong to the device's
 * worker. */
#pragma once

#include "kernels/job.h"

struct write_lock {
    const struct write_locks *owner;
};

/* The locks that one op needs. */
struct write_locks {
    unsigned count;
    struct write_lock *locks[JOB_VIEWS];
};

static inline bool write_locks_are_available(const struct write_locks *set)
{
    for (unsigned i = 0; i < set->count; i++)
        if (set->locks[i]->owner && set->locks[i]->owner != set)
            return false;
    return true;
}

static inline void write_locks_take(struct write_locks *set)
{
    for (unsigned i = 0; i < set->count; i++)
        set->locks[i]->owner = set;
}

/* Empties the set, whether or not its locks were taken. */
static inline void write_locks_release(struct write_locks *set)
{
    for (; set->count > 0; set->count--)
        if (set->locks[set->count - 1]->owner == set)
            set->locks[set->count - 1]->owner = NULL;
}
