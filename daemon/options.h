/* The daemon's command line. */
#pragma once

#include "daemon/device/device.h"
#include "daemon/server/policy.h"

struct options {
    const char *socket; /* NULL: the default */
    unsigned socket_mode;
    const char *devices[LIMIT_DEVICES];
    unsigned device_count;
    struct device_options device;
    uint64_t hang_timeout_ns, stop_timeout_ns;
    uint64_t idle_timeout_ns; /* 0: never */
    const char *cache_dir;    /* NULL: there is no disk tier */
    const char *config;       /* NULL: the service manager's, if there is one */
    struct policy flagged;    /* only what flags set */
};

/* Exits after --help and --version. Destroy the options afterwards, whatever the result. */
attnd_status options_parse(struct options *options, int argc, char **argv, attnd_error *error);
void options_destroy(struct options *options);

/* The defaults, under the configuration file as it is now, under the flags. A failure leaves nothing to
 * destroy. */
attnd_status options_make_policy(const struct options *options, struct policy *policy, attnd_error *error);
