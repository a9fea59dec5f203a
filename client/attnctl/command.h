/* A command is one of attnctl's verbs. main() parses its flags, runs it and reports its error. */
#pragma once

#include "client/attnd.h"

#define EXIT_USAGE 2

struct command {
    const char *name;
    const char *summary;
    /* argv[0] is "attnctl NAME". A mistake in the flags exits with EXIT_USAGE. */
    attnd_status (*run)(int argc, char **argv, attnd_error *error);
};

extern const struct command submit_command, bench_command, status_command, top_command, cache_command,
    metrics_command, trace_command, doctor_command;

/* For CLEANUP(). */
static inline void cleanup_client(attnd_client **client)
{
    attnd_disconnect(*client);
}
