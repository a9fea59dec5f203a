/* The daemon's last ops in the Trace Event format, which Perfetto opens.
 *
 * Each client is a process, with an op's wait and then its run. Each device is one too, with every client's
 * runs. A process's threads are tracks: ops on one may not overlap, so each takes the first that is free.
 */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "client/attnctl/files/output.h"
#include "client/attnctl/flags.h"
#include "client/attnctl/report.h"
#include "client/attnctl/text.h"
#include "os/clock.h"
#include "proto/op/error.h"

struct timeline {
    json_t *events;
    json_t *processes; /* by title: {pid, tracks: when each is free} */
    bool incomplete;   /* memory ran out */
};

struct track {
    json_int_t pid, tid;
};

static const char doc[] =
    "Writes a timeline of the last ops on each device, as JSON that Perfetto opens. The daemon always "
    "keeps them, so run this just after what you want to see.\v"
    "Examples:\n"
    "  attnctl trace -o trace.json";

/* Takes `event`. */
static void timeline_add(struct timeline *timeline, json_t *event)
{
    timeline->incomplete |= json_array_append_new(timeline->events, event) != 0;
}

static const json_t *timeline_process(struct timeline *timeline, const char *title)
{
    json_int_t pid = (json_int_t)json_object_size(timeline->processes) + 1;

    if (!json_object_get(timeline->processes, title)) {
        timeline->incomplete |= json_object_set_new(timeline->processes, title,
                                                    json_pack("{s:I, s:[]}", "pid", pid, "tracks")) != 0;
        timeline_add(timeline, json_pack("{s:s, s:s, s:I, s:{s:s}}", "ph", "M", "name", "process_name", "pid",
                                         pid, "args", "name", title));
    }
    return json_object_get(timeline->processes, title);
}

/* Spans must come in the order of their beginnings. */
static struct track timeline_reserve(struct timeline *timeline, const char *title, uint64_t begin,
                                     uint64_t end)
{
    const json_t *process = timeline_process(timeline, title);
    json_t *tracks = json_object_get(process, "tracks");
    size_t track = 0;

    while (track < json_array_size(tracks) &&
           (uint64_t)json_integer_value(json_array_get(tracks, track)) > begin)
        track++;
    if (track == json_array_size(tracks))
        timeline->incomplete |= json_array_append_new(tracks, json_integer(0)) != 0;
    json_integer_set(json_array_get(tracks, track), (json_int_t)end);

    /* A viewer takes a thread's number to be unique across processes. */
    json_int_t pid = (json_int_t)report_count(process, "pid");
    return (struct track){pid, pid * 100000 + (json_int_t)track};
}

static void timeline_slice(struct timeline *timeline, struct track track, const char *name, uint64_t begin,
                           uint64_t end, const json_t *op)
{
    timeline_add(timeline, json_pack("{s:s, s:s, s:I, s:I, s:f, s:f, s:O}", "ph", "X", "name", name, "pid",
                                     track.pid, "tid", track.tid, "ts", (double)begin / NS_PER_US, "dur",
                                     (double)(end - begin) / NS_PER_US, "args", op));
}

/* An op that failed in the queue never started. */
static uint64_t start_of(const json_t *op)
{
    uint64_t started = report_count(op, "started_ns");

    return started ? started : report_count(op, "ended_ns");
}

/* An op that copied tensors to or from a card has its three phases as slices inside its own. The copies are
 * as long as the card measured, so any wait for the card is counted with the kernels. */
static void timeline_run(struct timeline *timeline, struct track track, const json_t *op)
{
    const char *verb = report_string(op, "verb");
    uint64_t started = start_of(op), ended = report_count(op, "ended_ns");
    uint64_t sent = MIN(started + report_count(op, "copy_in_ns"), ended);
    uint64_t computed = ended - MIN(report_count(op, "copy_out_ns"), ended - sent);

    timeline_slice(timeline, track, verb, started, ended, op);
    if ((started == sent && computed == ended) || strcmp(verb, "copy") == 0)
        return;
    if (started < sent)
        timeline_slice(timeline, track, "copy in", started, sent, op);
    timeline_slice(timeline, track, "kernels", sent, computed, op);
    if (computed < ended)
        timeline_slice(timeline, track, "copy out", computed, ended, op);
}

