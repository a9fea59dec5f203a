#include <stdio.h>

#include "client/attnctl/flags.h"
#include "client/attnctl/measure.h"
#include "client/attnctl/progress.h"
#include "client/attnctl/text.h"
#include "os/clock.h"
#include "proto/op/error.h"

#define MAX_CLIENTS 4096

struct bench {
    struct measure measure;
    struct op_flags flags;
    bool json;
};

enum {
    FLAG_SHAPE = FLAG_FIRST_OWN,
    FLAG_DTYPE,
    FLAG_BACKWARD,
    FLAG_PAGED,
    FLAG_CLIENTS,
    FLAG_DURATION,
    FLAG_SOCKET_ONLY,
    FLAG_PING,
    FLAG_JSON,
};

static void parse_shape(struct argp_state *state, const char *text, struct workload_shape *shape)
{
    int64_t sizes[6];

    flag_integers(state, "--shape", text, 1, sizes, 6);
    shape->batch = sizes[0];
    shape->heads = sizes[1];
    shape->kv_heads = sizes[2];
    shape->queries = sizes[3];
    shape->keys = sizes[4];
    shape->dim = sizes[5];
}

static void check_flags(struct argp_state *state, const struct measure *measure)
{
    if (measure->shape.batch == 0)
        argp_error(state, "--shape B,H,HKV,SQ,SK,D is needed");
    if (measure->shape.paged && measure->shape.backward)
        argp_error(state, "a KV cache has no backward pass; drop --paged or --backward");
    if (measure->ping && measure->clients)
        argp_error(state, "--ping needs an idle daemon; drop --clients");
}

static error_t parse_flag(int key, char *text, struct argp_state *state)
{
    struct bench *bench = state->input;
    struct measure *measure = &bench->measure;

    switch (key) {
    case ARGP_KEY_INIT:
        state->child_inputs[0] = &bench->flags;
        state->child_inputs[1] = &measure->connection;
        return 0;
    case FLAG_SHAPE:
        parse_shape(state, text, &measure->shape);
        return 0;
    case FLAG_DTYPE:
        measure->shape.dtype = ATTND_FP16 + flag_choice(state, "--dtype", text, "fp16|bf16|fp32");
        return 0;
    case FLAG_BACKWARD:
        measure->shape.backward = true;
        return 0;
    case FLAG_PAGED:
        measure->shape.paged = true;
        return 0;
    case FLAG_CLIENTS:
        measure->clients = (unsigned)flag_integer(state, "--clients", text, 1, MAX_CLIENTS);
        measure->shape.host_io = true;
        return 0;
    case FLAG_DURATION:
        measure->duration_ns = (uint64_t)(flag_number(state, "--duration", text, 0.001, 86400) * NS_PER_S);
        return 0;
    case FLAG_SOCKET_ONLY:
        measure->socket_only = true;
        return 0;
    case FLAG_PING:
        measure->ping = true;
        return 0;
    case FLAG_JSON:
        bench->json = true;
        return 0;
    case ARGP_KEY_SUCCESS:
        measure->options = bench->flags.op;
        check_flags(state, measure);
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

static const struct argp flags = {
    .options =
        (const struct argp_option[]){
            {"shape", FLAG_SHAPE, "B,H,HKV,SQ,SK,D", 0, "Batch, heads, KV heads, queries, keys, head dim", 0},
            {"dtype", FLAG_DTYPE, "fp16|bf16|fp32", 0, "Default: fp16", 0},
            {"backward", FLAG_BACKWARD, NULL, 0, "Time the backward pass alone", 0},
            {"paged", FLAG_PAGED, NULL, 0, "Keep K and V in the daemon's paged cache", 0},
            {"clients", FLAG_CLIENTS, "N", 0, "Start N processes, each with its q and out in host memory", 0},
            {"duration", FLAG_DURATION, "SECONDS", 0, "How long to measure for; default: 1", 0},
            {"socket-only", FLAG_SOCKET_ONLY, NULL, 0, "Send each op over the socket, not as a prepared op",
             0},
            {"ping", FLAG_PING, NULL, 0, "Also time an empty message to the device's worker, beside the op",
             0},
            {"json", FLAG_JSON, NULL, 0, "Print one JSON object", 0},
            {0},
        },
    .parser = parse_flag,
    .doc =
        "Times an op through the daemon, on random normal data that already lies where the device computes.\v"
        "Examples:\n"
        "  attnctl bench --shape 4,32,8,4096,4096,128 --dtype bf16 --causal\n"
        "  attnctl bench --shape 2,10,10,4096,4096,64 --backward --json\n"
        "  attnctl bench --shape 1,32,8,1,4096,128 --paged --clients 12\n"
        "  attnctl bench --shape 1,1,1,1,1,32 --ping",
    .children =
        (const struct argp_child[]){{&op_flags, 0, "The op:", 1}, {&queue_flags, 0, "The daemon:", 2}, {0}},
};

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
    struct bench bench = {.measure = {.shape.dtype = ATTND_FP16, .duration_ns = NS_PER_S}};
    const struct measure *measure = &bench.measure;

    argp_parse(&flags, argc, argv, 0, NULL, &bench);

    json_auto_t *figures = json_object();
    if (!figures)
        return error_no_memory(error);
    TRY(measure->clients ? measure_together(measure, figures, error)
                         : measure_alone(measure, figures, error));
    progress_clear();
    add_rates(measure, figures);
    if (bench.json) {
        json_dumpf(figures, stdout, JSON_REAL_PRECISION(6));
        putchar('\n');
    } else {
        print_figures(measure, figures);
    }
    return ATTND_OK;
}

const struct command bench_command = {"bench", "Time an op through the daemon", bench_run};
