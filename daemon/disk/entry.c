#include "daemon/disk/entry.h"

#include <inttypes.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/hex.h"

#define MAGIC "attnd-kv"

struct header {
    char magic[8];
    uint32_t version, uid;
    uint64_t bytes, checksum;
    uint8_t digest[ENTRY_KEY_BYTES], root[ENTRY_KEY_BYTES], parent[ENTRY_KEY_BYTES], key[ENTRY_KEY_BYTES];
    char model[ENTRY_MODEL_BYTES];
    uint64_t own_checksum;
};

_Static_assert(sizeof(struct header) == ENTRY_HEADER_BYTES, "the header has no padding");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the format is little-endian");

#define KEY_DIGITS (2 * (size_t)ENTRY_KEY_BYTES)

void entry_name(const struct entry_id *id, char name[ENTRY_NAME_BYTES])
{
    char digest[KEY_DIGITS + 1], key[KEY_DIGITS + 1];

    snprintf(name, ENTRY_NAME_BYTES, "%" PRIu32 "-%s-%s", id->uid,
             hex_encode(id->digest, ENTRY_KEY_BYTES, digest), hex_encode(id->key, ENTRY_KEY_BYTES, key));
}

bool entry_parse_name(const char *name, struct entry_id *id)
{
    const char *digest = strchr(name, '-'), *key = strrchr(name, '-');
    char canonical[ENTRY_NAME_BYTES];

    if (!digest || !hex_decode(digest + 1, id->digest, ENTRY_KEY_BYTES) ||
        !hex_decode(key + 1, id->key, ENTRY_KEY_BYTES))
        return false;
    id->uid = (os_user)strtoul(name, NULL, 10);
    entry_name(id, canonical);
    return strcmp(name, canonical) == 0;
}

uint64_t entry_checksum(const void *data, uint64_t bytes)
{
    return XXH3_64bits(data, bytes);
}

void entry_encode(const struct entry *entry, uint8_t header[ENTRY_HEADER_BYTES])
{
    struct header fields = {
        .version = ENTRY_VERSION, .uid = entry->id.uid, .bytes = entry->bytes, .checksum = entry->checksum};

    memcpy(fields.magic, MAGIC, sizeof fields.magic);
    memcpy(fields.digest, entry->id.digest, sizeof fields.digest);
    memcpy(fields.root, entry->root, sizeof fields.root);
    memcpy(fields.parent, entry->parent, sizeof fields.parent);
    memcpy(fields.key, entry->id.key, sizeof fields.key);
    memcpy(fields.model, entry->model, strnlen(entry->model, sizeof fields.model - 1));
    fields.own_checksum = entry_checksum(&fields, offsetof(struct header, own_checksum));
    memcpy(header, &fields, sizeof fields);
}

/* Encoding it again checks every byte: the magic, the version, the id, the name's zeros and the checksum. */
bool entry_decode(const uint8_t header[ENTRY_HEADER_BYTES], const struct entry_id *id, struct entry *entry)
{
    uint8_t expected[ENTRY_HEADER_BYTES];
    struct header fields;

    memcpy(&fields, header, sizeof fields);
    *entry = (struct entry){.id = *id, .bytes = fields.bytes, .checksum = fields.checksum};
    memcpy(entry->root, fields.root, sizeof entry->root);
    memcpy(entry->parent, fields.parent, sizeof entry->parent);
    memcpy(entry->model, fields.model, sizeof entry->model);
    entry_encode(entry, expected);
    return memcmp(header, expected, sizeof expected) == 0;
}

struct entry_id entry_parent(const struct entry *entry)
{
    struct entry_id parent = entry->id;

    memcpy(parent.key, entry->parent, sizeof parent.key);
    return parent;
}
