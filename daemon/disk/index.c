#include "daemon/disk/index.h"

#include <limits.h>
#include <sqlite3.h>
#include <stdio.h>
#include <string.h>

#include "proto/op/error.h"

#define FILE_NAME "index.sqlite"

/* With an exclusive lock, the log needs no mapped file, which a full disk would turn into SIGBUS. Nothing
 * is flushed, since a lookup would wait for that, and a damaged index is made anew. */
static const char settings[] = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL;"
                               "PRAGMA synchronous = OFF; PRAGMA wal_autocheckpoint = 250;"
                               "PRAGMA temp_store = MEMORY;";

static const char schema[] =
    "BEGIN;"
    "CREATE TABLE IF NOT EXISTS entries (uid INTEGER, digest BLOB, key BLOB, root BLOB, parent BLOB,"
    "    bytes INTEGER, used INTEGER, is_leaf INTEGER, PRIMARY KEY (uid, digest, key)) WITHOUT ROWID;"
    "CREATE TABLE IF NOT EXISTS models (uid INTEGER, digest BLOB, root BLOB, name TEXT, entries INTEGER,"
    "    bytes INTEGER, PRIMARY KEY (uid, root)) WITHOUT ROWID;"
    "CREATE INDEX IF NOT EXISTS children ON entries (uid, digest, parent);"
    "CREATE INDEX IF NOT EXISTS leaves ON entries (uid, used) WHERE is_leaf;"
    "CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON entries BEGIN"
    "    UPDATE entries SET is_leaf = 0 WHERE (uid, digest, key) = (new.uid, new.digest, new.parent);"
    "    UPDATE models SET entries = entries + 1, bytes = bytes + new.bytes"
    "        WHERE (uid, root) = (new.uid, new.root);"
    "END;"
    "CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON entries BEGIN"
    "    UPDATE entries SET is_leaf = NOT EXISTS (SELECT 1 FROM entries INDEXED BY children"
    "        WHERE (uid, digest, parent) = (old.uid, old.digest, old.parent))"
    "        WHERE (uid, digest, key) = (old.uid, old.digest, old.parent);"
    "    UPDATE models SET entries = entries - 1, bytes = bytes - old.bytes"
    "        WHERE (uid, root) = (old.uid, old.root);"
    "    DELETE FROM models WHERE (uid, root, entries) = (old.uid, old.root, 0);"
    "END;"
    "COMMIT;";

enum query {
    QUERY_CHECK,
    QUERY_HAS,
    QUERY_ADD_MODEL,
    QUERY_ADD,
    QUERY_TOUCH,
    QUERY_REMOVE,
    QUERY_ALL,
    QUERY_BYTES,
    QUERY_OTHER_MODELS,
    QUERY_LARGEST_USER,
    QUERY_VICTIM,
    QUERY_MODELS,
    QUERY_COUNT,
};

/* An id is always the first three parameters, or the first three columns. */
static const char *const queries[QUERY_COUNT] = {
    [QUERY_CHECK] = "SELECT (SELECT * FROM pragma_integrity_check(1)) = 'ok' AND"
                    "    (SELECT total(bytes) FROM entries) = (SELECT total(bytes) FROM models)",
    [QUERY_HAS] = "SELECT 1 FROM entries WHERE (uid, digest, key) = (?1, ?2, ?3)",
    [QUERY_ADD_MODEL] = "INSERT OR IGNORE INTO models VALUES (?1, ?2, ?4, ?5, 0, 0)",
    [QUERY_ADD] = "INSERT INTO entries VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, NOT EXISTS (SELECT 1 FROM entries"
                  "    INDEXED BY children WHERE (uid, digest, parent) = (?1, ?2, ?3)))",
    [QUERY_TOUCH] = "UPDATE entries SET used = ?4 WHERE (uid, digest, key) = (?1, ?2, ?3)",
    [QUERY_REMOVE] = "DELETE FROM entries WHERE (uid, digest, key) = (?1, ?2, ?3)",
    [QUERY_ALL] = "SELECT uid, digest, key FROM entries",
    [QUERY_BYTES] = "SELECT sum(bytes) FROM models",
    [QUERY_OTHER_MODELS] = "SELECT count(*) FROM models WHERE uid = ?1 AND root != ?4",
    [QUERY_LARGEST_USER] = "SELECT uid FROM models GROUP BY uid ORDER BY sum(bytes) DESC LIMIT 1",
    [QUERY_VICTIM] = "SELECT uid, digest, key FROM entries INDEXED BY leaves"
                     "    WHERE uid = ?4 AND is_leaf AND (uid, digest, key) IS NOT (?1, ?2, ?3)"
                     "    ORDER BY used LIMIT 1",
    [QUERY_MODELS] = "SELECT uid, digest, root, name, entries, bytes FROM models",
};

