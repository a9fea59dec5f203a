/* The disk's store alone, on real files. */
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "base/macros.h"
#include "daemon/disk/store.h"
#include "tests/support/harness.h"

#define PAGE_BYTES 700
#define ENTRY_BYTES 4096 /* on disk */
#define ALICE 1000
#define BOB 1001
#define NO_PARENT 0

static struct daemon place; /* only its folder */
static char cache_dir[128];
static struct store store;

static void reopen(uint64_t limit)
{
    store_close(&store);
    ASSERT_OK(store_open(&store, cache_dir, limit, &error));
}

static void start(uint64_t limit)
{
    daemon_make_folder(&place);
    snprintf(cache_dir, sizeof cache_dir, "%s/cache", place.folder);
    ASSERT_OK(store_open(&store, cache_dir, limit, &error));
}

static void finish(void)
{
    store_close(&store);
    daemon_remove_folder(&place);
}

/* Entries are numbered from 1, and those from 200 on are of a second model. */
static struct entry entry_of(os_user uid, uint8_t number, uint8_t parent)
{
    struct entry entry = {.id.uid = uid, .model = "tiny", .bytes = PAGE_BYTES};

    memset(entry.id.digest, number < 200 ? 0xf0 : 0xf1, ENTRY_KEY_BYTES);
    memset(entry.root, number < 200 ? 0xf2 : 0xf3, ENTRY_KEY_BYTES);
    memset(entry.id.key, number, ENTRY_KEY_BYTES);
    memset(entry.parent, parent == NO_PARENT ? entry.root[0] : parent, ENTRY_KEY_BYTES);
    return entry;
}

static void fill_pages(uint8_t pages[PAGE_BYTES], os_user uid, uint8_t number)
{
    for (unsigned i = 0; i < PAGE_BYTES; i++)
        pages[i] = (uint8_t)(i * 7 + number * 31 + uid);
}

static attnd_status save(os_user uid, uint8_t number, uint8_t parent, attnd_error *error)
{
    struct entry entry = entry_of(uid, number, parent);
    uint8_t pages[PAGE_BYTES];

    fill_pages(pages, uid, number);
    return store_save(&store, &entry, pages, error);
}

static void save_chain(os_user uid, uint8_t first, uint8_t last)
{
    for (uint8_t number = first; number <= last; number++)
        ASSERT_OK(save(uid, number, number == first ? NO_PARENT : number - 1, &error));
}

/* A hit must have the right bytes. */
static bool hits(os_user uid, uint8_t number, uint8_t parent)
{
    const struct entry entry = entry_of(uid, number, parent);
    uint8_t pages[PAGE_BYTES], expected[PAGE_BYTES];

    if (store_load(&store, &entry.id, entry.parent, pages, sizeof pages, NULL) != ATTND_OK)
        return false;
    fill_pages(expected, uid, number);
    ck_assert_mem_eq(pages, expected, sizeof pages);
    return true;
}

static bool has(os_user uid, uint8_t number)
{
    const struct entry entry = entry_of(uid, number, NO_PARENT);

    return store_has(&store, &entry.id);
}

static uint64_t count_indexed(os_user uid)
{
    AUTO_FREE struct stored_model *models = NULL;
    uint64_t entries = 0;

    for (size_t i = store_list_models(&store, &models); i-- > 0;) {
        ck_assert_str_eq(models[i].name, "tiny");
        ck_assert_uint_eq(models[i].bytes, models[i].entries * ENTRY_BYTES);
        entries += models[i].uid == uid ? models[i].entries : 0;
    }
    return entries;
}

struct path {
    char text[PATH_MAX];
};

static struct path path_of_name(const char *name)
{
    struct path path;

    snprintf(path.text, sizeof path.text, "%s/prefixes-1/%s", cache_dir, name);
    return path;
}

