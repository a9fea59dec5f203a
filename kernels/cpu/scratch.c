#include "kernels/cpu/scratch.h"

#include "os/memory.h"

/* Sizes are rounded up to this, so that there are few of them. Pages that are never touched cost nothing. */
#define SCRATCH_STEP MIB

struct block {
    struct list link;
    size_t bytes;
    _Alignas(64) char memory[];
};

void scratch_pool_init(struct scratch_pool *pool)
{
    list_init(&pool->idle);
}

void scratch_pool_trim(struct scratch_pool *pool)
{
    list_for_each_safe (struct block, block, &pool->idle, link)
        os_pages_free(block, block->bytes);
    list_init(&pool->idle);
}

void *scratch_take(struct scratch_pool *pool, size_t bytes)
{
    bytes = ROUND_UP(sizeof(struct block) + bytes, SCRATCH_STEP);
    list_for_each (struct block, idle, &pool->idle, link) {
        if (idle->bytes == bytes) {
            list_remove(&idle->link);
            return idle->memory;
        }
    }

    struct block *block = os_pages_new(bytes);
    if (!block)
        return NULL;
    block->bytes = bytes;
    return block->memory;
}

void scratch_return(struct scratch_pool *pool, void *memory)
{
    list_append(pool->idle.next, &CONTAINER_OF(memory, struct block, memory)->link);
}