struct index {
    sqlite3 *database;
    sqlite3_stmt *statements[QUERY_COUNT];
    int failure; /* SQLite's code for the first */
};

static bool index_check(struct index *index, int result)
{
    if (!index->failure && result != SQLITE_ROW && result != SQLITE_DONE)
        index->failure = result;
    return !index->failure;
}

attnd_status index_status(const struct index *index, attnd_error *error)
{
    if (!index->failure)
        return ATTND_OK;
    return error_set(error, ATTND_SYSTEM, "cannot use the index of --cache-dir: %s",
                     sqlite3_errstr(index->failure));
}

static void index_execute(struct index *index, const char *script)
{
    if (!index->failure)
        index_check(index, sqlite3_exec(index->database, script, NULL, NULL, NULL));
}

/* The id, which may be NULL, must outlive the statement's steps. */
static sqlite3_stmt *index_bind(struct index *index, enum query query, const struct entry_id *id)
{
    sqlite3_stmt *statement = index->statements[query];

    if (id) {
        sqlite3_bind_int64(statement, 1, id->uid);
        sqlite3_bind_blob(statement, 2, id->digest, sizeof id->digest, SQLITE_STATIC);
        sqlite3_bind_blob(statement, 3, id->key, sizeof id->key, SQLITE_STATIC);
    }
    return statement;
}

static void statement_end(sqlite3_stmt **statement)
{
    sqlite3_reset(*statement);
    sqlite3_clear_bindings(*statement);
}

#define AUTO_END CLEANUP(statement_end)

/* Whether there is another row. */
static bool index_step(struct index *index, sqlite3_stmt *statement)
{
    int result = index->failure ? index->failure : sqlite3_step(statement);

    return index_check(index, result) && result == SQLITE_ROW;
}

static bool index_read_key(struct index *index, sqlite3_stmt *row, int column, uint8_t key[ENTRY_KEY_BYTES])
{
    const void *bytes = sqlite3_column_blob(row, column);

    if (!bytes || sqlite3_column_bytes(row, column) != ENTRY_KEY_BYTES) {
        index_check(index, SQLITE_CORRUPT);
        return false;
    }
    memcpy(key, bytes, ENTRY_KEY_BYTES);
    return true;
}

static bool index_step_to_id(struct index *index, sqlite3_stmt *statement, struct entry_id *id)
{
    if (!index_step(index, statement))
        return false;
    id->uid = (os_user)sqlite3_column_int64(statement, 0);
    return index_read_key(index, statement, 1, id->digest) && index_read_key(index, statement, 2, id->key);
}

static void index_verify(struct index *index)
{
    AUTO_END sqlite3_stmt *check = index_bind(index, QUERY_CHECK, NULL);

    if (!index_step(index, check) || !sqlite3_column_int(check, 0))
        index_check(index, SQLITE_CORRUPT);
}

attnd_status index_open(const struct folder *folder, struct index **opened, attnd_error *error)
{
    const int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOFOLLOW;
    struct index *index = calloc(1, sizeof *index);
    char path[PATH_MAX + sizeof FILE_NAME];

    if (!index)
        return error_no_memory(error);
    snprintf(path, sizeof path, "%s/" FILE_NAME, folder->path);
    folder_create_file(folder, FILE_NAME);
    index_check(index, sqlite3_open_v2(path, &index->database, flags, NULL));
    index_execute(index, settings);
    index_execute(index, schema);
    for (unsigned i = 0; i < QUERY_COUNT && !index->failure; i++)
        index_check(index, sqlite3_prepare_v2(index->database, queries[i], -1, &index->statements[i], NULL));
    if (!index->failure)
        index_verify(index);

    attnd_status status = index_status(index, error);
    if (status == ATTND_OK)
        *opened = index;
    else
        index_close(index);
    return status;
}

void index_close(struct index *index)
{
    if (!index)
        return;
    for (unsigned i = 0; i < QUERY_COUNT; i++)
        sqlite3_finalize(index->statements[i]);
    sqlite3_close(index->database);
    free(index);
}

void index_discard(const struct folder *folder)
{
    folder_remove_file(folder, FILE_NAME "-wal");
    folder_remove_file(folder, FILE_NAME "-journal");
    folder_remove_file(folder, FILE_NAME);
}

void index_begin(struct index *index)
{
    index_execute(index, "BEGIN");
}

void index_commit(struct index *index)
{
    index_execute(index, "COMMIT");
}