static void timeline_add_to_client(struct timeline *timeline, const json_t *op)
{
    uint64_t arrived = report_count(op, "arrived_ns"), started = start_of(op),
             ended = report_count(op, "ended_ns");
    char title[sizeof(struct text) + 64];

    snprintf(title, sizeof title, "%s (pid %" PRIu64 ", client %" PRIu64 ")",
             text_escape(report_string(op, "name")).string, report_count(op, "pid"),
             report_count(op, "client"));

    struct track track = timeline_reserve(timeline, title, arrived, ended);
    timeline_slice(timeline, track, "queued", arrived, started, op);
    if (started < ended)
        timeline_run(timeline, track, op);
}

static void timeline_add_to_device(struct timeline *timeline, const char *device, const json_t *op)
{
    uint64_t started = start_of(op), ended = report_count(op, "ended_ns");

    if (started < ended)
        timeline_run(timeline, timeline_reserve(timeline, device, started, ended), op);
}

static int compare_times(const void *a, const void *b, const char *field)
{
    uint64_t first = report_count(*(const json_t *const *)a, field),
             second = report_count(*(const json_t *const *)b, field);

    return (first > second) - (first < second);
}

static int compare_starts(const void *a, const void *b)
{
    return compare_times(a, b, "started_ns");
}

static int compare_arrivals(const void *a, const void *b)
{
    return compare_times(a, b, "arrived_ns");
}

/* `ops` has room for all that the report has. */
static void timeline_fill(struct timeline *timeline, const json_t *report, const json_t **ops)
{
    size_t count = 0;

    report_for_each (device, report, "devices") {
        size_t first = count;

        report_for_each (op, device, "events")
            ops[count++] = op;
        qsort(ops + first, count - first, sizeof *ops, compare_starts);
        for (size_t i = first; i < count; i++)
            timeline_add_to_device(timeline, report_string(device, "name"), ops[i]);
    }
    qsort(ops, count, sizeof *ops, compare_arrivals);
    for (size_t i = 0; i < count; i++)
        timeline_add_to_client(timeline, ops[i]);
}

static attnd_status write_timeline(FILE *stream, const void *report, attnd_error *error)
{
    json_auto_t *processes = json_object();
    json_auto_t *file = json_pack("{s:s, s:[]}", "displayTimeUnit", "ns", "traceEvents");
    struct timeline timeline = {json_object_get(file, "traceEvents"), processes, false};
    size_t count = 0;

    report_for_each (device, report, "devices")
        count += json_array_size(json_object_get(device, "events"));

    AUTO_FREE const json_t **ops = calloc(count + 1, sizeof *ops);
    if (!ops || !file)
        return error_no_memory(error);
    timeline_fill(&timeline, report, ops);
    if (timeline.incomplete)
        return error_no_memory(error);
    json_dumpf(file, stream, JSON_COMPACT | JSON_ENSURE_ASCII);
    fputc('\n', stream);
    return ATTND_OK;
}

static attnd_status trace_run(int argc, char **argv, attnd_error *error)
{
    CLEANUP(output_close) struct output output = {0};
    attnd_options connection = {0};
    json_auto_t *report = NULL;
    const char *path = "-";
    const struct flag flags[] = {
        {"output", "FILE", "Default: standard output", FLAG_STRING, &path, .letter = 'o'}, {0}};

    flags_parse(&(struct syntax){doc, &connection, .flags = flags}, argc, argv);
    TRY(output_open(&output, path, OUTPUT_TEXT, error));
    TRY(report_fetch_once(&connection, "trace", &report, error));
    return output_write(&output, write_timeline, report, error);
}

const struct command trace_command = {"trace", "Write a timeline of the last ops for Perfetto", trace_run};
