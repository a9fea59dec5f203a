/* A loan is a client's memory that the card can reach: pinned host pages, or an imported GPU allocation.
 * Ending one waits for every stream, so a loan holds the memory by itself and can outlast its buffer until
 * that is convenient. It belongs to its device's thread. */
#pragma once

#include "base/list.h"
#include "daemon/device/device.h"
#include "driver/card.h"

struct loan {
    struct memory memory; /* of pinned pages, `address` is the engine's mapping */
    uint64_t card_address;
    enum {
        LOAN_PINNED,
        LOAN_FD,
        LOAN_IPC
    } kind;
    void *alias;     /* LOAN_PINNED: our own mapping of the pages */
    uint64_t handle; /* LOAN_FD */
    struct list link;
};

/* `host` is the start of a shared mapping. */
attnd_status loan_pin(const struct card *card, void *host, uint64_t bytes, struct loan **pinned,
                      attnd_error *error);
attnd_status loan_import(const struct card *card, const struct import *import, struct loan **imported,
                         attnd_error *error);
void loan_end(const struct card *card, struct loan *loan);

static inline struct loan *loan_of(struct memory *memory)
{
    return CONTAINER_OF(memory, struct loan, memory);
}

/* Where the card finds a pinned byte, and where the driver's copies do, given where the engine has it. */
static inline uint64_t loan_on_card(const struct loan *loan, uint64_t address)
{
    return loan->card_address + (address - loan->memory.address);
}

static inline char *loan_on_host(const struct loan *loan, uint64_t address)
{
    return (char *)loan->alias + (address - loan->memory.address);
}
