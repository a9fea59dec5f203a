/* A supervised daemon with a cache folder. Whatever goes wrong fails the test. */
#pragma once

#include <glob.h>

#include "tests/service/supervisor.h"

#define EXIT_SKIPPED 77

struct place {
    struct supervisor supervisor;
    char cache_dir[96], folder[128]; /* the second holds the entries */
};

/* Makes the cache folder, and starts nothing. */
void place_open(struct place *place);

/* With --cache-dir and `arguments`, which may be NULL. */
void place_spawn(struct place *place, const char *const arguments[]);

/* Sends the daemon SIGKILL or SIGTERM, and waits for it. */
void place_end(struct place *place, int signal);

/* Waits until every sealed block has been written, or refused. */
void place_await_saves(attnd_client *client);

/* The paths of the entries' files. Call globfree() afterwards. */
glob_t place_list(const struct place *place);
size_t place_count(const struct place *place);

/* Drops this user's prefixes, checks that the daemon then holds nothing, and stops it. */
void place_finish(struct place *place);
