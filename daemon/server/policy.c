#include "daemon/server/policy.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "os/clock.h"
#include "os/memory.h"
#include "os/process.h"
#include "proto/op/error.h"

#define WEIGHT_MOST 10000

/* Descriptors kept back for drivers, the log and the most that one packet can bring. */
#define RESERVED_FDS 512

_Static_assert(CACHE_SETTING_COUNT <= (unsigned)RESOURCE_COUNT,
               "the cache's limits are parsed as resources are");

static void settings_put(struct settings *settings, unsigned setting, uint64_t value)
{
    settings->values[setting] = value;
    settings->is_set[setting] = true;
}

void policy_init(struct policy *policy)
{
    uint64_t memory = os_memory_bytes();
    uint64_t limit = process_handle_limit();
    /* A connection takes two descriptors, its socket and its process, so the totals come to 7/4 of this. */
    uint64_t fds = (CLAMP(limit, RESERVED_FDS + 28, RESERVED_FDS + 27776) - RESERVED_FDS) / 7 * 4;
    const uint64_t defaults[RESOURCE_COUNT][2] = {
        [RESOURCE_CONNECTIONS] = {fds * 3 / 8, fds * 3 / 4},
        [RESOURCE_FDS] = {fds / 16, fds / 4},
        /* A host buffer is a mapping, and Linux allows a process 65,530. */
        [RESOURCE_HANDLES] = {16384, 49152},
        [RESOURCE_REQUESTS] = {8192, 32768},
        [RESOURCE_HOST_BYTES] = {memory / 4 * 3, memory},
        [RESOURCE_PINNED_BYTES] = {memory / 4, memory / 2},
        [RESOURCE_DEVICE_BYTES] = {UINT64_MAX, UINT64_MAX},
    };

    *policy = (struct policy){0};
    for (unsigned resource = 0; resource < RESOURCE_COUNT; resource++) {
        settings_put(&policy->any_user, resource, defaults[resource][0]);
        settings_put(&policy->total, resource, defaults[resource][1]);
    }
    settings_put(&policy->any_user, SETTING_WEIGHT, WEIGHT_DEFAULT);
    settings_put(&policy->any_user, SETTING_INTERACTIVE, 1);
    settings_put(&policy->cache, CACHE_DEVICE_BYTES, UINT64_MAX);
    settings_put(&policy->cache, CACHE_HOST_BYTES, memory / 8);
    settings_put(&policy->cache, CACHE_DISK_BYTES, 16 * GIB);
    settings_put(&policy->cache, CACHE_IDLE_NS, 600 * NS_PER_S);
}

void policy_destroy(struct policy *policy)
{
    free(policy->users);
    *policy = (struct policy){0};
}

static struct settings *policy_find_user(const struct policy *policy, os_user uid)
{
    for (size_t i = 0; i < policy->user_count; i++)
        if (policy->users[i].uid == uid)
            return &policy->users[i].settings;
    return NULL;
}

uint64_t policy_get(const struct policy *policy, os_user uid, unsigned setting)
{
    const struct settings *own = policy_find_user(policy, uid);

    return (own && own->is_set[setting] ? own : &policy->any_user)->values[setting];
}

static bool parse_amount(const char *text, uint64_t *amount)
{
    static const char units[] = "KMGT";
    char *end;

    if (strcmp(text, "unlimited") == 0) {
        *amount = UINT64_MAX;
        return true;
    }
    errno = 0;
    *amount = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)*text) || errno)
        return false;
    if (!*end)
        return true;

    const char *unit = strchr(units, toupper((unsigned char)*end));
    return unit && (!end[1] || strcmp(end + 1, "iB") == 0) &&
           !__builtin_mul_overflow(*amount, 1ULL << 10 * (unit - units + 1), amount);
}

static attnd_status parse_duration(const char *key, const char *text, uint64_t *ns, attnd_error *error)
{
    char *end;
    double seconds = strtod(text, &end);

    if (strcmp(text, "unlimited") == 0)
        *ns = UINT64_MAX;
    else if (end != text && !*end && seconds >= 0 && seconds < 1e9)
        *ns = (uint64_t)(seconds * NS_PER_S);
    else
        return error_set(error, ATTND_INVALID, "%s: is \"%s\" but must be a number of seconds or unlimited",
                         key, text);
    return ATTND_OK;
}

