/* The disk tier of a real daemon. */
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "base/macros.h"
#include "os/handle.h"
#include "tests/disk/place.h"
#include "tests/disk/prompt.h"

static struct place place;
static attnd_client *client;

static const struct prompt prompt = {.model = 1, .blocks = 10};

static void start(const char *const arguments[])
{
    place_open(&place);
    place_spawn(&place, arguments);
    client = daemon_connect(&place.supervisor.daemon);
}

static void restart(int signal, const char *const arguments[])
{
    if (signal == SIGKILL)
        place_await_saves(client);
    attnd_disconnect(client);
    place_end(&place, signal);
    place_spawn(&place, arguments);
    client = daemon_connect(&place.supervisor.daemon);
}

static void finish(void)
{
    attnd_disconnect(client);
    place_finish(&place);
}

static uint64_t hit_blocks(const char *tier)
{
    char path[64];

    snprintf(path, sizeof path, "prefixes.0.hit_%s_tokens", tier);
    return status_number(client, path) / ATTND_PAGE_TOKENS;
}

START_TEST(a_prefix_survives_a_kill)
{
    start(NULL);
    ck_assert_int_eq(prompt_complete(client, &prompt), 0);
    restart(SIGKILL, NULL);
    place_await_saves(client);
    ck_assert_uint_eq(status_number(client, "stored_prefixes.0.disk_tokens"), 10 * ATTND_PAGE_TOKENS);
    ck_assert_uint_eq(status_number(client, "disk.used_bytes"), 10 * PROMPT_ENTRY_BYTES);

    ck_assert_int_eq(prompt_look_up(client, &(struct prompt){.model = 1, .path = 4, .blocks = 10}), 4);
    ck_assert_int_eq(prompt_look_up(client, &prompt), 10);
    ck_assert(hit_blocks("disk") == 10 && hit_blocks("device") == 4);
    ck_assert_int_eq(prompt_look_up(client, &(struct prompt){.model = 2, .blocks = 10}), 0);
    finish();
}
END_TEST

START_TEST(what_left_memory_is_found_on_disk)
{
    start(ARGUMENTS("--cache-idle-seconds=0.2", "--cache-host-bytes=12K"));
    prompt_complete(client, &prompt);
    place_await_saves(client);
    ASSERT_EVENTUALLY(status_number(client, "prefixes.0.device_tokens") == 0);

    const uint64_t stored = place_count(&place);
    ck_assert_int_eq(prompt_look_up(client, &prompt), 10);
    ck_assert(stored == 10 && hit_blocks("host") == 3 && hit_blocks("disk") == 7);
    finish();
}
END_TEST

START_TEST(the_disk_may_be_the_only_tier)
{
    const struct prompt windowed = {.model = 1, .window = 64, .blocks = 40};

    start(ARGUMENTS("--cache-device-bytes=0", "--cache-host-bytes=0"));
    prompt_complete(client, &windowed);
    ASSERT_EVENTUALLY(status_number(client, "prefixes.0.device_tokens") == 0);
    place_await_saves(client);
    ck_assert(place_count(&place) == 40 && prompt_look_up(client, &windowed) == 40);
    finish();
}
END_TEST

/* With a window, a hit reads only the blocks that it needs, and needs none before them. */
START_TEST(a_window_loads_only_its_blocks)
{
    const struct prompt windowed = {.model = 1, .window = 100, .blocks = 10};

    start(NULL);
    prompt_complete(client, &windowed);
    restart(SIGKILL, NULL);
    ck_assert_int_eq(prompt_look_up(client, &windowed), 10);
    ck_assert_uint_eq(status_number(client, "prefixes.0.device_tokens"), 2 * ATTND_PAGE_TOKENS);
    finish();
}
END_TEST

START_TEST(a_stop_saves_all_and_a_hit_ends_where_the_device_is_full)
{
    const struct prompt longest = {.model = 1, .blocks = PROMPT_MOST_BLOCKS};

    start(NULL);
    prompt_complete(client, &longest);
    restart(SIGTERM, ARGUMENTS("--user-device-bytes=3M"));

    const int64_t found = prompt_look_up(client, &longest);
    ck_assert(found >= 400 && found < PROMPT_MOST_BLOCKS);
    ck_assert_uint_eq(place_count(&place), PROMPT_MOST_BLOCKS);
    finish();
}
END_TEST

START_TEST(a_damaged_file_ends_the_hit_and_is_written_again)
{
    start(NULL);
    prompt_complete(client, &prompt);
    for (unsigned i = 0; i < 10; i += 3) {
        restart(SIGKILL, NULL);

        glob_t files = place_list(&place);
        AUTO_CLOSE int fd = open(files.gl_pathv[i], O_WRONLY | O_CLOEXEC);
        ck_assert(files.gl_pathc == 10 && pwrite(fd, "damage", 6, 1000) == 6);
        globfree(&files);
        ck_assert_int_lt(prompt_complete(client, &prompt), 10);
        ck_assert_uint_eq(status_number(client, "disk.failures"), 1);
    }
    ASSERT_EVENTUALLY(daemon_has_logged(&place.supervisor.daemon, "is damaged"));
    restart(SIGKILL, NULL);
    ck_assert_int_eq(prompt_look_up(client, &prompt), 10);
    finish();
}
END_TEST

