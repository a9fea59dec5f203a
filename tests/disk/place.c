#include "tests/disk/place.h"

#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>

/* SQLite may open its database and its log after the daemon is ready. */
#define INDEX_FDS 2

void place_open(struct place *place)
{
    supervisor_open(&place->supervisor, SOCK_SEQPACKET);
    snprintf(place->cache_dir, sizeof place->cache_dir, "%s/cache", place->supervisor.daemon.folder);
    snprintf(place->folder, sizeof place->folder, "%s/prefixes-1", place->cache_dir);
    ck_assert_int_eq(mkdir(place->cache_dir, 0755), 0);
}

void place_spawn(struct place *place, const char *const arguments[])
{
    const char *all[24] = {"--cache-dir", place->cache_dir};

    for (size_t count = 2; arguments && *arguments; arguments++)
        all[count++] = *arguments;
    ck_assert(supervisor_spawn(&place->supervisor, all));
    place->supervisor.fds_at_rest += INDEX_FDS;
}

void place_end(struct place *place, int signal)
{
    ck_assert_int_eq(kill(place->supervisor.daemon.pid, signal), 0);
    ck_assert_int_eq(daemon_wait(&place->supervisor.daemon), signal == SIGKILL ? 128 + SIGKILL : 0);
}

void place_await_saves(attnd_client *client)
{
    ASSERT_EVENTUALLY(status_number(client, "disk.pending") == 0);
}

glob_t place_list(const struct place *place)
{
    char pattern[sizeof place->folder + sizeof "/*-*-*"];
    glob_t files = {0};

    snprintf(pattern, sizeof pattern, "%s/*-*-*", place->folder);

    const int result = glob(pattern, 0, NULL, &files);
    ck_assert(result == 0 || result == GLOB_NOMATCH);
    return files;
}

size_t place_count(const struct place *place)
{
    glob_t files = place_list(place);
    const size_t count = files.gl_pathc;

    globfree(&files);
    return count;
}

void place_finish(struct place *place)
{
    attnd_client *client = daemon_connect(&place->supervisor.daemon);

    /* A client that was killed may have left a seal under way. */
    ASSERT_EVENTUALLY(status_count(client, "clients") == 1);
    ASSERT_OK(attnd_cache_drop(client, NULL, &error));
    attnd_disconnect(client);
    ck_assert_uint_eq(place_count(place), 0);
    supervisor_finish(&place->supervisor);
}
