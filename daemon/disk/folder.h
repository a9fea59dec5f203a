/* The folder that holds the entries' files. It is the daemon's user's alone, and is locked while it is open.
 * Files with other names are never touched. One thread at a time. */
#pragma once

#include "daemon/disk/entry.h"
#include "os/handle.h"

struct folder {
    os_handle fd;
    char *path; /* absolute */
};

/* Makes `cache_dir` if need be, and this version's folder in it. ATTND_QUOTA if the disk is too full. */
attnd_status folder_open(struct folder *folder, const char *cache_dir, attnd_error *error);
void folder_close(struct folder *folder);

/* How many bytes may be written before the file system comes near to being full. Negative if it is. */
int64_t folder_spare_bytes(const struct folder *folder);

/* The file appears whole or not at all, if the process is killed. */
attnd_status folder_write(const struct folder *folder, const struct entry *entry, const void *pages,
                          attnd_error *error);

/* These two give ATTND_NOT_FOUND if there is no such file, and ATTND_INVALID if it is not what `id` names. */
attnd_status folder_read_header(const struct folder *folder, const struct entry_id *id, struct entry *entry,
                                uint64_t *written_ns, attnd_error *error);
attnd_status folder_read(const struct folder *folder, const struct entry_id *id, struct entry *entry,
                         void *pages, uint64_t bytes, attnd_error *error);

bool folder_has(const struct folder *folder, const struct entry_id *id);

/* It is no error if there is no such file. */
attnd_status folder_remove(const struct folder *folder, const struct entry_id *id, attnd_error *error);

/* For the index's files, by name. The first makes an empty private one, unless there is one. */
void folder_create_file(const struct folder *folder, const char *name);
void folder_remove_file(const struct folder *folder, const char *name);

/* Makes removals outlast a loss of power. */
attnd_status folder_sync(const struct folder *folder, attnd_error *error);

/* Calls `visit` for each file with an entry's name, until one fails. It may remove that file. */
typedef attnd_status entry_visitor(void *context, const struct entry_id *id, attnd_error *error);
attnd_status folder_visit(const struct folder *folder, entry_visitor *visit, void *context,
                          attnd_error *error);
