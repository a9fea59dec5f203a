#include "daemon/device/gpu/pool.h"

#include <inttypes.h>

#include "base/cleanup.h"
#include "proto/op/error.h"

#define SMALLEST_BLOCK (4 * KIB)
#define LARGEST_BLOCK (1ULL << 48)

/* The drivers' own granule. Rounding a huge block any further could make it one that does not fit. */
#define COARSEST_STEP (2 * MIB)

static unsigned log2_floor(uint64_t value)
{
    return 63 - (unsigned)__builtin_clzll(value);
}

static unsigned class_of(uint64_t capacity)
{
    const unsigned power = log2_floor(capacity);

    return power * 8 + (unsigned)(capacity >> (power - 3) & 7);
}

static uint64_t capacity_for(uint64_t bytes)
{
    if (bytes <= SMALLEST_BLOCK)
        return SMALLEST_BLOCK;

    const uint64_t step = MIN(1ULL << (log2_floor(bytes) - 3), COARSEST_STEP);
    return (bytes + step - 1) & ~(step - 1);
}

attnd_status pool_open(struct pool *pool, struct card *card, uint64_t idle_limit, int priority,
                       attnd_error *error)
{
    const struct driver *driver = &card->driver;

    *pool = (struct pool){.card = card, .idle_limit = idle_limit, .priority = priority};
    list_init(&pool->ages);
    for (unsigned i = 0; i < POOL_CLASSES; i++)
        list_init(&pool->classes[i]);
    return driver_check(driver, driver->event_create(&pool->zeroed, DRIVER_EVENT_UNTIMED), "create an event",
                        error);
}

void pool_close(struct pool *pool)
{
    if (!pool->card)
        return;
    pool_trim(pool, 0);
    if (pool->zeroed)
        pool->card->driver.event_destroy(pool->zeroed);
    if (pool->stream)
        pool->card->driver.stream_destroy(pool->stream);
}

static void finish_zeroing(const struct pool *pool)
{
    if (pool->stream)
        pool->card->driver.stream_synchronize(pool->stream);
}

static void unlist(struct pool *pool, struct block *block)
{
    list_remove(&block->by_class);
    list_remove(&block->by_age);
    pool->idle_bytes -= block->capacity;
}

static struct block *take_idle(struct pool *pool, uint64_t capacity)
{
    list_for_each (struct block, block, &pool->classes[class_of(capacity)], by_class) {
        if (block->capacity >= capacity) {
            unlist(pool, block);
            return block;
        }
    }
    return NULL;
}

static attnd_status take_new(struct pool *pool, uint64_t capacity, struct block **taken, attnd_error *error)
{
    const struct driver *driver = &pool->card->driver;
    AUTO_FREE struct block *block = malloc(sizeof *block);

    if (!block)
        return error_no_memory(error);
    *block = (struct block){.memory.kind = MEMORY_DEVICE, .capacity = capacity};

    /* Only a new block adds to what the pool holds, so this is the one place where it must free some. */
    pool_trim(pool, pool->idle_limit);
    int code = driver->allocate(&block->memory.address, capacity);
    if (code == DRIVER_OUT_OF_MEMORY && pool->idle_bytes > 0) {
        pool_trim(pool, 0);
        code = driver->allocate(&block->memory.address, capacity);
    }
    if (code == DRIVER_OUT_OF_MEMORY)
        return error_set(error, ATTND_NO_MEMORY, "the GPU has no room for %" PRIu64 " more bytes", capacity);
    TRY(driver_check(driver, code, "allocate GPU memory", error));
    *taken = TAKE(block);
    return ATTND_OK;
}

attnd_status pool_take(struct pool *pool, uint64_t bytes, struct block **block, attnd_error *error)
{
    if (bytes > LARGEST_BLOCK)
        return error_set(error, ATTND_NO_MEMORY, "no GPU has room for %" PRIu64 " bytes", bytes);

    const uint64_t capacity = capacity_for(bytes);
    *block = take_idle(pool, capacity);
    if (!*block)
        TRY(take_new(pool, capacity, block, error));
    (*block)->memory.bytes = bytes;
    return ATTND_OK;
}

attnd_status pool_take_zeroed(struct pool *pool, uint64_t bytes, struct block **block, attnd_error *error)
{
    struct stream stream;

    TRY(pool_take(pool, bytes, block, error));
    stream_init(&stream, pool->card, NULL, error);
    stream_use_own(&stream, &pool->stream, pool->priority);
    stream_zero(&stream, (*block)->memory.address, bytes);
    stream_record(&stream, pool->zeroed);
    if (stream.status != ATTND_OK) {
        /* With no event to wait for, the block's next user could be zeroed while its kernels run. */
        finish_zeroing(pool);
        pool_give(pool, TAKE(*block));
        return stream.status;
    }
    pool->zeroings++;
    return ATTND_OK;
}

void pool_await_zeroing(const struct pool *pool, struct stream *stream, uint64_t *seen)
{
    if (*seen == pool->zeroings || stream->status != ATTND_OK)
        return;
    stream_check(stream, pool->card->driver.stream_wait(stream->handle, pool->zeroed, 0),
                 "wait for an event");
    if (stream->status == ATTND_OK)
        *seen = pool->zeroings;
}

void pool_give(struct pool *pool, struct block *block)
{
    if (!block)
        return;
    /* At the front of its class: the block that was used last is the likeliest to be in the card's cache. */
    list_append(pool->classes[class_of(block->capacity)].next, &block->by_class);
    list_append(&pool->ages, &block->by_age);
    pool->idle_bytes += block->capacity;
}

void pool_trim(struct pool *pool, uint64_t keep_bytes)
{
    if (pool->idle_bytes <= keep_bytes)
        return;
    /* A block may have come back before its zeroing ran. */
    finish_zeroing(pool);
    list_for_each_safe (struct block, block, &pool->ages, by_age) {
        if (pool->idle_bytes <= keep_bytes)
            break;
        unlist(pool, block);
        pool->card->driver.free(block->memory.address);
        free(block);
    }
}
