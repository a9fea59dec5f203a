#include <stdio.h>

#include "client/attnctl/flags.h"
#include "client/attnctl/measure.h"
#include "client/attnctl/progress.h"
#include "client/attnctl/text.h"
#include "os/clock.h"
#include "proto/op/error.h"

#define MAX_CLIENTS 4096

static const char doc[] =
    "Times an op through the daemon, on random normal data that already lies where the device computes.\v"
    "Examples:\n"
    "  attnctl bench --shape 4,32,8,4096,4096,128 --dtype bf16 --causal\n"
    "  attnctl bench --shape 2,10,10,4096,4096,64 --backward --json\n"
    "  attnctl bench --shape 1,32,8,1,4096,128 --paged --clients 12\n"
    "  attnctl bench --shape 1,1,1,1,1,32 --ping";

static void parse_flags(int argc, char **argv, struct measure *measure, bool *json)
{
    struct workload_shape *shape = &measure->shape;
    struct op_flags options = {0};
    const struct flag flags[] = {
        {"shape", "B,H,HKV,SQ,SK,D", "Batch, heads, KV heads, queries, keys, head dim", FLAG_INTEGERS,
         shape->sizes, 1, .high = INT64_MAX},
        {"dtype", "fp16|bf16|fp32", "Default: fp16", FLAG_CHOICE, &shape->dtype, .low = ATTND_FP16},
        {"backward", NULL, "Time the backward pass alone", FLAG_BOOL, .to = &shape->backward},
        {"paged", NULL, "Keep K and V in the daemon's paged cache", FLAG_BOOL, .to = &shape->paged},
        {"clients", "N", "Start N processes, each with its q and out in host memory", FLAG_U32,
         &measure->clients, 1, MAX_CLIENTS, .is_given = &shape->host_io},
        {"duration", "SECONDS", "How long to measure for; default: 1", FLAG_SECONDS, &measure->duration_ns,
         0.001, .high = 86400},
        {"socket-only", NULL, "Send each op over the socket, not as a prepared op", FLAG_BOOL,
         .to = &measure->socket_only},
        {"ping", NULL, "Also time an empty message to the device's worker, beside the op", FLAG_BOOL,
         .to = &measure->ping},
        {"json", NULL, "Print one JSON object", FLAG_BOOL, .to = json},
        {0},
    };

    flags_parse(&(struct syntax){doc, &measure->connection, flags, .op = &options}, argc, argv);
    measure->options = options.op;
    if (shape->batch == 0)
        flags_refuse("--shape B,H,HKV,SQ,SK,D is needed");
    if (shape->paged && shape->backward)
        flags_refuse("a KV cache has no backward pass; drop --paged or --backward");
    if (measure->ping && measure->clients)
        flags_refuse("--ping needs an idle daemon; drop --clients");
}

static double figure(const json_t *figures, const char *name)
{
    return json_number_value(json_object_get(figures, name));
}

static struct text duration(const json_t *figures, const char *name)
{
    return text_duration(figure(figures, name) * NS_PER_US);
}

/* With many clients no op has the device to itself, so the rates are those of all together. */
static void add_rates(const struct measure *measure, json_t *figures)
{
    double ops_per_s = measure->clients ? figure(figures, "ops_per_s") : 1e6 / figure(figures, "device_us");

    json_object_set_new(figures, "clients", json_integer(measure->clients ? measure->clients : 1));
    json_object_set_new(figures, "tflops",
                        json_real(workload_flops(&measure->shape, &measure->options) * ops_per_s / 1e12));
    json_object_set_new(figures, "gb_per_s", json_real(workload_bytes(&measure->shape) * ops_per_s / 1e9));
}

static void print_figures(const struct measure *measure, const json_t *figures)
{
    printf("%s (%s)\n", json_string_value(json_object_get(figures, "device")),
           json_string_value(json_object_get(figures, "model")));
    if (measure->clients)
        printf("%u clients: %.0f ops/s, %.1f in a launch", measure->clients, figure(figures, "ops_per_s"),
               figure(figures, "mean_batch"));
    else
        printf("on the device: %s", duration(figures, "device_us").string);
    printf(", %.4g TFLOP/s, %.4g GB/s\n", figure(figures, "tflops"), figure(figures, "gb_per_s"));
    printf("round trip: median %s, p99 %s, over %.0f runs\n", duration(figures, "round_trip_us").string,
           duration(figures, "p99_us").string, figure(figures, "runs"));
    if (measure->ping)
        printf("over the socket: %s, %.2fx an empty message's %s\n", duration(figures, "socket_us").string,
               figure(figures, "socket_us") / figure(figures, "empty_us"),
               duration(figures, "empty_us").string);
}

static attnd_status bench_run(int argc, char **argv, attnd_error *error)
{
    struct measure measure = {.shape.dtype = ATTND_FP16, .duration_ns = NS_PER_S};
    bool json = false;

    parse_flags(argc, argv, &measure, &json);

    json_auto_t *figures = json_object();
    if (!figures)
        return error_no_memory(error);
    TRY(measure.clients ? measure_together(&measure, figures, error)
                        : measure_alone(&measure, figures, error));
    progress_clear();
    add_rates(&measure, figures);
    if (json) {
        json_dumpf(figures, stdout, JSON_REAL_PRECISION(6));
        putchar('\n');
    } else {
        print_figures(&measure, figures);
    }
    return ATTND_OK;
}

const struct command bench_command = {"bench", "Time an op through the daemon", bench_run};
