/* The reader of the disk tier's files. An input is a byte of flags and a file, which a store then finds in
 * its folder. It must be a hit only if it is just what the store would have written. */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "daemon/disk/store.h"
#include "tests/fuzz/fuzz.h"

/* Where docs/disk.md puts the header's fields. */
enum {
    AT_UID = 12,
    AT_BYTES = 16,
    AT_CHECKSUM = 24,
    AT_DIGEST = 32,
    AT_PARENT = 96,
    AT_KEY = 128,
    AT_OWN_CHECKSUM = 288,
};

/* No fuzzer would find a checksum by itself. */
enum {
    MEND_PAGES = 1,
    MEND_HEADER = 2,
};

static char cache_dir[] = "/tmp/attnd-fuzz-XXXXXX";
static struct store store;

static void remove_store(void)
{
    index_close(TAKE(store.index));
    index_discard(&store.folder);
    rmdir(store.folder.path);
    store_close(&store);
    rmdir(cache_dir);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    REQUIRE(mkdtemp(cache_dir) && store_open(&store, cache_dir, UINT64_MAX, NULL) == ATTND_OK);
    return atexit(remove_store);
}

static void put(uint8_t *at, uint64_t value)
{
    memcpy(at, &value, sizeof value);
}

static void write_entry(const struct entry_id *id, const uint8_t *file, size_t size)
{
    char name[ENTRY_NAME_BYTES];
    struct entry_id parsed;

    entry_name(id, name);
    REQUIRE(entry_parse_name(name, &parsed) && memcmp(&parsed, id, sizeof parsed) == 0);

    AUTO_CLOSE int fd = openat(store.folder.fd, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    REQUIRE(write(fd, file, size) == (ssize_t)size);
}

/* As a name, and as a file. */
static void read_input(const uint8_t *file, size_t size, uint64_t bytes)
{
    AUTO_FREE uint8_t *pages = malloc(bytes + 1);
    uint8_t header[ENTRY_HEADER_BYTES];
    struct entry_id id;
    struct entry entry;
    uint64_t written_ns;

    if (entry_parse_name((const char *)file, &id)) {
        entry_name(&id, (char *)header);
        REQUIRE(strcmp((char *)header, (const char *)file) == 0);
    }
    memcpy(&id.uid, file + AT_UID, sizeof id.uid);
    memcpy(id.digest, file + AT_DIGEST, sizeof id.digest);
    memcpy(id.key, file + AT_KEY, sizeof id.key);
    write_entry(&id, file, size);

    const bool has_header = folder_read_header(&store.folder, &id, &entry, &written_ns, NULL) == ATTND_OK;
    if (has_header) {
        REQUIRE(entry.bytes == bytes && memchr(entry.model, '\0', sizeof entry.model));
        index_add(store.index, &entry, size, written_ns);
    }
    if (store_load(&store, &id, file + AT_PARENT, pages, bytes, NULL) == ATTND_OK) {
        REQUIRE(has_header);
        entry.checksum = XXH3_64bits(pages, bytes);
        entry_encode(&entry, header);
        REQUIRE(memcmp(file, header, sizeof header) == 0 && memcmp(file + sizeof header, pages, bytes) == 0);
        REQUIRE(folder_remove(&store.folder, &id, NULL) == ATTND_OK);
        index_remove(store.index, &id);
    }
    REQUIRE(!store_has(&store, &id) && index_bytes(store.index) == 0);
    REQUIRE(index_status(store.index, NULL) == ATTND_OK);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size-- == 0)
        return -1;

    const uint64_t bytes = size > ENTRY_HEADER_BYTES ? size - ENTRY_HEADER_BYTES : 0;
    AUTO_FREE uint8_t *file = calloc(1, ENTRY_HEADER_BYTES + bytes + 1);

    memcpy(file, data + 1, size);
    if (data[0] & MEND_PAGES) {
        put(file + AT_BYTES, bytes);
        put(file + AT_CHECKSUM, XXH3_64bits(file + ENTRY_HEADER_BYTES, bytes));
    }
    if (data[0] & MEND_HEADER)
        put(file + AT_OWN_CHECKSUM, XXH3_64bits(file, AT_OWN_CHECKSUM));

    /* One transaction that is never committed spares the disk. */
    if (!store.index) {
        REQUIRE(store_trim(&store, NULL) == ATTND_OK);
        index_begin(store.index);
    }
    read_input(file, size, bytes);
    return 0;
}
