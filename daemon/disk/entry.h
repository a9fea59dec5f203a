/* An entry is one block of a prefix as the disk keeps it: a file with a name, a header and the block's pages.
 * docs/disk.md describes the format, which every later release must read. Any thread. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "os/user.h"

#define ENTRY_VERSION 1
#define ENTRY_HEADER_BYTES 296
#define ENTRY_KEY_BYTES 32
#define ENTRY_MODEL_BYTES 128
#define ENTRY_NAME_BYTES (sizeof "4294967295--" + 4 * ENTRY_KEY_BYTES)

struct entry_id {
    os_user uid;
    uint8_t digest[ENTRY_KEY_BYTES]; /* of the model */
    uint8_t key[ENTRY_KEY_BYTES];
};

struct entry {
    struct entry_id id;
    uint8_t root[ENTRY_KEY_BYTES];   /* of the digest and the pages' shape */
    uint8_t parent[ENTRY_KEY_BYTES]; /* the root, in a prefix's first entry */
    char model[ENTRY_MODEL_BYTES];   /* a name for people */
    uint64_t bytes;                  /* of the pages */
    uint64_t checksum;               /* of the pages */
};

void entry_name(const struct entry_id *id, char name[ENTRY_NAME_BYTES]);

/* False for any name that entry_name() does not give. */
bool entry_parse_name(const char *name, struct entry_id *id);

uint64_t entry_checksum(const void *data, uint64_t bytes);

void entry_encode(const struct entry *entry, uint8_t header[ENTRY_HEADER_BYTES]);

/* False unless the header is undamaged, of this version, and that of `id`. */
bool entry_decode(const uint8_t header[ENTRY_HEADER_BYTES], const struct entry_id *id, struct entry *entry);

struct entry_id entry_parent(const struct entry *entry);