static struct path path_of(os_user uid, uint8_t number)
{
    const struct entry entry = entry_of(uid, number, NO_PARENT);
    char name[ENTRY_NAME_BYTES];

    entry_name(&entry.id, name);
    return path_of_name(name);
}

static size_t read_file(const char *path, uint8_t *data, size_t capacity)
{
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t count = read(fd, data, capacity);

    ck_assert(count >= 0 && (size_t)count < capacity);
    return (size_t)count;
}

static void write_file(const char *path, const void *data, size_t bytes)
{
    AUTO_CLOSE int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);

    ck_assert_int_eq(write(fd, data, bytes), (ssize_t)bytes);
}

START_TEST(entries_outlive_the_store_and_are_one_users)
{
    start(GIB);
    save_chain(ALICE, 1, 3);
    reopen(GIB);
    ck_assert(hits(ALICE, 1, NO_PARENT) && hits(ALICE, 2, 1) && hits(ALICE, 3, 2));
    ck_assert(!hits(ALICE, 4, 3) && !hits(BOB, 1, NO_PARENT));
    ck_assert(count_indexed(ALICE) == 3 && count_indexed(BOB) == 0);

    save_chain(ALICE, 1, 3);
    ck_assert_uint_eq(count_indexed(ALICE), 3);
    finish();
}
END_TEST

START_TEST(every_changed_byte_and_every_length_is_a_miss)
{
    uint8_t file[ENTRY_BYTES] = {0};

    start(GIB);
    save_chain(ALICE, 1, 1);

    const struct path path = path_of(ALICE, 1);
    const size_t bytes = read_file(path.text, file, sizeof file);
    ck_assert_uint_eq(bytes, ENTRY_HEADER_BYTES + PAGE_BYTES);
    for (size_t i = 0; i < bytes; i++) {
        file[i] ^= 1 << i % 8;
        write_file(path.text, file, bytes);
        ck_assert(!hits(ALICE, 1, NO_PARENT) && !has(ALICE, 1));
        file[i] ^= 1 << i % 8;
    }
    ck_assert_uint_eq(count_indexed(ALICE), 0);
    for (size_t length = 0; length <= bytes + 2; length++) {
        write_file(path.text, file, length);
        ck_assert_int_eq(hits(ALICE, 1, NO_PARENT), length == bytes);
    }
    finish();
}
END_TEST

START_TEST(a_foreign_file_is_a_miss)
{
    const struct entry first = entry_of(ALICE, 1, NO_PARENT);
    uint8_t pages[PAGE_BYTES + 1];

    start(GIB);
    save_chain(ALICE, 1, 4);
    ck_assert_int_eq(link(path_of(ALICE, 1).text, path_of(BOB, 1).text), 0);
    ck_assert_int_eq(link(path_of(ALICE, 1).text, path_of(ALICE, 5).text), 0);
    ck_assert_int_eq(mkfifo(path_of(ALICE, 6).text, 0600), 0);
    ck_assert_int_eq(mkdir(path_of(ALICE, 7).text, 0700), 0);
    ck_assert_int_eq(rename(path_of(ALICE, 4).text, path_of_name("elsewhere").text), 0);
    ck_assert_int_eq(symlink("elsewhere", path_of(ALICE, 4).text), 0);
    ck_assert(!hits(BOB, 1, NO_PARENT) && !hits(ALICE, 4, 3) && !hits(ALICE, 3, 1));
    for (uint8_t number = 5; number <= 7; number++)
        ck_assert(!hits(ALICE, number, NO_PARENT));
    ASSERT_FAILS(store_load(&store, &first.id, first.parent, pages, sizeof pages, &error), ATTND_INVALID,
                 "damaged");
    reopen(GIB);
    ck_assert(hits(ALICE, 2, 1) && count_indexed(ALICE) == 1);
    finish();
}
END_TEST

