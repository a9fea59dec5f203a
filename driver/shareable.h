/* Shareable memory is a GPU allocation that processes pass to each other by descriptor. It lasts for as long
 * as any of them has it mapped. Each has an address range of its own and is unmapped whole, which keeps clear
 * of the known faults in ROCm's virtual memory. Any thread that has entered the card. */
#pragma once

#include "driver/card.h"

/* A new allocation's size is a multiple of this. */
#define SHAREABLE_GRANULE (2 * MIB)

struct shareable {
    uint64_t address, bytes;
    uint64_t handle;
};

bool shareable_can_be_made(const struct card *card);

/* These return an enum driver_code. The caller owns `fd`. */
int shareable_new(const struct card *card, uint64_t bytes, struct shareable *shareable, os_handle *fd);
int shareable_import(const struct card *card, os_handle fd, uint64_t bytes, struct shareable *shareable);

void shareable_free(const struct card *card, const struct shareable *shareable);
