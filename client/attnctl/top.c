#include <inttypes.h>
#include <stdio.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "client/attnctl/flags.h"
#include "client/attnctl/prefixes.h"
#include "client/attnctl/terminal.h"
#include "client/attnctl/text.h"
#include "os/clock.h"
#include "os/thread.h"
#include "proto/op/error.h"

#define HOME_AND_CLEAR "\033[H\033[J"

/* One item of a report's list, and the same item an interval earlier, if it was there. */
struct change {
    const json_t *now, *before;
    double seconds;
};

static const char doc[] =
    "Shows, live, each client's share of the devices, its requests, their mean latency and its "
    "memory, and each model's cached tokens and hit rates. An "
    "ordinary user sees only their own. Ctrl-C ends it.\v"
    "Examples:\n"
    "  attnctl top\n"
    "  attnctl top --interval 10 --count 6 > minute.txt";

static struct change change_of(const json_t *item, const json_t *now, const json_t *before, const char *list,
                               const char *key)
{
    double seconds = (double)(report_count(now, "uptime_ns") - report_count(before, "uptime_ns")) / NS_PER_S;

    report_for_each (earlier, before, list)
        if (json_equal(json_object_get(earlier, key), json_object_get(item, key)))
            return (struct change){item, earlier, seconds};
    return (struct change){item, NULL, seconds};
}

static double per_second(const struct change *change, const char *field)
{
    uint64_t now = report_count(change->now, field), before = report_count(change->before, field);

    return (double)(now - MIN(now, before)) / change->seconds;
}

static double percent_of_time(const struct change *change, const char *field)
{
    return 100 * per_second(change, field) / NS_PER_S;
}

static int busiest_first(const void *a, const void *b)
{
    double first = per_second(a, "device_ns"), second = per_second(b, "device_ns");
    uint64_t first_id = report_count(((const struct change *)a)->now, "client");
    uint64_t second_id = report_count(((const struct change *)b)->now, "client");

    return first != second ? (first < second) - (first > second)
                           : (first_id > second_id) - (first_id < second_id);
}

static void print_device(const struct change *device)
{
    printf("%-7s %5.1f%% busy, %.0f requests/s, %s of %s, %s\n", report_string(device->now, "name"),
           percent_of_time(device, "device_ns"), per_second(device, "requests"),
           text_bytes(report_count(device->now, "used_bytes")).string,
           text_bytes(report_count(device->now, "memory_bytes")).string, report_string(device->now, "model"));
}

static void print_client(const struct change *client)
{
    double requests = per_second(client, "requests");

    printf("%8" PRIu64 " %6" PRIu64 " %7.1f %8.0f %8s %6" PRIu64 " %9s %9s %9s  %s\n",
           report_count(client->now, "pid"), report_count(client->now, "uid"),
           percent_of_time(client, "device_ns"), requests,
           requests > 0 ? text_duration(per_second(client, "latency_ns") / requests).string : "-",
           report_count(client->now, "in_flight"),
           text_bytes(report_count(client->now, "device_bytes")).string,
           text_bytes(report_count(client->now, "cache_bytes")).string,
           text_bytes(report_count(client->now, "host_bytes")).string,
           text_escape(report_string(client->now, "name")).string);
}

/* How many more lines fit on the screen below `used` ones. */
static size_t lines_left(size_t used)
{
    const size_t rows = terminal_rows();

    return rows ? rows - MIN(used + 1, rows) : SIZE_MAX;
}

static attnd_status print_frame(const json_t *now, const json_t *before, attnd_error *error)
{
    AUTO_FREE struct change *clients =
        calloc(json_array_size(json_object_get(now, "clients")) + 1, sizeof *clients);
    size_t count = 0, lines = 2;

    if (!clients)
        return error_no_memory(error);
    report_for_each (client, now, "clients")
        clients[count++] = change_of(client, now, before, "clients", "client");
    qsort(clients, count, sizeof *clients, busiest_first);

    if (terminal_is_behind(stdout))
        fputs(HOME_AND_CLEAR, stdout);
    report_for_each (device, now, "devices") {
        struct change change = change_of(device, now, before, "devices", "name");

        print_device(&change);
        lines++;
    }
    lines += prefixes_print(now, before, lines_left(lines) / 2);
    puts("\n     PID    UID DEVICE%    REQ/S  LATENCY QUEUED    DEVICE     CACHE    SHARED  NAME");
    count = MIN(count, lines_left(lines));
    for (size_t i = 0; i < count; i++)
        print_client(&clients[i]);
    return fflush(stdout) == 0 ? ATTND_OK : error_from_errno(error, "cannot write the output");
}

static attnd_status top_run(int argc, char **argv, attnd_error *error)
{
    attnd_options connection = {0};
    CLEANUP(cleanup_client) attnd_client *client = NULL;
    json_auto_t *now = NULL;
    uint64_t interval_ns = NS_PER_S;
    int64_t frames = !terminal_is_behind(stdout);
    const struct flag flags[] = {
        {"interval", "SECONDS", "Between frames; default: 1", FLAG_SECONDS, &interval_ns, 0.01, .high = 3600},
        {"count", "N", "Stop after N frames; default: 0, no end, on a terminal, else 1", FLAG_INTEGERS,
         &frames, .high = INT64_MAX},
        {0},
    };

    flags_parse(&(struct syntax){doc, &connection, .flags = flags}, argc, argv);
    TRY(report_connect(&connection, &client, error));
    TRY(report_fetch(client, "status", &now, error));
    for (int64_t frame = 0; frames == 0 || frame < frames; frame++) {
        json_auto_t *before = TAKE(now);

        thread_sleep(interval_ns);
        TRY(report_fetch(client, "status", &now, error));

        /* A daemon that has restarted counts from zero. */
        bool restarted = report_count(now, "pid") != report_count(before, "pid");
        TRY(print_frame(now, restarted ? NULL : before, error));
    }
    return ATTND_OK;
}

const struct command top_command = {"top", "Watch who uses the devices", top_run};