START_TEST(other_files_and_versions_are_left_alone)
{
    char upper[ENTRY_NAME_BYTES], zero[ENTRY_NAME_BYTES + 1] = "0",
                                                          later[ENTRY_NAME_BYTES + 16] = "../prefixes-2/";
    const char *const names[] = {"notes", "../notes", upper, zero, later};
    const struct entry entry = entry_of(ALICE, 1, NO_PARENT);
    uint8_t contents[16];

    entry_name(&entry.id, upper);
    entry_name(&entry.id, zero + 1);
    entry_name(&entry.id, later + strlen(later));
    *strchr(upper, 'f') = 'F';
    start(GIB);
    ck_assert_int_eq(mkdir(path_of_name("../prefixes-2").text, 0700), 0);
    for (size_t i = 0; i < ARRAY_SIZE(names); i++)
        write_file(path_of_name(names[i]).text, "theirs", 6);
    reopen(GIB);
    save_chain(ALICE, 1, 2);
    ASSERT_OK(store_drop(&store, OS_NO_USER, NULL, &error));
    for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
        ck_assert_uint_eq(read_file(path_of_name(names[i]).text, contents, sizeof contents), 6);
        ck_assert_mem_eq(contents, "theirs", 6);
    }
    finish();
}
END_TEST

/* A model of the store's tree. An entry's parent has a lower number. */
enum {
    TREE_SIZE = 60,
    TREE_ROOM = 20,
};

static struct {
    uint8_t parent;
    unsigned used; /* 0: not stored */
} tree[TREE_SIZE + 1];

static bool tree_make_room(uint8_t kept)
{
    bool has_child[TREE_SIZE + 1] = {0};
    unsigned count = 0, victim = 0;

    for (unsigned i = TREE_SIZE; i > 0; i--) {
        if (!tree[i].used)
            continue;
        count++;
        has_child[tree[i].parent] = true;
        if (!has_child[i] && i != kept && (!victim || tree[i].used < tree[victim].used))
            victim = i;
    }
    if (count == TREE_ROOM)
        tree[victim].used = 0;
    return count < TREE_ROOM || victim;
}

START_TEST(the_least_recently_used_leaf_is_evicted)
{
    unsigned seed = 1;

    start(TREE_ROOM * ENTRY_BYTES);
    for (unsigned i = 1; i <= TREE_SIZE; i++)
        tree[i].parent = (uint8_t)(rand_r(&seed) % 2 ? i - 1 : rand_r(&seed) % i);
    for (unsigned step = 1; step <= 1000; step++) {
        uint8_t number = (uint8_t)(rand_r(&seed) % TREE_SIZE + 1);

        while (!tree[number].used && tree[number].parent && !tree[tree[number].parent].used)
            number = tree[number].parent;

        const struct entry entry = entry_of(ALICE, number, tree[number].parent);
        if (tree[number].used) {
            ASSERT_OK(store_touch(&store, &entry.id, &error));
        } else {
            ck_assert(tree_make_room(tree[number].parent));
            ASSERT_OK(save(ALICE, number, tree[number].parent, &error));
        }
        tree[number].used = step;
        if (step % 250 == 0)
            reopen(store.limit);
        for (unsigned i = 1; i <= TREE_SIZE; i++)
            if (has(ALICE, i) != (tree[i].used != 0))
                ck_abort_msg("entry %u differs after step %u", i, step);
    }
    ck_assert_uint_eq(count_indexed(ALICE), TREE_ROOM);
    finish();
}
END_TEST

START_TEST(a_prefix_over_the_limit_keeps_its_start)
{
    start(3 * ENTRY_BYTES);
    save_chain(ALICE, 1, 3);
    ASSERT_FAILS(save(ALICE, 4, 3, &error), ATTND_QUOTA, "--cache-disk-bytes");
    ck_assert(has(ALICE, 3) && !has(ALICE, 4));
    store.limit = ENTRY_BYTES;
    ASSERT_OK(store_trim(&store, &error));
    ck_assert(hits(ALICE, 1, NO_PARENT) && count_indexed(ALICE) == 1);
    store.limit = 0;
    ASSERT_OK(store_trim(&store, &error));
    ASSERT_FAILS(save(ALICE, 1, NO_PARENT, &error), ATTND_QUOTA, "--cache-disk-bytes");
    ck_assert(!has(ALICE, 1));
    finish();
}
END_TEST

