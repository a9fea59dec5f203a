#include <inttypes.h>
#include <stdio.h>

#include "client/attnctl/flags.h"
#include "client/attnctl/report.h"
#include "client/attnctl/text.h"
#include "proto/op/error.h"

static const char doc[] = "Shows the daemon's devices and clients.\v"
                          "Examples:\n"
                          "  attnctl status\n"
                          "  attnctl status --json | jq -r '.devices[].model'";

static void print_report(const json_t *report)
{
    printf("attnd %s, pid %" PRIu64 ", up %s\n", report_string(report, "release"),
           report_count(report, "pid"), text_duration((double)report_count(report, "uptime_ns")).string);
    report_for_each (device, report, "devices")
        printf("%s: %s (%s), %s of %s in use, %" PRIu64 " requests, busy for %s\n",
               report_string(device, "name"), report_string(device, "model"), report_string(device, "arch"),
               text_bytes(report_count(device, "used_bytes")).string,
               text_bytes(report_count(device, "memory_bytes")).string, report_count(device, "requests"),
               text_duration((double)report_count(device, "device_ns")).string);
    report_for_each (client, report, "clients")
        printf("client %s: pid %" PRIu64 ", uid %" PRIu64 ", %" PRIu64 " requests\n",
               text_escape(report_string(client, "name")).string, report_count(client, "pid"),
               report_count(client, "uid"), report_count(client, "requests"));
}

static attnd_status status_run(int argc, char **argv, attnd_error *error)
{
    attnd_options connection = {0};
    json_auto_t *report = NULL;
    bool json = false;
    const struct flag flags[] = {{"json", NULL, "Print the whole report as JSON", FLAG_BOOL, .to = &json},
                                 {0}};

    flags_parse(&(struct syntax){doc, &connection, .flags = flags}, argc, argv);
    TRY(report_fetch_once(&connection, "status", &report, error));
    if (json) {
        json_dumpf(report, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII);
        putchar('\n');
    } else {
        print_report(report);
    }
    return ATTND_OK;
}

const struct command status_command = {"status", "Show the daemon's devices and clients", status_run};
