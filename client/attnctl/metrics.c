#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/macros.h"
#include "client/attnctl/flags.h"
#include "client/attnctl/report.h"
#include "client/attnctl/text.h"
#include "os/clock.h"
#include "proto/op/error.h"

/* The items of one of the report's lists, and the labels that tell them apart. */
struct source {
    const char *list;
    struct {
        const char *name, *field;
    } labels[5];
};

static const struct source devices = {"devices", {{"device", "name"}}};
static const struct source models = {"devices", {{"device", "name"}, {"model", "model"}, {"arch", "arch"}}};
static const struct source users = {"users", {{"uid", "uid"}}};
static const struct source clients = {
    "clients", {{"client", "client"}, {"name", "name"}, {"pid", "pid"}, {"uid", "uid"}}};
static const struct source prefixes = {
    "prefixes", {{"uid", "uid"}, {"device", "device"}, {"name", "name"}, {"root", "root"}}};
static const struct source stored = {"stored_prefixes", {{"uid", "uid"}, {"name", "name"}, {"root", "root"}}};

/* A name that ends in _total is a counter. A field that ends in _ns is given in seconds, and one with a dot
 * lies in an inner map. */
static const struct metric {
    const struct source *source;
    const char *name, *field, *help;
} metrics[] = {
    {&models, "device_info", NULL, "What each device is"},
    {&devices, "device_memory_bytes", "memory_bytes", "The memory that the device has"},
    {&devices, "device_used_bytes", "used_bytes", "The memory that clients hold on the device"},
    {&devices, "device_busy_seconds_total", "device_ns", "Time spent running ops"},
    {&devices, "device_requests_total", "requests", "Ops that have ended"},
    {&devices, "device_failures_total", "failed", "Ops that have failed"},
    {&devices, "device_launches_total", "launches", "Turns on the device, each of one or more ops"},
    {&devices, "device_queued_requests", "in_flight", "Ops that are waiting or running"},
    {&users, "user_connections", "held.connections", "Open connections"},
    {&users, "user_weight", "weight", "The user's weight in the sharing of device time"},
    {&users, "user_requests_total", "requests", "Ops that have ended"},
    {&users, "user_device_seconds_total", "device_ns", "Device time used"},
    {&users, "user_device_bytes", "held.device_bytes", "Device memory held"},
    {&clients, "client_requests_total", "requests", "Ops that have ended"},
    {&clients, "client_failures_total", "failed", "Ops that have failed"},
    {&clients, "client_queued_requests", "in_flight", "Ops that are waiting or running"},
    {&clients, "client_device_seconds_total", "device_ns", "Device time used"},
    {&clients, "client_latency_seconds_total", "latency_ns", "Time from arrival to result, summed over ops"},
    {&clients, "client_device_bytes", "device_bytes", "Device memory held"},
    {&clients, "client_cache_bytes", "cache_bytes", "KV cache pages held, shared ones included"},
    {&clients, "client_host_bytes", "host_bytes", "Host memory shared with the daemon"},
    {&prefixes, "prefix_used_tokens", "used_tokens", "Cached tokens that sequences hold"},
    {&prefixes, "prefix_device_tokens", "device_tokens", "Cached tokens on the device, held ones included"},
    {&prefixes, "prefix_host_tokens", "host_tokens", "Cached tokens in host memory"},
    {&stored, "prefix_disk_tokens", "disk_tokens", "Cached tokens on disk"},
    {&prefixes, "prefix_lookups_total", "lookups", "Prompts that were looked up"},
    {&prefixes, "prefix_hits_total", "hits", "Lookups that found a prefix"},
    {&prefixes, "prefix_asked_tokens_total", "asked_tokens", "Tokens that were looked up"},
    {&prefixes, "prefix_device_hit_tokens_total", "hit_device_tokens",
     "Tokens that were found on the device"},
    {&prefixes, "prefix_host_hit_tokens_total", "hit_host_tokens", "Tokens that were found in host memory"},
    {&prefixes, "prefix_disk_hit_tokens_total", "hit_disk_tokens", "Tokens that were found on disk"},
};

/* Of the report's "disk". */
static const struct metric disk_metrics[] = {
    {NULL, "disk_used_bytes", "used_bytes", "What the prefixes on disk take"},
    {NULL, "disk_limit_bytes", "limit_bytes", "What they may take"},
    {NULL, "disk_failures_total", "failures", "Reads and writes that failed, damaged files included"},
};

