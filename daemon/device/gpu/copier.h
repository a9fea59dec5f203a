/* A copier moves ranges of bytes to, from and within the card, outside any slice, and waits for them. It uses
 * the pool's stream, so it follows the zeroing of new memory. It belongs to its device's thread. */
#pragma once

#include "daemon/device/device.h"
#include "daemon/device/gpu/pool.h"

struct copier {
    struct pool *pool;
    void *bounce; /* pinned, for host memory that is not; NULL until its first use */
};

/* As the device's `copy`. */
attnd_status copier_copy(struct copier *copier, const struct byte_copies *copies, attnd_error *error);

attnd_status copier_zero(struct copier *copier, uint64_t address, uint64_t bytes, attnd_error *error);

/* Frees the bounce area. */
void copier_trim(struct copier *copier);
