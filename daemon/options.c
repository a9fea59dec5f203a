#include "daemon/options.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/config.h"
#include "os/clock.h"
#include "os/system.h"
#include "proto/op/error.h"

static const char help[] =
    "usage: attnd [--socket PATH] [--device auto|cpu|hip[:N]|cuda[:N]]... [--kernels=portable] [OPTIONS]\n"
    "\n"
    "Computes fused attention for the other processes on this machine.\n"
    "\n"
    "  --socket PATH          default: $ATTND_SOCKET, else " OS_SOCKET_DEFAULT_PLACE "\n"
    "  --socket-mode OCTAL    who may connect; default 660, and on Windows always 600\n"
    "  --device NAME          may be repeated, and may be a PCI address. auto, the default, is every\n"
    "                         supported card, else an integrated GPU, else the CPU; hip or cuda alone\n"
    "                         is every supported GPU\n"
    "  --kernels=portable     keep Hopper's own kernels out\n"
    "  --export=no            let no client map KV pages; they copy them instead\n"
    "  --hip-library PATH     the HIP runtime to load, in place of searching for one\n"
    "  --cpu-threads N        default: one for each core that the daemon may use\n"
    "  --hang-timeout SECONDS exit if a device is silent for this long; default 60\n"
    "  --stop-timeout SECONDS how long accepted work may go on after SIGTERM; default 10\n"
    "  --idle-exit SECONDS    exit after this long without a client; default: never\n"
    "\n"
    "Quotas, for each user and for all together. Sizes may end in K, M, G or T:\n"
    "  --user-QUOTA N, --total-QUOTA N\n"
    "                         QUOTA is connections, fds, handles, requests, host-bytes, pinned-bytes\n"
    "                         or device-bytes (on each device)\n"
    "  --user-weight N        share of device time, from 1 to 10000; default 100\n"
    "  --user-interactive no  refuse interactive queues\n"
    "  --user-trusted yes     allow what could stall the GPU: pinned memory on HIP, and IPC handles\n"
    "A --user- value of the form NAME=VALUE is for that user alone.\n"
    "\n"
    "The cache of prefixes. A limit may be unlimited:\n"
    "  --cache-dir PATH       keep them on disk too; default: no, since they reveal their prompts\n"
    "  --cache-device-bytes N a user's unused prefixes on each device; default: a quarter of it\n"
    "  --cache-host-bytes N   a user's prefixes in host memory; default: an eighth of it\n"
    "  --cache-disk-bytes N   everyone's prefixes on disk; default 16G\n"
    "  --cache-idle-seconds N a prefix that is unused for this long leaves the device; default 600\n"
    "\n"
    "  --config FILE          quotas and limits in an INI file, read again on SIGHUP; flags win\n"
    "\n"
    "Examples:\n"
    "  attnd --device cpu --socket /tmp/attnd.sock\n"
    "  attnd --device hip:0 --user-device-bytes 8G --user-weight batch=25\n";

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static attnd_status parse_whole(const char *flag, const char *text, int base, unsigned long most,
                                unsigned *value, attnd_error *error)
{
    char *end;
    unsigned long number = strtoul(text, &end, base);

    if (end == text || *end || number > most)
        return error_set(error, ATTND_INVALID, "--%s: \"%s\" is no number that it takes", flag, text);
    *value = (unsigned)number;
    return ATTND_OK;
}

static attnd_status parse_seconds(const char *flag, const char *text, uint64_t *ns, attnd_error *error)
{
    char *end;
    double seconds = strtod(text, &end);

    if (end == text || *end || !(seconds > 0 && seconds < 1e9))
        return error_set(error, ATTND_INVALID, "--%s: is \"%s\" but must be a positive number of seconds",
                         flag, text);
    *ns = (uint64_t)(seconds * NS_PER_S);
    return ATTND_OK;
}

static attnd_status set_for_user(struct policy *policy, const char *key, const char *value,
                                 attnd_error *error)
{
    const char *equals = strchr(value, '=');
    char scope[300] = "user";

    if (equals)
        snprintf(scope, sizeof scope, "user %.*s", (int)(equals - value), value);
    return policy_set(policy, scope, key, equals ? equals + 1 : value, error);
}