static void set_limit(const char *path, unsigned entries)
{
    FILE *file = fopen(path, "we");

    ck_assert(file && fprintf(file, "[cache]\ndisk-bytes = %u\n", entries * PROMPT_ENTRY_BYTES) > 0);
    ck_assert_int_eq(fclose(file), 0);
}

START_TEST(the_limit_follows_the_settings)
{
    char config[128];

    place_open(&place);
    snprintf(config, sizeof config, "%s/attnd.conf", place.supervisor.daemon.folder);
    set_limit(config, 6);
    place_spawn(&place, ARGUMENTS("--config", config));
    client = daemon_connect(&place.supervisor.daemon);
    prompt_complete(client, &prompt);
    place_await_saves(client);
    ck_assert_uint_eq(place_count(&place), 6);

    set_limit(config, 2);
    ck_assert_int_eq(kill(place.supervisor.daemon.pid, SIGHUP), 0);
    ASSERT_EVENTUALLY(place_count(&place) == 2);

    /* A hit in memory saves again what the disk has lost. */
    set_limit(config, 100);
    ck_assert_int_eq(kill(place.supervisor.daemon.pid, SIGHUP), 0);
    ASSERT_EVENTUALLY(status_number(client, "disk.limit_bytes") == 100 * PROMPT_ENTRY_BYTES);
    ck_assert_int_eq(prompt_look_up(client, &prompt), 10);
    ASSERT_EVENTUALLY(place_count(&place) == 10);
    ck_assert_uint_eq(status_number(client, "disk.failures"), 0);
    finish();
}
END_TEST

START_TEST(a_hit_in_memory_counts_as_a_use_on_disk)
{
    const struct prompt first = {.model = 1, .blocks = 2}, second = {.model = 2, .blocks = 2};

    start(ARGUMENTS("--cache-disk-bytes=32K"));
    prompt_complete(client, &first);
    prompt_complete(client, &second);
    place_await_saves(client);
    ck_assert_int_eq(prompt_look_up(client, &first), 2);
    place_await_saves(client);
    prompt_complete(client, &(struct prompt){.model = 3, .blocks = 2});
    restart(SIGKILL, NULL);
    ck_assert(prompt_look_up(client, &first) == 2 && prompt_look_up(client, &second) == 0);
    finish();
}
END_TEST

START_TEST(a_drop_reaches_the_disk_before_it_returns)
{
    const struct prompt other = {.model = 2, .blocks = 200};
    uint8_t digest[ATTND_DIGEST_BYTES];

    memset(digest, other.model, sizeof digest);
    start(NULL);
    prompt_complete(client, &prompt);
    place_await_saves(client);
    prompt_complete(client, &other);
    ASSERT_OK(attnd_cache_drop(client, digest, &error));
    ck_assert_uint_eq(place_count(&place), 10);
    restart(SIGTERM, NULL);
    ck_assert(prompt_look_up(client, &other) == 0 && prompt_look_up(client, &prompt) == 10);
    finish();
}
END_TEST

/* What it prints, with each run of spaces as one. */
static const char *attnctl(const char *arguments)
{
    static char printed[1 << 16];
    char command[256];

    snprintf(command, sizeof command, "\"$ATTNCTL\" %s --socket %s 2>&1 | tr -s ' '", arguments,
             place.supervisor.daemon.socket);

    FILE *output = popen(command, "re");
    ck_assert_ptr_nonnull(output);
    printed[fread(printed, 1, sizeof printed - 1, output)] = '\0';
    ck_assert_int_eq(pclose(output), 0);
    return printed;
}

#define ASSERT_PRINTS(arguments, text) \
    ck_assert_msg(strstr(attnctl(arguments), text), "no \"%s\" in:\n%.3000s", text, attnctl(arguments))