START_TEST(the_user_who_stores_most_is_evicted)
{
    start(10 * ENTRY_BYTES);
    save_chain(ALICE, 1, 3);
    for (uint8_t number = 1; number <= 30; number++)
        save_chain(BOB, number, number);
    ck_assert(count_indexed(ALICE) == 3 && count_indexed(BOB) == 7);
    finish();
}
END_TEST

START_TEST(a_user_stores_only_so_many_models)
{
    uint8_t pages[PAGE_BYTES] = {0};

    start(GIB);
    save_chain(BOB, 1, 1);
    save_chain(ALICE, 1, 2);
    for (unsigned model = 0; model < 256; model++) {
        struct entry entry = entry_of(ALICE, 3, NO_PARENT);

        ck_assert(has(ALICE, 2));
        entry.root[0] = entry.id.key[0] = (uint8_t)model;
        entry.root[1] = 0;
        ASSERT_OK(store_save(&store, &entry, pages, &error));
    }
    ck_assert(!has(ALICE, 1) && count_indexed(ALICE) == 256 && has(BOB, 1));
    finish();
}
END_TEST

START_TEST(the_index_follows_the_files)
{
    static uint8_t index[MIB];
    unsigned seed = 1;

    start(GIB);
    save_chain(ALICE, 1, 6);
    store_close(&store);

    const struct path path = path_of_name("index.sqlite");
    const size_t bytes = read_file(path.text, index, sizeof index);
    reopen(GIB);
    ck_assert_int_eq(unlink(path_of(ALICE, 6).text), 0);
    save_chain(ALICE, 10, 11);

    /* The old index has an entry too many and two too few. It is then damaged more and more. */
    for (unsigned round = 0; round < 12; round++) {
        store_close(&store);
        write_file(path.text, index, round % 4 == 3 ? bytes / 2 : bytes);
        reopen(GIB);
        ck_assert_uint_eq(count_indexed(ALICE), 7);
        memset(index + (size_t)rand_r(&seed) % (bytes / 4096) * 4096, 0x5a, 4096);
    }
    store.limit = 2 * ENTRY_BYTES;
    ASSERT_OK(store_trim(&store, &error));
    ck_assert(count_indexed(ALICE) == 2 && has(ALICE, 10) >= has(ALICE, 11) &&
              has(ALICE, 1) >= has(ALICE, 2));
    finish();
}
END_TEST

/* Writes fail past RLIMIT_FSIZE as they do on a full disk. Check's own file is not written meanwhile. */
START_TEST(failed_writes_cost_only_saves)
{
    struct rlimit usual;

    start(GIB);
    save_chain(ALICE, 1, 2);
    save_chain(BOB, 1, 1);
    signal(SIGXFSZ, SIG_IGN);
    ck_assert_int_eq(getrlimit(RLIMIT_FSIZE, &usual), 0);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){512, usual.rlim_max});

    const attnd_status saved = save(ALICE, 3, 2, NULL), dropped = store_drop(&store, BOB, NULL, NULL);
    const attnd_status saved_again = save(ALICE, 3, 2, NULL);
    setrlimit(RLIMIT_FSIZE, &usual);
    ck_assert(saved == ATTND_SYSTEM && saved_again == ATTND_SYSTEM && dropped == ATTND_OK);
    ck_assert(hits(ALICE, 2, 1) && !has(ALICE, 3) && !has(BOB, 1));
    ck_assert_int_lt(access(path_of_name("unfinished").text, F_OK), 0);
    ASSERT_EVENTUALLY(save(ALICE, 3, 2, NULL) == ATTND_OK);
    ck_assert(hits(ALICE, 3, 2) && count_indexed(ALICE) == 3);
    finish();
}
END_TEST