static attnd_status parse_value(unsigned setting, const char *key, const char *text, uint64_t *value,
                                attnd_error *error)
{
    if (setting == SETTING_INTERACTIVE || setting == SETTING_TRUSTED) {
        *value = strcmp(text, "yes") == 0;
        if (!*value && strcmp(text, "no") != 0)
            return error_set(error, ATTND_INVALID, "%s: is \"%s\" but must be yes or no", key, text);
    } else if (setting == SETTING_WEIGHT) {
        if (!parse_amount(text, value) || *value < 1 || *value > WEIGHT_MOST)
            return error_set(error, ATTND_INVALID, "%s: is \"%s\" but must be from 1 to %d", key, text,
                             WEIGHT_MOST);
    } else if (!parse_amount(text, value)) {
        return error_set(error, ATTND_INVALID, "%s: is \"%s\" but must be like 4096, 512M, 8G or unlimited",
                         key, text);
    }
    return ATTND_OK;
}

static bool key_is(const char *key, const char *name)
{
    for (; *key && (*key == *name || (*key == '-' && *name == '_')); key++)
        name++;
    return !*key && !*name;
}

static const char *setting_name(bool is_cache, unsigned setting)
{
    static const char *const others[] = {"weight", "interactive", "trusted"};
    static const char *const caches[] = {"device_bytes", "host_bytes", "disk_bytes", "idle_seconds"};

    if (is_cache)
        return caches[setting];
    return setting < RESOURCE_COUNT ? resource_names[setting] : others[setting - RESOURCE_COUNT];
}

static attnd_status parse_user(const char *name, os_user *uid, attnd_error *error)
{
    uint64_t number = os_user_named(name);

    if (number == OS_NO_USER &&
        (name[strspn(name, "0123456789")] || !parse_amount(name, &number) || number >= OS_NO_USER))
        return error_set(error, ATTND_NOT_FOUND, "there is no user \"%s\"", name);
    *uid = (os_user)number;
    return ATTND_OK;
}

static attnd_status policy_add_user(struct policy *policy, os_user uid, struct settings **settings,
                                    attnd_error *error)
{
    *settings = policy_find_user(policy, uid);
    if (*settings)
        return ATTND_OK;

    struct named_settings *users = realloc(policy->users, (policy->user_count + 1) * sizeof *users);
    if (!users)
        return error_no_memory(error);
    policy->users = users;
    users[policy->user_count] = (struct named_settings){.uid = uid};
    *settings = &users[policy->user_count++].settings;
    return ATTND_OK;
}

static attnd_status policy_open_scope(struct policy *policy, const char *scope, struct settings **settings,
                                      attnd_error *error)
{
    os_user uid = 0;

    *settings = strcmp(scope, "total") == 0 ? &policy->total : &policy->any_user;
    if (*settings == &policy->total || strcmp(scope, "user") == 0)
        return ATTND_OK;
    if (strncmp(scope, "user ", strlen("user ")) != 0)
        return error_set(error, ATTND_INVALID, "\"%s\" is none of total, user, user NAME and cache", scope);
    TRY(parse_user(scope + strlen("user "), &uid, error));
    return policy_add_user(policy, uid, settings, error);
}

attnd_status policy_set(struct policy *policy, const char *scope, const char *key, const char *value,
                        attnd_error *error)
{
    const bool is_cache = strcmp(scope, "cache") == 0;
    struct settings *settings = &policy->cache;
    unsigned setting = 0, count = CACHE_SETTING_COUNT;
    uint64_t parsed = 0;

    if (!is_cache) {
        TRY(policy_open_scope(policy, scope, &settings, error));
        count = settings == &policy->total ? RESOURCE_COUNT : SETTING_COUNT;
    }
    while (setting < count && !key_is(key, setting_name(is_cache, setting)))
        setting++;
    if (setting == count)
        return error_set(error, ATTND_INVALID, "%s: there is no such setting for %s", key, scope);
    TRY(is_cache && setting == CACHE_IDLE_NS ? parse_duration(key, value, &parsed, error)
                                             : parse_value(setting, key, value, &parsed, error));
    settings_put(settings, setting, parsed);
    return ATTND_OK;
}

static void settings_overlay(struct settings *settings, const struct settings *over)
{
    for (unsigned setting = 0; setting < SETTING_COUNT; setting++)
        if (over->is_set[setting])
            settings_put(settings, setting, over->values[setting]);
}

attnd_status policy_overlay(struct policy *policy, const struct policy *over, attnd_error *error)
{
    settings_overlay(&policy->total, &over->total);
    settings_overlay(&policy->any_user, &over->any_user);
    settings_overlay(&policy->cache, &over->cache);
    for (size_t i = 0; i < over->user_count; i++) {
        struct settings *settings;

        TRY(policy_add_user(policy, over->users[i].uid, &settings, error));
        settings_overlay(settings, &over->users[i].settings);
    }
    return ATTND_OK;
}