START_TEST(attnctl_shows_and_drops)
{
    start(NULL);
    ASSERT_PRINTS("cache", "No prefix is cached.");
    prompt_complete(client, &prompt);
    prompt_complete(client, &(struct prompt){.model = 2, .blocks = 3});
    restart(SIGTERM, NULL);
    prompt_look_up(client, &(struct prompt){.model = 1, .path = 4, .blocks = 10});
    prompt_look_up(client, &prompt);
    ASSERT_EVENTUALLY(status_number(client, "prefixes.0.used_tokens") == 0);

    ASSERT_PRINTS("cache", " 0 640 0 640 2 70.0 20.0 0.0 50.0 made up\n02020202 ");
    ASSERT_PRINTS("cache", " - 0 0 0 192 0 - - - - made up\n\ndevices: 40.0 KiB\nhost memory: 0 B\n"
                           "disk: 104 KiB of 16.0 GiB\n");
    ASSERT_PRINTS("top --interval=0.01", " 0 640 0 640 0 - - - - made up\n");
    ASSERT_PRINTS("metrics", "\nattnd_disk_used_bytes 106496\n");
    ASSERT_PRINTS("metrics", "\"} 192\n");

    ASSERT_PRINTS("cache drop 0202", "you have no cached model with the name or digest \"0202\"");
    ASSERT_PRINTS("cache forget", "it takes no argument, or drop");
    ck_assert_str_eq(attnctl("cache drop 02020202"), "");
    ck_assert_uint_eq(place_count(&place), 10);
    ck_assert_str_eq(attnctl("cache drop 'made up'"), "");
    ck_assert_int_eq(prompt_complete(client, &prompt), 0);
    ck_assert_str_eq(attnctl("cache drop"), "");
    ck_assert(place_count(&place) == 0 && prompt_look_up(client, &prompt) == 0);
    finish();
}
END_TEST

START_TEST(a_second_daemon_is_refused)
{
    struct daemon second;

    start(NULL);
    daemon_make_folder(&second);
    second.pid = process_fork((uid_t)-1);
    if (second.pid == 0)
        daemon_exec(&second, ARGUMENTS("--cache-dir", place.cache_dir));
    ck_assert_int_eq(daemon_wait(&second), EXIT_FAILURE);
    ck_assert(daemon_has_logged(&second, "is in use by another daemon"));
    daemon_remove_folder(&second);
    finish();
}
END_TEST

/* Where docs/disk.md puts the header's fields. */
enum {
    AT_UID = 12,
    AT_OWN_CHECKSUM = 288,
    FILE_BYTES = 296 + PROMPT_BLOCK_BYTES,
};

static void read_entry(const char *path, uint8_t file[FILE_BYTES + 1])
{
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);

    ck_assert_int_eq(read(fd, file, FILE_BYTES + 1), FILE_BYTES);
}

/* The sample is uid 0's, and the test may be anyone's. */
static void adopt_sample(char *sample, char path[512], uint8_t file[FILE_BYTES + 1])
{
    const uint32_t uid = getuid();
    uint64_t checksum;

    read_entry(sample, file);
    checksum = XXH3_64bits(file, AT_OWN_CHECKSUM);
    ck_assert_mem_eq(file + AT_OWN_CHECKSUM, &checksum, sizeof checksum);
    memcpy(file + AT_UID, &uid, sizeof uid);
    checksum = XXH3_64bits(file, AT_OWN_CHECKSUM);
    memcpy(file + AT_OWN_CHECKSUM, &checksum, sizeof checksum);
    snprintf(path, 512, "%s/%u%s", place.folder, uid, basename(sample) + 1);
}

/* The files of $ATTND_SAMPLE were written by the first release with a disk tier, and are never changed. */
START_TEST(version_1_is_read_and_written)
{
    const struct prompt stored = {.model = 1, .blocks = 2};
    const char *folder = getenv("ATTND_SAMPLE");
    uint8_t samples[2][FILE_BYTES + 1], written[FILE_BYTES + 1];
    char paths[2][512];
    glob_t files;

    ck_assert(folder && chdir(folder) == 0 && glob("0-*", 0, NULL, &files) == 0 && files.gl_pathc == 2);
    place_open(&place);
    ck_assert_int_eq(mkdir(place.folder, 0700), 0);
    for (size_t i = 0; i < 2; i++) {
        adopt_sample(files.gl_pathv[i], paths[i], samples[i]);

        AUTO_CLOSE int fd = open(paths[i], O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
        ck_assert_int_eq(write(fd, samples[i], FILE_BYTES), FILE_BYTES);
    }
    globfree(&files);
    place_spawn(&place, NULL);
    client = daemon_connect(&place.supervisor.daemon);
    ck_assert_int_eq(prompt_look_up(client, &stored), 2);

    ASSERT_OK(attnd_cache_drop(client, NULL, &error));
    ck_assert_int_eq(prompt_complete(client, &stored), 0);
    place_await_saves(client);
    for (size_t i = 0; i < 2; i++) {
        read_entry(paths[i], written);
        ck_assert_mem_eq(written, samples[i], FILE_BYTES);
    }
    finish();
}
END_TEST

int main(void)
{
    return harness_run("tier", (const TTest *[]){
                                   a_prefix_survives_a_kill,
                                   what_left_memory_is_found_on_disk,
                                   the_disk_may_be_the_only_tier,
                                   a_window_loads_only_its_blocks,
                                   a_stop_saves_all_and_a_hit_ends_where_the_device_is_full,
                                   a_damaged_file_ends_the_hit_and_is_written_again,
                                   the_limit_follows_the_settings,
                                   a_hit_in_memory_counts_as_a_use_on_disk,
                                   a_drop_reaches_the_disk_before_it_returns,
                                   attnctl_shows_and_drops,
                                   a_second_daemon_is_refused,
                                   version_1_is_read_and_written,
                                   NULL,
                               });
}
