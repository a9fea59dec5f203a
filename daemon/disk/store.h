/* The store keeps entries in a folder, within a limit. Every call may wait for the disk. One thread at a
 * time.
 *
 * A hit depends on the entry's own file alone. While the index cannot be used, as on a full disk, entries are
 * still loaded and dropped, but none is saved. */
#pragma once

#include "daemon/disk/index.h"

struct store {
    struct folder folder;
    uint64_t limit;      /* in bytes. After lowering it, call store_trim(). */
    struct index *index; /* NULL until it is needed, and after it has failed */
    uint64_t retry_ns;   /* by clock_ns(): when an index that could not be made is tried again */
    uint64_t used_ns;    /* the time of the latest use, which never repeats */
};

/* It fails as folder_open() does, and reads nothing yet. */
attnd_status store_open(struct store *store, const char *cache_dir, uint64_t limit, attnd_error *error);
void store_close(struct store *store);

/* Evicts what is over the limit. */
attnd_status store_trim(struct store *store, attnd_error *error);

/* Evicts to make room, but not the entry's ancestors: the start of a prefix is worth more than its end.
 * ATTND_QUOTA if that is not enough. It fills in the checksum. */
attnd_status store_save(struct store *store, struct entry *entry, const void *pages, attnd_error *error);

/* Reads the `bytes` of pages that were saved as `id` under `parent`. ATTND_NOT_FOUND if there are none, and
 * ATTND_INVALID if the file was damaged, which removes it. After a failure, `pages` may hold anything. */
attnd_status store_load(struct store *store, const struct entry_id *id, const uint8_t parent[ENTRY_KEY_BYTES],
                        void *pages, uint64_t bytes, attnd_error *error);

bool store_has(const struct store *store, const struct entry_id *id);

/* Marks an entry as used. Its ancestors need no mark, since they are not evicted before it. */
attnd_status store_touch(struct store *store, const struct entry_id *id, attnd_error *error);

/* Removes the entries of a user, or with OS_NO_USER everyone's; of one digest, or with NULL of all. */
attnd_status store_drop(struct store *store, os_user uid, const uint8_t *digest, attnd_error *error);

/* The caller frees the list. */
size_t store_list_models(struct store *store, struct stored_model **models);
