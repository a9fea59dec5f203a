/* Clients and daemons die while prefixes are written, sealed, evicted, saved and loaded, in tiers that are
 * too small, and files are damaged meanwhile. No page may differ, and none may leak. $ATTND_TEST_VICTIMS and
 * $ATTND_TEST_KILLS say how many die, and $ATTND_TEST_SEED picks the moments. */
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>

#include "base/macros.h"
#include "os/handle.h"
#include "tests/disk/place.h"
#include "tests/disk/prompt.h"
#include "tests/service/chaos.h"
#include "tests/service/witnesses.h"

#define VICTIMS_AT_ONCE 3

/* The short prompts have about 1,000 blocks of 4 KiB in all, and the longest does not fit the device. */
#define SMALL_TIERS                                                                             \
    ARGUMENTS("--user-device-bytes=3M", "--cache-device-bytes=256K", "--cache-host-bytes=128K", \
              "--cache-disk-bytes=1M")

static struct place place;
static unsigned seed;

static attnd_status compute_any(attnd_client *client, unsigned *draw, int64_t *found, attnd_error *error)
{
    struct prompt prompt = {.model = (uint8_t)(rand_r(draw) % 2)};

    prompt.window = prompt.model ? 150 : 0;
    prompt.path = (unsigned)rand_r(draw);
    prompt.blocks = rand_r(draw) % 14 + 1;
    if (!prompt.window && rand_r(draw) % 10 == 0)
        prompt.blocks = PROMPT_MOST_BLOCKS;
    return prompt_compute(client, &prompt, prompt.blocks < 20 && rand_r(draw) % 2, found, error);
}

static void witness(unsigned index, bool expects_restarts)
{
    attnd_client *client = daemon_connect(&place.supervisor.daemon);
    unsigned draw = seed + index;

    while (!atomic_load(&witnesses->may_leave)) {
        attnd_error error = ATTND_ERROR_INIT;
        int64_t found = 0;
        attnd_status status = compute_any(client, &draw, &found, &error);

        atomic_fetch_add(&witnesses->found_blocks, (unsigned)found);
        if (status == ATTND_OK)
            atomic_fetch_add(&witnesses->verified[index], 1);
        else if (status == ATTND_QUOTA)
            atomic_fetch_add(&witnesses->refusals, 1);
        else if (expects_restarts && (status == ATTND_INTERRUPTED || status == ATTND_LOST))
            atomic_fetch_add(&witnesses->interruptions, 1);
        else
            ck_abort_msg("%s: %s", attnd_status_name(status), error.message);
    }
}

static void start(bool expects_restarts)
{
    seed = chaos_setting("ATTND_TEST_SEED", 1);
    place_open(&place);
    place_spawn(&place, SMALL_TIERS);
    witnesses_start(witness, expects_restarts);
}

static void dismiss_witnesses(void)
{
    ASSERT_EVENTUALLY(atomic_load(&witnesses->refusals) > 0);

    const unsigned verified = witnesses_finish();
    printf("%u prompts and %u found blocks were verified; %u prompts were cut short, and %u refused\n",
           verified, witnesses->found_blocks, witnesses->interruptions, witnesses->refusals);
    fflush(stdout);
    ck_assert_uint_gt(witnesses->found_blocks, 0);
}

static void check_index_against_files(void)
{
    place_end(&place, SIGKILL);
    place_spawn(&place, SMALL_TIERS);

    attnd_client *client = daemon_connect(&place.supervisor.daemon);
    place_await_saves(client);
    ck_assert_uint_eq(status_number(client, "disk.used_bytes"), place_count(&place) * PROMPT_ENTRY_BYTES);
    ck_assert_uint_le(place_count(&place) * PROMPT_ENTRY_BYTES, MIB);
    attnd_disconnect(client);
}

static void damage(const char *path, const char *other)
{
    AUTO_CLOSE int fd = open(path, O_WRONLY | O_CLOEXEC);
    const off_t at = rand_r(&seed) % (296 + PROMPT_BLOCK_BYTES);

    switch (fd < 0 ? -1 : rand_r(&seed) % 4) {
    case 0:
        ck_assert_int_eq(pwrite(fd, "damage", 6, at), 6);
        break;
    case 1:
        ck_assert_int_eq(ftruncate(fd, at), 0);
        break;
    case 2:
        rename(other, path);
        break;
    default:
        unlink(path);
    }
}

/* The daemon may be removing the same files. */
static void damage_entries(unsigned count)
{
    glob_t files = place_list(&place);

    for (; count > 0 && files.gl_pathc > 0; count--) {
        const char *path = files.gl_pathv[(size_t)rand_r(&seed) % files.gl_pathc];

        damage(path, files.gl_pathv[(size_t)rand_r(&seed) % files.gl_pathc]);
    }
    globfree(&files);
}

static void damage_index(void)
{
    char path[sizeof place.folder + sizeof "/index.sqlite-wal"];

    snprintf(path, sizeof path, "%s/index.sqlite%s", place.folder, rand_r(&seed) % 2 ? "" : "-wal");
    damage(path, path);
}

static _Noreturn void victim(unsigned draw)
{
    chaos_kill_self_later(draw);

    attnd_client *client = daemon_connect(&place.supervisor.daemon);
    for (;;) {
        attnd_error error = ATTND_ERROR_INIT;
        int64_t found;
        attnd_status status = rand_r(&draw) % 200 ? compute_any(client, &draw, &found, &error)
                                                  : attnd_cache_drop(client, NULL, &error);

        if (status != ATTND_OK && status != ATTND_QUOTA)
            ck_abort_msg("%s: %s", attnd_status_name(status), error.message);
    }
}

START_TEST(clients_are_killed_beside_others)
{
    unsigned count = chaos_setting("ATTND_TEST_VICTIMS", 150);
    pid_t pids[VICTIMS_AT_ONCE] = {0};

    start(false);
    for (unsigned i = 0; i < count + VICTIMS_AT_ONCE; i++) {
        unsigned draw = (unsigned)rand_r(&seed);
        pid_t *pid = &pids[i % VICTIMS_AT_ONCE];

        if (*pid)
            ck_assert_int_eq(process_wait(*pid), 128 + SIGKILL);
        if (i < count && (*pid = process_fork((uid_t)-1)) == 0)
            victim(draw);
        if (i % 10 == 0)
            damage_entries(2);
    }
    dismiss_witnesses();
    place_finish(&place);
}
END_TEST

START_TEST(the_daemon_is_killed_under_load)
{
    start(true);
    for (unsigned kills = chaos_setting("ATTND_TEST_KILLS", 10); kills > 0; kills--) {
        usleep((useconds_t)(rand_r(&seed) % 30000));
        place_end(&place, kills % 4 ? SIGKILL : SIGTERM);
        damage_entries(3);
        if (kills % 3 == 0)
            damage_index();
        place_spawn(&place, SMALL_TIERS);
        witnesses_await_progress();
    }
    ck_assert_uint_gt(witnesses->interruptions, 0);
    dismiss_witnesses();
    check_index_against_files();
    place_finish(&place);
}
END_TEST

int main(void)
{
    return harness_run("prefix chaos", (const TTest *[]){clients_are_killed_beside_others,
                                                         the_daemon_is_killed_under_load, NULL});
}