static const char doc[] =
    "Prints the daemon's counters and latency histograms in Prometheus's text format. An ordinary user "
    "gets only their own clients.\v"
    "Examples:\n"
    "  attnctl metrics\n"
    "  attnctl metrics > attnd.new && mv attnd.new textfiles/attnd.prom";

static bool ends_with(const char *text, const char *end)
{
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

/* Escaped twice: this text is read on terminals too. */
static void print_label_value(const char *value)
{
    struct text printable = text_escape(value);

    for (const char *at = printable.string; *at; at++) {
        if (*at == '\\' || *at == '"')
            putchar('\\');
        putchar(*at);
    }
}

/* Leaves the braces open. */
static void print_series(const char *name, const struct source *source, const json_t *item)
{
    printf("attnd_%s{", name);
    for (size_t i = 0; source->labels[i].name; i++) {
        const json_t *value = json_object_get(item, source->labels[i].field);

        printf("%s%s=\"", i ? "," : "", source->labels[i].name);
        if (json_is_string(value))
            print_label_value(json_string_value(value));
        else
            printf("%lld", json_integer_value(value));
        putchar('"');
    }
}

static void print_value(const json_t *item, const char *field)
{
    const char *dot = field ? strchr(field, '.') : NULL;

    if (dot) {
        char outer[32];

        snprintf(outer, sizeof outer, "%.*s", (int)(dot - field), field);
        item = json_object_get(item, outer);
        field = dot + 1;
    }

    uint64_t value = field ? report_count(item, field) : 1;

    if (field && ends_with(field, "_ns"))
        printf("} %.9f\n", (double)value / NS_PER_S);
    else
        printf("} %" PRIu64 "\n", value);
}

static void print_heading(const char *name, const char *type, const char *help)
{
    printf("# HELP attnd_%s %s.\n# TYPE attnd_%s %s\n", name, help, name, type);
}

static void print_metric_heading(const struct metric *metric)
{
    print_heading(metric->name, ends_with(metric->name, "_total") ? "counter" : "gauge", metric->help);
}

static void print_disk(const json_t *disk)
{
    for (size_t i = 0; disk && i < ARRAY_SIZE(disk_metrics); i++) {
        print_metric_heading(&disk_metrics[i]);
        printf("attnd_%s %" PRIu64 "\n", disk_metrics[i].name, report_count(disk, disk_metrics[i].field));
    }
}

static void print_latency(const json_t *device)
{
    const json_t *bounds = json_object_get(device, "latency_bounds_ns");
    const json_t *counts = json_object_get(device, "latency_counts");
    json_int_t total = 0;

    for (size_t i = 0; i <= json_array_size(bounds); i++) {
        total += json_integer_value(json_array_get(counts, i));
        print_series("request_duration_seconds_bucket", &devices, device);
        if (i < json_array_size(bounds))
            printf(",le=\"%.9g\"} %lld\n", json_number_value(json_array_get(bounds, i)) / NS_PER_S, total);
        else
            printf(",le=\"+Inf\"} %lld\n", total);
    }
    print_series("request_duration_seconds_sum", &devices, device);
    print_value(device, "latency_ns");
    print_series("request_duration_seconds_count", &devices, device);
    printf("} %lld\n", total);
}

static attnd_status metrics_run(int argc, char **argv, attnd_error *error)
{
    attnd_options connection = {0};
    json_auto_t *report = NULL;

    flags_parse(&(struct syntax){doc, .connection = &connection}, argc, argv);
    TRY(report_fetch_once(&connection, "status", &report, error));
    print_heading("uptime_seconds", "gauge", "Time since the daemon started");
    printf("attnd_uptime_seconds %.3f\n", (double)report_count(report, "uptime_ns") / NS_PER_S);
    for (const struct metric *metric = metrics; metric < metrics + ARRAY_SIZE(metrics); metric++) {
        print_metric_heading(metric);
        report_for_each (item, report, metric->source->list) {
            print_series(metric->name, metric->source, item);
            print_value(item, metric->field);
        }
    }
    print_disk(json_object_get(report, "disk"));
    print_heading("request_duration_seconds", "histogram", "Time from an op's arrival to its result");
    report_for_each (device, report, "devices")
        print_latency(device);
    return ATTND_OK;
}

const struct command metrics_command = {"metrics", "Print counters and histograms for Prometheus",
                                        metrics_run};
