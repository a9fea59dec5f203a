/* A team of threads that help their owner through one call at a time.
 *
 * This is not OpenMP, whose parallel region waits for every thread to arrive and then leaves them spinning
 * for milliseconds. A daemon shares its cores with its clients: here a helper that comes late is not waited
 * for, and one with nothing to do soon sleeps. Helpers start when they are first needed. */
#pragma once

#include "proto/op/attnd_op.h"

struct team;

/* Thread 0 is the owner. Any of the others may never be called, so thread 0 must be able to do it all. */
typedef void team_function(void *context, unsigned thread);

/* `threads` counts the owner. NULL if there is no memory. */
struct team *team_new(unsigned threads);
void team_free(struct team *team);

/* Returns when every thread that took part has returned. */
void team_run(struct team *team, team_function *function, void *context);
