/* The memory that the card can reach, to the byte. Callers hold call_lock. */
#pragma once

#include "base/list.h"
#include "tests/standin/call.h"

enum region_kind {
    REGION_DEVICE,     /* from hipMalloc() */
    REGION_HOST,       /* from hipHostMalloc() */
    REGION_REGISTERED, /* from hipHostRegister() */
    REGION_OPENED,     /* from hipIpcOpenMemHandle() */
    REGION_MAPPED,     /* from hipMemMap() */
};

struct region {
    struct list link;
    enum region_kind kind;
    char *address; /* as the card sees it */
    char *host;    /* NULL unless it is pinned host memory */
    size_t bytes;
    int fd; /* of device memory that was exported, or -1 */
};

struct region *region_add(enum region_kind kind, void *address, void *host, size_t bytes);
void region_remove(struct region *region);

/* The region that holds all of these bytes, or NULL. */
struct region *region_on_card(const void *address, size_t bytes);
struct region *region_on_host(const void *host, size_t bytes);

static inline bool bytes_within(const void *inner, size_t inner_bytes, const void *outer, size_t outer_bytes)
{
    size_t offset = (uintptr_t)inner - (uintptr_t)outer;

    return offset < outer_bytes && inner_bytes <= outer_bytes - offset;
}