/* Also checks that every file is private. */
static bool files_hold_key(uint8_t number)
{
    static uint8_t contents[4 * MIB];
    uint8_t key[ENTRY_KEY_BYTES];
    bool holds = false;
    glob_t files;

    memset(key, number, sizeof key);
    ck_assert_int_eq(glob(path_of_name("*").text, 0, NULL, &files), 0);
    for (size_t i = 0; i < files.gl_pathc; i++) {
        struct stat file;

        ck_assert(stat(files.gl_pathv[i], &file) == 0 && (file.st_mode & 0777) == 0600);
        holds |= memmem(contents, read_file(files.gl_pathv[i], contents, sizeof contents), key, sizeof key) !=
                 NULL;
    }
    globfree(&files);
    return holds;
}

START_TEST(a_drop_leaves_no_trace)
{
    umask(0);
    start(GIB);
    save_chain(ALICE, 1, 40);
    save_chain(ALICE, 200, 201);
    save_chain(BOB, 50, 51);
    ck_assert(files_hold_key(1));

    const struct entry first = entry_of(ALICE, 1, NO_PARENT);
    ASSERT_OK(store_drop(&store, ALICE, first.id.digest, &error));
    ck_assert(count_indexed(ALICE) == 2 && hits(ALICE, 201, 200) && hits(BOB, 51, 50));
    for (uint8_t number = 1; number <= 40; number++)
        ck_assert(!files_hold_key(number));
    ASSERT_OK(store_drop(&store, ALICE, NULL, &error));
    ck_assert(count_indexed(ALICE) == 0 && !files_hold_key(200) && count_indexed(BOB) == 2);
    finish();
}
END_TEST

START_TEST(the_folder_is_private_and_one_daemons)
{
    struct store second;
    struct stat file;

    start(GIB);
    ASSERT_FAILS(store_open(&second, cache_dir, GIB, &error), ATTND_EXISTS, "in use by another daemon");
    ck_assert_int_eq(chmod(store.folder.path, 0755), 0);
    reopen(GIB);
    ck_assert(stat(store.folder.path, &file) == 0 && (file.st_mode & 0777) == 0700);
    store_close(&store);

    ck_assert_int_eq(chmod(cache_dir, 0777), 0);
    ASSERT_FAILS(store_open(&second, cache_dir, GIB, &error), ATTND_INVALID, "every user may write");
    ASSERT_FAILS(store_open(&second, "/dev/null", GIB, &error), ATTND_INVALID, "is not a folder");
    ASSERT_FAILS(store_open(&second, path_of_name("a/b").text, GIB, &error), ATTND_SYSTEM, "cannot make");
    ck_assert_int_eq(chmod(cache_dir, 01777), 0);
    if (chown(path_of_name("").text, BOB, BOB) == 0 && geteuid() != BOB)
        ASSERT_FAILS(store_open(&second, cache_dir, GIB, &error), ATTND_INVALID, "belongs to another user");
    finish();
}
END_TEST

int main(void)
{
    return harness_run("store", (const TTest *[]){
                                    entries_outlive_the_store_and_are_one_users,
                                    every_changed_byte_and_every_length_is_a_miss,
                                    a_foreign_file_is_a_miss,
                                    other_files_and_versions_are_left_alone,
                                    the_least_recently_used_leaf_is_evicted,
                                    a_prefix_over_the_limit_keeps_its_start,
                                    the_user_who_stores_most_is_evicted,
                                    a_user_stores_only_so_many_models,
                                    the_index_follows_the_files,
                                    failed_writes_cost_only_saves,
                                    a_drop_leaves_no_trace,
                                    the_folder_is_private_and_one_daemons,
                                    NULL,
                                });
}
