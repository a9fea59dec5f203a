/* A mapping makes a client's memory reachable by the card: pinned host pages, or an imported GPU allocation.
 * Unmapping waits for every stream, so a mapping keeps the memory alive by itself and can outlast its buffer
 * until the card is idle. Any thread that has entered the card may import one; it then belongs to its
 * device's thread. */
#pragma once

#include "base/list.h"
#include "daemon/device/device.h"
#include "driver/shareable.h"

struct mapping {
    struct memory memory; /* of pinned pages, `address` is the engine's mapping */
    uint64_t card_address;
    enum {
        MAPPING_PINNED,
        MAPPING_FD,
        MAPPING_IPC
    } kind;
    void *alias;                /* MAPPING_PINNED: our own mapping of the pages */
    struct shareable shareable; /* MAPPING_FD */
    struct list link;
};

/* `host` is the start of a shared mapping. */
attnd_status mapping_pin(const struct card *card, void *host, uint64_t bytes, struct memory **pinned,
                         attnd_error *error);
attnd_status mapping_import(const struct card *card, const struct import *import, struct memory **imported,
                            attnd_error *error);

/* The other way round: new memory that clients can map. It is not zeroed. */
attnd_status mapping_export(const struct card *card, uint64_t bytes, struct mapping **exported, os_handle *fd,
                            attnd_error *error);

void mapping_free(const struct card *card, struct mapping *mapping);

static inline struct mapping *mapping_of(struct memory *memory)
{
    return CONTAINER_OF(memory, struct mapping, memory);
}

/* Where the card finds a pinned byte, and where the driver's copies do, given where the engine has it. */
static inline uint64_t mapping_on_card(const struct mapping *mapping, uint64_t address)
{
    return mapping->card_address + (address - mapping->memory.address);
}

static inline char *mapping_on_host(const struct mapping *mapping, uint64_t address)
{
    return (char *)mapping->alias + (address - mapping->memory.address);
}
