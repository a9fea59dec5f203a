/* A pool keeps the GPU memory that is handed back to it for reuse, because the driver's allocator
 * takes hundreds of microseconds and its free waits for every stream. It belongs to its device's thread. */
#pragma once

#include "base/list.h"
#include "daemon/device/work.h"
#include "driver/stream.h"

/* Eight for each power of two. */
#define POOL_CLASSES (64 * 8)

/* One of the driver's allocations. */
struct block {
    struct memory memory; /* `bytes` is what was asked for */
    uint64_t capacity;
    struct list by_class, by_age; /* while it is idle */
};

struct pool {
    struct card *card;
    uint64_t idle_bytes, idle_limit;
    struct list classes[POOL_CLASSES];
    struct list ages; /* oldest first */

    void *stream; /* zeroes blocks; NULL until its first use */
    int priority;
    void *zeroed;      /* an event behind the last of that */
    uint64_t zeroings; /* how often it has been recorded */
};

/* Needs pool_close() even if it fails. */
attnd_status pool_open(struct pool *pool, struct card *card, uint64_t idle_limit, int priority,
                       attnd_error *error);
void pool_close(struct pool *pool);

/* The block holds whatever its last user left in it. */
attnd_status pool_take(struct pool *pool, uint64_t bytes, struct block **block, attnd_error *error);

/* The block is zero to what goes on a stream after the next pool_await_zeroing(). */
attnd_status pool_take_zeroed(struct pool *pool, uint64_t bytes, struct block **block, attnd_error *error);

/* `seen` is the stream's own, and starts at 0. */
void pool_await_zeroing(const struct pool *pool, struct stream *stream, uint64_t *seen);

/* No slice in flight may be using the block. NULL is allowed. */
void pool_give(struct pool *pool, struct block *block);

/* Frees the longest idle blocks until at most `keep_bytes` are left. */
void pool_trim(struct pool *pool, uint64_t keep_bytes);