static attnd_status options_set(struct options *options, const char *flag, const char *value,
                                attnd_error *error)
{
    if (starts_with(flag, "total-"))
        return policy_set(&options->flagged, "total", flag + strlen("total-"), value, error);
    if (starts_with(flag, "user-"))
        return set_for_user(&options->flagged, flag + strlen("user-"), value, error);
    if (starts_with(flag, "cache-") && strcmp(flag, "cache-dir") != 0)
        return policy_set(&options->flagged, "cache", flag + strlen("cache-"), value, error);
    if (strcmp(flag, "socket-mode") == 0)
        return parse_whole(flag, value, 8, 0777, &options->socket_mode, error);
    if (strcmp(flag, "cpu-threads") == 0)
        return parse_whole(flag, value, 10, 4096, &options->device.cpu_threads, error);
    if (strcmp(flag, "hang-timeout") == 0)
        return parse_seconds(flag, value, &options->hang_timeout_ns, error);
    if (strcmp(flag, "stop-timeout") == 0)
        return parse_seconds(flag, value, &options->stop_timeout_ns, error);
    if (strcmp(flag, "idle-exit") == 0)
        return parse_seconds(flag, value, &options->idle_timeout_ns, error);

    if (strcmp(flag, "socket") == 0) {
        options->socket = value;
    } else if (strcmp(flag, "cache-dir") == 0) {
        options->cache_dir = value;
    } else if (strcmp(flag, "config") == 0) {
        options->config = value;
    } else if (strcmp(flag, "hip-library") == 0) {
        options->device.hip_library = value;
    } else if (strcmp(flag, "device") == 0) {
        if (options->device_count == LIMIT_DEVICES)
            return error_set(error, ATTND_INVALID, "--device: one daemon serves at most %d", LIMIT_DEVICES);
        options->devices[options->device_count++] = value;
    } else if (strcmp(flag, "export") == 0) {
        options->device.exports_nothing = strcmp(value, "no") == 0;
        if (!options->device.exports_nothing && strcmp(value, "auto") != 0)
            return error_set(error, ATTND_INVALID, "--export: is \"%s\" but must be auto or no", value);
    } else if (strcmp(flag, "kernels") == 0) {
        options->device.portable = strcmp(value, "portable") == 0;
        if (!options->device.portable && strcmp(value, "auto") != 0)
            return error_set(error, ATTND_INVALID, "--kernels: is \"%s\" but must be auto or portable",
                             value);
    } else {
        return error_set(error, ATTND_INVALID, "--%s: there is no such option", flag);
    }
    return ATTND_OK;
}

static void answer_and_exit_if_asked(const char *argument)
{
    if (strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0)
        fputs(help, stdout);
    else if (strcmp(argument, "--version") == 0)
        puts("attnd " ATTND_VERSION);
    else
        return;
    exit(EXIT_SUCCESS);
}

/* Not getopt_long(): it takes abbreviations, which a later option could make ambiguous. */
attnd_status options_parse(struct options *options, int argc, char **argv, attnd_error *error)
{
    *options = (struct options){
        .socket_mode = OS_SOCKET_DEFAULT_MODE,
        .hang_timeout_ns = 60 * NS_PER_S,
        .stop_timeout_ns = 10 * NS_PER_S,
    };

    for (int i = 1; i < argc; i++) {
        const char *argument = argv[i], *equals = strchr(argument, '=');
        char flag[64];

        answer_and_exit_if_asked(argument);
        if (!starts_with(argument, "--"))
            return error_set(error, ATTND_INVALID, "\"%s\" is not an option", argument);
        snprintf(flag, sizeof flag, "%.*s", (int)strcspn(argument + 2, "="), argument + 2);
        if (!equals && ++i == argc)
            return error_set(error, ATTND_INVALID, "--%s: is no option, or lacks its value", flag);
        TRY(options_set(options, flag, equals ? equals + 1 : argv[i], error));
    }
    if (options->device_count == 0)
        options->devices[options->device_count++] = "auto";
    return ATTND_OK;
}

void options_destroy(struct options *options)
{
    policy_destroy(&options->flagged);
}

static attnd_status options_read_config(const struct options *options, struct policy *policy,
                                        attnd_error *error)
{
    const char *folder = getenv("CONFIGURATION_DIRECTORY");
    char path[PATH_MAX];

    if (options->config)
        return config_read(options->config, true, policy, error);
    if (!folder)
        return ATTND_OK;
    snprintf(path, sizeof path, "%s/attnd.conf", folder);
    return config_read(path, false, policy, error);
}

attnd_status options_make_policy(const struct options *options, struct policy *policy, attnd_error *error)
{
    policy_init(policy);

    attnd_status status = options_read_config(options, policy, error);
    if (status == ATTND_OK)
        status = policy_overlay(policy, &options->flagged, error);
    if (status != ATTND_OK)
        policy_destroy(policy);
    return status;
}