bool index_has(struct index *index, const struct entry_id *id)
{
    AUTO_END sqlite3_stmt *has = index_bind(index, QUERY_HAS, id);

    return index_step(index, has);
}

void index_add(struct index *index, const struct entry *entry, uint64_t bytes, uint64_t used_ns)
{
    AUTO_END sqlite3_stmt *add_model = index_bind(index, QUERY_ADD_MODEL, &entry->id);
    AUTO_END sqlite3_stmt *add = index_bind(index, QUERY_ADD, &entry->id);

    sqlite3_bind_blob(add_model, 4, entry->root, sizeof entry->root, SQLITE_STATIC);
    sqlite3_bind_text(add_model, 5, entry->model, -1, SQLITE_STATIC);
    index_step(index, add_model);
    sqlite3_bind_blob(add, 4, entry->root, sizeof entry->root, SQLITE_STATIC);
    sqlite3_bind_blob(add, 5, entry->parent, sizeof entry->parent, SQLITE_STATIC);
    sqlite3_bind_int64(add, 6, (int64_t)bytes);
    sqlite3_bind_int64(add, 7, (int64_t)used_ns);
    index_step(index, add);
}

void index_touch(struct index *index, const struct entry_id *id, uint64_t used_ns)
{
    AUTO_END sqlite3_stmt *touch = index_bind(index, QUERY_TOUCH, id);

    sqlite3_bind_int64(touch, 4, (int64_t)used_ns);
    index_step(index, touch);
}

void index_remove(struct index *index, const struct entry_id *id)
{
    AUTO_END sqlite3_stmt *removal = index_bind(index, QUERY_REMOVE, id);

    index_step(index, removal);
}

void index_prune(struct index *index, const struct folder *folder)
{
    AUTO_END sqlite3_stmt *all = index_bind(index, QUERY_ALL, NULL);
    struct entry_id id;

    while (index_step_to_id(index, all, &id))
        if (!folder_has(folder, &id))
            index_remove(index, &id);
}

void index_scrub(struct index *index)
{
    index_execute(index, "VACUUM; PRAGMA wal_checkpoint(TRUNCATE);");
}

uint64_t index_bytes(struct index *index)
{
    AUTO_END sqlite3_stmt *sum = index_bind(index, QUERY_BYTES, NULL);

    return index_step(index, sum) ? (uint64_t)sqlite3_column_int64(sum, 0) : 0;
}

uint64_t index_count_other_models(struct index *index, const struct entry *entry)
{
    AUTO_END sqlite3_stmt *count = index_bind(index, QUERY_OTHER_MODELS, &entry->id);

    sqlite3_bind_blob(count, 4, entry->root, sizeof entry->root, SQLITE_STATIC);
    return index_step(index, count) ? (uint64_t)sqlite3_column_int64(count, 0) : 0;
}

os_user index_largest_user(struct index *index)
{
    AUTO_END sqlite3_stmt *largest = index_bind(index, QUERY_LARGEST_USER, NULL);

    return index_step(index, largest) ? (os_user)sqlite3_column_int64(largest, 0) : OS_NO_USER;
}

bool index_pick_victim(struct index *index, os_user uid, const struct entry_id *kept, struct entry_id *victim)
{
    AUTO_END sqlite3_stmt *pick = index_bind(index, QUERY_VICTIM, kept);

    sqlite3_bind_int64(pick, 4, uid);
    return index_step_to_id(index, pick, victim);
}

static bool index_step_to_model(struct index *index, sqlite3_stmt *statement, struct stored_model *model)
{
    if (!index_step(index, statement))
        return false;

    const unsigned char *name = sqlite3_column_text(statement, 3);
    *model = (struct stored_model){.uid = (os_user)sqlite3_column_int64(statement, 0),
                                   .entries = (uint64_t)sqlite3_column_int64(statement, 4),
                                   .bytes = (uint64_t)sqlite3_column_int64(statement, 5)};
    snprintf(model->name, sizeof model->name, "%s", name ? (const char *)name : "");
    return index_read_key(index, statement, 1, model->digest) &&
           index_read_key(index, statement, 2, model->root);
}

/* Without memory, the list is cut short. */
size_t index_list_models(struct index *index, struct stored_model **models)
{
    AUTO_END sqlite3_stmt *list = index_bind(index, QUERY_MODELS, NULL);
    struct stored_model model, *longer;
    size_t count = 0;

    *models = NULL;
    while (index_step_to_model(index, list, &model) &&
           (longer = realloc(*models, (count + 1) * sizeof model))) {
        *models = longer;
        longer[count++] = model;
    }
    return count;
}
