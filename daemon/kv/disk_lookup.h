/* A disk lookup finds which of a prompt's blocks are on disk, and reads those that a match asks for, some
 * ahead of their turn. It also marks them as used, and has those saved that are only in memory. It belongs to
 * the device's worker. Whatever goes wrong is a miss, and so is a disk that has stalled. */
#pragma once

#include "daemon/kv/disk_tier.h"

struct disk_lookup;

/* The prompt's keys must be computed. NULL without a disk tier, keys or memory, which the rest take for a
 * lookup that found nothing. */
struct disk_lookup *disk_lookup_start(struct prefix_model *model, const struct prompt *prompt);

/* It frees itself once the disk has done its jobs. */
void disk_lookup_end(struct disk_lookup *lookup);

bool disk_lookup_is_waiting(const struct disk_lookup *lookup);

/* False while it is waiting. */
bool disk_lookup_has(const struct disk_lookup *lookup, size_t block);

/* Sets blocks[next], which is NULL, to a block that the caller holds. The others before `end` that are NULL
 * will be asked for in turn. ATTND_PENDING means that the disk has yet to read it, and ATTND_NOT_FOUND that
 * it cannot. */
attnd_status disk_lookup_take(struct disk_lookup *lookup, struct prefix_block **blocks, size_t next,
                              size_t end);
