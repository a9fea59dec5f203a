/* A policy is what the administrator allows: quotas, weights and privileges, for everyone together, for any
 * user, and for users by name; and the limits of the prefix cache. It belongs to the main thread. */
#pragma once

#include "daemon/account.h"

/* The first settings are the resources, in their order. */
enum setting {
    SETTING_WEIGHT = RESOURCE_COUNT,
    SETTING_INTERACTIVE, /* 1: may make interactive queues */
    SETTING_TRUSTED,     /* 1: as struct account says */
    SETTING_COUNT,
};

enum cache_setting {
    CACHE_DEVICE_BYTES,
    CACHE_HOST_BYTES,
    CACHE_DISK_BYTES,
    CACHE_IDLE_NS,
    CACHE_SETTING_COUNT,
};

struct settings {
    uint64_t values[SETTING_COUNT];
    bool is_set[SETTING_COUNT];
};

struct named_settings {
    os_user uid;
    struct settings settings;
};

struct policy {
    struct settings total, any_user;
    struct settings cache; /* by enum cache_setting */
    struct named_settings *users;
    size_t user_count;
};

/* The defaults, which depend on the machine's memory and on how many descriptors the process may open. */
void policy_init(struct policy *policy);
void policy_destroy(struct policy *policy);

/* `scope` is "total", "user" for any user, or "user NAME" with a name or a uid. `key` is a resource's name,
 * "weight", "interactive" or "trusted", with dashes or underscores. The scope "cache" has keys of its own.
 * Sizes may end in K, M, G or T. */
attnd_status policy_set(struct policy *policy, const char *scope, const char *key, const char *value,
                        attnd_error *error);

/* Copies into `policy` whatever is set in `over`, which may have started as zeros. */
attnd_status policy_overlay(struct policy *policy, const struct policy *over, attnd_error *error);

/* `setting` is an enum resource or an enum setting. */
uint64_t policy_get(const struct policy *policy, os_user uid, unsigned setting);
