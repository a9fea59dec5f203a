/* The index is an SQLite database of the entries in a folder: their sizes, their parents and when they were
 * used. It decides what is evicted, and never what is a hit, so it can always be discarded and made again
 * from the files. One thread at a time.
 *
 * After a call has failed, the others do nothing and find nothing, and index_status() says why. */
#pragma once

#include "daemon/disk/folder.h"

struct index;

/* What one user has stored of one model. */
struct stored_model {
    os_user uid;
    uint8_t digest[ENTRY_KEY_BYTES], root[ENTRY_KEY_BYTES];
    char name[ENTRY_MODEL_BYTES];
    uint64_t entries, bytes;
};

attnd_status index_open(const struct folder *folder, struct index **opened, attnd_error *error);

/* NULL is allowed. */
void index_close(struct index *index);

/* Removes the files of an index that is not open. */
void index_discard(const struct folder *folder);

attnd_status index_status(const struct index *index, attnd_error *error);

/* The calls between these two are one transaction. */
void index_begin(struct index *index);
void index_commit(struct index *index);

bool index_has(struct index *index, const struct entry_id *id);

/* The entry must not be there. `bytes` is what it takes of the disk. */
void index_add(struct index *index, const struct entry *entry, uint64_t bytes, uint64_t used_ns);

void index_touch(struct index *index, const struct entry_id *id, uint64_t used_ns);
void index_remove(struct index *index, const struct entry_id *id);

/* Removes the entries that the folder lacks. */
void index_prune(struct index *index, const struct folder *folder);

/* Leaves no trace of removed entries in the index's files. */
void index_scrub(struct index *index);

uint64_t index_bytes(struct index *index);

/* Those of the entry's user, but for its own. */
uint64_t index_count_other_models(struct index *index, const struct entry *entry);

/* The one who stores most, or OS_NO_USER. */
os_user index_largest_user(struct index *index);

/* The user's least recently used entry without children. It is never `kept`, which may be NULL. */
bool index_pick_victim(struct index *index, os_user uid, const struct entry_id *kept,
                       struct entry_id *victim);

/* The caller frees the list. */
size_t index_list_models(struct index *index, struct stored_model **models);
