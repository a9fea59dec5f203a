#include "daemon/disk/store.h"

#include <string.h>
#include <time.h>

#include "base/macros.h"
#include "os/clock.h"
#include "proto/op/error.h"

#define BLOCK_BYTES 4096
#define RETRY_NS NS_PER_S

/* Each is listed after every job, and in reports. */
#define MODELS_OF_A_USER 256

static uint64_t bytes_on_disk(const struct entry *entry)
{
    return ROUND_UP(ENTRY_HEADER_BYTES + entry->bytes, BLOCK_BYTES);
}

/* By the calendar, since uses are compared across restarts, and with the times of files. */
static uint64_t store_next_use(struct store *store)
{
    struct timespec now;

    timespec_get(&now, TIME_UTC);
    store->used_ns = MAX(store->used_ns + 1, (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec);
    return store->used_ns;
}

attnd_status store_open(struct store *store, const char *cache_dir, uint64_t limit, attnd_error *error)
{
    *store = (struct store){.limit = limit};
    return folder_open(&store->folder, cache_dir, error);
}

void store_close(struct store *store)
{
    index_close(TAKE(store->index));
    folder_close(&store->folder);
}

static void store_discard_index(struct store *store)
{
    index_close(TAKE(store->index));
    index_discard(&store->folder);
}

/* Ends a transaction whose own outcome is `status`. */
static attnd_status store_commit(struct store *store, attnd_status status, attnd_error *error)
{
    index_commit(store->index);
    if (index_status(store->index, NULL) == ATTND_OK)
        return status;
    status = index_status(store->index, error);
    store_discard_index(store);
    return status;
}

static attnd_status adopt_file(void *context, const struct entry_id *id, attnd_error *error)
{
    struct store *store = context;
    attnd_error why = ATTND_ERROR_INIT;
    struct entry entry;
    uint64_t written_ns;

    if (index_has(store->index, id))
        return ATTND_OK;
    TRY(index_status(store->index, error));
    if (folder_read_header(&store->folder, id, &entry, &written_ns, &why) == ATTND_OK)
        index_add(store->index, &entry, bytes_on_disk(&entry), written_ns);
    else if (why.status == ATTND_INVALID)
        return folder_remove(&store->folder, id, error);
    return ATTND_OK;
}

/* A kill, a loss of power or a person may have left an index that does not match the files. */
static attnd_status store_open_index(struct store *store, attnd_error *error)
{
    TRY(index_open(&store->folder, &store->index, error));
    index_begin(store->index);
    index_prune(store->index, &store->folder);
    return store_commit(store, folder_visit(&store->folder, adopt_file, store, error), error);
}

/* Opens the index if need be, or else makes it anew, and begins a transaction. */
static attnd_status store_begin(struct store *store, attnd_error *error)
{
    if (!store->index && clock_ns() < store->retry_ns)
        return error_set(error, ATTND_SYSTEM, "cannot use the index of --cache-dir");
    if (!store->index && store_open_index(store, NULL) != ATTND_OK) {
        store_discard_index(store);

        attnd_status status = store_open_index(store, error);
        if (status != ATTND_OK) {
            store_discard_index(store);
            store->retry_ns = clock_ns() + RETRY_NS;
            return status;
        }
    }
    index_begin(store->index);
    return ATTND_OK;
}

static attnd_status store_forget(struct store *store, const struct entry_id *id, attnd_error *error)
{
    TRY(folder_remove(&store->folder, id, error));
    if (store->index)
        index_remove(store->index, id);
    return ATTND_OK;
}

/* Room is measured once, since some file systems are slow to show what a removal frees. */
static attnd_status store_make_room(struct store *store, uint64_t bytes, const struct entry_id *kept,
                                    attnd_error *error)
{
    const int64_t room = folder_spare_bytes(&store->folder), held = (int64_t)index_bytes(store->index);
    const int64_t limit = (int64_t)MIN(store->limit, INT64_MAX / 2);
    const bool is_disk_full = bytes > 0 && room < limit - held;
    const int64_t most = (is_disk_full ? held + room : limit) - (int64_t)bytes;
    struct entry_id victim;

    while ((int64_t)index_bytes(store->index) > most) {
        if (most < 0 || !index_pick_victim(store->index, index_largest_user(store->index), kept, &victim))
            return is_disk_full ? error_set(error, ATTND_SYSTEM, "the disk of %s is full", store->folder.path)
                                : error_set(error, ATTND_QUOTA, "a prefix is over --cache-disk-bytes");
        TRY(store_forget(store, &victim, error));
    }
    return ATTND_OK;
}

attnd_status store_trim(struct store *store, attnd_error *error)
{
    TRY(store_begin(store, error));
    return store_commit(store, store_make_room(store, 0, NULL, error), error);
}

static attnd_status store_add(struct store *store, struct entry *entry, const void *pages, attnd_error *error)
{
    const struct entry_id parent = entry_parent(entry);
    struct entry_id victim;

    TRY(store_forget(store, &entry->id, error));
    while (index_count_other_models(store->index, entry) >= MODELS_OF_A_USER &&
           index_pick_victim(store->index, entry->id.uid, &parent, &victim))
        TRY(store_forget(store, &victim, error));
    TRY(store_make_room(store, bytes_on_disk(entry), &parent, error));
    entry->checksum = entry_checksum(pages, entry->bytes);
    TRY(folder_write(&store->folder, entry, pages, error));
    index_add(store->index, entry, bytes_on_disk(entry), store_next_use(store));
    return ATTND_OK;
}

attnd_status store_save(struct store *store, struct entry *entry, const void *pages, attnd_error *error)
{
    TRY(store_begin(store, error));
    return store_commit(store, store_add(store, entry, pages, error), error);
}

attnd_status store_load(struct store *store, const struct entry_id *id, const uint8_t parent[ENTRY_KEY_BYTES],
                        void *pages, uint64_t bytes, attnd_error *error)
{
    struct entry entry;
    attnd_status status = folder_read(&store->folder, id, &entry, pages, bytes, error);

    if (status == ATTND_OK && memcmp(entry.parent, parent, sizeof entry.parent) != 0)
        status = error_set(error, ATTND_INVALID, "a file in %s has the wrong parent", store->folder.path);
    if (status == ATTND_INVALID || status == ATTND_NOT_FOUND)
        store_forget(store, id, NULL);
    return status;
}

bool store_has(const struct store *store, const struct entry_id *id)
{
    return folder_has(&store->folder, id);
}

attnd_status store_touch(struct store *store, const struct entry_id *id, attnd_error *error)
{
    TRY(store_begin(store, error));
    index_touch(store->index, id, store_next_use(store));
    return store_commit(store, ATTND_OK, error);
}

struct drop {
    const struct folder *folder;
    os_user uid;
    const uint8_t *digest;
};

static attnd_status drop_file(void *context, const struct entry_id *id, attnd_error *error)
{
    const struct drop *drop = context;

    if ((drop->uid != OS_NO_USER && drop->uid != id->uid) ||
        (drop->digest && memcmp(drop->digest, id->digest, sizeof id->digest) != 0))
        return ATTND_OK;
    return folder_remove(drop->folder, id, error);
}

/* It goes by the files' names, so that it needs neither a sound index nor room on the disk. A key confirms a
 * guess at its prompt, so the index must lose the keys too, or be discarded. */
attnd_status store_drop(struct store *store, os_user uid, const uint8_t *digest, attnd_error *error)
{
    struct drop drop = {&store->folder, uid, digest};
    attnd_status status = folder_visit(&store->folder, drop_file, &drop, error);

    store->retry_ns = 0;
    if (store_begin(store, NULL) == ATTND_OK) {
        index_prune(store->index, &store->folder);
        index_commit(store->index);
        index_scrub(store->index);
        if (index_status(store->index, NULL) != ATTND_OK)
            store_discard_index(store);
    }
    return status == ATTND_OK ? folder_sync(&store->folder, error) : status;
}

size_t store_list_models(struct store *store, struct stored_model **models)
{
    *models = NULL;
    if (store_begin(store, NULL) != ATTND_OK)
        return 0;

    size_t count = index_list_models(store->index, models);
    store_commit(store, ATTND_OK, NULL);
    return count;
}
